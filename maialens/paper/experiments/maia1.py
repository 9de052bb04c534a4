"""Section 5.2.1's comparison: the same shares over the nine separate Maia-1 networks."""

import maialens as ml
from maialens.paper.experiments.levels import in_parts, kinds, shares
from maialens.paper.study import Study
from maialens.reports import Numbers
from maialens.reports.chess_study.maia1_networks import maia1_networks


def run(study: Study) -> Numbers:
    """Returns the shares, with each network in the place of one rating level."""
    networks = maia1_networks(study.maia1, study.model.device)
    positions, evaluations = study.evaluated
    parts = [
        kinds(ml.skill_sweep(networks, part), known)
        for part, known in in_parts(positions, evaluations)
    ]
    return {"shares": shares(parts, positions)}


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns nothing, since the report shows these numbers in a table."""
    return {}
