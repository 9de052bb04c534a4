"""The `maialens` command: arguments in, one library call each."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from maialens.downloads import DownloadError


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, MemoryError, DownloadError) as error:
        print(f"maialens: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmaialens: interrupted. The same command takes it up again.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="maialens", description="Interpretability for Maia-2.")
    parser.add_argument("--version", action="version", version=version("maialens"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "run the paper's steering experiment, and write a report"
    reproduce = commands.add_parser("reproduce", help=about, description=about)
    reproduce.set_defaults(run=_reproduce)
    option = reproduce.add_argument
    option(
        "--out",
        type=Path,
        default=Path("runs/reproduce"),
        metavar="DIR",
        help="default: %(default)s",
    )
    option("--model", default="mini", help="mini (the default), rapid, blitz, a file or a folder")
    option(
        "--games",
        type=Path,
        nargs="+",
        default=(),
        metavar="FILE",
        help="PGN or position files; by default, the bundled games",
    )
    option(
        "--evals",
        type=Path,
        metavar="FILE",
        help="best moves, as in Lichess's evaluations database; else Stockfish is asked",
    )
    option("--elo", type=int, help="the rating of players for whom the files have none")
    option("--seed", type=int, default=0, help="for the split, the SAEs and the random features")
    option("--device", help="cpu, cuda or mps; by default CUDA if there is one")

    about = "count the positions that files give, and say what was skipped and why"
    read = commands.add_parser("read", help=about, description=about)
    read.set_defaults(run=_read)
    option = read.add_argument
    option("files", type=Path, nargs="+", metavar="FILE")
    option("--filter", choices=("default", "maia2", "none"), default="default")
    option("--speed", choices=("bullet", "blitz", "rapid", "classical"))
    option("--balance", action="store_true", help="even out the pairs of rating levels")
    option("--elo", type=int, help="the rating of players for whom the files have none")
    option("--list", action="store_true", help="print each position: FEN, move and both ratings")
    return parser


def _reproduce(args: argparse.Namespace) -> None:
    from maialens.paper.reproduce import reproduce
    from maialens.paper.settings import Settings

    options = {"elo": args.elo, "device": args.device, "settings": Settings(seed=args.seed)}
    results = reproduce(args.out, args.model, args.games, args.evals, **options)
    steering = results["steering"]
    print(f"{results['model']['name']}, {steering['n_positions']} held-out positions:")
    for label, effect in (
        ("the square's feature", steering["feature"]),
        ("random features", steering["random"]),
    ):
        print(
            f"  {label:21} fixes {effect['fixed']:.0%} of wrong moves, keeps {effect['kept']:.0%} "
            f"of right ones, transition {effect['shift']:+.2f} levels earlier"
        )
    print(f"Report: {args.out / 'report.html'}")


def _read(args: argparse.Namespace) -> None:
    from maialens import Positions

    options = {"speed": args.speed, "balance": args.balance, "elo": args.elo}
    for chunk in Positions.stream(
        args.files, filter=None if args.filter == "none" else args.filter, **options
    ):
        for row in (
            zip(chunk.fens, chunk.moves, chunk.elo, chunk.opponent_elo, strict=True)
            if args.list
            else ()
        ):
            print(*("" if cell is None else cell for cell in row), sep=",")
    print(chunk.report, file=sys.stderr if args.list else sys.stdout)
