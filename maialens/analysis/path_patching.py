"""Path patching (Wang et al., 2022): the effect of a head through one receiver alone.

1. Run with the sender's output taken from the other run, and all other heads held as they were.
2. Record what reaches the receiver.
3. Run again with only the receiver's input replaced by that.
"""

import math
from functools import lru_cache
from itertools import product
from typing import Literal

from torch import Tensor

from maialens.analysis.patching import Pair, PatchDirection
from maialens.analysis.sweeps import Model, Scores, score_cells
from maialens.hooks import edits
from maialens.hooks.contract import Inputs
from maialens.hooks.edits import Each, Edit
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike, Score
from maialens.measure.result import Result

_RECEIVERS = ("q", "k", "v", "qkv")


def path_patch(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    to: Literal["output", "q", "k", "v", "qkv"] = "output",
    metric: MetricLike = None,
    *,
    direction: PatchDirection = "denoise",
    through_mlps: bool = False,
) -> Result:
    """Patch the path from each head to the output, or to the inputs of each later head.

    Args:
        model: The model.
        clean: The positions in which the behaviour appears.
        corrupt: For each of them, a position in which it does not.
        to: The receiver: the `"output"`, or the queries, keys or values of each later head.
        metric: What to measure. By default, the log-odds of the clean run's top move.
        direction: `"denoise"` patches from clean into corrupt, and `"noise"` the other way.
        through_mlps: Count paths by way of MLPs too, as Wang et al. do. By default MLPs are held
            as they were.

    Returns:
        The metric by the sender's `layer` and `head`, and for heads as receivers by `to_layer` and
        `to_head`. A pair with no path between them has the unedited score.

    >>> path_patch(model, positions[:2].with_elo(2000), positions[:2].with_elo(1000)).axes
    ('layer', 'head')
    """
    if to != "output" and to not in _RECEIVERS:
        raise ValueError(f"to={to!r} is not 'output' or one of {', '.join(_RECEIVERS)}.")
    call, pair = model.new_call(), Pair(model.to_tokens(clean), model.to_tokens(corrupt), direction)
    layers = range(max(1, model.cfg.n_layers))
    held_kinds = ["z"] if through_mlps else ["z", "mlp_out"]
    held_points = call.select([(kind, layer) for kind in held_kinds for layer in layers])
    axes = {"layer": layers, "head": range(model.cfg.n_heads)}
    if to != "output":
        axes |= {"layer": layers[:-1], "to_layer": layers[1:], "to_head": axes["head"]}

    def work(base: Runs, source: Runs, score: Score) -> Scores:
        held, sent = base.activations(held_points, before_saes=True), lru_cache(1)(source.to_patch)

        @lru_cache(1)
        def received(layer: int, head: int, *receivers: Point) -> dict[Point, Tensor]:
            sender = call.point(("z", layer))
            later = [point for point in held if call.order(point) > call.order(sender)]
            holds = [edits.replace(point.name, Each(held[point])) for point in later]
            sending = edits.replace(sender.name, Each(sent(sender)), head=head)
            return base.activations(receivers, [sending, *holds], before_saes=True)

        def path(
            layer: int, head: int, to_layer: int | None = None, to_head: int = 0
        ) -> list[Edit]:
            if to_layer is None:
                receivers, index = [call.point(model.residual_streams[-1])], {}
            elif to_layer > layer:
                receivers, index = [call.point((kind, to_layer)) for kind in to], {"head": to_head}
            else:
                return []
            arrived = received(layer, head, *receivers).items()
            return [edits.replace(point.name, Each(value), **index) for point, value in arrived]

        cells = (path(*cell) for cell in product(*axes.values()))
        return score_cells(base, cells, math.prod(map(len, axes.values())), score)

    return pair.tabulate(call, metric, axes, work)
