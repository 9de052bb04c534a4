"""What stands on each square after each move, as `Classes` for probes."""

from typing import Literal

import numpy as np
from jaxtyping import Bool

from maialens import Classes
from maialens.board.bitboards import unpack
from maialens_adapters.othello.games import Games
from maialens_adapters.othello.rules import SQUARE_NAMES, Boards

Kind = Literal["side", "colour", "flipped"]
EMPTY, FLIPPED = 0, 1
NAMES = {
    "side": ("empty", "mine", "yours"),
    "colour": ("empty", "black", "white"),
    "flipped": ("not flipped", "flipped"),
}


def label_boards(games: Games, kind: Kind = "side") -> Classes:
    """A class for each game, token that a model reads, and square.

    Args:
        kind: `"colour"`; `"flipped"`, by the latest move; or `"side"`, where "mine" is the colour
            that would move next if nobody had ever passed. That is how Nanda et al. divide discs.
    """
    if kind not in NAMES:
        raise ValueError(f"kind={kind!r} is not one of {', '.join(NAMES)}.")
    n_tokens = games.n_inputs.max()
    black, white = games.black[:, :n_tokens], games.white[:, :n_tokens]
    if kind == "flipped":
        start = Boards.start(len(games))
        was_black, was_white = (
            np.column_stack([first, later[:, :-1]])
            for first, later in ((start.black, black), (start.white, white))
        )
        return Classes(
            unpack(black & was_white | white & was_black).view(np.int8), SQUARE_NAMES, NAMES[kind]
        )
    first, second = np.where(
        black_is_first(np.arange(n_tokens), kind), [black, white], [white, black]
    )
    return Classes(unpack(first) + 2 * unpack(second).view(np.int8), SQUARE_NAMES, NAMES[kind])


def black_is_first(token: np.ndarray, kind: Kind) -> Bool[np.ndarray, "..."]:
    """Whether black discs are class 1 at these tokens, and white ones class 2."""
    return (token % 2 == 1) | (kind == "colour")
