"""What stands on each square after each move, as `Classes` for probes."""

from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from maialens import Classes, Probe
from maialens.board.bitboards import unpack
from maialens_adapters.othello.games import Games
from maialens_adapters.othello.rules import SQUARE_NAMES, Boards

Kind = Literal["side", "colour", "flipped"]
"""The kinds of labels that `label_boards` gives."""
EMPTY, FLIPPED = 0, 1
"""The numbers of the classes for an empty square, and for a disc that has just been flipped."""
NAMES: dict[Kind, tuple[str, ...]] = {
    "side": ("empty", "mine", "yours"),
    "colour": ("empty", "black", "white"),
    "flipped": ("not flipped", "flipped"),
}
"""The names of each kind's classes, in the order of their numbers."""


def label_boards(games: Games, kind: Kind = "side") -> Classes:
    """Label what stands on each square after each move, as targets for probes.

    Args:
        games: The games to label.
        kind: `"side"` gives the classes empty, mine and yours, where "mine" is the colour that
            would move next if nobody had ever passed, as in Nanda et al. `"colour"` gives empty,
            black and white. `"flipped"` says whether the latest move flipped the square's disc.

    Returns:
        `Classes` whose values have the axes [game, token, square], for as many tokens as a model
        reads of the longest game.

    >>> labels = label_boards(Games.from_moves("f5 d6"), "colour")
    >>> labels.values.shape, int(labels.values[0, 0, SQUARE_NAMES.index("f5")])
    ((1, 2, 64), 1)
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


def kind_of(probe: Probe) -> Kind:
    """Tell which labels a probe was trained on.

    Args:
        probe: A probe for what `label_boards` gives. Any other is an error.

    Returns:
        The `kind` of its labels.
    """
    for kind, names in NAMES.items():
        if (tuple(probe.names), tuple(probe.concepts)) == (names, SQUARE_NAMES):
            return kind
    raise ValueError("This probe does not read all 64 squares. Train one on label_boards(games).")


def black_is_first(token: Int[np.ndarray, "*shape"], kind: Kind) -> Bool[np.ndarray, "*shape"]:
    """Tell which colour the classes 1 and 2 stand for.

    Args:
        token: Indices of tokens within their games, counted from 0.
        kind: `"side"` or `"colour"`.

    Returns:
        For each token, whether black discs are class 1 there and white ones class 2.
    """
    return (token % 2 == 1) | (kind == "colour")
