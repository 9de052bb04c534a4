"""The experiments, a file each, with the two functions that `maialens.reports.RunFolder` calls.

`run(study)` takes the `Study` and returns the experiment's numbers for `results.json`.
`draw(numbers)` takes those numbers alone, and returns the pieces of the report by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
from maialens.paper.study import Study
from maialens.reports import Experiment, Experiments, Numbers, across_repeats


@dataclass(frozen=True)
class WithEachSAE:
    """An experiment about features, which runs once with each of the study's SAEs."""

    experiment: Experiment
    """The experiment for one SAE."""

    def run(self, study: Study) -> Numbers:
        """Returns its estimates, merged over the SAEs, and their number as `n_saes`."""
        repeats = [self.experiment.run(one) for one in study.repeats]
        return across_repeats(repeats) | {"n_saes": len(repeats)}

    def draw(self, numbers: Numbers) -> Mapping[str, Any]:
        """Returns the experiment's own pieces for the report."""
        return self.experiment.draw(numbers)


STEERING: Experiments = {
    "boosting": WithEachSAE(boosting),
    "suppression": WithEachSAE(suppression),
    "controls": WithEachSAE(controls),
    "side_effects": WithEachSAE(side_effects),
}
EXPERIMENTS: Experiments = {
    "training": training,
    "concepts": WithEachSAE(concepts),
    "squares": WithEachSAE(squares),
    "levels": levels,
    "maia1": maia1,
    **STEERING,
    "grid": grid,
}
