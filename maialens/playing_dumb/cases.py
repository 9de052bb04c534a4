"""The positions on which the model "plays dumb", and the concept that it overlooks in each.

The top move is wrong below some level and right from there up, and level 0's is known to be a
mistake. A position counts for each concept that level 10's move addresses and level 0's
does not.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

import maialens as ml
from maialens.reports.chess_study.intervention_set import (
    NO_SQUARE,
    InterventionSet,
    is_transitional,
    top_moves,
)

CONCEPTS = ml.concepts.PLAYING_DUMB_CONCEPTS
_PER_CENTIPAWN = 0.00368208
"""The slope of Lichess's logistic curve from centipawns to the chance of winning."""


@dataclass(frozen=True, eq=False)
class Cases:
    """A row for each pair of a position and a concept that level 0 overlooks in it."""

    positions: ml.Positions
    """The positions, of which some may be there twice."""
    concept: Int[np.ndarray, " position"]
    """Indices into `CONCEPTS`."""
    best: Bool[np.ndarray, "position move"]
    """Flags over the policy for the moves within 30 centipawns of the best."""

    @classmethod
    def of(cls, model: ml.ChessModel, found: InterventionSet) -> Self:
        """Pair the positions that a search has found with their concepts."""
        row, concept = _overlooked(model, found.positions).nonzero()
        return cls(found.positions[row], concept, found.best[row])

    def __len__(self) -> int:
        return len(self.concept)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.positions[rows], self.concept[rows], self.best[rows])

    def at_levels(self, levels: Sequence[int] = range(len(ml.LEVEL_ELOS))) -> Self:
        """Repeat each row once for each level, with both players at that level."""
        repeated = self[np.arange(len(self)).repeat(len(levels))]
        elos = np.tile(np.take(ml.LEVEL_ELOS, levels), len(self))
        return type(self)(repeated.positions.with_elo(elos), repeated.concept, repeated.best)


def candidates(model: ml.ChessModel, positions: ml.Positions) -> ml.Positions:
    """Keep the positions in which level 10 addresses a concept that level 0 does not."""
    return positions[_overlooked(model, positions).any(1)]


def select_cases(
    model: ml.ChessModel,
    positions: ml.Positions,
    evaluations: Sequence[ml.Evaluation],
    left_out: Counter[str],
    min_loss: float,
) -> InterventionSet:
    """Keep the candidates that pass the paper's filters, and add the others to `left_out`."""
    best, top = (
        positions.move_mask([one.best_moves for one in evaluations]),
        top_moves(model, positions),
    )
    losses = np.array(list(map(least_loss, evaluations, positions.move_names(top[:, 0]))))
    filters = {
        "not transitional": is_transitional(np.take_along_axis(best, top, axis=1)),
        "too few engine lines to show a mistake": np.array([e.is_decisive for e in evaluations]),
        "level 0's move is not known to lose enough": losses >= min_loss,
    }
    return InterventionSet(positions, np.full(len(positions), NO_SQUARE), best).passing(
        filters, left_out
    )


def least_loss(evaluation: ml.Evaluation, move: str) -> float:
    """Give a lower bound for the win probability that a move loses against the best move.

    A move that the engine did not list counts as the worst one that it did list.
    """
    scores = evaluation.scores
    ends = np.array([max(scores.values()), scores.get(move, min(scores.values()))])
    best, own = (1 + np.tanh(_PER_CENTIPAWN * ends / 2)) / 2
    return best - own


def _overlooked(
    model: ml.ChessModel, positions: ml.Positions
) -> Bool[np.ndarray, "position concept"]:
    weak, strong = (
        ml.concepts.addressed(positions, m) for m in top_moves(model, positions, ends_only=True).T
    )
    return strong & ~weak
