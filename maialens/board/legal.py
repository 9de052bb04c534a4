"""Legal moves for many boards at once.

1. Rays from the king find the checks, which limit where pieces may land, and the pins, which
   limit the directions in which they may leave.
2. All pieces of all boards advance together, giving the set of target squares for each step.
3. A move is legal when its target is in the set for its step.
"""

from dataclasses import replace

import chess
import numpy as np
from jaxtyping import Bool, UInt64

from maialens.board import vocabulary as moves
from maialens.board.bitboards import (
    EAST,
    NONE,
    NORTH,
    NORTH_EAST,
    NORTH_WEST,
    RANK,
    SQUARE,
    WEST,
    Bitboards,
    Squares,
    jump,
    slide,
    step,
    union,
    unpack,
)

_CAPTURES = [NORTH_EAST, NORTH_WEST]
_OPPOSITE = (np.arange(8) + 4) % 8
# Promotions have target sets of their own, one per direction, after those of the steps.
_TARGET_SET = np.where(moves.PROMOTION > 0, len(moves.STEPS) + moves.STEP // 7, moves.STEP)


def legal_mask(boards: Bitboards) -> Bool[np.ndarray, "position move"]:
    """Which of the policy's moves are legal on each board."""
    flags = unpack(_targets(boards).T)
    return flags.reshape(-1, flags.shape[1] * 64).take(_TARGET_SET * 64 + moves.TO_SQUARE, axis=1)


def legal_targets(boards: Bitboards) -> Squares:
    """The squares on which some legal move lands: none in mate and stalemate."""
    return union(_targets(boards))


def legal_captures(boards: Bitboards) -> Squares:
    """The squares on which some legal capture lands."""
    return legal_targets(boards) & boards.theirs | union(_en_passant(boards))


def _targets(boards: Bitboards) -> UInt64[np.ndarray, "step position"]:
    landing, free = _checks_and_pins(boards)
    lines = np.empty((8, 7, len(boards)), dtype=np.uint64)
    front = boards.sliders & free
    for distance in range(7):
        front = step(front)
        lines[:, distance] = front & landing
        front &= boards.empty
    jumps = jump(boards.knights & np.bitwise_and.reduce(free)) & landing

    stepped = step(boards.pawns & free)
    pushed = stepped[NORTH] & boards.empty
    pawn_moves = np.zeros_like(stepped)
    pawn_moves[NORTH] = pushed & landing
    pawn_moves[_CAPTURES] = stepped[_CAPTURES] & boards.theirs & landing
    lines[:, 0] |= pawn_moves & ~RANK[7]
    lines[NORTH, 1] |= (pushed & RANK[2]) << 8 & boards.empty & landing
    lines[_CAPTURES, 0] |= _en_passant(boards)

    king = boards.kings & boards.mine
    # Lifted, so that it does not shield the squares behind it.
    danger = union(replace(boards, mine=boards.mine ^ king).their_attacks())
    lines[:, 0] |= step(king) & ~boards.mine & ~danger
    for direction, rook, target in ((EAST, chess.H1, chess.G1), (WEST, chess.A1, chess.C1)):
        between = np.uint64(chess.between(chess.E1, rook))
        crossed = np.uint64(chess.between(chess.E1, target)) | SQUARE[target] | SQUARE[chess.E1]
        blocked = between & ~boards.empty | crossed & danger
        lines[direction, 1] |= SQUARE[target] * (
            (boards.castling & SQUARE[rook] != 0) & (blocked == 0)
        )
    return np.concatenate([*lines, jumps, pawn_moves & RANK[7]])


def pinned_by_direction(boards: Bitboards) -> UInt64[np.ndarray, "direction position"]:
    """The mover's pieces that are pinned to its king, by their direction from it."""
    from_king = slide(boards.kings & boards.mine, boards.empty)
    return from_king & slide(boards.sliders & boards.theirs, boards.empty)[_OPPOSITE] & boards.mine


def _checks_and_pins(
    boards: Bitboards,
) -> tuple[Squares, UInt64[np.ndarray, "direction position"]]:
    """Where pieces other than the king may land, and which may leave in each direction."""
    king = boards.kings & boards.mine
    rays = slide(king, boards.empty)
    checking_rays = rays * (rays & boards.sliders & boards.theirs != 0)
    close_checkers = boards.theirs & (
        union(jump(king)) & boards.knights | union(step(king)[_CAPTURES]) & boards.pawns
    )
    answers = union(checking_rays) | close_checkers
    n_checks = np.bitwise_count(answers & boards.theirs)
    landing = np.select([n_checks == 0, n_checks == 1], [~boards.mine, answers], NONE)

    pinned = pinned_by_direction(boards)
    return landing, boards.mine & ~union(pinned) | pinned | pinned[_OPPOSITE]


def _en_passant(boards: Bitboards) -> UInt64[np.ndarray, "2 position"]:
    # Two pawns leave their squares at once, which pins do not describe: play it and look.
    targets = step(boards.pawns & boards.mine)[_CAPTURES] & boards.en_passant
    side, row = targets.nonzero()
    if len(row):
        target = unpack(targets[side, row]).argmax(-1)
        move = moves.INDEX[target - np.array([9, 7])[side], target, 0]
        targets[side, row] *= ~boards[row].after(move).in_check()
    return targets
