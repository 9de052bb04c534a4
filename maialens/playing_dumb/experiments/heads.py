"""A tuned policy head for each concept. Does it use what the model knows, or what we told it?"""

from functools import partial

from maialens.playing_dumb.cases import CONCEPTS
from maialens.playing_dumb.remedies import Remedy, confined
from maialens.playing_dumb.scoring import figure_of, scores
from maialens.playing_dumb.study import Study
from maialens.reports import Numbers

DRAWN = {
    "own": "the concept's own head",
    "confined": "no tuning, but confined\nto the concept's moves",
    "bias": "only a bias tuned",
    "shared": "one head for all",
    "unedited": "unedited",
}


def run(study: Study) -> Numbers:
    """Returns the figures of the tuned heads and their controls, and the cases behind them."""
    heads, (training, held_out) = study.heads, study.cases
    remedies: dict[str, Remedy] = {
        "own": heads.own,
        "confined": partial(confined, study.model),
        "bias": heads.bias,
        "shared": heads.shared,
        "another": heads.another,
    }
    return {
        "remedies": scores(study, remedies),
        "n_cases": len(set(held_out.positions.epds)),
        "n_pairs": len(held_out),
        "n_games": len(set(held_out.positions.game)),
        "n_training": {CONCEPTS[c]: (training.concept == c).sum() for c in study.concepts},
        "search": {**study.search.counts, "left_out": study.found_cases.left_out},
    }


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns the figure by rating band."""
    return {"figure": figure_of(numbers["remedies"], DRAWN)}
