"""Solutions: lines of moves, of both sides in turn, that start from a position."""

import re
from collections.abc import Iterable, Sequence

import chess
import numpy as np

from maialens.board.notation import MoveLike, parse_move

Line = tuple[str, ...]
"""Legal moves as UCI on the real board. It is empty where a position has no solution."""
LineLike = str | Iterable[MoveLike] | None
"""Moves as SAN, UCI or `chess.Move`, in a list or in one text."""

# Moves hold a letter, unless they castle with zeros. Move numbers and results hold none.
_MOVE = re.compile(r"[^\W\d_]|0.0")
_BETWEEN_MOVES = re.compile(r"e\.p\.|[\s,;|\[\]'\".…]+")


def parse_line(board: chess.Board, given: LineLike) -> Line:
    """A line whose moves are legal one after another, or an error that names the first that is not.

    >>> parse_line(chess.Board(), "1. e4 e5 2.Nf3 1-0")
    ('e2e4', 'e7e5', 'g1f3')
    """
    if isinstance(given, str):
        given = [word for word in _BETWEEN_MOVES.split(given) if _MOVE.search(word)]
    elif not isinstance(given, Iterable):
        # A blank cell of a pandas column is NaN.
        given = [] if given is None or isinstance(given, float) else [given]
    board = board.copy(stack=False)
    for move in given:
        board.push(parse_move(board, move))
    return tuple(move.uci() for move in board.move_stack)


def is_playable(board: chess.Board, line: Sequence[str]) -> bool:
    """Whether each move of a line is legal after those before it."""
    moves = list(map(chess.Move.from_uci, line))
    board = board.copy(stack=False) if moves[1:] else board
    for move in moves[:-1]:
        if not board.is_legal(move):
            return False
        board.push(move)
    return not moves or board.is_legal(moves[-1])


def as_column(lines: Iterable[Line]) -> np.ndarray | None:
    """The lines as `Positions` keeps them, which is not at all if all are empty."""
    column = np.fromiter(lines, dtype=object)
    return column if any(column) else None
