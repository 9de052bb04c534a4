"""How positions, outputs and results show themselves in a notebook."""

from collections.abc import Mapping, Sequence
from typing import Any

import chess
from markupsafe import Markup

from maialens.analysis.features import TopPositions
from maialens.analysis.skill import SkillSweep
from maialens.board.positions import Positions
from maialens.measure.result import Result
from maialens.model.chess_model import ChessOutput
from maialens.viz import style
from maialens.viz.boards import N_ARROWS, caption
from maialens.viz.html import View, board_svg, render
from maialens.viz.results import TooManyPanelsError

_N_BOARDS = 6


def positions_html(positions: Positions) -> str:
    some = positions[:_N_BOARDS]
    cards = [
        _card(
            one,
            {move: 0.6} if move else {},
            f"played {board.san(chess.Move.from_uci(move))}" if move else "",
        )
        for one, board, move in zip(some, some.boards, some.moves, strict=True)
    ]
    return render("boards.html.jinja", cards=cards, n_more=len(positions) - len(cards))


def output_html(output: ChessOutput) -> str:
    cards = [_output_card(output[row]) for row in range(min(len(output), _N_BOARDS))]
    return render("boards.html.jinja", cards=cards, n_more=len(output) - len(cards))


def top_html(top: TopPositions) -> str:
    shown = range(min(len(top.positions), _N_BOARDS))
    marked = [top.squares[row : row + 1] if top.squares else [] for row in shown]
    cards = [
        _card(top.positions[row], {}, " on ".join([f"{top.activations[row]:.3g}", *at]), at)
        for row, at in zip(shown, marked, strict=True)
    ]
    return render("boards.html.jinja", cards=cards, n_more=len(top.positions) - len(cards))


def result_html(result: Result) -> str:
    try:
        figure = Markup(style.to_svg(result.plot()))
    except TooManyPanelsError:
        figure = Markup()
    return render("result.html.jinja", figure=figure, text=repr(result))


def rating_slider(sweep: SkillSweep, position: int = 0) -> View:
    """Show one position's likeliest moves, with a slider for the rating.

    Args:
        sweep: The outputs from `skill_sweep`.
        position: Which of its positions to show.

    Returns:
        The page, which a notebook displays and whose `.save(path)` writes it.
    """
    outputs = [sweep[level][position] for level in sorted(sweep.outputs)]
    steps = [(out.positions.elo[0], *out.top_moves(1, san=True)[0]) for out in outputs]
    cards = list(map(_output_card, outputs))
    return View("Moves by rating", render("slider.html.jinja", cards=cards, steps=steps))


def _output_card(output: ChessOutput) -> dict[str, Any]:
    (moves,) = output.top_moves(N_ARROWS)
    return _card(output.positions, moves, caption(output.positions.boards[0], moves))


def _card(
    position: Positions, arrows: Mapping[str, float], text: str, marked: Sequence[str] = ()
) -> dict[str, Any]:
    (board,) = position.boards
    side = "White" if board.turn else "Black"
    mover = f"{side} to move, {position.elo[0]} against {position.opponent_elo[0]}"
    return {"svg": board_svg(board, arrows, marked), "mover": mover, "text": text}
