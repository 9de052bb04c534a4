"""The whole paper, from a model and some games to a report."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from maialens import Cluster
from maialens.paper import study as studies
from maialens.paper.estimate import expected_time
from maialens.paper.experiments import EXPERIMENTS, needs_cases
from maialens.paper.settings import Settings
from maialens.paper.study import Study
from maialens.reports import Numbers, PathLike, RunFolder

_TEMPLATE = Path(__file__).parent / "templates" / "paper.html.jinja"


def reproduce(
    out: PathLike,
    model: PathLike = "mini",
    games: str | Path | Sequence[PathLike] = (),
    evals: PathLike | None = None,
    *,
    only: Collection[str] | None = None,
    redo: Collection[str] | bool = False,
    settings: Settings | None = None,
    maia1: PathLike | None = None,
    device: str | None = None,
    cluster: Cluster | None = None,
    **read_options: object,
) -> Numbers:
    """Run the paper's experiments, and write `report.html`, `results.json` and the SAEs.

    The headline is printed as soon as it is computed, and the report is written after each
    experiment. Called again, it runs only what is missing.

    Args:
        out: The folder to write to.
        model: A name or a path for `load_model`. It must be a chess model that takes ratings.
        games: Files for `Positions.stream`, which are read side by side. By default, the games
            that ship with maialens.
        evals: A file of best moves, in the format of Lichess's evaluations database. Without it,
            Stockfish is asked.
        only: The experiments to run, from `maialens.paper.experiments.EXPERIMENTS`. By default
            all, or those that `redo` names.
        redo: Experiments to run again although they have finished, or `True` for all. The SAEs,
            activations and search that they share are made again too, if other code made them.
            What is replaced moves to `earlier/` in the folder.
        settings: The sizes, the seed and the steering protocol. `Settings.full()` is the paper's.
        maia1: A folder with the nine released Maia-1 files, to compare with. Without it, the cache
            is used if it has all nine.
        device: Where to run. By default CUDA if there is one, else the CPU.
        cluster: A cluster from `ray_cluster`, which collects activations and trains the SAEs.
        **read_options: Options for `Positions.stream`, such as `elo`.

    Returns:
        The content of `results.json`: each experiment's numbers under its name, and under
        `made_by` the code that made each.
    """
    study = Study(
        out,
        model,
        games,
        evals,
        settings=settings,
        maia1=maia1,
        device=device,
        cluster=cluster,
        **read_options,
    )

    def before(names: list[str]) -> None:
        if study.settings.strict:
            print(expected_time(study, names), file=sys.stderr, flush=True)
        if needs_cases(study, names):
            study.search_first()

    about = {"data": study.sources.names()}
    return _folder(study).complete(
        study, _TEMPLATE, about, only=only, redo=redo, lacking=_lacking(study), before=before
    )


def estimate(
    *arguments: Any,
    only: Collection[str] | None = None,
    redo: Collection[str] | bool = False,
    **options: Any,
) -> str:
    """Say how long `reproduce` would take on this machine. Nothing is written.

    Args:
        *arguments: The positional arguments of `reproduce`.
        only: The experiments to run, as for `reproduce`.
        redo: The experiments to run again, as for `reproduce`.
        **options: The other keyword arguments of `reproduce`.

    Returns:
        A sentence or two for the user.
    """
    study = Study(*arguments, **options)
    folder = _folder(study)
    names = folder.to_run(only, redo, _lacking(study))
    return expected_time(study, names, afresh=folder.remakes_shared(names, redo))


def _folder(study: Study) -> RunFolder:
    return RunFolder(
        study.folder,
        study.made_by,
        EXPERIMENTS,
        shared=studies.OUTPUTS,
        sharing=EXPERIMENTS.keys() - studies.SELF_CONTAINED,
        writing=["grid"],
        made_with=(study, study.model),
    )


def _lacking(study: Study) -> dict[str, str]:
    needs = "The experiment maia1 needs the nine networks' folder: --maia1."
    return {} if study.maia1 else {"maia1": needs}
