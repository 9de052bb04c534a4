"""The logit lens: each residual stream read as if it were the last."""

import torch

from maialens.analysis.sweeps import Model, Scores, tabulate
from maialens.hooks.contract import Inputs
from maialens.hooks.post_norm import as_last_stream
from maialens.hooks.runs import Runs
from maialens.measure import metrics
from maialens.measure.metrics import Metric, MetricLike
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.plumbing.cluster import Cluster


@recorded
def logit_lens(
    model: Model, positions: Inputs, metric: MetricLike = None, *, cluster: Cluster | None = None
) -> Result:
    """Score the output that each residual stream would give if it were the last.

    In a post-norm network, such as Maia-3 or Leela, a stream first passes through the later norms,
    without their biases, as in Sandmann et al. (2025). For the whole outputs, use the cache's
    `logit_lens()`.

    Args:
        model: The model.
        positions: The positions to run.
        metric: What to measure. By default, the probability of the model's final top move.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The metric by `stream`.

    >>> last = logit_lens(model, positions).sel(stream="blocks.1.hook_resid_post")
    >>> torch.allclose(torch.tensor(last.values), model(positions).probs.amax(1), atol=1e-5)
    True
    """
    call, batch, names = (
        model.new_call().on(cluster),
        model.to_tokens(positions),
        model.residual_streams,
    )
    *_, last = points = list(map(call.point, names))
    tail = slice(call.stage_of(last, batch), None)

    def work(runs: Runs, metric: Metric) -> Scores:
        if runs.call.watch:
            raise ValueError("The logit lens scores outputs. Use a metric of moves, or the value.")
        score, reading_out = metric.bind(runs.clean), runs.call.without_anything_at(last)
        streams = (as_last_stream(runs.model, at, runs.activation(at)) for at in points)
        scores = [score(reading_out.run(runs.batch, tail, stream)) for stream in streams]
        return {"values": torch.stack(scores, dim=1)}

    return tabulate(call, batch, metric or metrics.move_prob(), {"stream": names}, work)
