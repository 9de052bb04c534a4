"""Positions that differ from a given one by a single piece, and are still legal.

Squares are those of the real board. An altered position keeps its ratings, its game, its counters,
its `meta`, its played move and its solution if those are still legal, and its history, through
which the alteration is carried back (see `maialens.board.carrying_back`). It loses any castling
right or en passant capture that it no longer has.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import product, zip_longest
from typing import Literal, get_args

import chess
import numpy as np
from jaxtyping import Bool, Float, Int

from maialens.board import plies
from maialens.board.notation import MoveLike, about_position, parse_board, parse_move, parse_square
from maialens.board.positions import Moves, Positions
from maialens.board.solutions import is_playable

Squares = str | Sequence[str]
"""One square's name for all positions, or one for each. It is on the real board, unless it is a
`MoverSquare`, as the labels of a summary over both colours are."""
Kind = Literal["remove", "move", "add"]
Changes = dict[chess.Square, chess.Piece | None]


def remove_piece(
    positions: Positions, square: Squares, *, keep: Moves | None = None, skip: bool = False
) -> Positions:
    """The positions with one piece taken off the board, and off each earlier board of the game.

    Args:
        positions: The positions to alter.
        square: The piece's square on the real board: one for all positions, or one for each.
        keep: A move that must stay legal: one for all positions, or one for each.
        skip: Leave out the boards that cannot be altered so, or whose square is `None`, instead of
            raising an error.

    Returns:
        The altered positions. Their `original` holds those that they were made from, and their
        `skipped` says which rows were left out, and why.

    >>> position = Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> remove_piece(position, "d5").fens
    ['4k3/8/8/8/4N3/8/8/4K3 w - - 0 30']
    """
    return _alter_each(
        positions, [square], keep, skip, lambda board, at: {_occupied(board, at): None}
    )


def move_piece(
    positions: Positions,
    origin: Squares,
    target: Squares,
    *,
    keep: Moves | None = None,
    skip: bool = False,
) -> Positions:
    """The positions with one piece put on any empty square, and the same side to move.

    On earlier boards of the game, the piece stands on `target` for as long as that square has been
    empty. Before that, it stands where it really stood.

    Args:
        positions: The positions to alter.
        origin: The piece's square on the real board: one for all positions, or one for each.
        target: The empty square to put it on, given in the same way.
        keep: A move that must stay legal: one for all positions, or one for each.
        skip: Leave out the boards that cannot be altered so, or whose square is `None`, instead of
            raising an error.

    Returns:
        The altered positions. Their `original` holds those that they were made from, and their
        `skipped` says which rows were left out, and why.

    >>> position = Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> move_piece(position, "e4", "a1").fens
    ['4k3/8/8/3p4/8/8/8/N3K3 w - - 0 30']
    """

    def changes(board: chess.Board, origin: int, target: int) -> Changes:
        return {_occupied(board, origin): None, _vacant(board, target): board.piece_at(origin)}

    return _alter_each(positions, [origin, target], keep, skip, changes)


def add_piece(
    positions: Positions,
    piece: str,
    square: Squares,
    *,
    keep: Moves | None = None,
    skip: bool = False,
) -> Positions:
    """The positions with a new piece on an empty square.

    On earlier boards of the game, the piece stands there for as long as that square has been empty.
    Before that, it waits on the nearest empty square.

    Args:
        positions: The positions to alter.
        piece: The piece's letter as in a FEN: `"N"` is a white knight, and `"n"` a black one.
        square: An empty square of the real board: one for all positions, or one for each.
        keep: A move that must stay legal: one for all positions, or one for each.
        skip: Leave out the boards that cannot be altered so, or whose square is `None`, instead of
            raising an error.

    Returns:
        The altered positions. Their `original` holds those that they were made from, and their
        `skipped` says which rows were left out, and why.

    >>> position = Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> add_piece(position, "P", "d3").fens
    ['4k3/8/8/3p4/4N3/3P4/8/4K3 w - - 0 30']
    """
    if piece not in list("PNBRQpnbrq"):
        raise ValueError(
            f"{piece!r} is not a piece to add. Use P N B R Q for White, or lower case for Black."
        )
    new = chess.Piece.from_symbol(piece)
    return _alter_each(positions, [square], keep, skip, lambda board, at: {_vacant(board, at): new})


def counterfactuals(
    position: Positions,
    keep: MoveLike | None = None,
    kinds: Sequence[Kind] = ("remove", "move", "add"),
) -> tuple[Positions, list[str]]:
    """Every legal change of one piece in one position, and a name for each.

    To patch against them, take their `original`, which repeats the position.

    Args:
        position: A single position.
        keep: A move that must stay legal. Changes that would make it illegal are left out.
        kinds: Which changes to make, of `"remove"`, `"move"` and `"add"`.

    Returns:
        The altered positions, and their names. Names read `-Nf3` (removed), `Nf3-d4` (moved) and
        `+pe5` (added), with the real board's squares and Black's pieces in lower case.

    >>> position = Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> altered, names = counterfactuals(position, kinds=["remove"])
    >>> len(altered), names
    (2, ['-Ne4', '-pd5'])
    """
    if len(position) != 1:
        raise ValueError(
            f"counterfactuals takes one position, not {len(position)}. Index them: positions[0]."
        )
    check_kinds(kinds)
    (board,) = position.without_history().boards
    kept = [] if keep is None else [parse_move(board, keep)]
    found = {}
    for name, changes in _all_changes(board, kinds):
        with suppress(ValueError):
            found[name] = _altered(board, changes, kept)
    return position[[0] * len(found)].with_alterations(list(found.values())), list(found)


def check_kinds(kinds: Sequence[Kind]) -> None:
    if unknown := set(kinds) - set(get_args(Kind)):
        raise ValueError(f"{unknown.pop()!r} is not 'remove', 'move' or 'add'.")


def from_lowest_value(
    board: chess.Board,
    kind: Kind,
    values: Float[np.ndarray, "12 64"],
    protected: Set[int],
    lines: Sequence[Sequence[str]],
) -> Iterator[chess.Board]:
    """The legal boards after one kind of change, of which each is made only when it is asked for.

    Args:
        board: The board to alter.
        kind: The kind of change.
        values: A value for each piece on each square, from the mover's side, in the order of
            `Bitboards.pieces`. Boards come in the order of their pieces' total, lowest first.
        protected: The real squares that must stay as they are.
        lines: Lines of moves that must stay legal.
    """
    by_square = values.T[plies.mover_square(np.arange(64), board.turn)].tolist()
    standing = board.piece_map()

    def value(piece: chess.Piece, square: chess.Square) -> float:
        return by_square[square][piece.piece_type - 1 + 6 * (piece.color != board.turn)]

    def gain(changes: Changes) -> float:
        return sum(
            value(new, at) if new else -value(standing[at], at) for at, new in changes.items()
        )

    allowed = (each for _, each in _all_changes(board, [kind]) if protected.isdisjoint(each))
    for changes in sorted(allowed, key=gain):
        altered = _changed(board, changes)
        if all(is_playable(altered, line) for line in lines):
            with suppress(ValueError):
                yield parse_board(altered)


def without_each_piece(
    positions: Positions, keep: Bool[np.ndarray, "position move"]
) -> Iterator[tuple[Positions, Int[np.ndarray, " n"], Int[np.ndarray, " n"]]]:
    """Rounds in which positions lose one piece each, until all that can go have gone once.

    Args:
        positions: The positions to alter. Their histories are kept, less the piece.
        keep: For each position, flags over the policy for the moves that must stay legal.

    Yields:
        The whole batch, the rows that were altered, and the real squares that were emptied.
    """
    boards = positions.without_history().boards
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
        yield positions.with_alterations(altered), rows, squares


def _all_changes(board: chess.Board, kinds: Sequence[Kind]) -> Iterator[tuple[str, Changes]]:
    names, empty = chess.SQUARE_NAMES, list(chess.SquareSet(~board.occupied & chess.BB_ALL))
    for origin, piece in sorted(board.piece_map().items()):
        name = f"{piece}{names[origin]}"
        if "remove" in kinds:
            yield f"-{name}", {origin: None}
        for target in empty if "move" in kinds else ():
            yield f"{name}-{names[target]}", {origin: None, target: piece}
    for symbol, target in product("PNBRQpnbrq", empty) if "add" in kinds else ():
        yield f"+{symbol}{names[target]}", {target: chess.Piece.from_symbol(symbol)}


def _alter_each(
    positions: Positions,
    squares: list[Squares],
    keep: Moves | None,
    skip: bool,
    changes: Callable[..., Changes],
) -> Positions:
    columns = [positions.one_each(given, "squares") for given in squares]
    kept = [] if keep is None else positions.move_names(positions.move_indices(keep))
    boards, skipped = {}, {}
    present = positions.without_history().boards
    for row, (board, *names) in enumerate(zip(present, *columns, strict=True)):
        if skip and None in names:
            skipped[row] = "It has no such square."
            continue
        with about_position(row):
            # A name that is no square's is the caller's mistake, and is never skipped.
            at = [parse_square(name, board.turn) for name in names]
        try:
            moves = list(map(chess.Move.from_uci, kept[row : row + 1]))
            boards[row] = _altered(board, changes(board, *at), moves)
        except ValueError as error:
            if not skip:
                cure = "Pass skip=True to leave out such boards."
                raise ValueError(f"Position {row}: {error} {cure}") from None
            skipped[row] = str(error)
    return replace(positions[list(boards)].with_alterations([*boards.values()]), skipped=skipped)


def _changed(board: chess.Board, changes: Changes) -> chess.Board:
    altered = board.copy(stack=False)
    for square, piece in changes.items():
        altered.set_piece_at(square, piece)
    altered.castling_rights = altered.clean_castling_rights()
    if altered.ep_square and altered.status() & chess.Status.INVALID_EP_SQUARE:
        altered.ep_square = None
    return altered


def _altered(board: chess.Board, changes: Changes, kept: list[chess.Move]) -> chess.Board:
    """The changed board, which must be legal and allow some moves."""
    altered = _changed(board, changes)
    try:
        parse_board(altered)
    except ValueError as error:
        # Its last sentence is a cure for someone who wrote the FEN.
        raise ValueError(f"{str(error).rpartition('. ')[0]}.") from None
    for move in kept:
        if not altered.is_legal(move):
            raise ValueError(f"{move} would not be legal in {altered.fen()!r}.")
    return altered


def _occupied(board: chess.Board, square: chess.Square) -> chess.Square:
    if not board.piece_at(square):
        raise ValueError(f"There is no piece on {chess.square_name(square)}.")
    return square


def _vacant(board: chess.Board, square: chess.Square) -> chess.Square:
    if board.piece_at(square):
        raise ValueError(f"{chess.square_name(square)} is not empty. Remove its piece first.")
    return square
