"""Section 5.2.1's comparison: the same shares over the nine separate Maia-1 networks."""

import maialens as ml
from maialens.paper.experiments.levels import in_parts, kinds, shares
from maialens.paper.study import Study
from maialens.reports import Numbers


def run(study: Study) -> Numbers:
    """Returns the shares, with each network in the place of one rating level."""
    networks = {
        ml.LEVEL_ELOS[level]: ml.load_model(str(path), study.model.device)
        for level, path in study.maia1.items()
    }
    positions, evaluations = study.evaluated
    parts = [
        kinds(ml.skill_sweep(networks, part), known)
        for part, known in in_parts(positions, evaluations)
    ]
    return {"shares": shares(parts, positions)}


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns nothing, since the report shows these numbers in a table."""
    return {}
