"""How few edges restore answering a threat, and recapturing? Are the edges' scores right?

    python -m examples.edge_circuits GAMES.pgn.zst [MODEL] [--steps 4]

Edges are scored on one half of the games, and patched on the other.
"""

import argparse

import chess
import numpy as np

import maialens as ml

N_PAIRS, N_PAIRS_FOR_EVERY_EDGE = 128, 8
SIZES = [0, 1, 2, 5, 10, 15, 20, 30, 40, 50, 60, 70, 80, 100, 125, 150, 200, 300]

parser = argparse.ArgumentParser()
parser.add_argument("games")
parser.add_argument("model", nargs="?", default="maia3-mini")
parser.add_argument("--steps", type=int, default=3, help="as in find_circuit")
args = parser.parse_args()

model = ml.load_model(args.model)
positions = ml.Positions.from_file(args.games, max_positions=40_000).with_elo(1900)
positions = positions[~positions.in_opening]
Pairs = tuple[ml.Positions, ml.Positions, list[str]]


def threats(positions: ml.Positions) -> Pairs:
    """The move takes a threatened piece to an empty square. The corrupt board has no attacker."""
    names = ["threatened_mine", "move_from", "empty", "move_to"]
    threatened, leaves, empty, lands = ml.label_concepts(positions, names).transpose(2, 0, 1)
    flees = (threatened & leaves).any(1) & (empty & lands).any(1)
    flights = positions[flees & ~ml.label_concepts(positions, "in_check")[:, 0]]

    def only_attacker(board: chess.Board, move: str) -> str | None:
        attackers = board.attackers(not board.turn, chess.parse_square(move[:2]))
        return chess.square_name(attackers.pop()) if len(attackers) == 1 else None

    squares = list(map(only_attacker, flights.boards, flights.moves))
    safe = ml.remove_piece(flights, squares, keep=flights.moves, skip=True)
    return safe.original, safe, safe.moves


def recaptures(positions: ml.Positions) -> Pairs:
    """The move takes a piece that has just captured. The corrupt game has the same board, but the
    piece came to an empty square."""
    moves, following = positions.moves, positions[1:]
    same_square = [a[2:4] == b[2:4] for a, b in zip(moves, following.moves, strict=False)]
    rows = np.flatnonzero(same_square & (following.ply == positions.ply[:-1] + 1))
    before, victims = positions[rows], [moves[row][2:4] for row in rows]
    quiet = ml.remove_piece(before, victims, keep=before.moves, skip=True)
    replies = [reply for row, reply in enumerate(following[rows].moves) if row not in quiet.skipped]
    return quiet.original.push(), quiet.push(), replies


def chosen(pairs: Pairs, n: int = N_PAIRS) -> tuple[ml.Positions, ml.Positions, ml.metrics.Metric]:
    """Some of the pairs in which the model itself makes the move, and its log-odds."""
    clean, corrupt, moves = pairs[0], pairs[1], np.array(pairs[2])
    has_rival = (clean.legal_mask() & corrupt.legal_mask()).sum(1) > 1
    rows = np.flatnonzero(has_rival & (model(clean).top_move == moves))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:n])
    return clean[rows], corrupt[rows], ml.metrics.log_odds(moves[rows].tolist())


for behaviour in (threats, recaptures):
    finding, held_out = map(behaviour, positions.split(0.5, 0.5))
    graph = ml.find_circuit(model, *chosen(finding), steps=args.steps)
    graph.save_html(f"{behaviour.__name__}.html")
    print(f"\n{behaviour.__name__}: {graph}", graph.edges.head(5).round(2), sep="\n")

    sizes = [size for size in SIZES if size < len(graph.edges)] + [len(graph.edges)]
    curve = graph.faithfulness(model, *chosen(held_out), sizes=sizes, n_random=2)
    shares, fewest = curve.normalized(), curve.fewest_edges(0.8)
    shares.plot(f"{behaviour.__name__}.png")
    print(f"On held-out games, {fewest} edges restore 80% of the gap:")
    print(shares.sel(edges=fewest).summary().round(2))

    # Patching every edge alone takes two runs for each, so this has few positions.
    few = chosen(held_out, N_PAIRS_FOR_EVERY_EDGE)
    own = ml.find_circuit(model, *few, steps=args.steps)
    # The ratings are the same in both runs, so their edges carry nothing.
    checked = own.verify(model, *few, k=int((own.edges.weight != 0).sum()))
    plain = ml.find_circuit(model, *few, steps=None).edges.set_index(checked.index.names).weight
    table = checked.assign(plain=plain)[["patched", "estimate", "plain"]]
    print(f"Correlations with the real effects of {len(table)} edges:")
    print(table.corr().patched[1:].round(3), table.corr("spearman").patched[1:].round(3), sep="\n")
