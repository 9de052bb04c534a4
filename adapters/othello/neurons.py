"""What each MLP neuron reads from the board, and writes to it and to the logits."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.class_probes import ClassProbe
from maialens_adapters.othello.model import HookedOthello
from maialens_adapters.othello.notation import by_square


def neuron_boards(
    model: HookedOthello, layer: int, before: ClassProbe, after: ClassProbe
) -> dict[str, Float[Tensor, "neuron 64"]]:
    """Cosines of a layer's neurons' weights with each square's directions.

    Args:
        before: A linear `"side"` probe of the stream that the MLP reads, or of one just before.
        after: One of the stream that it writes.
    """
    mlp, boards = model.blocks[layer].mlp, {}
    for verb, weights, probe in (("reads", mlp.W_in.T, before), ("writes", mlp.W_out, after)):
        empty, mine, yours = probe.weights
        boards[f"{verb} mine less yours"] = _cosines(weights, mine - yours)
        boards[f"{verb} empty"] = _cosines(weights, empty - (mine + yours) / 2)
    moves = model.W_U.T - model.W_U.T[1:].mean(0)
    return boards | {"writes the move": torch.from_numpy(by_square(_cosines(mlp.W_out, moves)))}


def _cosines(
    weights: Float[Tensor, "neuron d_model"], directions: Float[Tensor, "n d_model"]
) -> Float[Tensor, "neuron n"]:
    # A norm takes the mean off everything that is read from the stream.
    first, second = (F.normalize(x - x.mean(1, keepdim=True)).cpu() for x in (weights, directions))
    return first @ second.T
