"""Concepts that hold or fail on each square, against which a unit that fires on squares is scored.

| name | true on a square when |
|---|---|
| `knight_mine`, `queen_opponent`, ... | that piece stands on it |
| `empty` | no piece does |
| `attacked_by_mine`, `attacked_by_opponent` | a piece of that side attacks it or defends it |
| `threatened_mine`, `threatened_opponent` | that side's piece has more attackers than defenders |
| `capturable` | a legal capture lands on it |
| `reachable` | a legal move lands on it |
| `check_landing` | a legal move that lands on it gives check |
| `fork_landing`, `knight_fork_landing` | a legal move, or a knight's, lands on it and forks |
| `move_from`, `move_to` | the played move, or the one that is given, leaves it or lands on it |

A piece *forks* when it attacks two or more enemy pieces, other than pawns, of which each is the
king, is worth more than itself, or is undefended. Whether the fork wins anything is not asked.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board import vocabulary
from maialens.board.bitboards import NONE, SQUARE, Bitboards, Squares, union, unpack
from maialens.board.legal import legal_captures, legal_mask, legal_targets

Flags = Bool[np.ndarray, "position 64"]
_WORTH = np.array([1, 3, 3, 5, 9, 100])[:, None]

PIECES_ON_SQUARE = tuple(
    f"{piece}_{side}" for side in ("mine", "opponent") for piece in chess.PIECE_NAMES[1:]
)
OF_THE_MOVE = ("move_from", "move_to")


class _Board:
    """Some boards with one move each, and what several concepts need of their legal moves."""

    def __init__(self, boards: Bitboards, move: Int[np.ndarray, " position"]) -> None:
        self.boards, self.move = boards, move

    @cached_property
    def _each_move(self) -> tuple[Int[np.ndarray, " move"], Squares, Bitboards]:
        """For every legal move of every board: the board's row, the target, and the board after."""
        row, move = legal_mask(self.boards).nonzero()
        return row, SQUARE[vocabulary.TO_SQUARE[move]], self.boards[row].after(move)

    def landing(self, holds: Callable[[Bitboards, Squares], Bool[np.ndarray, " move"]]) -> Flags:
        """The targets of the legal moves of which something is true."""
        row, target, after = self._each_move
        found = np.zeros(len(self.boards), dtype=np.uint64)
        np.bitwise_or.at(found, row, target * holds(after, target))
        return unpack(found)


def _forks(after: Bitboards, mover: Squares) -> Bool[np.ndarray, " move"]:
    # The mover's other pieces still block its lines, but attack nothing.
    alone = replace(after, mine=mover, theirs=after.theirs | after.mine & ~mover)
    worth = (_WORTH * (after.by_type & mover != 0)).sum(0)
    dearer = union(np.where(worth < _WORTH, after.by_type, NONE)) | after.kings
    at_stake = after.theirs & ~after.pawns & (dearer | ~union(after.their_attacks()))
    return np.bitwise_count(union(alone.my_attacks()) & at_stake) >= 2


def _piece(index: int) -> Callable[[_Board], Flags]:
    return lambda b: unpack(b.boards.pieces[:, index])


_RULES: dict[str, Callable[[_Board], Flags]] = {
    **{name: _piece(index) for index, name in enumerate(PIECES_ON_SQUARE)},
    "empty": lambda b: unpack(b.boards.empty),
    "attacked_by_mine": lambda b: unpack(union(b.boards.my_attacks())),
    "attacked_by_opponent": lambda b: unpack(union(b.boards.their_attacks())),
    "threatened_mine": lambda b: b.boards.threatened(),
    "threatened_opponent": lambda b: b.boards.flipped().threatened()[:, np.arange(64) ^ 56],
    "capturable": lambda b: unpack(legal_captures(b.boards)),
    "reachable": lambda b: unpack(legal_targets(b.boards)),
    "check_landing": lambda b: b.landing(lambda after, _: after.flipped().in_check()),
    "fork_landing": lambda b: b.landing(_forks),
    "knight_fork_landing": lambda b: b.landing(
        lambda after, at: _forks(after, at) & (after.knights & at != 0)
    ),
    "move_from": lambda b: unpack(SQUARE[vocabulary.FROM_SQUARE[b.move]]),
    "move_to": lambda b: unpack(SQUARE[vocabulary.TO_SQUARE[b.move]]),
}

SQUARE_CONCEPTS = tuple(name for name in _RULES if name not in OF_THE_MOVE)
"""The 22 names, such as `knight_mine` or `fork_landing`, of facts about each square of a board."""


def label_squares(
    boards: Bitboards, move: Int[np.ndarray, " position"], names: set[str]
) -> dict[str, Flags]:
    """The flags of those names that are concepts of a square, from the mover's side."""
    board = _Board(boards, move)
    return {name: _RULES[name](board) for name in names & _RULES.keys()}
