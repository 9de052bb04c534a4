"""Figure 9: lower the square's feature, at the levels where the model is right."""

from typing import Any

from maialens.paper.experiments.boosting import LEVEL_AXIS, named
from maialens.paper.study import Study
from maialens.reports.figures import draw_baseline, draw_series
from maialens.reports.numbers import Numbers, over_runs, paired, series
from maialens.viz import style


def run(study: Study) -> Numbers:
    steering, strengths = study.steering, study.settings.strengths
    by_strength = steering.effects([-strength for strength in strengths]).kept
    own = by_strength.sel(strength=-steering.strength)
    random = steering.effects([-steering.strength], features=steering.random_features).kept
    right = slice(1, 10)
    return {
        "strength": -steering.strength,
        "feature": own.estimate(),
        "random": random.estimate(),
        "feature_less_random": paired(own.sel(run=0) - random.averaged("run", "strength")),
        "by_level": {
            "feature": series(own.sel(level=right), "level"),
            "random": over_runs(random.sel(level=right), "level"),
        },
        "by_strength": series(by_strength, "strength") | {"label": strengths},
    }


def draw(numbers: Numbers) -> dict[str, Any]:
    figure, (left, right) = style.subplots(2)
    labels: Numbers = {"ylabel": "right moves kept", "ylim": (0, 1.03)}
    title = f"At strength {numbers['strength']:g}"
    draw_series(left, named(numbers["by_level"]), True, xlabel=LEVEL_AXIS, title=title, **labels)
    line, title = {"the square's feature": numbers["by_strength"]}, "Over all levels"
    draw_series(right, line, True, xscale="log", xlabel="strength, negated", title=title, **labels)
    for axes in (left, right):
        draw_baseline(axes, 1, "unedited")
    return {"figure": figure}
