"""The rules of Othello, for many boards at once.

A set of squares is a 64-bit number. As in the released models, a square's index is 8 x its letter
(a = 0) plus its digit less 1, and the tokens 1 to 60 count the squares that start empty.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Int, UInt64

from maialens.board.bitboards import NONE, SQUARE, Squares, step, union, unpack

SQUARE_NAMES = tuple(letter + digit for letter in "abcdefgh" for digit in "12345678")
"""The names of the 64 squares in the order of their indices: a1, a2, and so on to h8."""
CENTRE = (27, 28, 35, 36)
"""The indices of the four squares that hold discs from the start."""
PLAYABLE = np.delete(np.arange(64), CENTRE)
"""The indices of the other 60 squares, in the order of their tokens."""
N_MOVES, N_TOKENS, PADDING = 60, 61, 0
"""The most moves that a game can have, the number of tokens, and the token that pads a game."""

TOKEN_OF = np.zeros(64, dtype=np.int64)
"""Each square's token. The centre squares have none, and get that of padding."""
TOKEN_OF[PLAYABLE] = np.arange(1, N_TOKENS)
DISC_OF = np.append(NONE, SQUARE[PLAYABLE])
"""Each token's square, as a set of squares. For padding the set is empty."""
TOKEN_NAMES = ("--", *(SQUARE_NAMES[square] for square in PLAYABLE))
"""The square that each of the 61 tokens stands for. Token 0 is padding, and is named `--`."""


def square_flags(sets: UInt64[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape 64"]:
    """Spell out sets of squares.

    Args:
        sets: Sets of squares, such as `games.legal`.

    Returns:
        For each set, a flag for each square in the order of `SQUARE_NAMES`.
    """
    return unpack(sets)


def discs_beside(discs: UInt64[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape 64"]:
    """Count the discs that touch each empty square, diagonals included.

    Args:
        discs: For each board, the set of squares that hold a disc.

    Returns:
        A count for each square, which is 0 for one that holds a disc.
    """
    return unpack(step(discs.ravel()) & ~discs.ravel()).sum(0).reshape(*discs.shape, 64)


def legal_moves(mine: Squares, theirs: Squares) -> Squares:
    """Find the squares on which the mover may put a disc.

    Args:
        mine: For each board, the set of squares that hold the mover's discs.
        theirs: For each board, the set of squares that hold the other side's discs.

    Returns:
        A set of squares for each board, which is empty if the mover must pass.
    """
    return union(step(_runs(mine, theirs))) & ~(mine | theirs)


def flipped_by(disc: Squares, mine: Squares, theirs: Squares) -> Squares:
    """Find the discs that a move flips.

    Args:
        disc: For each board, a set that holds the square of one move.
        mine: For each board, the set of squares that hold the mover's discs.
        theirs: For each board, the set of squares that hold the other side's discs.

    Returns:
        A set of squares for each board, which is empty if the move closes no line.
    """
    runs = _runs(disc, theirs)
    return union(runs * (step(runs) & mine != 0))


def making_legal(disc: Squares, mine: Squares, theirs: Squares) -> Squares:
    """Find the squares that make a move legal.

    Args:
        disc: For each board, a set that holds the square of one move.
        mine: For each board, the set of squares that hold the mover's discs.
        theirs: For each board, the set of squares that hold the other side's discs.

    Returns:
        For each board, a set of the move's own square, the discs that it flips, and the mover's
        discs that close those lines.
    """
    runs = _runs(disc, theirs)
    closing = step(runs) & mine
    return disc | union((runs | closing) * (closing != 0))


def _runs(origins: Squares, theirs: Squares) -> Squares:
    """In each direction, the unbroken lines of their discs that start next to an origin."""
    runs = step(origins) & theirs
    for _ in range(5):
        runs |= step(runs) & theirs
    return runs


@dataclass(frozen=True)
class Boards:
    """Many Othello boards. Each field holds a set of squares, or a flag, for each board."""

    mover: Squares
    """The discs of the side that really moves next: a side without a move has already passed."""
    other: Squares
    """The discs of the other side."""
    black_to_move: Bool[np.ndarray, " board"]
    """Whether the mover is Black."""
    legal: Squares
    """The squares on which the mover may put a disc. There are none once the game is over."""

    @classmethod
    def of(cls, due: Squares, other: Squares, black_is_due: Bool[np.ndarray, " board"]) -> Self:
        """Make boards from their discs.

        Args:
            due: The discs of the side whose turn has come.
            other: The discs of the other side.
            black_is_due: Whether it is Black whose turn has come.

        Returns:
            The boards, on which that side has passed if it had no move.
        """
        legal = legal_moves(due, other)
        stuck = legal == 0
        legal[stuck] = legal_moves(other[stuck], due[stuck])
        return cls(
            np.where(stuck, other, due), np.where(stuck, due, other), black_is_due ^ stuck, legal
        )

    @classmethod
    def start(cls, n_boards: int) -> Self:
        """Set up the board on which every game begins.

        Args:
            n_boards: The number of copies.

        Returns:
            The boards, with Black to move.
        """
        black, white = (np.full(n_boards, SQUARE[a] | SQUARE[b]) for a, b in ((28, 35), (27, 36)))
        return cls.of(black, white, np.ones(n_boards, dtype=bool))

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(field[rows] for field in vars(self).values()))

    @property
    def black(self) -> Squares:
        """The squares that hold black discs."""
        return np.where(self.black_to_move, self.mover, self.other)

    @property
    def white(self) -> Squares:
        """The squares that hold white discs."""
        return np.where(self.black_to_move, self.other, self.mover)

    @property
    def discs(self) -> Int[np.ndarray, "board 64"]:
        """What stands on each square: 0 for nothing, 1 for a black disc and 2 for a white one."""
        return unpack(self.black) + 2 * unpack(self.white)

    def after(self, disc: Squares) -> Self:
        """Play one move on each board.

        Args:
            disc: For each board, a set that holds the square of one legal move.

        Returns:
            The new boards.
        """
        flipped = flipped_by(disc, self.mover, self.other)
        return self.of(self.other ^ flipped, self.mover | flipped | disc, ~self.black_to_move)


def random_square(sets: Squares, random: np.random.Generator) -> Int[np.ndarray, " board"]:
    """Draw one square from each set, with equal chances.

    Args:
        sets: A set of squares for each board.
        random: The generator to draw from.

    Returns:
        Indices into `SQUARE_NAMES`. An empty set gives 63.
    """
    rank = (random.random(len(sets)) * np.bitwise_count(sets)).astype(np.uint8)
    square = np.zeros(len(sets), dtype=np.uint64)
    # Bisection for the first square with `rank` members below it.
    for width in np.array([32, 16, 8, 4, 2, 1], dtype=np.uint64):
        square += width * (np.bitwise_count(sets << 64 - square - width) <= rank)
    return square.astype(np.int64)
