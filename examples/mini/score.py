"""How well a model predicts people's moves, and whether its levels mean what they say.

python -m examples.mini.score GAMES.pgn.zst [--model mini]
"""

import argparse

import numpy as np
import torch

from maialens import LEVEL_ELOS, HookedMaia, Positions, Result


def score(model: HookedMaia, positions: Positions) -> dict[str, Result]:
    matches, differ, gain = [], [], []
    for part in positions.batches(4096):
        played = torch.from_numpy(part.played).to(model.device)
        own = model(part)
        weak, strong = (model(part, elo=LEVEL_ELOS[end]) for end in (0, 10))
        matches.append(own.top_index == played)
        differ.append(weak.top_index != strong.top_index)
        gain.append((strong.log_probs - weak.log_probs).gather(1, played[:, None])[:, 0])
    strong_gain = torch.cat(gain).cpu().numpy()
    figures = {
        "moves matched": torch.cat(matches),
        "levels 0 and 10 differ": torch.cat(differ),
        "below 1100: level 0's gain over level 10, nats": np.where(
            positions.level == 0, -strong_gain, np.nan
        ),
        "from 2000: level 10's gain over level 0, nats": np.where(
            positions.level == 10, strong_gain, np.nan
        ),
    }
    return {name: Result.of(name, values, positions.game) for name, values in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games")
    parser.add_argument("--model", default="mini")
    args = parser.parse_args()
    for name, result in score(
        HookedMaia.from_pretrained(args.model), Positions.from_file(args.games)
    ).items():
        mean, low, high, n = result.summary().iloc[0]
        print(f"{name}: {mean:.4f} ({low:.4f} to {high:.4f}; {n:,.0f} positions)")


if __name__ == "__main__":
    main()
