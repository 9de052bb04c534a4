"""The experiments, a file each. `run` gives one's numbers, and `draw` its pictures from those."""

from maialens.paper.experiments import (
    boosting,
    concepts,
    controls,
    grid,
    levels,
    maia1,
    side_effects,
    squares,
    suppression,
    training,
)
from maialens.reports.running import Experiments

STEERING: Experiments = {
    "boosting": boosting,
    "suppression": suppression,
    "controls": controls,
    "side_effects": side_effects,
}
EXPERIMENTS: Experiments = {
    "training": training,
    "concepts": concepts,
    "squares": squares,
    "levels": levels,
    "maia1": maia1,
    **STEERING,
    "grid": grid,
}
