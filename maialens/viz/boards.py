"""Pictures of the real board."""

from collections.abc import Mapping, Sequence
from typing import Any

import chess
import chess.pgn
import chess.svg
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.patheffects import withStroke

from maialens.viz import style


def board_svg(board: chess.Board, moves: Mapping[str, float], marked: Sequence[str] = ()) -> str:
    """The board from the mover's side, with an arrow for each move: the likelier, the stronger."""
    arrows = []
    for uci, probability in moves.items():
        move, opacity = chess.Move.from_uci(uci), round(40 + 215 * probability)
        arrows.append(
            chess.pgn.Arrow(move.from_square, move.to_square, color=f"{style.BLUE}{opacity:02x}")
        )
    fill = {chess.parse_square(square): f"{style.ORANGE}b0" for square in marked}
    return str(chess.svg.board(board, orientation=board.turn, arrows=arrows, fill=fill))


def draw_squares(
    axes: Axes, values: Float[np.ndarray, " 64"], board: chess.Board | None, **colours: Any
) -> AxesImage:
    """A heat map with a1 at the bottom left, and the pieces of `board` on it."""
    image = axes.imshow(values.reshape(8, 8), origin="lower", **colours)
    axes.set_xticks(range(8), chess.FILE_NAMES)
    axes.set_yticks(range(8), chess.RANK_NAMES)
    axes.set_xticks(np.arange(-0.5, 8), minor=True)
    axes.set_yticks(np.arange(-0.5, 8), minor=True)
    axes.grid(which="minor", color="#cccccc", linewidth=0.5)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
    for square, piece in board.piece_map().items() if board else ():
        solid = chess.Piece(piece.piece_type, chess.BLACK).unicode_symbol()
        face, edge = ("white", "black") if piece.color else ("black", "white")
        outline = [withStroke(linewidth=1.5, foreground=edge)]
        axes.text(
            square % 8,
            square // 8,
            solid,
            size=18,
            color=face,
            ha="center",
            va="center",
            path_effects=outline,
        )
    return image
