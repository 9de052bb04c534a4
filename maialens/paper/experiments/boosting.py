"""Figures 4 and 5: raise the threatened square's feature, against random features."""

import chess
import numpy as np
from jaxtyping import Int

import maialens as ml
from maialens.paper import protocols
from maialens.paper.study import Study
from maialens.reports import (
    Numbers,
    board_svg,
    draw_baseline,
    draw_series,
    style,
)
from maialens.reports.chess_study.effects import Effects
from maialens.reports.chess_study.intervention_set import piece_types
from maialens.reports.chess_study.steering import boosting_numbers, search_numbers

LEVEL_AXIS = "level (0: below 1100, 10: from 2000)"


def run(study: Study) -> Numbers:
    """Returns the effects at every strength, and in detail at the one that was picked."""
    steering, cases, strengths = study.steering, study.cases.held_out, study.settings.strengths
    own = Effects.of(study.steer_along(steering.rows, strengths))
    random = Effects.of(steering.by_features(cases, strengths, random_features(study)))
    numbers = search_numbers(study.cases, study.search)
    numbers |= boosting_numbers(own, random, study.strength)
    numbers["example"] = _worked_example(study, own.sel(strength=study.strength))
    return numbers | ({"picked": picked} if (picked := study.threats.about()) else {})


def random_features(study: Study) -> Int[np.ndarray, "run 64"]:
    """Draw the random control's features. Dead ones are left out, as too easy to beat.

    Args:
        study: The study, on whose training examples a live feature is active at least once.

    Returns:
        A feature for each run and square.
    """
    settings = study.settings
    return study.steering.other_features(study.threats.live, settings.n_random_runs, settings.seed)


def _worked_example(study: Study, effects: Effects) -> Numbers | None:
    """Pick an example from the cases that steering fixes at level 0.

    It is the one whose move gains most probability, if possible with no check and about no pawn.
    """
    if not (fixed := effects.fixed.sel(level=0, run=0).values == 1).any():
        return None
    cases = study.cases.held_out[fixed]
    weak = cases.positions.with_elo(ml.LEVEL_ELOS[0])
    features = study.steering.feature[cases.square]
    part = protocols.where(study.protocol, weak, cases.square)
    edits = protocols.raised(study.steering.sae, study.protocol, features, study.strength, **part)
    before, after = study.model(weak), ml.steer(study.model, weak, edits)
    gains = (after.prob(after.top_move) - before.prob(after.top_move)).tolist()
    pieces = piece_types(weak)[range(len(cases)), cases.square].tolist()
    in_check = ml.label_concepts(weak, "in_check")[:, 0]
    row = max(range(len(cases)), key=lambda i: (not in_check[i], pieces[i] != chess.PAWN, gains[i]))
    return {
        "fen": weak.fens[row],
        "square": chess.square_name(weak.real_squares(cases.square)[row]),
        "piece": chess.piece_name(pieces[row]),
        "feature": features[row],
        "before": before[row].top_moves(3)[0],
        "after": after[row].top_moves(3)[0],
    }


def with_legend(lines: Numbers) -> Numbers:
    """Name two lines for a figure's legend.

    Args:
        lines: The series for the `feature`, and that for the `random` ones.

    Returns:
        The same, by their names in the legend.
    """
    return {"the square's feature": lines["feature"], "random features": lines["random"]}


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns figure 4, and the boards of figure 5."""
    figure, (left, right) = style.subplots(2)
    title, ylim = f"At strength {numbers['strength']:g}", (-0.03, 1)
    by_level = with_legend(numbers["fixed_by_level"])
    by_strength = with_legend(numbers["shift_by_strength"])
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


def _boards(example: Numbers) -> list[dict[str, object]]:
    board = chess.Board(example["fen"])
    return [
        {
            "title": title,
            "svg": board_svg(board, example[key], marked=[example["square"]]),
            "moves": {board.san(chess.Move.from_uci(move)): p for move, p in example[key].items()},
        }
        for title, key in (("Unedited", "before"), ("Steered", "after"))
    ]
