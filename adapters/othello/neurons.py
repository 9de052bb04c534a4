"""What each MLP neuron reads from the board, and writes to it and to the logits."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from maialens import Probe
from maialens_adapters.othello.labels import kind_of
from maialens_adapters.othello.model import HookedOthello
from maialens_adapters.othello.notation import by_square


def neuron_boards(
    model: HookedOthello, layer: int, before: Probe, after: Probe
) -> dict[str, Float[Tensor, "neuron 64"]]:
    """Compare the weights of one block's MLP neurons with each square's directions.

    Args:
        model: The model.
        layer: The block, counted from 0.
        before: A linear `"side"` probe of the stream that the MLP reads, or of one just before.
        after: A linear `"side"` probe of the stream that it writes.

    Returns:
        A cosine for each neuron and square, on the CPU, under five names: `"reads mine less
        yours"`, `"reads empty"`, `"writes mine less yours"`, `"writes empty"`, and `"writes the
        move"`, which is with the direction of that square's logit.
    """
    if {kind_of(before), kind_of(after)} != {"side"}:
        raise ValueError("neuron_boards needs probes for label_boards(games, 'side').")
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
