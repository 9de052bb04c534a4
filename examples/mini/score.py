"""How well a model predicts people's moves, and whether its ratings and its layers do anything.

python -m examples.mini.score GAMES.pgn.zst [--model mini] [--ends 1000 2000] [--puzzles FILE]
"""

import argparse

import numpy as np
import torch

import maialens as ml
from maialens import Positions, Result

N_ABLATED = 2000


def score(
    model: ml.ChessModel, positions: Positions, ends: tuple[int, int] = (1000, 2000)
) -> dict[str, Result]:
    """An end's own players are those at its rating level, or beyond."""
    matches, differ, gain = [], [], []
    for part in positions.batches(4096):
        played = torch.from_numpy(part.played).to(model.device)
        own = model(part)
        weak, strong = (model(part, elo=elo) for elo in ends)
        matches.append(own.top_index == played)
        differ.append(weak.top_index != strong.top_index)
        gain.append((strong.log_probs - weak.log_probs).gather(1, played[:, None])[:, 0])
    strong_gain, (low, high) = torch.cat(gain).cpu().numpy(), ends
    low_level, high_level = positions[:2].with_elo(list(ends)).level
    figures = {
        "moves matched": torch.cat(matches),
        f"top moves at {low} and {high} differ": torch.cat(differ),
        f"for its own players, {low}'s gain over {high} in nats": np.where(
            positions.level <= low_level, -strong_gain, np.nan
        ),
        f"for its own players, {high}'s gain over {low} in nats": np.where(
            positions.level >= high_level, strong_gain, np.nan
        ),
    }
    return {name: Result.of(name, values, positions.game) for name, values in figures.items()}


def cost_of_layers(model: ml.ChessModel, positions: Positions) -> Result:
    """The KL divergence from mean-ablating each attention layer, and each MLP."""
    some = positions[:: max(1, len(positions) // N_ABLATED)]
    kinds = ("attn_out", "mlp_out")
    return Result.stack("kind", {k: ml.ablate(model, some, k, (), ml.metrics.kl()) for k in kinds})


def puzzles_solved(model: ml.ChessModel, puzzles: Positions) -> Result:
    """Whether the first move is right, at two ratings."""
    solved = ml.metrics.best_move_rate(puzzles.best_moves)
    return ml.sweep(model, puzzles, list, {}, solved, elos=[1000, 2100]).without_baseline()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games")
    parser.add_argument("--model", default="mini")
    parser.add_argument("--ends", type=int, nargs=2, default=(1000, 2000), help="two ratings")
    parser.add_argument("--puzzles", help="Lichess's puzzles, of which the first 10,000 are tried")
    args = parser.parse_args()
    model, positions = ml.load_model(args.model), Positions.from_file(args.games)
    for name, result in score(model, positions, args.ends).items():
        mean, low, high, n = result.summary().iloc[0]
        print(f"{name}: {mean:.4f} ({low:.4f} to {high:.4f}; {n:,.0f} positions)")
    print(cost_of_layers(model, positions).summary())
    if args.puzzles:
        solved = puzzles_solved(
            model, Positions.from_file(args.puzzles, elo=1500, max_positions=10_000)
        )
        print(solved.summary(), (solved.sel(elo=2100) - solved.sel(elo=1000)).summary(), sep="\n")


if __name__ == "__main__":
    main()
