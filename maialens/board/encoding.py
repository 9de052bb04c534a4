"""Maia-2's input planes and auxiliary targets."""

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board import vocabulary
from maialens.board.bitboards import NONE, SQUARE, Bitboards, unpack
from maialens.board.legal import legal_mask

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


def aux_targets(
    boards: Bitboards, move: Int[np.ndarray, " position"]
) -> Bool[np.ndarray, "position aux"]:
    """What the auxiliary head predicts of a move: pieces moved and captured, check, squares left
    and reached (two each in castling), and the legal moves."""
    after = boards.after(move)
    left, reached = boards.mine & ~after.mine, after.mine & ~boards.mine
    captured = boards.theirs & ~after.theirs
    return np.column_stack(
        [
            (boards.by_type & left != 0).T,
            (boards.by_type & captured != 0).T,
            after.flipped().in_check(),
            unpack(left),
            unpack(reached),
            legal_mask(boards),
        ]
    )
