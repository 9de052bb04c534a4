"""The `maialens` command: arguments in, one library call each."""

import argparse
import atexit
import gc
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any

from maialens.data import SAES
from maialens.plumbing.cluster import Cluster, ray_cluster
from maialens.plumbing.downloads import DownloadError
from maialens.plumbing.files import printable

# Written out, since importing the experiments takes seconds.
EXPERIMENT_NAMES = {
    "paper": (
        *("boosting", "controls", "suppression", "side_effects"),
        *("training", "concepts", "squares", "levels", "maia1", "grid"),
    ),
    "playing-dumb": ("heads", "probes", "steering", "matches"),
    "maia1": ("boosting", "knowledge", "features", "ladder"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command on `argv`, by default the process's arguments. Returns the exit status."""
    argv = sys.argv[1:] if argv is None else list(argv)
    # A study that an adapter brings has a command line of its own.
    for study in entry_points(group="maialens.studies"):
        if argv[:2] == ["reproduce", study.name]:
            return study.load()(argv[2:])
    args = _parser().parse_args(argv)
    return run_command(args.run, args)


def run_command(command: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> int:
    """Call `command(args)` for an exit status. An error that the user can mend is one message."""
    # Or Python would spend over a second on its way out, looking for cycles in torch's modules.
    atexit.register(gc.freeze)
    try:
        command(args)
    except (ValueError, OSError, MemoryError, DownloadError) as error:
        print(printable(f"maialens: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmaialens: interrupted. The same command takes it up again.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="maialens", description="Interpretability for Maia-2.")
    parser.add_argument("--version", action="version", version=version("maialens"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "run a paper's experiments with their controls, and write a report"
    reproduce = commands.add_parser("reproduce", help=about, description=about)
    reproduce.set_defaults(run=_reproduce)
    add = reproduce.add_argument
    studies = [*EXPERIMENT_NAMES, *entry_points(group="maialens.studies").names]
    about = "name it first; by default the first paper. Those of adapters have their own --help"
    add("study", nargs="?", choices=studies, default="paper", help=about)
    add("--out", metavar="DIR", help="default: runs/reproduce, or runs/ and the study's name")
    add("--model", help="a Maia-2 or Maia-3: a name, a file or a folder; default: mini")
    add("--maia1", metavar="DIR", help="the nine Maia-1 files; the study maia1 can download them")
    about = "best moves in Lichess's format; the bundled games come with theirs"
    add("--evals", metavar="FILE", help=about)
    about = "of Stockfish, which is asked for --games without --evals; default: %(default)s"
    add("--depth", type=int, default=8, help=about)
    add("--seed", type=int, default=0, help="for the split, the SAEs and the random features")
    add("--full", action="store_true", help="the paper's sizes and Maia-2's filter; needs --games")
    names = "; ".join(f"for {study}: {' '.join(own)}" for study, own in EXPERIMENT_NAMES.items())
    add("--only", nargs="+", metavar="NAME", help=f"some of the experiments, {names}")
    add_redo_option(reproduce)
    add = reproduce.add_argument_group("for the first paper alone").add_argument
    protocols = ("default", "squares", "paper", "authors")
    add("--protocol", choices=protocols, help="of steering; squares for a Maia-3 unless given")
    add("--estimate", action="store_true", help="say how long it would take, and stop")
    _add_run_options(reproduce)
    _add_ray_option(reproduce)

    about = "stream games into a store of activations, for training SAEs"
    collect = commands.add_parser("collect", help=about, description=about)
    collect.set_defaults(run=_collect)
    add = collect.add_argument
    add("--out", required=True, metavar="DIR")
    add("--model", default="mini", help="a name, a file or a folder")
    add("--hooks", nargs="+", metavar="NAME", help="default: the last residual stream")
    add("--per-token", action="store_true", help="keep each token or square, not their mean")
    add("--fp16", action="store_true", help="store them at half the size")
    add("--positions", type=int, help="at most; by default all")
    _add_run_options(collect)
    _add_ray_option(collect)

    about = "write a browser for an SAE's features, as static HTML"
    features = commands.add_parser("features", help=about, description=about)
    features.set_defaults(run=_features)
    add = features.add_argument
    add("--out", default="runs/features", metavar="DIR", help="default: %(default)s")
    add("--sae", metavar="DIR", help="default: the one that ships with the model")
    add("--hook", metavar="NAME", help="browse the neurons or channels there, instead of an SAE")
    add("--model", default="mini", help="the SAE's model: a name, a file or a folder")
    add("--positions", type=int, default=16_000, help="how many to read; default: %(default)s")
    _add_run_options(features)

    about = "open a live board in a browser, on which to move pieces, slide ratings and steer"
    explore = commands.add_parser("explore", help=about, description=about)
    explore.set_defaults(run=_explore)
    add = explore.add_argument
    add("--model", nargs="+", default=["mini"], help="a name, a file or a folder; or two of them")
    add(
        "--sae",
        nargs="+",
        metavar="DIR",
        help="one for each model; default: any that ships with it",
    )
    add("--positions", type=int, help="how many to search for features' top boards; default: 16000")
    add("--transcoders", nargs="+", metavar="DIR", help="for a move's graph; default: likewise")
    add("--port", type=int, default=0, help="by default any that is free")
    add("--no-browser", action="store_true", help="only print the link")
    _add_run_options(explore)

    about = "check in under a minute that a model gives the right numbers on this machine"
    verify = commands.add_parser("verify", help=about, description=about)
    verify.set_defaults(run=_verify)
    verify.add_argument("--model", default="mini", help="a name, a file or a folder")
    verify.add_argument("--device", help="cpu, cuda or mps; by default CUDA if there is one")

    about = "count the positions that files give, and say what was skipped and why"
    read = commands.add_parser("read", help=about, description=about)
    read.set_defaults(run=_read)
    read.add_argument("files", nargs="+", metavar="FILE")
    read.add_argument("--list", action="store_true", help="print the positions as CSV")
    _add_read_options(read)
    return parser


def add_redo_option(parser: argparse.ArgumentParser) -> None:
    """Add `--redo [NAME ...]` to a study's parser. Without names its value is `True`."""
    about = "run these experiments again, or all; what they replace moves to earlier/"
    parser.add_argument(
        "--redo", nargs="*", action=_NamesOrAll, default=False, metavar="NAME", help=about
    )


class _NamesOrAll(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values or True)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--games", nargs="+", default=(), metavar="FILE", help="default: the bundled games")
    add("--device", help="cpu, cuda or mps; by default CUDA if there is one")
    _add_read_options(parser)


def _add_ray_option(parser: argparse.ArgumentParser) -> None:
    about = "collect and train on Ray: 'local', 'auto' or a cluster's address"
    parser.add_argument("--ray", metavar="ADDRESS", help=about)


def _cluster(args: argparse.Namespace) -> AbstractContextManager[Cluster | None]:
    return ray_cluster(args.ray) if args.ray else nullcontext()


def _add_read_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading games and positions").add_argument
    add("--elo", type=int, help="the rating of players for whom the files have none")
    add("--filter", choices=("default", "maia2", "none"), default="default")
    add("--speed", choices=("bullet", "blitz", "rapid", "classical"))
    add("--balance", action="store_true", help="even out the pairs of rating levels")
    add(
        "--format",
        choices=("pgn", "fen", "csv", "parquet", "evals", "json"),
        help="default: by ending",
    )
    about = "which column of a table is which, as in active_elo=rating; move= for none"
    add("--columns", nargs="+", type=_role_and_column, metavar="ROLE=NAME", help=about)
    add("--allow-cut-off", action="store_true", help="read a download that was stopped early")


def _role_and_column(text: str) -> tuple[str, str | None]:
    role, is_paired, column = text.partition("=")
    if not is_paired:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form ROLE=NAME.")
    return role, column or None


def _read_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("elo", "speed", "balance", "format")}
    # Only where they are given, since a run's folder records these options.
    options |= {"columns": dict(args.columns)} if args.columns else {}
    options |= {"allow_cut_off": True} if args.allow_cut_off else {}
    return options | {"filter": None if args.filter == "none" else args.filter}


def _reproduce(args: argparse.Namespace) -> None:
    if args.study not in EXPERIMENT_NAMES:
        raise ValueError(f"Name the study before any option: maialens reproduce {args.study} ...")
    out = args.out or f"runs/{'reproduce' if args.study == 'paper' else args.study}"
    names = ("games", "evals", "only", "redo", "device")
    options = {"out": out} | {name: getattr(args, name) for name in names} | _read_options(args)
    if args.study == "maia1":
        _maia1(args, options)
    else:
        run = _first_paper if args.study == "paper" else _playing_dumb
        run(args, options | {"model": args.model or "mini"})
    if not args.estimate:
        print(printable(f"Report: {Path(out, 'report.html')}"))


def _maia1(args: argparse.Namespace, options: dict[str, Any]) -> None:
    for option in ("model", "full", "protocol", "estimate", "ray"):
        if getattr(args, option):
            raise ValueError(f"The study maia1 takes no --{option}.")
    from maialens.maia1_study.reproduce import reproduce
    from maialens.maia1_study.settings import Settings

    settings = Settings(seed=args.seed, engine_depth=args.depth)
    reproduce(maia1=args.maia1, settings=settings, **options)


def _playing_dumb(args: argparse.Namespace, options: dict[str, Any]) -> None:
    if args.protocol or args.estimate or args.maia1:
        raise ValueError("--protocol, --estimate and --maia1 are not for playing-dumb.")
    from maialens.playing_dumb.reproduce import reproduce
    from maialens.playing_dumb.settings import Settings

    settings = (Settings.full if args.full else Settings)(seed=args.seed, engine_depth=args.depth)
    with _cluster(args) as cluster:
        reproduce(settings=settings, cluster=cluster, **options)


def _first_paper(args: argparse.Namespace, options: dict[str, Any]) -> None:
    from maialens.paper.reproduce import estimate, reproduce
    from maialens.paper.settings import Settings

    settings = (Settings.full if args.full else Settings)(
        seed=args.seed, engine_depth=args.depth, protocol=args.protocol
    )
    if args.estimate:
        print(estimate(settings=settings, maia1=args.maia1, **options))
        return
    with _cluster(args) as cluster:
        reproduce(settings=settings, maia1=args.maia1, cluster=cluster, **options)


def _collect(args: argparse.Namespace) -> None:
    import torch

    import maialens as ml

    model = ml.load_model(args.model, args.device)
    hooks, games = args.hooks or model.residual_streams[-1], args.games or ml.bundled_games()
    stream = ml.Positions.stream(
        games, max_positions=args.positions, interleave=True, progress=False, **_read_options(args)
    )
    dtype = torch.float16 if args.fp16 else torch.float32
    with _cluster(args) as cluster:
        stored = ml.collect(
            model,
            stream,
            hooks,
            pooled=not args.per_token,
            store=args.out,
            dtype=dtype,
            cluster=cluster,
        )
    print(*stored.values(), f"Open them with maialens.open_store({args.out!r}).", sep="\n")


def _features(args: argparse.Namespace) -> None:
    import maialens as ml
    from maialens.explorer.names import KeptNames

    model = ml.load_model(args.model, args.device)
    if args.sae and args.hook:
        raise ValueError("A browser shows an SAE or a hook point. Give --sae or --hook, not both.")
    if not (args.sae or args.hook or model.name in SAES):
        raise ValueError(f"No SAE ships with {model.name}. Name the folder of one with --sae.")
    sae = args.hook or ml.load_sae(args.sae or model.name, args.device)
    if not args.hook:
        KeptNames(sae)  # This gives the SAE the names that were typed in the explorer.
    games, options = args.games or ml.bundled_games(), _read_options(args)
    positions = ml.Positions.from_file(games, max_positions=args.positions, **options)
    named = ", ".join(printable(Path(path).name) for path in args.games) or "the bundled games"
    page = ml.feature_catalogue(model, sae, positions).save_html(args.out, games=named)
    print(printable(f"Open {page}"))


def _explore(args: argparse.Namespace) -> None:
    import maialens as ml
    from maialens.explorer.reading import N_POSITIONS, UNRATED
    from maialens.explorer.server import Server
    from maialens.explorer.session import Session
    from maialens.explorer.view import SUFFIXES

    models = [ml.load_model(name, args.device) for name in args.model]
    saes, transcoders = (
        names and [ml.load_sae(name, args.device) for name in names]
        for names in (args.sae, args.transcoders)
    )
    loading = [
        f"{what}{suffix} = ml.load_{what}({name!r})"
        for what, names in (("model", args.model), ("sae", args.sae or ()))
        for suffix, name in zip(SUFFIXES, names, strict=False)
    ]
    command = ["maialens", "explore"]
    for option in ("model", "sae", "transcoders"):
        command += [f"--{option}", *names] if (names := getattr(args, option)) else []
    options = _read_options(args)
    # A game without ratings is shown too. Maia-2's filter is defined to leave it out.
    options["elo"] = args.elo or (None if args.filter == "maia2" else UNRATED)
    read = partial(ml.Positions.from_file, args.games, **options, progress=False)
    session = Session(
        models,
        saes,
        # Games are shown whole. The filter is for the positions that describe the features.
        read(filter=None, max_positions=N_POSITIONS) if args.games else None,
        transcoders,
        loading=loading,
        command=shlex.join(command),
        search=lambda n: read(max_positions=n),
        n_searched=args.positions,
    )
    server = Server(session, args.port)
    print(f"The explorer is at {server.url}\nPress Ctrl-C to stop it.", flush=True)
    with suppress(KeyboardInterrupt):
        server.run(open_browser=not args.no_browser)
    if any(network.is_summarising for network in session.networks):
        # A usual exit would abort the thread that is inside torch. It writes no files.
        os._exit(0)


def _verify(args: argparse.Namespace) -> None:
    import maialens as ml

    print(verdict := ml.verify(ml.load_model(args.model, args.device)))
    if not verdict.passed:
        raise ValueError("A check failed, so numbers from this set-up cannot be trusted.")


def _read(args: argparse.Namespace) -> None:
    from maialens import Positions

    for index, chunk in enumerate(Positions.stream(args.files, **_read_options(args))):
        if args.list:
            try:
                chunk.to_frame().to_csv(sys.stdout, header=index == 0, index=False)
            except BrokenPipeError:
                return  # Whatever read the output, such as `head`, has had enough.
    print(chunk.report, file=sys.stderr if args.list else sys.stdout)
