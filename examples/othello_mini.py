"""The recipe for Othello's `mini`. Run again, it resumes from its last checkpoint.

    python -m examples.othello_mini --out runs/othello --compile
    cp runs/othello/model.safetensors adapters/othello/mini.safetensors

`--skewed` leaves out the games that open with c4, and `--games FILE` trains on people's games.
"""

import argparse

from maialens_adapters.othello import Games, training
from maialens_adapters.othello.config import MINI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--skewed", action="store_true")
    source.add_argument("--games", metavar="FILE")
    parser.add_argument("--steps", type=int, default=12000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device")
    parser.add_argument("--compile", action="store_true", help="faster, but needs a C++ compiler")
    args = parser.parse_args()

    openings = training.SKEWED_OPENINGS if args.skewed else training.ALL_OPENINGS
    games = Games.from_file(args.games) if args.games else openings
    schedule = training.schedule_of(args.steps, args.batch_size)
    training.train(args.out, MINI, schedule, games, device=args.device, compile=args.compile)


if __name__ == "__main__":
    main()
