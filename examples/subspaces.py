"""How many dimensions carry "a capture has just happened here", and how many carry the rating?

python examples/subspaces.py capture maia3-mini
python examples/subspaces.py rating mini --ranks 1 4 16 64 --figure rating.png
"""

import argparse

import maialens as ml


def capture(model: ml.ChessModel, games: ml.Positions, hook: str, **options) -> ml.Result:
    """Give a board that has lost its history the square on which a capture has just happened."""
    games = games[games.ply > 0]
    games = games[ml.label_concepts(games, "has_just_captured")[:, 0]]
    recaptures = [
        [move for move in board.legal_moves if move.to_square == board.peek().to_square]
        for board in games.boards
    ]
    rows = [row for row, moves in enumerate(recaptures) if moves][:1000]
    clean, metric = games[rows], ml.metrics.log_odds([recaptures[row] for row in rows])
    return ml.find_subspace(
        model, clean, clean.without_history(), hook, metric=metric, square="last_move_to", **options
    ).report


def rating(model: ml.ChessModel, games: ml.Positions, hook: str, **options) -> ml.Result:
    """Give the run at 1000 a subspace of the run at 2000, and ask for the whole policy of 2000."""
    boards = games[:: len(games) // 1000 + 1]
    strong, weak = boards.with_elo(2000), boards.with_elo(1000)
    return ml.find_subspace(model, strong, weak, hook, metric=ml.metrics.kl(), **options).report


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("question", choices=["capture", "rating"])
parser.add_argument("model", help="a name or a path, as for load_model")
parser.add_argument("--games", default=ml.bundled_games())
parser.add_argument("--hook", nargs="+", help="hook points; by default the end of every block")
parser.add_argument("--ranks", nargs="+", type=int, default=[1])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--figure", help="a file to draw the found subspaces' shares in")
args = parser.parse_args()

model = ml.load_model(args.model)
games = ml.Positions.from_file(args.games, max_positions=30_000)
hook = args.hook or ("resid_post" if model.cfg.n_layers else "cnn")
study = capture if args.question == "capture" else rating
report = study(model, games, hook, rank=args.ranks, steps=args.steps)
print(report.summary().round(3).to_string())
if args.figure:
    report.sel(subspace="found").plot(args.figure)
