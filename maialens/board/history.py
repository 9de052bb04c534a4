"""The boards that came before a position, and how an alteration reaches them.

Maia-1 reads seven earlier boards. If a piece were altered on the present board alone, the network
would see it vanish or appear by no move, so the alteration is carried back:

1. A removed piece is followed through its earlier moves, and taken off every board.
2. An added piece stands on its square on every board on which that square is empty.
3. A moved piece is removed, and then added.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Int, Shaped, UInt64

from maialens.board.bitboards import Bitboards

HISTORY = 7
"""How many earlier boards a position keeps, for models that read them."""


def turned(
    boards: UInt64[np.ndarray, "*board 10"], plies_ago: Int[np.ndarray, "*board"]
) -> UInt64[np.ndarray, "*board 10"]:
    """Earlier boards from the present mover's side in place of their own mover's, or back."""
    flipped = Bitboards.from_array(boards).flipped().to_array()
    return np.where(plies_ago[..., None] % 2, flipped, boards)


def before_double_step(plies: Shaped[np.ndarray, " position"]) -> Bitboards:
    """The boards, with the pawn of a known double step back on its first square."""
    boards, file = Bitboards.from_array(plies["board"]), plies["double_step"].astype(np.uint64)
    reached, left = file << 32, file << 48
    # An alteration may have put another piece on the square that the pawn left.
    boards = Bitboards.from_array(boards.to_array() & ~(reached | left)[:, None])
    return replace(boards, pawns=boards.pawns | left, theirs=boards.theirs | left)


def carried_back(
    plies: Shaped[np.ndarray, "position ply"],
    plies_ago: Int[np.ndarray, "position ply"],
    altered: UInt64[np.ndarray, "position 10"],
) -> Shaped[np.ndarray, "position ply"]:
    """Rows of `PLY`, newest first, as they would be if the newest boards were `altered`."""
    boards = turned(plies["board"], plies_ago)
    old, new = Bitboards.from_array(boards), Bitboards.from_array(altered)
    added = np.where(plies_ago % 2, plies["added"].byteswap(), plies["added"])
    removed, arrived = ~old.empty[:, 0] & new.empty, old.empty[:, 0] & ~new.empty
    if (np.bitwise_count([removed, arrived]) > 1).any():
        raise ValueError("An alteration removes, adds or moves one piece.")

    trail = _trail(old, added, removed)
    placed = arrived[:, None] & (old.empty | trail)
    boards = boards & ~trail[..., None] | altered[:, None] & placed[..., None]
    # The alteration may also have ended a castling right or an en passant capture.
    boards[plies_ago == 0] = altered.repeat((plies_ago == 0).sum(1), axis=0)
    added = added & ~trail | placed

    plies = plies.copy()
    plies["board"] = turned(boards, plies_ago)
    plies["added"] = np.where(plies_ago % 2, added.byteswap(), added)
    gone = np.where(plies_ago % 2, trail.byteswap(), trail)
    plies["double_step"] &= ~(gone >> 32).astype(np.uint8)
    return plies


def _trail(
    boards: Bitboards, added: UInt64[np.ndarray, "position ply"], square: UInt64[np.ndarray, " _"]
) -> UInt64[np.ndarray, "position ply"]:
    """Where the piece that is now on a square stood on each board."""
    side = np.where((square & boards.mine[:, 0] != 0)[:, None], boards.mine, boards.theirs)
    # Castling moves two pieces of one side at once, and only one of them is a king.
    is_king = (square & boards.kings[:, 0] != 0)[:, None]
    alike = side & ~added & np.where(is_king, boards.kings, ~boards.kings)
    trail = [square & ~added[:, 0]]
    for later, earlier in zip(alike.T, alike.T[1:], strict=False):
        trail.append(np.where(trail[-1] & ~earlier, earlier & ~later, trail[-1]))
    # A piece that an earlier alteration added has never moved.
    return np.column_stack(trail) | added & (square & added[:, 0])[:, None]
