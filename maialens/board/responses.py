"""How a move answers the threat on a square."""

import chess
import numpy as np
from jaxtyping import Int, Shaped

from maialens.board.bitboards import SQUARE, Bitboards
from maialens.board.concepts import threats_resolved
from maialens.board.positions import Moves, Positions

RESPONSES = ("move", "capture", "block", "defend")


def threat_responses(
    positions: Positions, squares: Int[np.ndarray, " position"], moves: Moves
) -> Shaped[np.ndarray, " position"]:
    """Say how each move answers the threat to a piece.

    Args:
        positions: Positions in which a piece of the mover's has more attackers than defenders.
        squares: That piece's square in each position, from 0 (a1) to 63 (h8) and from the mover's
            side, as in the names of concepts.
        moves: One move for all positions or one for each, on the real board.

    Returns:
        For each position, `"none"` if the move does not resolve the threat, or else the first that
        applies of `"move"` (the piece leaves, whether or not it captures), `"capture"` (another
        piece takes an attacker), `"block"` (another piece cuts an attacker's line) and `"defend"`
        (the piece gains a defender).

    >>> positions = Positions.from_fens(["k3r3/8/8/8/4N3/8/8/1R5K w - - 0 30"] * 3, elo=1500)
    >>> threat_responses(positions, np.full(3, chess.E4), ["Nc3", "Re1", "Kg1"]).tolist()
    ['move', 'defend', 'none']
    """
    move, boards, square = positions.move_indices(moves), positions.bitboards, SQUARE[squares]
    after = boards.after(move)

    def n_attackers(boards: Bitboards) -> np.ndarray:
        return (boards.their_attacks() & square != 0).sum(0)

    # The victim as a piece of no kind: it still blocks lines, but attacks nothing.
    captured = boards.theirs & ~after.theirs
    harmless = boards.to_array()
    harmless[:, : len(chess.PIECE_TYPES)] &= ~captured[:, None]
    conditions = [
        ~threats_resolved(boards, move)[np.arange(len(move)), squares],
        after.mine & square == 0,
        n_attackers(Bitboards.from_array(harmless)) < n_attackers(boards),
        n_attackers(after) < n_attackers(boards),
    ]
    return np.select(conditions, ["none", *RESPONSES[:-1]], RESPONSES[-1])
