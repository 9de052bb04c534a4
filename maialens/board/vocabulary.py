"""Maia-2's 1,880 moves, as the mover sees them: every board is played upward, as White does."""

from collections.abc import Iterator

import chess
import numpy as np

DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))
"""(file, rank) steps, clockwise from north: even ones are a rook's, odd ones a bishop's."""

JUMPS = ((1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2))

STEPS = (
    *((file * distance, rank * distance) for file, rank in DIRECTIONS for distance in range(1, 8)),
    *JUMPS,
)
"""The 64 ways in which a piece can be displaced: 8 directions x 7 distances, then the jumps."""


def step_of(move: chess.Move) -> tuple[int, int]:
    """How many files and ranks a move goes."""
    from_rank, from_file = divmod(move.from_square, 8)
    to_rank, to_file = divmod(move.to_square, 8)
    return to_file - from_file, to_rank - from_rank


def _in_policy_order() -> Iterator[chess.Move]:
    for origin in chess.SQUARES:
        moves = [chess.Move(origin, target) for target in reversed(chess.SQUARES)]
        for steps in (set(STEPS) - set(JUMPS), set(JUMPS)):
            yield from (move for move in moves if step_of(move) in steps)
    for file in range(8):
        for to_file in (file, file - 1, file + 1):
            if to_file in range(8):
                for piece in (chess.QUEEN, chess.ROOK, chess.BISHOP, chess.KNIGHT):
                    yield chess.Move(chess.square(file, 6), chess.square(to_file, 7), piece)


MOVES = tuple(_in_policy_order())
N_MOVES = len(MOVES)
NO_MOVE = -1

FROM_SQUARE = np.array([move.from_square for move in MOVES])
TO_SQUARE = np.array([move.to_square for move in MOVES])
PROMOTION = np.array([move.promotion or 0 for move in MOVES])
STEP = np.array([STEPS.index(step_of(move)) for move in MOVES])

INDEX = np.full((64, 64, 7), NO_MOVE)
"""A move's place in the policy, by from-square, to-square and promotion piece (0 for none)."""
INDEX[FROM_SQUARE, TO_SQUARE, PROMOTION] = np.arange(N_MOVES)

KING_SIDE, QUEEN_SIDE = (int(INDEX[chess.E1, target, 0]) for target in (chess.G1, chess.C1))
"""The moves that are castling when a king makes them."""
