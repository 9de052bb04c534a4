"""What circuits need to know of a model: its attention layers, where its ratings enter, where its
transcoders sit, and whether anything on it would keep a split from being exact."""

from collections.abc import Sequence
from typing import TypeAlias

from maialens.analysis.sweeps import Model
from maialens.hooks.call import Call
from maialens.hooks.point import Point
from maialens.hooks.saes import SAE
from maialens.hooks.splice import Splice
from maialens.hooks.transformer import Attention
from maialens.model.chess_model import ChessBatch, ChessModel, ChessOutput

Chess = ChessModel[ChessBatch, ChessOutput]
Dictionaries: TypeAlias = SAE | Sequence[SAE]
"""One SAE or transcoder, or several."""


def listed(dictionaries: Dictionaries) -> list[SAE]:
    return list(dictionaries) if isinstance(dictionaries, Sequence) else [dictionaries]


def exact_call(model: Model) -> Call:
    """The model's call. A model in low precision, or with SAEs attached, is refused."""
    call = model.new_call()
    if model.precision != "fp32":
        raise ValueError("An exact split needs full precision. Set model.precision = 'fp32'.")
    if call.splices:
        raise ValueError(
            "The model has SAEs attached, or edits of their features. Remove them with "
            "model.reset_saes(), and pass dictionaries to the call instead."
        )
    return call


def attention_layers(call: Call) -> list[Attention]:
    return [module for module in call.model.modules() if isinstance(module, Attention)]


def head_outputs(call: Call) -> list[Point]:
    """Each layer's `hook_z`, which holds what its heads pass on."""
    return [layer.hook_z for layer in attention_layers(call)]


def rating_inputs(call: Call) -> list[Point]:
    """The embeddings of the mover's and the opponent's rating, if the model has any."""
    return [point for point in call.points.values() if point.ratings_only and not point.places]


def layer_of(call: Call, splice: Splice) -> int:
    """The last layer whose heads come before a dictionary's output."""
    return sum(call.order(z) < call.order(splice.writes) for z in head_outputs(call)) - 1


def splices_of(call: Call, dictionaries: Dictionaries) -> list[Splice]:
    """Where each dictionary reads and writes. The dictionaries are not attached to the call."""
    return [
        call.splice_of(sae, use_error_term=True, allow_other_model=False)
        for sae in listed(dictionaries)
    ]


def mlp_splices(call: Call, transcoders: Dictionaries) -> list[Splice]:
    """The splices of a graph's transcoders, in the order of the layers. Anything that a graph
    cannot be made of is refused."""
    if call.hooks:
        raise ValueError(
            "A graph is of the plain model. Remove its hooks with model.reset_hooks()."
        )
    if not attention_layers(call):
        raise ValueError(f"{call.model.name} has no attention or MLPs to trace a move through.")
    splices = sorted(splices_of(call, transcoders), key=lambda splice: call.order(splice.writes))
    layers = [layer_of(call, splice) for splice in splices]
    for splice, layer in zip(splices, layers, strict=True):
        is_transcoder = splice.reads is not splice.writes
        is_of_mlp = layer >= 0 and splice.writes is call.point(("mlp_out", layer))
        if splice.pooled or not (is_transcoder and is_of_mlp) or layers.count(layer) > 1:
            raise ValueError(
                "A graph needs transcoders that read each token (pooled=False) and write an MLP's "
                f"hook_mlp_out, at most one for each. The one at {splice.writes.name} does "
                "not qualify."
            )
    return splices
