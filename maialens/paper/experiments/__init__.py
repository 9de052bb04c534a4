"""The experiments, a file each, with the two functions that `maialens.reports.RunFolder` calls.

`run(study)` takes the `Study` and returns the experiment's numbers for `results.json`.
`draw(numbers)` takes those numbers alone, and returns the pieces of the report by name.
"""

from collections.abc import Collection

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
from maialens.paper.experiments.with_each_sae import WithEachSAE
from maialens.paper.study import Study
from maialens.reports import Experiments

_RATES = ("fixed", "kept")
STEERING: Experiments = {
    "boosting": WithEachSAE(
        boosting, (*_RATES, "fixed_by_level", "fixed_by_strength", "kept_by_strength")
    ),
    "controls": WithEachSAE(controls, _RATES),
    "suppression": WithEachSAE(suppression),
    "side_effects": WithEachSAE(side_effects, ("fixes", "kept", "moves_piece")),
}
EXPERIMENTS: Experiments = {
    **STEERING,
    "training": training,
    "concepts": WithEachSAE(concepts),
    "squares": WithEachSAE(squares),
    "levels": levels,
    "maia1": maia1,
    "grid": grid,
}
"""In the order in which they run. The report's headline comes from the first two."""


def needs_cases(study: Study, names: Collection[str]) -> bool:
    """Tell whether some experiments need the search for cases.

    Args:
        study: The study. Under the protocol `squares`, the cases also pick the threat's feature.
        names: The experiments.

    Returns:
        Whether any of them does.
    """
    picks_a_feature = "squares" in names and study.protocol == "squares"
    return picks_a_feature or any(name in STEERING for name in names)
