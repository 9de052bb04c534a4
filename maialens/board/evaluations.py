"""Engine evaluations, in the format of Lichess's evaluations database."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NotRequired, Self, TypedDict

import chess

from maialens.board.notation import parse_move

TOLERANCE = 30
"""Centipawns within which a move is as good as the best, and beyond which it is a mistake."""

MATE = 100_000
"""The score of mate. Each move until then takes 1 off, so all mates are about equal."""


class Line(TypedDict):
    """A principal variation as UCI, with centipawns or the moves until mate from White's side."""

    line: str
    cp: NotRequired[int]
    mate: NotRequired[int]


class Analysis(TypedDict):
    """One search of a position: its lines, its depth and its thousands of nodes."""

    pvs: list[Line]
    depth: int
    knodes: NotRequired[int]


class EvaluationRecord(TypedDict):
    """One position of the database, with every search that was made of it."""

    fen: str
    evals: list[Analysis]


@dataclass(frozen=True)
class Evaluation:
    """An engine's scores for the best few moves of one position.

    >>> evaluation = Evaluation({"e2e4": 35, "d2d4": 30, "a2a3": -10}, n_legal_moves=20)
    >>> evaluation.best_moves, evaluation.is_decisive
    (['e2e4', 'd2d4'], True)
    """

    scores: dict[str, int]
    """Centipawns for the *mover* after each analysed move (UCI, castling as `e1g1`), best first."""
    n_legal_moves: int
    """The number of legal moves in the position, whether or not they were analysed."""

    @classmethod
    def from_record(cls, record: EvaluationRecord) -> Self:
        """The evaluation in one record of Lichess's evaluations database.

        Args:
            record: A line of the database, parsed from JSON.

        Returns:
            The scores of its deepest analysis that has several lines, if any has: a single line
            cannot say which other moves are as good.
        """
        board = chess.Board(record["fen"])
        analysis = max(
            record["evals"], key=lambda e: (len(e["pvs"]) > 1, e["depth"], len(e["pvs"]))
        )
        side = 1 if board.turn == chess.WHITE else -1
        scores = [
            (parse_move(board, pv["line"].split()[0]).uci(), side * _centipawns(pv))
            for pv in analysis["pvs"]
        ]
        return cls(dict(sorted(scores, key=lambda pair: -pair[1])), board.legal_moves.count())

    @property
    def best_move(self) -> str:
        """The move with the highest score, as UCI."""
        return next(iter(self.scores))

    @property
    def best_moves(self) -> list[str]:
        """Every analysed move within 30 centipawns of the best, as UCI and best first."""
        best = self.scores[self.best_move]
        return [move for move, score in self.scores.items() if best - score <= TOLERANCE]

    @property
    def is_decisive(self) -> bool:
        """Whether every move that is not among `best_moves` is known to be a mistake."""
        return len(self.best_moves) < len(self.scores) or len(self.scores) == self.n_legal_moves


def _centipawns(pv: Line) -> int:
    if pv.get("cp") is not None:
        return int(pv["cp"])
    return int((MATE - abs(pv["mate"])) * (1 if pv["mate"] > 0 else -1))


def record_of_rows(fen: str, rows: Iterable[Mapping[str, str]]) -> EvaluationRecord:
    """A position's record from its rows in the database's Parquet edition, one for each line."""
    analyses: dict[tuple[int, str], dict[str, Line]] = {}
    for row in rows:
        try:
            line, first_move = Line(line=row["line"]), row["line"].split()[0]
            if row.get("cp"):
                line["cp"] = _whole(row["cp"])
            else:
                line["mate"] = _whole(row["mate"])
            lines = analyses.setdefault((_whole(row["depth"]), row.get("knodes", "")), {})
        except (ValueError, LookupError):
            raise ValueError(
                "Each row of an evaluation needs a line, and whole numbers as its depth and as "
                "its cp or mate."
            ) from None
        lines.setdefault(first_move, line)
    evals = [Analysis(pvs=list(pvs.values()), depth=depth) for (depth, _), pvs in analyses.items()]
    return {"fen": fen, "evals": evals}


def _whole(text: str) -> int:
    # pandas keeps a column that has gaps as floats.
    if not (number := float(text)).is_integer():
        raise ValueError(text)
    return int(number)


def parse_record(line: str) -> EvaluationRecord:
    """One line of the database, checked."""
    try:
        record = json.loads(line)
        analyses = record["evals"]
        sound = isinstance(record["fen"], str) and all(
            isinstance(analysis["depth"], int)
            and analysis["pvs"]
            and all(
                pv["line"].split()
                and isinstance(pv.get("mate") if pv.get("cp") is None else pv["cp"], int)
                for pv in analysis["pvs"]
            )
            for analysis in analyses
        )
        if sound and analyses:
            return {"fen": record["fen"], "evals": analyses}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError(
        f"{line[:60].strip()!r} is not a record of Lichess's evaluations database, which has a "
        '"fen", and "evals" with a "depth" and "pvs".'
    )
