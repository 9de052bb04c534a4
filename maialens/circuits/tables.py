"""From numbered nodes and measured edges to the tables that a `Graph` holds.

1. Each node that an edge touches, and each input with any influence, gets a row and a readable id.
2. Each edge gets a row, with its mean weight, an interval by game, and its parts by head.
3. Features get their top boards, and the graph its first position, for the graph's page.
"""

from collections.abc import Mapping
from copy import copy
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from maialens.analysis.features import top_positions
from maialens.analysis.sweeps import Model
from maialens.board.positions import Moves, Positions
from maialens.circuits.influence import Edges, Pairs
from maialens.circuits.network import attention_layers, layer_of
from maialens.circuits.nodes import LOGIT, Numbering
from maialens.circuits.places import Roles
from maialens.hooks.call import Call
from maialens.hooks.saes import feature_names
from maialens.measure.result import Result
from maialens.model.chess_model import ChessBatch

OWN_ROLES = "your own"
"""What a graph records of roles that JSON cannot hold, such as functions or flags."""
_N_EXAMPLES = 4


class Measurements(NamedTuple):
    """What was measured of a pruned graph. All but the weights are means over the positions."""

    pairs: Pairs
    weights: Float[np.ndarray, "position edge"]
    by_head: Float[np.ndarray, "edge head"]
    activations: Float[np.ndarray, " node"]
    logit: float


def node_table(call: Call, nodes: Numbering, edges: Edges, measured: Measurements) -> pd.DataFrame:
    """Step 1. The table's index holds the nodes' numbers."""

    def row(node: int) -> dict[str, Any]:
        group, (place,), (feature,) = nodes.locate(np.array([node]))
        splice, at = nodes.splices.get(group.point), group.places[place]
        found = {"kind": group.kind, "place": at, "name": "", "influence": edges.influence[node]}
        if splice is None:
            return found | {"id": f"{group.kind}@{at}", "layer": -1}
        layer = layer_of(call, splice)
        if group.kind == "error":
            return found | {"id": f"{layer}/error@{at}", "layer": layer}
        return found | {
            "id": f"{layer}/{feature}@{at}",
            "layer": layer,
            "feature": feature,
            "name": feature_names(splice.sae).get(feature, ""),
            "activation": measured.activations[node],
        }

    inputs = np.flatnonzero(edges.is_input * edges.influence)
    kept = sorted({*measured.pairs.ravel().tolist(), *inputs.tolist()} - {LOGIT})
    logit = {"id": "logit", "kind": "logit", "layer": len(attention_layers(call)), "place": ""}
    logit |= {"name": "", "activation": measured.logit, "influence": 1.0}
    columns = ["id", "kind", "layer", "place", "feature", "name", "activation", "influence"]
    table = pd.DataFrame([*map(row, kept), logit], [*kept, LOGIT], columns)
    return table.astype({"feature": "Int64", "activation": float})


def edge_table(
    call: Call, batch: ChessBatch, ids: pd.Series, edges: Edges, measured: Measurements
) -> pd.DataFrame:
    """Step 2, given each node's id by its number."""
    pairs, layers = measured.pairs, enumerate(attention_layers(call))
    heads = [(index, head) for index, layer in layers for head in range(layer.n_heads)]
    summary = Result.of("edge", measured.weights, batch, {"edge": range(len(pairs))}).summary()
    columns = {
        "source": ids[pairs[:, 0]].to_numpy(),
        "target": ids[pairs[:, 1]].to_numpy(),
        "weight": summary["mean"].array,
        "low": summary.low.array,
        "high": summary.high.array,
        "influence": [edges.shares[target][source] for source, target in pairs.tolist()],
        "heads": [
            {head: part for head, part in zip(heads, parts, strict=True) if part}
            for parts in measured.by_head.tolist()
        ],
    }
    return pd.DataFrame(columns)


def top_boards(
    model: Model, nodes: Numbering, table: pd.DataFrame, among: Positions | None
) -> list[list[Any]]:
    """For each row of the node table, the boards on which its feature is most active. Each is a
    list of a FEN, a rating, the activation and a square."""
    found: dict[int, list[Any]] = {}
    for group in (group for group in nodes.groups if group.kind == "feature"):
        features = table.feature[(table.index >= group.start) & (table.index < group.stop)]
        if among is None or features.empty:
            continue
        sae = nodes.splices[group.point].sae
        tops = top_positions(model, sae, among, features.unique().tolist(), k=_N_EXAMPLES)
        for node, feature in features.items():
            top = tops[feature]
            columns = top.positions.fens, top.positions.elo.tolist(), top.activations.tolist()
            found[node] = list(map(list, zip(*columns, top.squares or repeat(None), strict=False)))
    return [found.get(node, []) for node in table.index]


def about_positions(
    positions: Positions, moves: Moves, against: Moves | None, roles: Roles | None
) -> dict[str, Any]:
    """What a graph records of its positions: their number, the first of them, and the roles."""
    first = positions[:1]
    indices = [positions.move_indices(some)[:1] for some in (moves, against) if some is not None]
    shown = {
        "fen": first.fens[0],
        "fen_with_history": first.fens_with_history[0],
        "elo": int(first.elo[0]),
        "opponent_elo": int(first.opponent_elo[0]),
        "moves": [first.move_names(one)[0] for one in indices],
        "san": [first.san(one)[0] for one in indices],
    }
    return {"n_positions": len(positions), "first": shown, "roles": recorded_roles(roles)}


def recorded_roles(roles: Any) -> Any:
    """Roles as a graph records them."""
    listed = roles if isinstance(roles, list) else [roles]
    each = roles.values() if isinstance(roles, Mapping) else listed
    # A MoverSquare is text too, but would come back from a file as a square of the real board.
    return copy(roles) if roles is None or all(type(role) is str for role in each) else OWN_ROLES
