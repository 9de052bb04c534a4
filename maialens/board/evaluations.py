"""Engine evaluations, in the format of Lichess's evaluations database."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import chess

from maialens.board.notation import parse_move
from maialens.board.positions import Positions
from maialens.files import PathLike, read_lines

TOLERANCE = 30
"""Centipawns within which a move is as good as the best, and beyond which it is a mistake."""

MATE = 100_000
"""The score of mate on the board. Each move until then takes 1 off, so all mates are about equal."""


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


def position_keys(positions: Positions) -> list[str]:
    """The four-field FENs by which the database knows positions."""
    return [board.epd() for board in positions.boards]


def read_records(path: PathLike, *, progress: bool = True) -> Iterator[dict[str, Any]]:
    """Stream a file of JSON lines, plain or compressed."""
    for number, line in enumerate(read_lines(path, progress=progress), start=1):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
            record["fen"].strip(), record["evals"][0]["pvs"][0]["line"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(
                f"Line {number} of {path} is not a record of Lichess's evaluations database, "
                f'with "fen" and "evals": {line[:60].strip()!r}'
            ) from error
        yield record


def read_evaluations(path: PathLike, positions: Positions) -> list[Evaluation | None]:
    """Each position's evaluation in a file, or `None`. One pass, in flat memory."""
    keys = position_keys(positions)
    found: dict[str, Evaluation | None] = dict.fromkeys(keys)
    placements = {key.split()[0] for key in keys}
    for record in read_records(path):
        # Only a likely match is parsed: a FEN may name an en passant square that is of no use.
        if (
            record["fen"].split()[0] in placements
            and (key := chess.Board(record["fen"]).epd()) in found
        ):
            found[key] = Evaluation.from_record(record)
    return [found[key] for key in keys]
