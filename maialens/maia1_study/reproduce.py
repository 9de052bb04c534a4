"""The whole study, from the nine networks and some games to a report."""

from collections.abc import Collection, Sequence
from pathlib import Path

from maialens.maia1_study.experiments import EXPERIMENTS
from maialens.maia1_study.settings import Settings
from maialens.maia1_study.study import OUTPUTS, Study
from maialens.reports import Numbers, PathLike, RunFolder

_TEMPLATE = Path(__file__).parent / "templates" / "maia1.html.jinja"


def reproduce(
    out: PathLike,
    maia1: PathLike | None = None,
    games: str | Path | Sequence[PathLike] = (),
    evals: PathLike | None = None,
    *,
    only: Collection[str] | None = None,
    redo: Collection[str] | bool = False,
    settings: Settings | None = None,
    device: str | None = None,
    **read_options: object,
) -> Numbers:
    """Compare the nine Maia-1 networks, and write `report.html` and `results.json`.

    The report is written after each experiment. Called again, it runs only what is missing.

    Args:
        out: The folder to write to.
        maia1: A folder with the nine released files. By default they are downloaded, once.
        games: Files for `Positions.stream`. By default, the games that ship with maialens.
        evals: A file of best moves, in the format of Lichess's evaluations database. Without it,
            Stockfish is asked.
        only: The experiments to run: `"boosting"`, `"knowledge"`, `"features"` or `"ladder"`.
        redo: Experiments to run again although they have finished, or `True` for all.
        settings: The sizes and the seed.
        device: Where to run. By default CUDA if there is one, else the CPU.
        **read_options: Options for `Positions.stream`, such as `elo`.

    Returns:
        The content of `results.json`: each experiment's numbers under its name.
    """
    study = Study(out, maia1, games, evals, settings or Settings(), device, read_options)
    folder = RunFolder(
        study.folder,
        study.made_by,
        EXPERIMENTS,
        shared=OUTPUTS,
        sharing=EXPERIMENTS,
        writing=(),
        made_with=(study, study.weak),
    )

    def before(names: list[str]) -> None:
        if "boosting" in names:
            study.search_first()

    about = {"data": study.sources.names()}
    return folder.complete(study, _TEMPLATE, about, only=only, redo=redo, before=before)
