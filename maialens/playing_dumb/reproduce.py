"""The whole of "Playing Dumb", from a model and some games to a report."""

from collections.abc import Collection, Sequence
from pathlib import Path

from maialens import Cluster
from maialens.paper.common import SEARCH_RECORD
from maialens.playing_dumb.experiments import EXPERIMENTS
from maialens.playing_dumb.settings import Settings
from maialens.playing_dumb.study import Study
from maialens.reports import Numbers, PathLike, RunFolder

_TEMPLATE = Path(__file__).parent / "templates" / "playing_dumb.html.jinja"
_SHARED = ("saes", "activations", "checkpoints", "games", SEARCH_RECORD)


def reproduce(
    out: PathLike,
    model: PathLike = "mini",
    games: str | Path | Sequence[PathLike] = (),
    evals: PathLike | None = None,
    *,
    only: Collection[str] | None = None,
    redo: Collection[str] | bool = False,
    settings: Settings | None = None,
    device: str | None = None,
    cluster: Cluster | None = None,
    **read_options: object,
) -> Numbers:
    """Run the experiments that are missing in a folder, and write `report.html` and `results.json`.

    The arguments are those of `maialens.paper.reproduce.reproduce`, with this study's `Settings`.

    Returns:
        The content of `results.json`.
    """
    study = Study(
        out,
        model,
        games,
        evals,
        settings=settings or Settings(),
        device=device,
        cluster=cluster,
        **read_options,
    )
    with_cases = EXPERIMENTS.keys() - {"probes"}
    folder = RunFolder(study.folder, study.made_by, EXPERIMENTS, _SHARED, with_cases)
    names = folder.to_run(only, redo, {})
    with folder.held():
        folder.prepare(names, redo)
        if with_cases.intersection(names):
            study.search_first()
        for name in names:
            folder.run(name, study)
        return folder.write_report(_TEMPLATE, study, {"data": study.sources.names()})
