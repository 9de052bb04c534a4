"""Path patching (Wang et al., 2022): the effect of a head through one receiver alone.

1. Run with the sender's output taken from the other run, and all other heads held as they were.
2. Record what reaches the receiver.
3. Run again with only the receiver's input replaced by that.
"""

from functools import lru_cache
from typing import Any, Literal

from torch import Tensor

from maialens.analysis.patching import Pair, PatchDirection
from maialens.analysis.sweeps import Model
from maialens.hooks import edits
from maialens.hooks.edits import Each, Edit
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike
from maialens.measure.result import Result

_RECEIVERS = ("q", "k", "v", "qkv")


def path_patch(
    model: Model,
    clean: Any,
    corrupt: Any,
    to: Literal["output", "q", "k", "v", "qkv"] = "output",
    metric: MetricLike = None,
    *,
    direction: PatchDirection = "denoise",
    through_mlps: bool = False,
) -> Result:
    """Patch the path from each head to the output, or to the given inputs of each later head.

    Axes: `layer` and `head` of the sender; for heads as receivers also `to_layer` and `to_head`.
    A pair with no path between them has the unedited score.

    Args:
        through_mlps: Count paths by way of MLPs too, as Wang et al. do. By default they are held.
    """
    if to != "output" and to not in _RECEIVERS:
        raise ValueError(f"to={to!r} is not 'output' or one of {', '.join(_RECEIVERS)}.")
    layers = range(max(1, model.cfg.n_layers))
    # A rating's part of the query does not come through the stream, so no path leads to it.
    rated = "blocks.0.attn.hook_q_board" in model.hook_dict
    kinds = ["q_board" if kind == "q" and rated else kind for kind in to]
    held_kinds = ["z"] if through_mlps else ["z", "mlp_out"]
    held_names = model.hook_names([(kind, layer) for kind in held_kinds for layer in layers])
    pair = Pair.of(Runs(model, clean), Runs(model, corrupt), direction)
    held = pair.base.activations(held_names)
    sent = pair.source.activations([("z", layer) for layer in layers])
    sending = Runs(model, pair.base.batch)

    @lru_cache(1)
    def received(layer: int, head: int, receivers: tuple[str, ...]) -> dict[str, Tensor]:
        sender = model.point(("z", layer)).name
        later = [name for name in held if model.place_of(name) > model.place_of(sender)]
        changes = [edits.replace(name, Each(held[name])) for name in later]
        return sending.activations(
            receivers, [edits.replace(sender, Each(sent[sender]), head=head), *changes]
        )

    def path(layer: int, head: int, to_layer: int | None = None, to_head: int = 0) -> list[Edit]:
        if to_layer is None:
            arrived = received(layer, head, (model.residual_streams[-1],))
            return [edits.replace(name, Each(value)) for name, value in arrived.items()]
        if to_layer <= layer:
            return []
        arrived = received(
            layer, head, tuple(model.hook_names([(kind, to_layer) for kind in kinds]))
        )
        return [edits.replace(name, Each(value), head=to_head) for name, value in arrived.items()]

    heads = range(model.cfg.n_heads)
    if to == "output":
        return pair.sweep(path, {"layer": layers, "head": heads}, metric)
    axes = {"layer": layers[:-1], "head": heads, "to_layer": layers[1:], "to_head": heads}
    return pair.sweep(path, axes, metric)
