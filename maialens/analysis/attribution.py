"""Attribution patching: an estimate of `patch` at every site, from gradients.

The effect of patching a site is about its change in activation times the metric's gradient there.
Integrated gradients average that gradient along the way from one activation to the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from maialens.analysis.patching import Pair, PatchDirection, patch
from maialens.analysis.sites import Over, Where, sites_in
from maialens.analysis.sweeps import Model
from maialens.hooks import edits
from maialens.hooks.edits import Each
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike, Score, as_metric
from maialens.measure.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """Estimates of what `patch` would give."""

    _patch: Callable[..., Result]

    def verify(self, k: int = 10) -> pd.DataFrame:
        """The `k` largest estimated changes, beside what really patching those sites gives."""
        top = self.top(k)
        cells = {rank: [label if self.axes else ()] for rank, label in enumerate(top.index)}
        patched = self._patch(groups=cells)
        if not np.allclose(
            patched.data["unedited"], self.data["unedited"], atol=1e-3, equal_nan=True
        ):
            raise ValueError(
                "The model's hooks, SAEs or weights have changed since these estimates."
            )
        real = patched.change().summary().set_axis(top.index)
        return pd.concat(
            [top["mean"].rename("estimate"), real.rename(columns={"mean": "patched"})], axis=1
        )


def attribution_patch(
    model: Model,
    clean: Any,
    corrupt: Any,
    hook: Where = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    direction: PatchDirection = "denoise",
    steps: int | None = None,
) -> Attribution:
    """Estimate `patch` with the same arguments, in a few passes however many sites there are.

    Args:
        steps: Use integrated gradients, with this many passes for each hook point. The estimates
            for a hook point then sum to the effect of patching all of it.
    """
    if steps is not None and steps < 1:
        raise ValueError(f"steps={steps} must be 1 or more, or None for the plain gradient.")
    metric = as_metric(metric)

    pair = Pair.of(Runs(model, clean), Runs(model, corrupt), direction)
    with sites_in(model, hook, over, pair.base.batch) as sites:
        score = metric.bind(pair.clean.clean)
        before, after = pair.base.activations(sites.names), pair.source.activations(sites.names)
        if steps is None:
            slopes = pair.base.gradients(sites.names, score)
        else:
            slopes = {
                name: _mean_slope(pair, score, name, before[name], after[name], steps)
                for name in before
            }
        effects = {name: (after[name] - before[name]) * slopes[name] for name in before}
        unedited, source = score(pair.base.clean).cpu(), score(pair.source.clean)
        changes = sites.reduce(effects, pair.base.batch)
    values = changes + unedited.view(-1, *[1] * len(sites.axes))
    estimate = Result.of(
        metric.name, values, pair.base.batch.game, sites.axes, unedited=unedited, source=source
    )
    really = partial(patch, model, clean, corrupt, hook, over, metric, direction=direction)
    return Attribution(estimate.on(pair.base.batch).data, really)


def _mean_slope(
    pair: Pair, score: Score, name: str, before: Tensor, after: Tensor, steps: int
) -> Tensor:
    total = torch.zeros_like(before)
    for step in range(steps):
        midpoint = edits.replace(name, Each(before.lerp(after, (step + 0.5) / steps)))
        total += pair.base.gradients([name], score, midpoint)[name]
    return total / steps
