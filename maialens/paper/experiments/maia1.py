"""Section 5.2.1's comparison: the same shares over the nine separate Maia-1 networks."""

from typing import Any

import maialens as ml
from maialens.paper.experiments.levels import in_parts, kinds, shares
from maialens.paper.study import Study
from maialens.reports.numbers import Numbers


def run(study: Study) -> Numbers:
    networks = {
        level: ml.load_model(str(path), study.model.device) for level, path in study.maia1.items()
    }
    parts = []
    for positions, evaluations in in_parts(*study.evaluated):
        batch = networks[1].to_tokens(positions)
        sweep = ml.SkillSweep({level: network(batch) for level, network in networks.items()})
        parts.append(kinds(sweep, evaluations))
    return {"shares": shares(parts)}


def draw(numbers: Numbers) -> dict[str, Any]:
    return {}
