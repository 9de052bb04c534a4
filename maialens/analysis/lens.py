"""The logit lens: each residual stream read as if it were the last."""

from typing import Any

import torch

from maialens.analysis.sweeps import Model
from maialens.hooks.runs import Runs
from maialens.measure import metrics
from maialens.measure.metrics import MetricLike, as_metric
from maialens.measure.result import Result


@torch.no_grad()
def logit_lens(model: Model, positions: Any, metric: MetricLike = None) -> Result:
    """A metric of the output that each residual stream would give if it were the last.

    By default, the probability of the model's final top move; `metrics.value()` gives the value.
    For whole outputs, use the cache's `logit_lens()`.
    """
    metric, runs = as_metric(metric or metrics.move_prob()), Runs(model, positions)
    score, values = metric.bind(runs.clean), []
    for name in model.residual_streams:
        stream = runs.activations([name])[name]
        parts = [
            model.read_out(runs.batch[rows], stream[rows]) for rows in model.row_slices(len(stream))
        ]
        values.append(score(type(runs.clean).concat(parts)))
    return Result.of(
        metric.name, torch.stack(values, 1), runs.batch.game, {"stream": model.residual_streams}
    )
