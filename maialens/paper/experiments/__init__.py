"""The experiments, a file each, with the two functions that `maialens.reports.RunFolder` calls.

`run(study)` takes the `Study` and returns the experiment's numbers for `results.json`.
`draw(numbers)` takes those numbers alone, and returns the pieces of the report by name.
"""

from collections.abc import Collection, Mapping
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
    shares: Collection[str] | bool = True
    """Which of its estimates lie between 0 and 1, as for `across_repeats`."""

    def run(self, study: Study) -> Numbers:
        """Returns its estimates, merged over the SAEs, and their number as `n_saes`."""
        repeats = [self.experiment.run(one) for one in study.repeats]
        return across_repeats(repeats, self.shares) | {"n_saes": len(repeats)}

    def draw(self, numbers: Numbers) -> Mapping[str, Any]:
        """Returns the experiment's own pieces for the report."""
        return self.experiment.draw(numbers)


_RATES = ("fixed", "kept")
STEERING: Experiments = {
    "boosting": WithEachSAE(
        boosting, (*_RATES, "fixed_by_level", "fixed_by_strength", "kept_by_strength")
    ),
    "suppression": WithEachSAE(suppression),
    "controls": WithEachSAE(controls, _RATES),
    "side_effects": WithEachSAE(side_effects, ("fixes", "kept", "moves_piece")),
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
