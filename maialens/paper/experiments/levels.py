"""Section 5.2.1: the shares of monotonic and of transitional positions in a uniform sample."""

from collections.abc import Iterable, Iterator
from typing import Any

import xarray as xr

import maialens as ml
from maialens.paper.study import Study
from maialens.reports.numbers import Numbers

_AT_ONCE = 2048


def run(study: Study) -> Numbers:
    positions, evaluations = study.evaluated
    by_range: dict[str, list[xr.DataArray]] = {"all_levels": [], "levels_1_to_9": []}
    for part, known in in_parts(positions, evaluations):
        sweep = ml.skill_sweep(study.model, part)
        by_range["all_levels"].append(kinds(sweep, known))
        by_range["levels_1_to_9"].append(
            kinds(ml.SkillSweep({i: sweep[i] for i in range(1, 10)}), known)
        )
    sizes = {"n_sampled": len(study.samples.uniform), "n_positions": len(positions)}
    return sizes | {name: shares(parts) for name, parts in by_range.items()}


def in_parts(
    positions: ml.Positions, evaluations: list[ml.Evaluation]
) -> Iterator[tuple[ml.Positions, list[ml.Evaluation]]]:
    for start in range(0, len(positions), _AT_ONCE):
        yield positions[start : start + _AT_ONCE], evaluations[start : start + _AT_ONCE]


def kinds(sweep: ml.SkillSweep, evaluations: list[ml.Evaluation]) -> xr.DataArray:
    best_moves = [evaluation.best_moves for evaluation in evaluations]
    right = sweep.measure(ml.metrics.best_move_rate(best_moves))
    flags = {
        "monotonic": sweep.is_monotonic([evaluation.best_move for evaluation in evaluations]),
        "transitional": sweep.is_transitional(best_moves),
        "always_right": ml.Result(right.data.min("level")),
    }
    return ml.Result.stack("kind", flags).data


def shares(parts: Iterable[xr.DataArray]) -> Numbers | None:
    """`None` if no position had an evaluation."""
    if not (parts := list(parts)):
        return None
    return ml.Result(xr.concat(parts, "position")).summary().to_dict("index")


def draw(numbers: Numbers) -> dict[str, Any]:
    return {}
