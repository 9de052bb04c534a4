"""Section 5.2.1: the shares of monotonic and of transitional positions in a uniform sample."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

import maialens as ml
from maialens.paper.study import Study
from maialens.reports import Numbers

KINDS = ("monotonic", "transitional", "always_right")
_AT_ONCE = 2048


def run(study: Study) -> Numbers:
    """Returns the shares over all 11 levels, and over the nine that Maia-1 has too."""
    positions, evaluations = study.evaluated
    all_levels, nine_levels = [], []
    for part, known in in_parts(positions, evaluations):
        sweep = ml.skill_sweep(study.model, part)
        all_levels.append(kinds(sweep, known))
        nine_levels.append(kinds(ml.SkillSweep({i: sweep[i] for i in range(1, 10)}), known))
    return {
        "n_sampled": len(study.samples.uniform),
        "n_positions": len(positions),
        "all_levels": shares(all_levels, positions),
        "levels_1_to_9": shares(nine_levels, positions),
    }


def in_parts(
    positions: ml.Positions, evaluations: list[ml.Evaluation]
) -> Iterator[tuple[ml.Positions, list[ml.Evaluation]]]:
    """Cut a sample into parts whose outputs at all levels fit in memory.

    Args:
        positions: The positions.
        evaluations: An evaluation of each.

    Returns:
        Each part's positions and evaluations, in order.
    """
    for start in range(0, len(positions), _AT_ONCE):
        yield positions[start : start + _AT_ONCE], evaluations[start : start + _AT_ONCE]


def kinds(
    sweep: ml.SkillSweep, evaluations: list[ml.Evaluation]
) -> Bool[np.ndarray, "position kind"]:
    """Classify positions by how the answer changes with the level.

    Args:
        sweep: The outputs at several levels.
        evaluations: An evaluation of each position.

    Returns:
        Whether each position is of each of the `KINDS`.
    """
    best_moves = [evaluation.best_moves for evaluation in evaluations]
    monotonic = sweep.is_monotonic([evaluation.best_move for evaluation in evaluations])
    transitional = sweep.is_transitional(best_moves)
    right = sweep.measure(ml.metrics.best_move_rate(best_moves))
    return np.column_stack([monotonic.values, transitional.values, right.values.min(1)]) == 1


def shares(parts: list[Bool[np.ndarray, "_part kind"]], positions: ml.Positions) -> Numbers | None:
    """Estimate the share of each kind of position.

    Args:
        parts: What `kinds` gave for each part of the positions.
        positions: All the positions.

    Returns:
        Each kind's share with its interval, or `None` if there are no positions.
    """
    if not parts:
        return None
    flags = ml.Result.of("share", np.concatenate(parts), positions, {"kind": KINDS})
    return flags.summary().to_dict("index")


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns nothing, since the report shows these numbers in a table."""
    return {}
