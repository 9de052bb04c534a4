"""Boards and moves as users give them, checked."""

from collections.abc import Iterator
from contextlib import contextmanager

import chess

BoardLike = str | chess.Board
MoveLike = str | chess.Move


@contextmanager
def about_position(index: int) -> Iterator[None]:
    """Say which position of a batch an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Position {index}: {error}") from None


def parse_board(given: BoardLike) -> chess.Board:
    """A standard-chess position in which a move can be made, or a `ValueError` that says why not."""
    if not isinstance(given, BoardLike):
        raise ValueError(f"{given!r} is neither a FEN nor a chess.Board.")
    board = given if isinstance(given, chess.Board) else _parse_fen(given)
    if board.uci_variant != "chess" or board.chess960 or board.has_chess960_castling_rights():
        name = "Chess960" if board.uci_variant == "chess" else board.aliases[0]
        raise ValueError(f"{board.fen()!r} is {name}. Maia knows standard chess only.")
    if status := board.status():
        faults = ", ".join(str(flag.name).lower().replace("_", " ") for flag in status)
        raise ValueError(
            f"{str(given) if isinstance(given, str) else board.fen()!r} is an impossible position ({faults}). Correct the FEN."
        )
    if not any(board.legal_moves):
        ending = "checkmate" if board.is_check() else "stalemate"
        raise ValueError(f"{board.fen()!r} is {ending}: there is no move to predict. Leave it out.")
    return board


def _parse_fen(fen: str) -> chess.Board:
    try:
        board = chess.Board(fen)
    except ValueError as error:
        raise ValueError(f"{fen!r} is not a FEN ({error}).") from error
    # python-chess would assume White to move and no castling, which changes the answer.
    if len(fen.split()) < 4:
        raise ValueError(
            f"{fen!r} is not a whole FEN. Give the turn, castling rights and en passant "
            "square too, as in '... w KQkq -'."
        )
    return board


def parse_move(board: chess.Board, given: MoveLike) -> chess.Move:
    """A legal move from SAN, UCI or a `chess.Move`. Castling comes back as `e1g1`, however given."""
    text = str(given).strip()
    for parse in (board.parse_uci, board.parse_san):
        try:
            if move := parse(text.rstrip("!?")):
                return move
        except chess.AmbiguousMoveError:
            raise ValueError(f"{text!r} is ambiguous in {board.fen()!r}. Give it as UCI.") from None
        except ValueError:
            continue
    legal = " ".join(sorted(board.san(move) for move in board.legal_moves))
    raise ValueError(f"{text!r} is not a legal move in {board.fen()!r}. These are: {legal}")
