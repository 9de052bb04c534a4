"""The whole paper, from a model and some games to a report."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from maialens.files import PathLike
from maialens.folders import RECORD, check_folder, claim_folder
from maialens.paper import study as studies
from maialens.paper.estimate import expected_time
from maialens.paper.experiments import EXPERIMENTS, STEERING
from maialens.paper.study import SEARCH_RECORD, Study, TooFewCasesError
from maialens.reports import running

_OUTPUTS = (*running.OUTPUTS, *studies.OUTPUTS)
_TEMPLATE = Path(__file__).parent / "templates" / "paper.html.jinja"


def reproduce(
    out: PathLike,
    model: PathLike = "mini",
    games: str | Path | Sequence[PathLike] = (),
    evals: PathLike | None = None,
    *,
    only: Collection[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write `report.html`, `results.json` and `saes/` to a folder, and return the results.

    Called again, it runs only what is missing. The report has all that has finished there.

    Args:
        model: Anything that `HookedMaia.from_pretrained` takes.
        games: Files for `Positions.stream`, which are read side by side. By default, the bundled.
        evals: Best moves in the format of Lichess's evaluations database. Otherwise Stockfish
            is asked.
        only: Names from `maialens.paper.experiments.EXPERIMENTS`.
        options: `settings`, a `Settings`; `maia1`, a folder with the nine Maia-1 files; `device`;
            `cluster`, from `ray_cluster`; and the options of `Positions.stream`, such as `elo`.
    """
    study = Study(out, model, games, evals, **options)
    names = _still_to_run(study, only)
    if study.settings.strict:
        print(expected_time(study, names), file=sys.stderr, flush=True)
    folder = claim_folder(out, study.made_by, _OUTPUTS)
    if set(names) & set(STEERING):
        _search_first(study)
    for name in names:
        running.run_experiment(folder, name, EXPERIMENTS[name], study)
    about = {"data": study.sources.names()}
    return running.write_report(folder, _TEMPLATE, EXPERIMENTS, study, about)


def estimate(*arguments: Any, only: Collection[str] | None = None, **options: Any) -> str:
    """How long `reproduce` would take with these arguments. It writes nothing."""
    study = Study(*arguments, **options)
    return expected_time(study, _still_to_run(study, only))


def _still_to_run(study: Study, only: Collection[str] | None) -> list[str]:
    check_folder(study.folder, study.made_by, _OUTPUTS)
    names = running.still_to_run(study.folder, EXPERIMENTS, only)
    if only and "maia1" in names and not study.maia1:
        raise FileNotFoundError("The experiment maia1 needs the nine networks' folder: --maia1.")
    return [name for name in names if name != "maia1" or study.maia1]


def _search_first(study: Study) -> None:
    """Games without enough cases are refused before any training, and leave the folder free."""
    try:
        _ = study.cases
    except ValueError as error:
        if isinstance(error, TooFewCasesError):
            (study.folder / SEARCH_RECORD).unlink()
        if not any((study.folder / name).exists() for name in _OUTPUTS):
            (study.folder / RECORD).unlink()
        raise
