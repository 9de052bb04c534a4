"""The tactical concepts of "Playing Dumb", and the pieces that are at stake in them.

Each is about the side to move. Its `_opponent` twin is the same with the turn handed over.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import chess
import numpy as np

from maialens.board.bitboards import Bitboards, Squares, jump, slide, step, union
from maialens.board.legal import pinned_by_direction

FORKED = {
    "pawn": ("knight", "bishop", "rook", "queen", "king"),
    "knight": ("rook", "queen", "king"),
    "bishop": ("rook", "queen", "king"),
    "rook": ("queen", "king"),
}
"""For each kind of piece, the kinds of which it must attack two."""
_BACKWARD_DIAGONALS, _IN_DANGER_FROM = [3, 5], 5


def forked(boards: Bitboards, by: str) -> Squares:
    """The opponent's pieces that an unpinned piece of the mover's forks."""
    targets = boards.theirs & union(np.stack([_of_kind(boards, kind) for kind in FORKED[by]]))
    # From the targets, back along the ways by which such a piece attacks.
    if by in ("bishop", "rook"):
        back = slide(targets, boards.empty)[int(by == "bishop") :: 2]
    else:
        back = jump(targets) if by == "knight" else step(targets)[_BACKWARD_DIAGONALS]
    twice = union(back[1:] & np.bitwise_or.accumulate(back)[:-1])
    forkers = twice & _of_kind(boards, by) & boards.mine & ~union(pinned_by_direction(boards))
    alone = replace(boards, mine=forkers, theirs=~boards.empty & ~forkers)
    return union(alone.my_attacks()) & targets


def pinned(boards: Bitboards, kind: str) -> Squares:
    """The mover's pieces of one kind that are pinned to its king."""
    return union(pinned_by_direction(boards)) & _of_kind(boards, kind)


def king_in_danger(boards: Bitboards) -> Squares:
    """The mover's king, if the opponent attacks five or more of the squares beside it."""
    king = boards.kings & boards.mine
    attacked = union(step(king)) & union(boards.their_attacks())
    return king * (np.bitwise_count(attacked) >= _IN_DANGER_FROM)


def _of_kind(boards: Bitboards, kind: str) -> Squares:
    return boards.by_type[chess.PIECE_NAMES.index(kind) - 1]


_AT_STAKE: dict[str, Callable[[Bitboards], Squares]] = {
    "king_in_danger": king_in_danger,
    **{f"has_{kind}_fork": partial(forked, by=kind) for kind in FORKED},
    **{f"{kind}_pinned": partial(pinned, kind=kind) for kind in (*FORKED, "queen")},
}
TACTICAL_CONCEPTS = tuple(f"{name}_{side}" for name in _AT_STAKE for side in ("mine", "opponent"))
"""The 20 names for a king in danger, a fork or a pin, such as `has_knight_fork_opponent`."""


def at_stake(boards: Bitboards, name: str) -> Squares:
    """The pieces that a tactical concept is about, from the mover's side. It holds if there are
    any."""
    name, _, side = name.rpartition("_")
    return (
        _AT_STAKE[name](boards) if side == "mine" else _AT_STAKE[name](boards.passed()).byteswap()
    )
