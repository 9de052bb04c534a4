"""Leela Chess Zero's input planes and policy layout."""

import chess
import numpy as np
from jaxtyping import Bool, Int, UInt8
from torch import Tensor

from maialens.board import vocabulary
from maialens.board.bitboards import NONE, SQUARE, unpack
from maialens.board.positions import Positions

N_PLANES = 112
_PROMOTIONS = (chess.ROOK, chess.BISHOP, chess.QUEEN)


def planes(positions: Positions) -> UInt8[np.ndarray, "position 112 8 8"]:
    """Eight boards, newest first; castling; Black to move; the fifty-move count; zeros; ones."""
    # lc0 fills the history that it is not given, but puts nothing before the start of a game.
    filler, from_start = positions.before_history()
    sets, filling = [], filler.pieces * ~from_start[:, None]
    for plies_ago in range(8):
        boards, repeated, known = positions.history(plies_ago)
        sets += [np.where(known[:, None], boards.pieces, filling), repeated[:, None] * ~NONE]
    rooks = SQUARE[[chess.A1, chess.H1, chess.A8, chess.H8]]
    constants = np.column_stack(
        [
            positions.bitboards.castling[:, None] & rooks != 0,
            ~positions.white_to_move,
            positions.halfmove_clock.clip(max=255),
            np.zeros(len(positions)),
            np.ones(len(positions)),
        ]
    ).astype(np.uint8)
    squares = [unpack(np.hstack(sets)).view(np.uint8), constants[..., None].repeat(64, axis=-1)]
    return np.hstack(squares).reshape(-1, N_PLANES, 8, 8)


def king_at_home(planes: UInt8[Tensor, "batch 112 8 8"]) -> Bool[Tensor, " batch"]:
    """Whether the mover's king is on its first square, so that e1g1 and e1c1 would be castling."""
    return planes[:, chess.KING - 1, 0, chess.square_file(chess.E1)].bool()


def _policy_place(move: chess.Move) -> int:
    step = vocabulary.step_of(move)
    # Promotion to a knight is the plain pawn move.
    plane = vocabulary.STEPS.index(step)
    if move.promotion in _PROMOTIONS:
        plane = 64 + 3 * (step[0] + 1) + _PROMOTIONS.index(move.promotion)
    return 64 * plane + move.from_square


POLICY_PLACES: Int[np.ndarray, " move"] = np.array([_policy_place(m) for m in vocabulary.MOVES])
"""Where each of Maia-2's moves is in the flattened policy planes."""

CASTLING_PLACES = {
    vocabulary.KING_SIDE: _policy_place(chess.Move(chess.E1, chess.H1)),
    vocabulary.QUEEN_SIDE: _policy_place(chess.Move(chess.E1, chess.A1)),
}
"""Where two of them are instead when the king makes them: it takes its rook."""
