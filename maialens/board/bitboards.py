"""Many boards at once, as arrays of 64-bit square sets, each seen from its mover's side."""

from dataclasses import dataclass, fields, replace
from typing import Self

import chess
import numpy as np
from jaxtyping import Bool, Int, UInt64

from maialens.board import vocabulary as moves

Squares = UInt64[np.ndarray, "..."]
"""Sets of squares: bit 0 is a1, bit 7 is h1, bit 63 is h8."""

NONE = np.uint64(0)
SQUARE = np.array(chess.BB_SQUARES, dtype=np.uint64)
RANK = np.array(chess.BB_RANKS, dtype=np.uint64)
FILE = np.array(chess.BB_FILES, dtype=np.uint64)
NORTH, NORTH_EAST, EAST, WEST, NORTH_WEST = 0, 1, 2, 6, 7


class Shift:
    """Moves square sets by each of several (file, rank) steps, dropping what leaves the board."""

    def __init__(self, steps: tuple[tuple[int, int], ...]) -> None:
        offsets = np.array([[8 * rank + file] for file, rank in steps])
        self._up = offsets.clip(min=0).astype(np.uint64)
        self._down = (-offsets).clip(min=0).astype(np.uint64)
        self._landing = np.array(
            [union(FILE[max(file, 0) : 8 + min(file, 0), None]) for file, _ in steps]
        )

    def __call__(self, squares: Squares) -> UInt64[np.ndarray, "step position"]:
        return (squares << self._up >> self._down) & self._landing


def union(sets: Squares) -> Squares:
    """The union over the first axis."""
    return np.bitwise_or.reduce(sets)


def unpack(sets: UInt64[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape 64"]:
    """One flag for each square."""
    as_bytes = np.ascontiguousarray(sets, dtype="<u8")[..., None].view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, bitorder="little").view(bool)


step = Shift(moves.DIRECTIONS)
jump = Shift(moves.JUMPS)


def slide(origins: Squares, empty: Squares) -> UInt64[np.ndarray, "direction position"]:
    """The squares reached in each direction, up to and including the first piece."""
    reached = front = step(origins)
    for _ in range(6):
        front = step(front & empty)
        reached = reached | front
    return reached


@dataclass(frozen=True)
class Bitboards:
    """Many boards, each turned so that its mover plays up the board as White does.

    Every field holds one set of squares for each board, as a 64-bit number in which bit 0 is a1.
    """

    pawns: Squares
    """The squares of both sides' pawns."""
    knights: Squares
    """The squares of both sides' knights."""
    bishops: Squares
    """The squares of both sides' bishops."""
    rooks: Squares
    """The squares of both sides' rooks."""
    queens: Squares
    """The squares of both sides' queens."""
    kings: Squares
    """The squares of both kings."""
    mine: Squares
    """The squares of the mover's pieces."""
    theirs: Squares
    """The squares of the opponent's pieces."""
    castling: Squares
    """The rooks that may still castle."""
    en_passant: Squares
    """The square behind a pawn that has just made a double step."""

    @classmethod
    def from_array(cls, array: UInt64[np.ndarray, "*position 10"]) -> Self:
        """Make boards from an array that `to_array` gave.

        Args:
            array: The ten fields in their order, along the last axis.

        Returns:
            The boards.
        """
        return cls(*np.ascontiguousarray(np.moveaxis(array, -1, 0)))

    def to_array(self) -> UInt64[np.ndarray, "*position 10"]:
        """Put the boards in one array.

        Returns:
            The ten fields in their order, along the last axis.
        """
        return np.stack([getattr(self, field.name) for field in fields(self)], axis=-1)

    def __len__(self) -> int:
        return len(self.mine)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def empty(self) -> Squares:
        """The squares on which no piece stands."""
        return ~(self.mine | self.theirs)

    @property
    def by_type(self) -> UInt64[np.ndarray, "6 *position"]:
        """Both sides' pawns, knights, bishops, rooks, queens and kings."""
        return np.stack(
            [self.pawns, self.knights, self.bishops, self.rooks, self.queens, self.kings]
        )

    @property
    def pieces(self) -> UInt64[np.ndarray, "*position 12"]:
        """The mover's pawns, knights, bishops, rooks, queens and king, then the opponent's."""
        by_type = self.by_type
        return np.stack([*(by_type & self.mine), *(by_type & self.theirs)], axis=-1)

    @property
    def sliders(self) -> UInt64[np.ndarray, "direction position"]:
        """Both sides' pieces that slide in each direction."""
        return np.stack([self.rooks | self.queens, self.bishops | self.queens] * 4)

    def flipped(self) -> Self:
        """Turn the boards around.

        Returns:
            The same boards from the opponent's side: ranks flipped, `mine` and `theirs` exchanged.
        """
        turned = self.from_array(self.to_array().byteswap())
        return replace(turned, mine=turned.theirs, theirs=turned.mine)

    def passed(self) -> Self:
        """Hand the turn over without a move.

        Returns:
            The boards from the new mover's side, with no en passant square.
        """
        return replace(self, en_passant=np.zeros_like(self.en_passant)).flipped()

    def my_attacks(self) -> UInt64[np.ndarray, "16 position"]:
        """Find the squares that the mover attacks.

        Returns:
            A set for each of the 8 directions and 8 knight's jumps. In each set a square is
            attacked by one piece at most, so the number of sets that hold it counts its attackers.
        """
        lines = slide(self.sliders & self.mine, self.empty) | step(self.kings & self.mine)
        forward = [NORTH_EAST, NORTH_WEST]
        lines[forward] |= step(self.pawns & self.mine)[forward]
        return np.concatenate([lines, jump(self.knights & self.mine)])

    def their_attacks(self) -> UInt64[np.ndarray, "16 position"]:
        """Find the squares that the opponent attacks.

        Returns:
            Sets like those of `my_attacks`, with squares still from the mover's side.
        """
        return self.flipped().my_attacks().byteswap()

    def in_check(self) -> Bool[np.ndarray, " position"]:
        """Find the boards on which the mover is in check.

        Returns:
            A flag for each board.
        """
        return union(self.their_attacks()) & self.kings & self.mine != 0

    def threatened(self) -> Bool[np.ndarray, "position 64"]:
        """Find the mover's pieces that have more attackers than defenders, by plain count.

        Returns:
            A flag for each board and square.
        """
        attackers = unpack(self.their_attacks()).sum(0, dtype=np.uint8)
        defenders = unpack(self.my_attacks()).sum(0, dtype=np.uint8)
        return unpack(self.mine) & (attackers > defenders)

    def after(self, move: Int[np.ndarray, " position"]) -> Self:
        """Play one move on each board.

        Args:
            move: The policy index of a legal move for each board.

        Returns:
            The new boards, still from the side that made the move.
        """
        origin, target = SQUARE[moves.FROM_SQUARE[move]], SQUARE[moves.TO_SQUARE[move]]
        by_type = self.by_type
        moved = by_type & origin != 0
        is_pawn, is_king = moved[0], moved[5]
        promotion = moves.PROMOTION[move]
        arrives = np.where(promotion > 0, np.arange(1, 7)[:, None] == promotion, moved)
        vacated = origin | target | is_pawn * (target & self.en_passant) >> 8
        rook_hop = is_king * (
            (move == moves.KING_SIDE) * (SQUARE[chess.H1] | SQUARE[chess.F1])
            | (move == moves.QUEEN_SIDE) * (SQUARE[chess.A1] | SQUARE[chess.D1])
        )
        pawns, knights, bishops, rooks, queens, kings = by_type & ~vacated | arrives * target
        return type(self)(
            *(pawns, knights, bishops, rooks ^ rook_hop, queens, kings),
            mine=(self.mine & ~origin | target) ^ rook_hop,
            theirs=self.theirs & ~vacated,
            castling=self.castling & ~vacated & ~(is_king * RANK[0]),
            en_passant=is_pawn * (origin << 8 & target >> 8),
        )
