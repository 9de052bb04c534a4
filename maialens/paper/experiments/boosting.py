"""Figures 4 and 5: raise the threatened square's feature, against random features."""

from typing import Any

import chess

import maialens as ml
from maialens.paper.cases import piece_types
from maialens.paper.effects import Effects
from maialens.paper.steering import Steering
from maialens.paper.study import Study
from maialens.reports.figures import draw_baseline, draw_series
from maialens.reports.numbers import Numbers, over_runs, paired, series
from maialens.viz import style
from maialens.viz.html import board_svg

LEVEL_AXIS = "level (0: below 1100, 10: from 2000)"


def run(study: Study) -> Numbers:
    steering, strengths = study.steering, study.settings.strengths
    own, random = (
        steering.effects(strengths),
        steering.effects(strengths, features=steering.random_features),
    )
    chosen, control = (effects.sel(strength=steering.strength) for effects in (own, random))
    wrong = slice(0, 9)
    return {
        "n_positions": len(steering.held_out),
        "n_games": len(set(steering.held_out.positions.game)),
        "n_choosing_positions": len(steering.choosing),
        "search": {
            **study.search.counts,
            "left_out": study.search.left_out + study.left_out,
            "read": study.search.read_report,
        },
        "strength": steering.strength,
        "feature": chosen.estimates(),
        "random": control.estimates(),
        "feature_less_random": paired(chosen.shift.sel(run=0) - control.shift.averaged("run")),
        "fixed_by_level": {
            "feature": series(chosen.fixed.sel(level=wrong), "level"),
            "random": over_runs(control.fixed.sel(level=wrong), "level"),
        },
        "fixed_by_strength": series(own.fixed, "strength"),
        "kept_by_strength": series(own.kept, "strength"),
        "shift_by_strength": {
            "feature": series(own.shift, "strength"),
            "random": over_runs(random.shift, "strength"),
        },
        "example": worked_example(steering, chosen),
    }


def worked_example(steering: Steering, effects: Effects) -> Numbers | None:
    """Of the positions fixed at level 0, the one that changes most; checks and pawns come last."""
    if not (fixed := effects.fixed.sel(level=0, run=0).values == 1).any():
        return None
    cases = steering.held_out[fixed]
    weak = cases.positions.with_elo(ml.LEVEL_ELOS[0])
    before = steering.model(weak)
    after = ml.steer(steering.model, weak, steering.edit(cases.square, steering.strength))
    gains = (after.prob(after.top_move) - before.prob(after.top_move)).tolist()
    pieces = piece_types(weak)[range(len(cases)), cases.square].tolist()
    in_check = ml.label_concepts(weak, "in_check")[:, 0]
    row = max(range(len(cases)), key=lambda i: (not in_check[i], pieces[i] != chess.PAWN, gains[i]))
    return {
        "fen": weak.fens[row],
        "square": chess.square_name(weak.real_squares(cases.square)[row]),
        "piece": chess.piece_name(pieces[row]),
        "feature": steering.own[0, cases.square[row]],
        "before": before[row].top_moves(3)[0],
        "after": after[row].top_moves(3)[0],
    }


def named(lines: Numbers) -> Numbers:
    return {"the square's feature": lines["feature"], "random features": lines["random"]}


def draw(numbers: Numbers) -> dict[str, Any]:
    figure, (left, right) = style.subplots(2)
    title, ylim = f"At strength {numbers['strength']:g}", (-0.03, 1)
    by_level, by_strength = named(numbers["fixed_by_level"]), named(numbers["shift_by_strength"])
    draw_series(
        left, by_level, True, xlabel=LEVEL_AXIS, ylabel="wrong moves fixed", title=title, ylim=ylim
    )
    title = "Shift of the transition point"
    draw_series(
        right, by_strength, xscale="log", xlabel="strength", ylabel="levels earlier", title=title
    )
    for axes in (left, right):
        draw_baseline(axes, 0, "unedited")
    return {"figure": figure, "boards": _boards(numbers["example"]) if numbers["example"] else []}


def _boards(example: Numbers) -> list[dict[str, Any]]:
    board = chess.Board(example["fen"])
    return [
        {
            "title": title,
            "svg": board_svg(board, example[key], marked=[example["square"]]),
            "moves": {board.san(chess.Move.from_uci(move)): p for move, p in example[key].items()},
        }
        for title, key in (("Unedited", "before"), ("Steered", "after"))
    ]
