"""Concepts about moves: the last one, one that is given, and those of a puzzle's solution.

| name | true |
|---|---|
| `last_move_from`, `last_move_to` | on the square that the opponent's last move left, or reached |
| `has_just_captured` | of a position, if the opponent's last move was a capture |
| `move_hangs_piece` | of a position, if the played move, or the given one, hangs a piece |
| `solution_1_from`, `solution_3_to`, ... | on the square that that move leaves, or reaches |
| `solution_from`, `solution_to`, `solution` | on those squares, or on both, of all its moves |
| `altered` | on the squares on which an altered position differs from its `original` |

A solution's moves count from 1, over both sides: 2 is the opponent's reply. A solution that is too
short has no such square. Castling is the king's move, and en passant reaches the empty square.

A move *hangs a piece* if the opponent can then take a knight, bishop, rook or queen, and the mover
ends with less material than before the move. Both sides go on capturing on that square, by legal
moves, for as long as it pays. The piece may have been hanging before the move.
"""

import re
from contextlib import suppress

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board.bitboards import SQUARE, Bitboards, Squares, unpack
from maialens.board.legal import legal_mask
from maialens.board.positions import Positions
from maialens.board.vocabulary import TO_SQUARE

OF_THE_LAST_MOVE = ("last_move_from", "last_move_to", "has_just_captured")
HANGS_PIECE, ALTERED = "move_hangs_piece", "altered"
OF_THE_SOLUTION = re.compile(r"solution(?:_([1-9][0-9]*))?(?:_(from|to))?")

_WORTH = np.array([1, 3, 3, 5, 9, 0])
_ENDS = {"from": [slice(0, 2)], "to": [slice(2, 4)], None: [slice(0, 2), slice(2, 4)]}


def check_known(positions: Positions, name: str) -> None:
    """Refuse a concept about moves that are not known, since "false" would be a guess."""
    if name in OF_THE_LAST_MOVE:
        is_known = positions.history(1)[2] | positions.before_history()[1]
        if not is_known.all():
            raise ValueError(
                f"{name} is about the last move, and position {is_known.argmin()} has no history. "
                "Give its moves with its FEN, or leave out those whose `last_moves` is None."
            )
    elif OF_THE_SOLUTION.fullmatch(name) and len(positions) and not any(positions.solutions):
        raise ValueError(
            f"{name} is about a puzzle's solution, and these positions have none. Read puzzles "
            "with Positions.from_file, or call positions.with_solutions(...). An altered position "
            "keeps its solution only if all of it is still legal."
        )


def label_moves(
    positions: Positions, move: Int[np.ndarray, " position"], names: set[str]
) -> dict[str, Bool[np.ndarray, "position *square"]]:
    """The flags of those names that are concepts of this file, with the real board's squares."""
    found = {}
    for name in names:
        if match := OF_THE_SOLUTION.fullmatch(name):
            plies = slice(int(match[1]) - 1, int(match[1])) if match[1] else slice(None)
            found[name] = _squares_of([line[plies] for line in positions.solutions], match[2])
        elif name in ("last_move_from", "last_move_to"):
            lines = [[last] if last else [] for last in positions.last_moves]
            found[name] = _squares_of(lines, name.removeprefix("last_move_"))
        elif name == "has_just_captured":
            before, now = positions.history(1)[0].mine, positions.bitboards.mine
            found[name] = np.bitwise_count(now) < np.bitwise_count(before)
        elif name == HANGS_PIECE:
            found[name] = _hangs_piece(positions.bitboards, move)
        elif name == ALTERED:
            found[name] = _differing(positions, positions.original)
    return found


def altered_in_pairs(first: Positions, second: Positions) -> Bool[np.ndarray, "position 64"]:
    """The concept `altered` for pairs, of which either side may be the altered one, or both."""
    are_twins = np.array_equal(first.identity, second.identity)
    if are_twins and (between := _differing(first, second)).any():
        return between
    with suppress(ValueError):
        return _differing(first, first.original)
    return _differing(second, second.original)


def _differing(first: Positions, second: Positions) -> Bool[np.ndarray, "position 64"]:
    changed = np.bitwise_or.reduce(first.bitboards.pieces ^ second.bitboards.pieces, axis=-1)
    return unpack(np.where(first.white_to_move, changed, changed.byteswap()))


def _squares_of(lines: list[list[str]], end: str | None) -> Bool[np.ndarray, "position 64"]:
    flags = np.zeros((len(lines), 64), dtype=bool)
    for row, line in zip(flags, lines, strict=True):
        row[[chess.parse_square(move[part]) for move in line for part in _ENDS[end]]] = True
    return flags


def _hangs_piece(
    boards: Bitboards, move: Int[np.ndarray, " position"]
) -> Bool[np.ndarray, " position"]:
    replying = boards.after(move).flipped()
    return -_lead_after_captures(replying, replying.theirs & ~replying.pawns) < _lead(boards)


def _lead(boards: Bitboards) -> Int[np.ndarray, " position"]:
    """The mover's material less the opponent's, in pawns."""
    return np.bitwise_count(boards.pieces) @ np.concatenate([_WORTH, -_WORTH])


def _lead_after_captures(boards: Bitboards, victims: Squares) -> Int[np.ndarray, " position"]:
    """The mover's lead after its best exchange on one of some squares, or after none."""
    lead, (row, move) = _lead(boards), legal_mask(boards).nonzero()
    captures = SQUARE[TO_SQUARE[move]] & victims[row] != 0
    if captures.any():
        row, move = row[captures], move[captures]
        replying, square = boards[row].after(move).flipped(), SQUARE[TO_SQUARE[move]].byteswap()
        np.maximum.at(lead, row, -_lead_after_captures(replying, square))
    return lead
