"""Does it take an SAE? Other directions in the feature's place, at the same length."""

from typing import Any

import torch

from maialens.paper.study import Study
from maialens.reports.figures import draw_baseline, draw_series
from maialens.reports.numbers import Numbers, paired, series
from maialens.viz import style

RIVALS = {
    "feature": "the square's feature",
    "mean_difference": "difference of means",
    "probe": "linear probe",
    "policy": "policy head's direction",
}
"""The directions that are about the square. The others have several random runs each."""


def run(study: Study) -> Numbers:
    steering, numbers = study.steering, {}
    squares, own = steering.held_out.square, steering.directions["feature"]
    for name, directions in steering.directions.items():
        strengths = study.settings.strengths if name in RIVALS else [steering.strength]
        effects = steering.effects(strengths, directions=directions)
        chosen = effects.sel(strength=steering.strength)
        shift = chosen.shift.averaged("run")
        if name == "feature":
            own_shift = shift
        numbers[name] = chosen.estimates() | {
            "feature_less": paired(own_shift - shift),
            "cosine": torch.cosine_similarity(own, directions, dim=-1)[:, squares].mean(),
            "shift_by_strength": series(effects.shift, "strength"),
        }
    reconstruction = steering.of_reconstruction().estimates()
    return {"strength": steering.strength, "directions": numbers, "reconstruction": reconstruction}


def draw(numbers: Numbers) -> dict[str, Any]:
    figure, (axes,) = style.subplots(size=(6.4, 3.8))
    lines = {
        label: numbers["directions"][key]["shift_by_strength"] for key, label in RIVALS.items()
    }
    draw_series(axes, lines, xscale="log", xlabel="strength", ylabel="levels earlier")
    draw_baseline(axes, 0, "unedited")
    return {"figure": figure}
