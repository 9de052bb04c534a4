"""Attribution graphs, after Ameisen et al. (2025) and circuit-tracer.

1. Freeze the network at each position, with transcoders and their errors in the MLPs' place.
2. Find the edges into the logit difference, as means over the positions.
3. Find the edges into the features that have the most influence so far, and repeat until
   `max_features` have been traced.
4. Prune the graph to the nodes and the edges that hold most of the influence.
5. Measure each edge that is left in every position, for its interval, and split it by head.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from maialens.analysis.sweeps import Model
from maialens.board.positions import Moves, Positions
from maialens.circuits import tables
from maialens.circuits.edges import TARGETS_PER_PASS, edges_by_head, edges_into
from maialens.circuits.frozen import FrozenRun
from maialens.circuits.graph import Graph
from maialens.circuits.influence import Edges, Pairs
from maialens.circuits.logit_difference import logit_difference
from maialens.circuits.network import (
    Dictionaries,
    exact_call,
    head_outputs,
    listed,
    mlp_splices,
    rating_inputs,
)
from maialens.circuits.nodes import LOGIT, Numbering
from maialens.circuits.places import USUAL, Places, Roles
from maialens.hooks.call import Call
from maialens.hooks.contract import Inputs
from maialens.hooks.runs import Runs
from maialens.hooks.torch_settings import own_settings
from maialens.measure.metrics import Metric
from maialens.measure.recording import about_call
from maialens.model.chess_model import ChessBatch, require_chess
from maialens.plumbing.progress import progress_bar

# A chunk holds its real pass, its frozen pass, and a part of a pass for each target's gradients.
_PASSES_HELD = 2 + TARGETS_PER_PASS / 4


@own_settings()
@torch.no_grad()
def trace(
    model: Model,
    transcoders: Dictionaries,
    positions: Inputs,
    moves: Moves,
    *,
    against: Moves | None = None,
    roles: Roles | None = None,
    max_features: int = 96,
    keep: float = 0.8,
    examples: Positions | None = None,
) -> Graph:
    """Trace a move's logit through transcoders' features, down to the squares of the board.

    Args:
        model: A chess model with attention.
        transcoders: One for each MLP, on each token or square. An MLP without one is frozen, and
            edges pass through it.
        positions: One position, or many, over which the graph is then averaged.
        moves: One move for all positions, or one for each.
        against: The move whose logit is taken from it. By default that is the mean logit of the
            other legal moves.
        roles: The groups of squares that nodes stand for: concepts of a square, as `label_concepts`
            takes them, or roles as in `patch`, such as `{"king": Each(squares)}`. A square takes
            the first that holds, or `"elsewhere"`. By default one position keeps its own squares,
            and several have `"from"`, `"to"`, the same two for `against`, and `"threatened"`.
        max_features: The most features whose incoming edges are found.
        keep: The share of the influence that the kept nodes hold. It is circuit-tracer's
            `node_threshold`. A tenth as much is cut from the edges, so 0.8 keeps 0.98 of theirs.
        examples: Positions in which to find each feature's top boards, for the graph's page.

    Returns:
        The graph.

    >>> board = ml.Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> graph, out = trace(model, [], board, "e4c3", against="e1e2"), model(board)
    >>> difference = (out.prob("e4c3") / out.prob("e1e2")).log().item()
    >>> bool(abs(graph.nodes.activation["logit"] - difference) < 1e-4)
    True
    """
    if not 0 < keep <= 1 or max_features < 0:
        raise ValueError("keep is a share above 0 and at most 1, and max_features is 0 or more.")
    model = require_chess(model, "trace")
    settings: dict[str, Any] = {"transcoders": listed(transcoders), "positions": positions}
    settings |= {"moves": moves, "against": against, "roles": roles}
    settings |= {"max_features": max_features, "keep": keep}
    call, batch = exact_call(model), model.to_tokens(positions)
    splices, metric = mlp_splices(call, transcoders), logit_difference([batch], moves, against)
    roles = USUAL if roles is None and len(batch) > 1 else roles
    if roles is None:
        places = Places.of_squares(batch, bool(batch.positions.white_to_move[0]))
    else:
        places = Places.of_roles(batch, roles, moves, against)
    nodes = Numbering(model.board_point, rating_inputs(call), splices, places)
    chunks = _FrozenChunks(_sized(call, batch, nodes, max_features), batch, nodes, places, metric)

    found = _traced_edges(chunks, max_features)
    pairs = found.pruned(keep_nodes=keep, keep_edges=1 - (1 - keep) / 10)
    if not len(pairs):
        raise ValueError("Nothing on the board reaches this logit difference. Compare two moves.")
    measured, traced = _measured(chunks, pairs), found.among(~found.is_untraced)

    node_table = tables.node_table(call, nodes, traced, measured)
    node_table["examples"] = tables.top_boards(model, nodes, node_table, examples)
    edge_table = tables.edge_table(call, batch, node_table.id, traced, measured)
    about = about_call("trace", model, settings)
    about |= tables.about_positions(batch.positions, moves, against, roles)
    about |= {"places": places.names}
    return Graph(node_table.set_index("id"), edge_table, found.scores(), about)


class _FrozenChunks:
    """Step 1: the positions in the frozen network, a chunk at a time, as often as they are needed.
    Each chunk holds a whole autograd graph, so it is frozen anew unless it is the only one."""

    def __init__(
        self, call: Call, batch: ChessBatch, nodes: Numbering, places: Places, metric: Metric
    ) -> None:
        self.nodes, self.n_positions = nodes, len(batch)
        self._call, self._batch, self._places, self._metric = call, batch, places, metric
        is_one_chunk = len(batch) <= call.chunk_size(batch.n_tokens)
        self._kept = list(self._frozen()) if is_one_chunk else []

    def __iter__(self) -> Iterator[FrozenRun]:
        return iter(self._kept or self._frozen())

    def _frozen(self) -> Iterator[FrozenRun]:
        for call, rows in self._call.chunks(self._batch):
            runs = Runs(call, self._batch[rows], rows, self.n_positions)
            yield FrozenRun(runs, self.nodes, self._places, self._metric)


def _sized(call: Call, batch: ChessBatch, nodes: Numbering, max_features: int) -> Call:
    """The call, with chunks small enough for what tracing keeps of each position."""
    features = sum(splice.n_features(batch.n_tokens) for splice in nodes.splices.values())
    edges = 2 * TARGETS_PER_PASS * len(nodes)
    heads = sum(np.prod(z.shape(batch.n_tokens)).item() for z in head_outputs(call))
    gradients_at_heads = heads * (1 + min(max_features, features))
    return call.holding(_PASSES_HELD, features + max(edges, gradients_at_heads))


def _traced_edges(chunks: _FrozenChunks, max_features: int) -> Edges:
    """Steps 2 and 3: the mean edges into the logit, and into the most influential features."""
    nodes = chunks.nodes
    found, targets = Edges({}, nodes.kinds), np.array([LOGIT])
    with progress_bar("Tracing", max_features + 1, "node") as bar:
        while len(targets):
            total = torch.zeros(len(targets), len(nodes))
            for run in chunks:
                if not found.into:
                    run.require_affine()
                batches = nodes.batches(targets, TARGETS_PER_PASS)
                total += torch.cat([edges_into(run, some).sum(1) for some in batches]).cpu()
                del run  # So that two chunks are never in memory at once.
            means = dict(zip(targets.tolist(), (total / chunks.n_positions).numpy(), strict=True))
            found = Edges(found.into | means, found.kinds)
            bar.update(len(targets))

            n_next = min(TARGETS_PER_PASS, max_features + 1 - len(found.into))
            influence = found.influence * found.is_untraced
            best = (-influence).argsort(kind="stable")[:n_next]
            targets = np.sort(best[influence[best] > 0])
    return found


def _measured(chunks: _FrozenChunks, pairs: Pairs) -> tables.Measurements:
    """Step 5."""
    sources, source_of_edge = np.unique(pairs[:, 0], return_inverse=True)
    targets, target_of_edge = np.unique(pairs[:, 1], return_inverse=True)
    weights, logits, by_head, activations = [], [], torch.zeros(()), torch.zeros(())
    for run in chunks:
        batches = chunks.nodes.batches(targets, TARGETS_PER_PASS)
        edges = torch.cat([edges_into(run, some)[..., sources] for some in batches])
        weights.append(edges[target_of_edge, :, source_of_edge].T.cpu())
        through_heads = edges_by_head(run, sources, targets)
        by_head = by_head + through_heads[source_of_edge, target_of_edge].cpu()
        activations = activations + run.node_activations().sum(0).cpu()
        logits.append(run.logit.detach().cpu())
        del run
    return tables.Measurements(
        pairs=pairs,
        weights=torch.cat(weights).numpy(),
        by_head=(by_head / chunks.n_positions).numpy(),
        activations=(activations / chunks.n_positions).numpy(),
        logit=float(torch.cat(logits).numpy().mean()),
    )
