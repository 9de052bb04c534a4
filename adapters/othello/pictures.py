"""Othello boards, as tournaments draw them: letters across, and row 1 at the top."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Circle, Rectangle
from numpy.typing import ArrayLike

from maialens.board.bitboards import unpack
from maialens.files import PathLike
from maialens.viz import style
from maialens.viz.boards import draw_squares
from maialens_adapters.othello.games import Games
from maialens_adapters.othello.rules import SQUARE_NAMES


def plot_board(
    game: Games | None,
    values: ArrayLike | None = None,
    path: PathLike | None = None,
    *,
    label: str = "",
) -> Figure:
    """Draw an Othello board, with a number for each square as its colour.

    Args:
        game: A single game, whose discs are drawn as they stand in `game.boards`; or `None` for a
            board without discs.
        values: 64 numbers in the order of `SQUARE_NAMES`. By default, the legal moves are marked.
        path: A file to save the picture in, whose ending gives the format.
        label: The label of the colour bar.

    Returns:
        The Matplotlib figure.

    >>> figure = plot_board(Games.from_moves("f5 d6"))
    >>> len(figure.axes[0].patches)  # the discs
    6
    """
    if game is not None and len(game) != 1:
        raise ValueError(f"plot_board draws one game, not {len(game)}. Index them: games[0].")
    if values is None and game is not None:
        values, label = unpack(game.boards.legal)[0], "legal"
    values = np.asarray(values, dtype=float)
    figure, (axes,) = style.subplots(size=(4.6, 3.7))
    image = draw_board(
        axes, values, None if game is None else discs_of(game), **style.colour_scale(values, label)
    )
    figure.colorbar(image, label=style.plain(label))
    return style.saved(figure, path)


def discs_of(game: Games) -> np.ndarray:
    """For each square: 0, 1 for black or 2 for white."""
    return unpack(game.boards.black)[0] + 2 * unpack(game.boards.white)[0]


def draw_board(
    axes: Axes,
    values: np.ndarray,
    discs: Iterable[int] | None = None,
    marked: str | None = None,
    **colours: Any,
) -> AxesImage:
    image = draw_squares(axes, values.reshape(8, 8).T.ravel(), None, **colours)
    axes.yaxis.set_inverted(True)
    for square, disc in enumerate([] if discs is None else discs):
        if disc:
            face = "black" if disc == 1 else "white"
            axes.add_patch(
                Circle(divmod(square, 8), 0.3, facecolor=face, edgecolor="black", zorder=3)
            )
    if marked:
        x, y = divmod(SQUARE_NAMES.index(marked), 8)
        axes.add_patch(
            Rectangle(
                (x - 0.5, y - 0.5), 1, 1, fill=False, edgecolor="#009e73", linewidth=3, zorder=4
            )
        )
    return image
