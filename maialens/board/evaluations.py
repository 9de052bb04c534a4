"""Engine evaluations, in the format of Lichess's evaluations database."""

import json
from dataclasses import dataclass
from typing import Any, Self

import chess

from maialens.board.notation import parse_move

TOLERANCE = 30
"""Centipawns within which a move is as good as the best, and beyond which it is a mistake."""

MATE = 100_000
"""The score of mate. Each move until then takes 1 off, so all mates are about equal."""


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, int]
    """Centipawns for the *mover* after each analysed move (UCI, castling as `e1g1`), best first."""
    n_legal_moves: int

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """From one line of the database. Of its analyses, the deepest with several lines is used:
        one line cannot say which other moves are as good."""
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
        return next(iter(self.scores))

    @property
    def best_moves(self) -> list[str]:
        """Every analysed move within 30 centipawns of the best."""
        best = self.scores[self.best_move]
        return [move for move, score in self.scores.items() if best - score <= TOLERANCE]

    @property
    def is_decisive(self) -> bool:
        """Whether every move that is not among `best_moves` is known to be a mistake."""
        return len(self.best_moves) < len(self.scores) or len(self.scores) == self.n_legal_moves


def _centipawns(pv: dict[str, Any]) -> int:
    if "cp" in pv:
        return int(pv["cp"])
    return int((MATE - abs(pv["mate"])) * (1 if pv["mate"] > 0 else -1))


def parse_record(line: str) -> dict[str, Any]:
    """One line of the database, checked."""
    try:
        record = json.loads(line)
        analyses = record["evals"]
        sound = isinstance(record["fen"], str) and all(
            isinstance(analysis["depth"], int)
            and analysis["pvs"]
            and all(
                pv["line"].split() and isinstance(pv.get("cp", pv.get("mate")), int)
                for pv in analysis["pvs"]
            )
            for analysis in analyses
        )
        if sound and analyses:
            return dict(record)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError(
        f"{line[:60].strip()!r} is not a record of Lichess's evaluations database, which has a "
        '"fen", and "evals" with a "depth" and "pvs".'
    )
