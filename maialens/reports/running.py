"""Running experiments into a folder. One that has finished is never run again."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from markupsafe import Markup
from matplotlib.figure import Figure

from maialens.files import format_stamp, read_json, write_json
from maialens.reports.numbers import Numbers, plain
from maialens.viz import style
from maialens.viz.html import render, write_text

OUTPUTS = ("report.html", "results.json", "experiments")


class Experiment(Protocol):
    """A module."""

    def run(self, study: Any) -> Numbers:
        """Entries whose names begin with `_` are only for `draw`."""

    def draw(self, numbers: Numbers) -> Mapping[str, Any]:
        """Figures and other pieces for the page, by name, from the numbers alone."""


Experiments = Mapping[str, Experiment]


def still_to_run(folder: Path, names: Collection[str], only: Collection[str] | None) -> list[str]:
    only = [only] if isinstance(only, str) else only
    if unknown := set(only or ()) - set(names):
        raise ValueError(f"There is no experiment {unknown.pop()!r}. They are: {', '.join(names)}.")
    return [name for name in names if name in (only or names) and not _path(folder, name).exists()]


def run_experiment(folder: Path, name: str, experiment: Experiment, study: Any) -> None:
    print(f"Experiment: {name}", file=sys.stderr, flush=True)
    write_json(_path(folder, name), plain(experiment.run(study)))


def write_report(
    folder: Path, template: Path, experiments: Experiments, study: Any, about: Numbers
) -> Numbers:
    """`results.json` and `report.html`, of all the experiments that have finished there."""
    made_by = {
        "maialens_version": version("maialens"),
        "model": {"name": study.model.name, "fingerprint": study.model.fingerprint},
        "settings": asdict(study.settings),
    }
    results, pictures = plain(made_by | about), {}
    for name, experiment in experiments.items():
        if _path(folder, name).exists():
            stored = read_json(_path(folder, name))
            results[name] = {key: stored[key] for key in stored if key not in format_stamp()}
            pictures[name] = {
                key: Markup(style.to_svg(piece)) if isinstance(piece, Figure) else piece
                for key, piece in experiment.draw(results[name]).items()
            }
            results[name] = {k: v for k, v in results[name].items() if not k.startswith("_")}
    write_json(folder / "results.json", results)
    missing = [name for name in experiments if name not in results]
    write_text(
        folder / "report.html", render(template, **results, pictures=pictures, missing=missing)
    )
    return results


def _path(folder: Path, name: str) -> Path:
    return folder / "experiments" / f"{name}.json"
