"""Circuits without a dictionary: the graph of the edges between heads and MLPs, with scores."""

from typing import Any

import numpy as np
import pandas as pd

from maialens.analysis.sweeps import Model
from maialens.circuits.edge_study import EdgeStudy
from maialens.circuits.graph import EdgeGraph
from maialens.circuits.places import Roles
from maialens.circuits.tables import recorded_roles
from maialens.circuits.wiring import Node, Wiring
from maialens.hooks.contract import Inputs
from maialens.hooks.torch_settings import own_settings
from maialens.measure.metrics import MetricLike
from maialens.measure.recording import about_call
from maialens.model.chess_model import positions_of
from maialens.plumbing.cluster import Cluster


@own_settings()
def find_circuit(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    metric: MetricLike = None,
    *,
    roles: Roles | None = None,
    steps: int | None = 3,
    cluster: Cluster | None = None,
) -> EdgeGraph:
    """Score every edge between the input, the heads, the MLPs and the output, in a few passes.

    An edge's score estimates how much of the gap between the corrupt and the clean run it carries,
    by attribution with integrated gradients. In a model without heads, the nodes are its residual
    blocks.

    Args:
        model: The model.
        clean: The positions in which the behaviour appears.
        corrupt: For each of them, a position in which it does not: another board, another rating,
            or both.
        metric: What to measure. It must have a gradient. By default, the log-odds of the clean
            run's top move.
        roles: Split each edge by the square on which it is written and read: concepts of a square,
            or roles as in `patch`, such as `{"king": Each(squares)}`. A square takes the first that
            holds on the clean board, or `"elsewhere"`. `"altered"` is where the two boards differ.
            In Maia-2 and Othello-GPT, roles are tokens.
        steps: Over how many runs between the two the gradient is averaged. With `None`, it is the
            corrupt run's.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The graph, with all its edges, the largest first. Its `.top(n)` is the circuit of n edges,
        and its `.faithfulness()` tests such circuits by really patching them.

    >>> strong, weak = positions.with_elo(2000), positions.with_elo(1000)
    >>> edges = find_circuit(model, strong, weak).edges
    >>> bool(edges.weight[edges.source == "input"].any())  # The boards are the same.
    False
    >>> odds = ml.metrics.log_odds(model(strong).top_move)
    >>> gap = (odds(model(strong)) - odds(model(weak))).mean().item()
    >>> round(float(edges.weight[edges.source == "rating"].sum()) / gap, 1)
    1.0
    """
    if steps is not None and steps < 1:
        raise ValueError(f"steps={steps} must be 1 or more, or None for the plain gradient.")
    study = EdgeStudy(model, clean, corrupt, metric, roles, cluster)
    edges, gap, scored = study.mean_scores(steps)
    if not (total := edges.weight.abs().sum()):
        raise ValueError(
            f"No edge changes the {study.metric.name}. The clean and the corrupt positions must "
            f"differ in something that {model.name} reads."
        )
    edges = edges.assign(influence=edges.weight.abs() / total).reset_index()
    edges = edges.sort_values("influence", ascending=False, kind="stable", ignore_index=True)
    nodes = _node_table(study.wiring, edges)
    attributed = nodes.weight[nodes.layer < 0].sum() / (gap or np.nan)

    settings = {"clean": clean, "corrupt": corrupt, "metric": study.metric}
    about = about_call("find_circuit", model, settings | {"roles": roles, "steps": steps})
    about |= {"n_positions": len(study.pair.clean), "roles": recorded_roles(roles)}
    about |= {"places": study.places.names, "scored": scored, "first": _first_pair(study)}
    return EdgeGraph(nodes, edges, {"gap": gap, "attributed": float(attributed)}, about)


def _node_table(wiring: Wiring, edges: pd.DataFrame) -> pd.DataFrame:
    """A row for each node, in the order in which they fire, with sums over its outgoing edges."""
    sources = dict.fromkeys(source for source, _, _ in wiring.edges)
    rank = {"head": 1, "mlp": 2}
    ordered = sorted(sources, key=lambda node: (node.layer, rank.get(node.kind, 0)))
    ordered.append(wiring.edges[-1][1])
    ids = pd.Index([node.id for node in ordered], name="id")
    table = pd.DataFrame(ordered, ids, Node._fields).astype({"head": "Int64"})
    table = table.join(edges.groupby("source")[["weight", "influence"]].sum())
    return table.fillna({"weight": edges.weight[edges.target == "logit"].sum(), "influence": 1.0})


def _first_pair(study: EdgeStudy) -> dict[str, Any] | None:
    """The first clean and corrupt position, for the graph's page, if they are of chess."""
    both = {"clean": study.pair.clean, "corrupt": study.pair.corrupt}
    found = {}
    for name, batch in both.items():
        if (first := positions_of(batch[:1])) is None:
            return None
        found[name] = {"fen": first.fens[0], "elo": int(first.elo[0])}
    return found
