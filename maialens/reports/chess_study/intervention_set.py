"""Sets of cases, and the first paper's filters for them (its section 5.2.1).

Its cases are threats that the model answers only from some level up. A position is one when
1. the top move is wrong below some level and right from there up;
2. the engine's best move, and the model's at level 10, resolve the threat on some square;
3. no move below that level resolves it, and each loses more than 30 centipawns.

`candidates` applies what can be told without an engine, so that one is asked about few positions.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens import (
    LEVEL_ELOS,
    ChessModel,
    Evaluation,
    Positions,
    concepts,
    label_concepts,
    skill_sweep,
)
from maialens.reports import Numbers

_MY_PIECES = concepts.PIECE_CONCEPTS[: 6 * 64]
_AT_ONCE = 2048
NO_SQUARE = -1
Rated = ChessModel | Mapping[int, ChessModel]


@dataclass(frozen=True, eq=False)
class InterventionSet:
    """Some cases, each with its threatened square and its best moves."""

    positions: Positions
    """The positions, with the ratings of the games that they are from."""
    square: Int[np.ndarray, " position"]
    """The threatened square, from the mover's side. Of several, that of the most valuable piece.
    It is `NO_SQUARE` in a study whose cases are not about one."""
    best: Bool[np.ndarray, "position move"]
    """Flags over the policy for the moves within 30 centipawns of the best."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Bool[np.ndarray, " position"]) -> Self:
        return type(self)(self.positions[rows], self.square[rows], self.best[rows])

    def passing(self, filters: Mapping[str, np.ndarray], left_out: Counter[str]) -> Self:
        """Keep the rows that pass all of some filters.

        Args:
            filters: A flag for each row, by the reason for which a row that fails is left out.
            left_out: Counts by reason. A row is added to that of the first filter that it fails.

        Returns:
            The rows that pass.
        """
        kept = np.ones(len(self), dtype=bool)
        for reason, passes in filters.items():
            left_out[reason] += int((kept & ~passes).sum())
            kept &= passes
        return self[kept]

    def to_rows(self) -> list[Numbers]:
        """Returns a dict for each case, which JSON can hold."""
        rows = self.positions.to_frame().drop(columns=["move", "best_moves"]).to_dict("records")
        return [
            row | {"square": int(square), "best": np.flatnonzero(best).tolist()}
            for row, square, best in zip(rows, self.square, self.best, strict=True)
        ]

    @classmethod
    def from_rows(cls, rows: Sequence[Numbers]) -> Self:
        """Read cases that were stored.

        Args:
            rows: What `to_rows` gave.

        Returns:
            The cases.
        """
        elo, opponent_elo, games, squares = (
            [row[key] for row in rows]
            for key in ("active_elo", "opponent_elo", "game_id", "square")
        )
        # Rows of earlier releases have only the board.
        fens = [row.get("fen_with_history") or row["board"] for row in rows]
        positions = Positions.from_fens(fens, elo, opponent_elo, games=games)
        best = np.zeros_like(positions.legal_mask())
        for flags, row in zip(best, rows, strict=True):
            flags[row["best"]] = True
        return cls(positions, np.array(squares, dtype=int), best)


def with_threats(positions: Positions) -> Positions:
    """Keep the positions in which a piece of the mover's has more attackers than defenders.

    Args:
        positions: Any positions.

    Returns:
        Those with such a threat. One to the king does not count: every legal move answers it.
    """
    threats = label_concepts(positions, concepts.THREATENED_CONCEPTS)
    return positions[(threats & (piece_types(positions) != chess.KING)).any(1)]


def candidates(model: Rated, positions: Positions) -> Positions:
    """Keep the positions that may be cases, as far as can be told without an engine.

    Args:
        model: The model.
        positions: Positions with a threat.

    Returns:
        Those in which the top move at level 10 resolves a threat that the one at level 0 does not.
    """
    flags = (_is_candidate(model, part) for part in positions.batches(_AT_ONCE))
    return positions[np.concatenate([np.zeros(0, dtype=bool), *flags])]


def _is_candidate(model: Rated, positions: Positions) -> Bool[np.ndarray, " position"]:
    weak, *_, strong = _ratings(model)
    if isinstance(model, ChessModel):
        start = model.board_point.name
        unrated = model(positions, stop_at=start)

    def resolved(rows: Bool[np.ndarray, " position"], elo: int) -> Bool[np.ndarray, "row 64"]:
        if isinstance(model, ChessModel):
            output = model(positions[rows].with_elo(elo), start_at=start, activation=unrated[rows])
        else:
            output = model[elo](positions[rows])
        return _resolved(positions[rows], output.top_index.cpu().numpy())

    standing = label_concepts(positions, concepts.THREATENED_CONCEPTS)
    standing &= ~resolved(np.ones(len(positions), dtype=bool), weak)
    # In half of the positions, level 0 leaves no threat for level 10 to resolve.
    flags = np.asarray(standing.any(1))
    if flags.any():
        flags[flags.nonzero()] = (standing[flags] & resolved(flags, strong)).any(1)
    return flags


def top_moves(
    model: Rated, positions: Positions, ends_only: bool = False
) -> Int[np.ndarray, "position level"]:
    """Find the top move with both players at each level, in little memory.

    Args:
        model: The model, or networks by their ratings, which then stand for the levels.
        positions: Any number of positions.
        ends_only: Whether to run only the lowest level and the highest.

    Returns:
        The moves' policy indices.
    """
    elos = _ratings(model)
    elos = [elos[0], elos[-1]] if ends_only else elos
    sweeps = (skill_sweep(model, part, elos=elos) for part in positions.batches(_AT_ONCE))
    none = np.zeros((0, len(elos)), dtype=int)
    return np.concatenate([none, *(sweep.top_index.cpu().numpy() for sweep in sweeps)])


def _ratings(model: Rated) -> list[int]:
    return sorted(model if isinstance(model, Mapping) else LEVEL_ELOS)


def is_transitional(right: Bool[np.ndarray, "position level"]) -> Bool[np.ndarray, " position"]:
    """Find the positions that are answered wrongly below some level, and rightly from there up.

    Args:
        right: Whether the top move is a best one, at each level.

    Returns:
        A flag for each position.
    """
    return right[:, -1] & ~right[:, 0] & (right[:, 1:] >= right[:, :-1]).all(1)


def select_cases(
    model: Rated,
    positions: Positions,
    evaluations: Sequence[Evaluation],
    left_out: Counter[str],
) -> InterventionSet:
    """Keep the candidates that pass the paper's filters.

    Args:
        model: The model.
        positions: The candidates.
        evaluations: An engine's evaluation of each.
        left_out: Counts by reason, to which the candidates that do not pass are added.

    Returns:
        The cases.
    """
    best = positions.move_mask([evaluation.best_moves for evaluation in evaluations])
    top = top_moves(model, positions)
    right = np.take_along_axis(best, top, axis=1)
    resolves = np.stack([_resolved(positions, moves) for moves in top.T], axis=1)
    by_best = _resolved(positions, [evaluation.best_move for evaluation in evaluations])
    answered = by_best & resolves[:, -1]
    overlooked = answered & ~(resolves & ~right[..., None]).any(1)

    filters = {
        "not transitional": is_transitional(right),
        "the best move resolves no threat": by_best.any(1),
        "level 10 does not resolve the same threat": answered.any(1),
        "a wrong move resolves the threat too": overlooked.any(1),
        "too few engine lines to show a mistake": np.array([e.is_decisive for e in evaluations]),
    }
    squares = (overlooked * piece_types(positions)).argmax(1)
    return InterventionSet(positions, squares, best).passing(filters, left_out)


def _resolved(
    positions: Positions, moves: Int[np.ndarray, " position"] | list[str]
) -> Bool[np.ndarray, "position 64"]:
    return label_concepts(positions, concepts.NO_LONGER_ATTACKED_CONCEPTS, moves=moves)


def piece_types(positions: Positions) -> Int[np.ndarray, "position 64"]:
    """Find the mover's pieces.

    Args:
        positions: Any positions.

    Returns:
        For each square, from the mover's side, python-chess's number for the type of the mover's
        piece there, or 0 if there is none.
    """
    pieces = label_concepts(positions, _MY_PIECES).reshape(-1, 6, 64)
    return (pieces * np.array(chess.PIECE_TYPES, dtype=np.int8)[:, None]).max(1)
