"""Latent saliency: how far the top move's probability falls when each disc is flipped inside."""

from typing import Any

import numpy as np

import maialens as ml
from maialens.board.bitboards import unpack
from maialens.reports.numbers import Numbers, floats
from maialens.viz import style
from maialens_adapters.othello import Changes, rules
from maialens_adapters.othello.pictures import discs_of, draw_board
from maialens_adapters.othello.study.study import Study

N_SHOWN = 4


def run(study: Study) -> Numbers:
    games = study.prefixes("saliency", study.settings.n_saliency_positions, (10, 25))
    boards, before = games.boards, study.model(games)
    row, square = unpack(boards.mover | boards.other).nonzero()
    changes, move = Changes(games[row], square, "flip"), before.top_index
    after = ml.steer(study.model, changes.games, study.descent(changes))
    # Over all tokens: the move may well be illegal on the changed board.
    p_before, p_after = (out.policy_logits.softmax(-1) for out in (before[row], after))
    fall = (p_before - p_after).gather(1, move[row, None])[:, 0].cpu().numpy()
    maps = np.full((len(games), 64), np.nan)
    maps[row, square] = fall
    maps -= np.nanmean(maps, axis=1, keepdims=True)

    disc = rules.DISC_OF[move.cpu().numpy()]
    matters = unpack(rules.making_legal(disc, boards.mover, boards.other))[row, square, None]
    return {
        "auc": ml.auc_result(
            maps[row, square, None], matters, games.game[row], ["makes it legal"]
        ).estimate(),
        "n_positions": len(games),
        "shown": [
            {
                "discs": discs_of(game),
                "black_to_move": game.boards.black_to_move[0],
                "move": top,
                "saliency": values,
            }
            for game, top, values in zip(
                (games[i] for i in range(len(games))), before.top_move[:N_SHOWN], maps, strict=False
            )
        ],
    }


def draw(numbers: Numbers) -> dict[str, Any]:
    shown = numbers["shown"]
    figure, panels = style.subplots(len(shown), (2.9, 2.9))
    colours = style.colour_scale(floats([one["saliency"] for one in shown]), "fall")
    for axes, one in zip(panels, shown, strict=True):
        image = draw_board(axes, floats(one["saliency"]), one["discs"], one["move"], **colours)
        axes.set_title(f"{'Black' if one['black_to_move'] else 'White'} plays {one['move']}")
    figure.colorbar(image, ax=panels, label="fall in probability", shrink=0.8)
    return {"figure": figure}
