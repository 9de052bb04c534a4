"""Maia-2's input planes, and the size of its auxiliary head."""

import chess
import numpy as np
from jaxtyping import Bool

from maialens.board import vocabulary
from maialens.board.bitboards import NONE, SQUARE, Bitboards, unpack

N_PLANES = 18
N_AUX = 6 + 6 + 1 + 64 + 64 + vocabulary.N_MOVES


def planes(boards: Bitboards) -> Bool[np.ndarray, "position 18 8 8"]:
    """My pieces, theirs, the turn, four castling rights, and en passant. Row 0 is my first rank."""
    rooks = SQUARE[[chess.H1, chess.A1, chess.H8, chess.A8]]
    sets = np.column_stack(
        [
            boards.pieces,
            np.full(len(boards), ~NONE),
            (boards.castling[:, None] & rooks != 0) * ~NONE,
            boards.en_passant,
        ]
    )
    return unpack(sets).reshape(-1, N_PLANES, 8, 8)
