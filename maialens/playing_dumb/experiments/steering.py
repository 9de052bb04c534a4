"""Multiplying a concept's top SAE features, against two kinds of random ones."""

from maialens.playing_dumb.scoring import SHARES, figure_of, scores
from maialens.playing_dumb.study import Study
from maialens.reports import Numbers, across_repeats

DRAWN = {
    "own": "the concept's features",
    "matched": "other features, matched",
    "any": "any features",
    "unedited": "unedited",
}


def run(study: Study) -> Numbers:
    """Returns the figures of steering and its controls, merged over the SAEs."""
    repeats = [
        scores(study, {"own": one.own, "matched": one.matched, "any": one.any})
        for one in study.steerings
    ]
    return {
        "remedies": across_repeats(repeats, SHARES),
        "n_saes": len(repeats),
        "n_cases": len(set(study.cases[1].positions.epds)),
    }


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns the figure by rating band."""
    return {"figure": figure_of(numbers["remedies"], DRAWN)}
