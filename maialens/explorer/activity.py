"""What is active in a network in one position, with the user's edits on."""

from typing import Any

import chess
from jaxtyping import Float
from torch import Tensor

import maialens as ml
from maialens.explorer.network import Network


def features(
    network: Network, position: ml.Positions, edits: list[ml.Edit]
) -> Float[Tensor, "place feature"]:
    """Each feature's value on each square of the real board, or else its largest, in one row."""
    name = network.features_hook
    _, cache = network.model.run_with_cache(
        position, name, fwd_hooks=edits, saes=[network.sae], use_error_term=True
    )
    values = cache[name].flatten(0, -2).cpu()
    if network.sae_on_squares:
        return values[network.model.to_tokens(position).square_order[0].cpu()]
    return values.amax(0, keepdim=True)


def channels(
    network: Network, position: ml.Positions, edits: list[ml.Edit], square: str
) -> tuple[str, Float[Tensor, " channel"]]:
    """The last hook point that has squares, and its values on one."""
    model, point = network.model, network.model.square_stream
    _, cache = model.run_with_cache(position, point.name, fwd_hooks=edits)
    values = point.to_vectors(model.to_real_board(cache[point.name], position, point.name), False)
    return point.name, values.flatten(0, -2)[chess.parse_square(square)]


def attention(
    network: Network, position: ml.Positions, edits: list[ml.Edit], square: str
) -> list[Any] | None:
    """For each layer and head, the weight from a square to each square of the real board."""
    model = network.model
    points = [model.point(("pattern", layer)) for layer in range(network.n_layers)]
    if not points or not points[0].axes["query"].squares:
        return None
    _, cache = model.run_with_cache(position, [point.name for point in points], fwd_hooks=edits)
    patterns = (model.to_real_board(cache[point.name], position, point.name) for point in points)
    rows = (pattern[0, :, chess.parse_square(square)] for pattern in patterns)
    return [row.cpu().double().round(decimals=3).tolist() for row in rows]
