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
    """The first of these that each move does, or `"none"` if it does not resolve the threat:

    - `"move"`: the threatened piece leaves, whether or not it captures;
    - `"capture"`: another piece takes an attacker;
    - `"block"`: another piece cuts an attacker's line;
    - `"defend"`: the piece gains a defender.

    Args:
        squares: As indices from the mover's side, like concepts.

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
