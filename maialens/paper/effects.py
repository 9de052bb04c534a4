"""What steering does to the cases: equations 13 and 14."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from maialens import Result, transition_points
from maialens.paper.cases import Cases
from maialens.reports.numbers import Numbers


@dataclass(frozen=True)
class Effects:
    fixed: Result
    """1 where a wrong answer became right; undefined where it was right already."""
    kept: Result
    """1 where a right answer stayed right; undefined where it was wrong."""
    shift: Result
    """How many levels earlier the transition comes. Never right counts as level 11."""

    @classmethod
    def of(cls, rates: Result) -> Self:
        was_right = rates.data["unedited"].drop_vars("unedited") == 1
        after = Result(rates.data.drop_vars("unedited"))
        shift = Result(-transition_points(rates).change().data)
        return cls(after.where(~was_right), after.where(was_right), shift)

    def sel(self, **labels: object) -> Self:
        return type(self)(*(result.sel(**labels) for result in vars(self).values()))

    def estimates(self) -> Numbers:
        """Each effect's mean over positions, levels and runs."""
        return {name: result.estimate() for name, result in vars(self).items()}


def best_move_rates(top: Result, cases: Cases) -> Result:
    """From the index of each top move: whether it is a best move."""

    def is_best(moves: np.ndarray) -> np.ndarray:
        found = np.take_along_axis(cases.best, moves.reshape(len(cases), -1).astype(int), axis=1)
        return found.reshape(moves.shape).astype(float)

    before = top.data["unedited"].variable.transpose("position", ...)
    rates = top.data.copy(data=is_best(top.values))
    return Result(rates.assign_coords(unedited=before.copy(data=is_best(before.values))))


def gentlest_of_the_best(shift: Result) -> float:
    """The smallest strength whose shift is within one standard error of the largest."""
    mean = shift.mean()
    enough = shift.sel(strength=mean.idxmax("strength").item()).interval(confidence=0.68)[0].item()
    return float(mean["strength"].where(mean >= min(enough, mean.max().item())).min())
