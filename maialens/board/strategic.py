"""The paper's 29 strategic concepts.

Each `_opponent` concept is its `_mine` concept with the turn handed over, so the square in
`capture_possible_on_d1_opponent` is named from the capturer's side: it is the mover's d8.
"""

from functools import cached_property

import chess
import numpy as np
from jaxtyping import Bool

from maialens.board.bitboards import FILE, SQUARE, Bitboards, Squares, slide, union
from maialens.board.legal import legal_captures, legal_mask, legal_targets

Flags = Bool[np.ndarray, " position"]
CAPTURE_SQUARES = ("d1", "d2", "d3", "e1", "e2", "e3", "g5", "b5")


class Side:
    """The concepts of the side that is to move on these boards."""

    def __init__(self, boards: Bitboards) -> None:
        self.boards = boards

    def in_check(self) -> Flags:
        return self.boards.in_check()

    def has_mate_threat(self) -> Flags:
        """There is mate in one."""
        row, move = legal_mask(self.boards).nonzero()
        replies = self.boards[row].after(move).flipped()
        checks = replies.in_check()
        return np.isin(
            np.arange(len(self.boards)), row[checks][legal_targets(replies[checks]) == 0]
        )

    def has_contested_open_file(self) -> Flags:
        """A pawnless file has a rook or queen of each side."""
        mine, theirs = self._on_open_files
        return (mine & theirs).any(0)

    def has_connected_rooks(self) -> Flags:
        """Two rooks share a rank or file with nothing between them."""
        rooks = self.boards.rooks & self.boards.mine
        return union(slide(rooks, self.boards.empty)[::2]) & rooks != 0

    def has_bishop_pair(self) -> Flags:
        """There are exactly two bishops."""
        return np.bitwise_count(self.boards.bishops & self.boards.mine) == 2

    def has_control_of_open_file(self) -> Flags:
        """A pawnless file has my rook or queen, and none of theirs."""
        mine, theirs = self._on_open_files
        return (mine & ~theirs).any(0)

    def can_capture_queen(self) -> Flags:
        return self._captures & self.boards.queens != 0

    def has_right_bc_ha_promotion(self) -> Flags:
        """There is a passed a- or h-pawn, and a bishop on the colour of its promotion square."""
        boards = self.boards
        behind_their_pawns = (boards.pawns & boards.theirs) >> 8
        for ranks in (8, 16, 32):
            behind_their_pawns |= behind_their_pawns >> ranks
        a_pawns = FILE[0] & ~(behind_their_pawns | behind_their_pawns >> 1)
        h_pawns = FILE[7] & ~(behind_their_pawns | behind_their_pawns << 1)
        pawns, bishops = boards.pawns & boards.mine, boards.bishops & boards.mine
        light = np.uint64(chess.BB_LIGHT_SQUARES)
        return (pawns & a_pawns != 0) & (bishops & light != 0) | (pawns & h_pawns != 0) & (
            bishops & ~light != 0
        )

    def capture_possible_on(self, square: str) -> Flags:
        """A legal capture lands there."""
        return self._captures & SQUARE[chess.parse_square(square)] != 0

    @cached_property
    def _captures(self) -> Squares:
        return legal_captures(self.boards)

    @cached_property
    def _on_open_files(
        self,
    ) -> tuple[Bool[np.ndarray, "8 position"], Bool[np.ndarray, "8 position"]]:
        boards, files = self.boards, FILE[:, None]
        heavy = (boards.rooks | boards.queens) & files * (boards.pawns & files == 0)
        return heavy & boards.mine != 0, heavy & boards.theirs != 0


_PER_SIDE = (
    "has_connected_rooks",
    "has_bishop_pair",
    "has_control_of_open_file",
    "can_capture_queen",
    "has_right_bc_ha_promotion",
    *(f"capture_possible_on_{square}" for square in CAPTURE_SQUARES),
)
STRATEGIC_CONCEPTS = (
    "in_check",
    "has_mate_threat",
    "has_contested_open_file",
    *(f"{name}_{side}" for name in _PER_SIDE for side in ("mine", "opponent")),
)
"""The names of the paper's 29 strategic concepts, such as `has_bishop_pair_mine`."""


def label_strategic(
    boards: Bitboards, names: tuple[str, ...]
) -> Bool[np.ndarray, "position concept"]:
    mine, opponent = Side(boards), Side(boards.passed())

    def label(name: str) -> Flags:
        side = opponent if name.endswith("_opponent") else mine
        name = name.removesuffix("_opponent").removesuffix("_mine")
        if name.startswith("capture_possible_on_"):
            return side.capture_possible_on(name[-2:])
        return getattr(side, name)()

    return np.column_stack([label(name) for name in names])
