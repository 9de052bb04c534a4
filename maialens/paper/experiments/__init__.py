"""The experiments, a file each, with the two functions that `maialens.reports.RunFolder` calls.

`run(study)` takes the `Study` and returns the experiment's numbers for `results.json`.
`draw(numbers)` takes those numbers alone, and returns the pieces of the report by name.
"""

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
from maialens.reports import Experiments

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
