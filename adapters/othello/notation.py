"""Moves and tokens as users give them, checked."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from maialens.board.bitboards import Squares, unpack
from maialens_adapters.othello.rules import (
    N_MOVES,
    N_TOKENS,
    PADDING,
    PLAYABLE,
    TOKEN_NAMES,
    TOKEN_OF,
)

_TOKENS = {name: token for token, name in enumerate(TOKEN_NAMES) if token}
# Passes, move numbers and separators say nothing that the squares do not.
_FILLER = re.compile(r"pass|pa|ps|--|(?<![a-z\d])\d+\.|[\s,;\"'\[\]\ufeff\x1a-]")


def parse_moves(moves: str | Sequence[str]) -> list[int]:
    """Turn the names of squares into tokens, without checking that they are legal moves.

    Args:
        moves: A game or any other squares, as a list or as one string such as `"f5 d6"`.

    Returns:
        A token for each square.
    """
    text = _FILLER.sub("", (moves if isinstance(moves, str) else " ".join(moves)).lower())
    try:
        tokens = [_TOKENS[text[start : start + 2]] for start in range(0, len(text), 2)]
    except KeyError as error:
        raise ValueError(
            f"{error} is not a square on which a disc can be put. Write moves as in 'f5 d6 c3'."
        ) from None
    if not 0 < len(tokens) <= N_MOVES:
        raise ValueError(f"A game has 1 to {N_MOVES} moves, and this has {len(tokens)}.")
    return tokens


def padded(games: Sequence[Sequence[int]]) -> Int[np.ndarray, "game 60"]:
    """Put games of different lengths in one array.

    Args:
        games: Each game's tokens.

    Returns:
        A row of 60 tokens for each game, padded with 0 on the right.
    """
    tokens = np.full((len(games), N_MOVES), PADDING)
    for row, game in zip(tokens, games, strict=True):
        row[: len(game)] = game
    return tokens


def checked_tokens(given: object, most: int) -> Int[np.ndarray, "game move"]:
    """Check that tokens can be given to a model. They need not be legal games.

    Args:
        given: One sequence of tokens or several, each with a move or more and padded on the right.
        most: The greatest number of tokens that a sequence may have.

    Returns:
        The tokens as an array of 64-bit integers, with a row for each sequence.
    """
    tokens = np.atleast_2d(np.asarray(given.cpu() if hasattr(given, "cpu") else given))
    if tokens.dtype.kind not in "iu" or tokens.ndim != 2 or not tokens.size:
        raise ValueError("Give tokens as whole numbers, [game, move], and at least one game.")
    if tokens.shape[1] > most:
        raise ValueError(f"There is room for {most} moves, not {tokens.shape[1]}. Cut the rest.")
    if (outside := (tokens < 0) | (tokens >= N_TOKENS)).any():
        raise ValueError(f"{tokens[outside][0]} is no token: moves are 1 to 60, and padding is 0.")
    is_move = tokens != PADDING
    if not is_move[:, 0].all() or (is_move[:, 1:] > is_move[:, :-1]).any():
        raise ValueError("Token 0 is padding on the right. It is not a pass, nor a start token.")
    return tokens.astype(np.int64)


def token_mask(squares: Squares) -> Bool[np.ndarray, "*set 61"]:
    """Turn sets of squares into flags that line up with a model's logits.

    Args:
        squares: Sets of squares, such as `games.legal` or `changes.legal`.

    Returns:
        For each set, a flag for each of the 61 tokens. The centre squares have no token, and are
        left out.
    """
    flags = unpack(squares)[..., [0, *PLAYABLE]]
    flags[..., PADDING] = False
    return flags


def by_square(by_token: ArrayLike) -> Float[np.ndarray, "*row 64"]:
    """Lay out numbers for the 61 tokens, such as a model's probabilities, on the 64 squares.

    Args:
        by_token: An array or a tensor whose last axis is the tokens.

    Returns:
        An array whose last axis is the squares, in the order of `SQUARE_NAMES`. The four centre
        squares, which have no token, hold 0.

    >>> by_square(np.arange(61.0))[25:30].tolist()
    [26.0, 27.0, 0.0, 0.0, 28.0]
    """
    values = np.asarray(by_token.cpu() if hasattr(by_token, "cpu") else by_token)
    return values[..., TOKEN_OF] * (TOKEN_OF != PADDING)
