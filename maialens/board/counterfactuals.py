"""Positions that differ from a given one by a single piece, and are still legal.

Squares are those of the real board. An altered position keeps its ratings and its game, loses its
history, and loses any castling right or en passant capture that it no longer has.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product, zip_longest
from typing import Literal

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board import plies
from maialens.board.notation import MoveLike, about_position, parse_board, parse_move
from maialens.board.positions import Moves, Positions

Squares = str | Sequence[str]
"""One square's name for all positions, or one for each."""
Kind = Literal["remove", "move", "add"]
Changes = dict[chess.Square, chess.Piece | None]


def remove_piece(positions: Positions, square: Squares, *, keep: Moves | None = None) -> Positions:
    """Take a piece off the board. `keep` is a move that must stay legal."""
    return _alter_each(positions, [square], keep, lambda board, at: {_occupied(board, at): None})


def move_piece(
    positions: Positions, origin: Squares, target: Squares, *, keep: Moves | None = None
) -> Positions:
    """Put a piece on any empty square, without changing whose turn it is."""

    def changes(board: chess.Board, origin: int, target: int) -> Changes:
        return {_occupied(board, origin): None, _vacant(board, target): board.piece_at(origin)}

    return _alter_each(positions, [origin, target], keep, changes)


def add_piece(
    positions: Positions, piece: str, square: Squares, *, keep: Moves | None = None
) -> Positions:
    """Put a new piece on an empty square: `"N"` is a white knight, and `"n"` a black one."""
    if piece not in list("PNBRQpnbrq"):
        raise ValueError(
            f"{piece!r} is not a piece to add. Use P N B R Q for White, or lower case for Black."
        )
    new = chess.Piece.from_symbol(piece)
    return _alter_each(positions, [square], keep, lambda board, at: {_vacant(board, at): new})


def counterfactuals(
    position: Positions,
    keep: MoveLike | None = None,
    kinds: Sequence[Kind] = ("remove", "move", "add"),
) -> tuple[Positions, list[str]]:
    """Every legal change of one piece in one position, and a name for each.

    Names read `-Nf3` (removed), `Nf3-d4` (moved) and `+pe5` (added), with Black's pieces in lower
    case. To patch against them, repeat the position: `position[[0] * len(altered)]`.
    """
    if len(position) != 1:
        raise ValueError(
            f"counterfactuals takes one position, not {len(position)}. Index them: positions[0]."
        )
    if unknown := set(kinds) - {"remove", "move", "add"}:
        raise ValueError(f"{unknown.pop()!r} is not 'remove', 'move' or 'add'.")
    (board,) = position.boards
    kept = [] if keep is None else [parse_move(board, keep)]
    found = {}
    for name, changes in _all_changes(board, kinds):
        with suppress(ValueError):
            found[name] = _altered(board, changes, kept)
    return position[[0] * len(found)].with_boards(list(found.values())), list(found)


def without_each_piece(
    positions: Positions, keep: Bool[np.ndarray, "position move"]
) -> Iterator[tuple[Positions, Int[np.ndarray, " n"], Int[np.ndarray, " n"]]]:
    """Rounds in which positions lose one piece each, until all that can go have gone once.

    Yields the whole batch, the rows that were altered, and the squares that were emptied.
    """
    boards = positions.boards
    options: list[list[tuple[chess.Square, chess.Board]]] = []
    for board, flags in zip(boards, keep, strict=True):
        kept = [move for move in board.legal_moves if flags[plies.move_index(move, board.turn)]]
        options.append([])
        for square in board.piece_map():
            with suppress(ValueError):
                options[-1].append((square, _altered(board, {square: None}, kept)))
    for choices in zip_longest(*options):
        rows, squares = np.array(
            [(row, choice[0]) for row, choice in enumerate(choices) if choice]
        ).T
        altered = [
            choice[1] if choice else board for choice, board in zip(choices, boards, strict=True)
        ]
        yield positions.with_boards(altered), rows, squares


def _all_changes(board: chess.Board, kinds: Sequence[Kind]) -> Iterator[tuple[str, Changes]]:
    names, empty = chess.SQUARE_NAMES, list(chess.SquareSet(~board.occupied & chess.BB_ALL))
    for origin, piece in sorted(board.piece_map().items()):
        if "remove" in kinds:
            yield f"-{piece}{names[origin]}", {origin: None}
        for target in empty if "move" in kinds else ():
            yield f"{piece}{names[origin]}-{names[target]}", {origin: None, target: piece}
    for symbol, target in product("PNBRQpnbrq", empty) if "add" in kinds else ():
        yield f"+{symbol}{names[target]}", {target: chess.Piece.from_symbol(symbol)}


def _alter_each(
    positions: Positions,
    squares: list[Squares],
    keep: Moves | None,
    changes: Callable[..., Changes],
) -> Positions:
    columns = [positions.one_each(given, "squares") for given in squares]
    kept = [None] * len(positions) if keep is None else positions.one_each(keep, "moves")
    boards = []
    for row, (board, move, *names) in enumerate(zip(positions.boards, kept, *columns, strict=True)):
        with about_position(row):
            wanted = changes(board, *map(_square, names))
            boards.append(
                _altered(board, wanted, [] if move is None else [parse_move(board, move)])
            )
    return positions.with_boards(boards)


def _altered(board: chess.Board, changes: Changes, kept: list[chess.Move]) -> chess.Board:
    altered = board.copy(stack=False)
    for square, piece in changes.items():
        altered.set_piece_at(square, piece)
    altered.castling_rights = altered.clean_castling_rights()
    if altered.status() & chess.Status.INVALID_EP_SQUARE:
        altered.ep_square = None
    parse_board(altered)
    for move in kept:
        if not altered.is_legal(move):
            raise ValueError(f"{move} would not be legal in {altered.fen()!r}.")
    return altered


def _square(name: str) -> chess.Square:
    if str(name).lower() not in chess.SQUARE_NAMES:
        raise ValueError(f"{name!r} is not a square. Name one as in 'e4'.")
    return chess.parse_square(name.lower())


def _occupied(board: chess.Board, square: chess.Square) -> chess.Square:
    if not board.piece_at(square):
        raise ValueError(f"There is no piece on {chess.square_name(square)}.")
    return square


def _vacant(board: chess.Board, square: chess.Square) -> chess.Square:
    if board.piece_at(square):
        raise ValueError(f"{chess.square_name(square)} is not empty. Remove its piece first.")
    return square
