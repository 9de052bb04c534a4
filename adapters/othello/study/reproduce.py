"""The two papers' experiments, from a model to a report."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from maialens.files import PathLike
from maialens.folders import check_folder, claim_folder
from maialens.reports import running
from maialens_adapters.othello import Games, HookedOthello
from maialens_adapters.othello.study import (
    autoencoder,
    circuits,
    comparisons,
    flipped,
    interventions,
    legality,
    neurons,
    probes,
    refinement,
    saliency,
)
from maialens_adapters.othello.study.settings import Settings
from maialens_adapters.othello.study.study import Study

EXPERIMENTS: running.Experiments = {
    "legality": legality,
    "probes": probes,
    "interventions": interventions,
    "saliency": saliency,
    "neurons": neurons,
    "circuits": circuits,
    "flipped": flipped,
    "refinement": refinement,
    "autoencoder": autoencoder,
    "comparisons": comparisons,
}
_OUTPUTS = (*running.OUTPUTS, "models")
_TEMPLATE = Path(__file__).parent / "templates" / "othello.html.jinja"


def reproduce(
    out: PathLike,
    model: PathLike = "mini",
    *,
    settings: Settings | None = None,
    only: Collection[str] | None = None,
    compare: PathLike | None = None,
    compare_steps: int = 1000,
    device: str | None = None,
) -> dict[str, Any]:
    """Write `report.html` and `results.json` to a folder, and return the results.

    Called again, it runs only what is missing.

    Args:
        compare: A file of people's games. With it, five small models are trained and compared.
    """
    study = Study(HookedOthello.from_pretrained(model, device), settings or Settings())
    made_by, folder = (
        {"model": study.model.fingerprint, **asdict(study.settings)},
        Path(out).expanduser(),
    )
    check_folder(folder, made_by, _OUTPUTS)
    names = running.still_to_run(folder, EXPERIMENTS, only)
    if compare:
        games = Games.from_file(compare)
        study.comparison = comparisons.Comparison(games, compare_steps, folder / "models")
    elif only and "comparisons" in names:
        raise ValueError("The comparisons need a file of people's games: --compare FILE.")
    claim_folder(folder, made_by, _OUTPUTS)
    if compare:
        claim_folder(folder / "models", {"games": games.digest, "steps": compare_steps}, ["*"])
    for name in names:
        if compare or name != "comparisons":
            running.run_experiment(folder, name, EXPERIMENTS[name], study)
    about = {"sizes": asdict(study.model.cfg)}
    return running.write_report(folder, _TEMPLATE, EXPERIMENTS, study, about)
