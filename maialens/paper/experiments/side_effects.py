"""Awareness of a threat, or "move this piece"?

A direction for the threat should do nothing where there is none, and should bring out whichever
answer is best. A direction for moving the piece moves it anyway, and helps only where that is best.
"""

from dataclasses import replace
from typing import Any

import chess
import numpy as np
import xarray as xr
from jaxtyping import Float, Int, Shaped
from torch import Tensor

import maialens as ml
from maialens.paper import protocols
from maialens.paper.experiments.controls import RIVALS, directions
from maialens.paper.steering import TOP_MOVE
from maialens.paper.study import Study
from maialens.reports import LevelRuns, Numbers, paired
from maialens.reports.chess_study.effects import LEVELS, Effects
from maialens.reports.chess_study.intervention_set import InterventionSet, piece_types

RESPONSES = ("move", "capture", "block", "defend")
"""The ways to answer a threat that `threat_responses` tells apart."""


def run(study: Study) -> Numbers:
    """Returns what kind of move each direction's fixes are, and what it does without a threat."""
    cases, by_name = study.cases.held_out, directions(study)
    strong = study.model(cases.positions.with_elo(ml.LEVEL_ELOS[-1])).top_index
    needed = _responses(cases, strong)
    quiet, squares = _quiet_positions(study)
    return {
        "needed": {kind: (needed == kind).sum() for kind in RESPONSES},
        "fixes": {name: _fixes(study, by_name[name], needed) for name in RIVALS if name in by_name},
        "n_quiet": len(quiet),
    } | (_when_quiet(study, by_name, quiet, squares) if len(quiet) else {})


def _responses(cases: InterventionSet, moves: Any) -> Shaped[np.ndarray, " position"]:
    names = [chess.square_name(square) for square in cases.positions.real_squares(cases.square)]
    return ml.threat_responses(cases.positions, names, moves)


def _fixes(
    study: Study, vectors: Float[Tensor, "1 64 width"], needed: Shaped[np.ndarray, " position"]
) -> Numbers:
    cases = study.cases.held_out
    top = study.steer_along(vectors, [study.strength], TOP_MOVE)
    top = top.sel(run=0, strength=study.strength)

    def is_best(moves: xr.DataArray) -> xr.DataArray:
        return moves.copy(data=np.take_along_axis(cases.best, moves.values.astype(int), axis=1))

    fixed = Effects.of(top.map(is_best, "best-move rate")).fixed
    by_level = top.values.astype(int).T
    done = np.transpose([_responses(cases, moves) for moves in by_level])

    def share_of_fixes(kind: str) -> Numbers:
        flags = ml.Result.of(kind, done == kind, cases.positions, {"level": LEVELS})
        return flags.where(fixed.data == 1).estimate()

    return {
        "by_kind": {kind: share_of_fixes(kind) for kind in (*RESPONSES, "none")},
        "where_moving_is_best": fixed.where(needed == "move").estimate(),
        "elsewhere": fixed.where(needed != "move").estimate(),
    }


def _quiet_positions(study: Study) -> tuple[ml.Positions, Int[np.ndarray, " position"]]:
    """Find held-out positions without a threat, and draw one of the mover's pieces in each.

    A square is drawn in proportion to the number of cases that have their threat there.
    """
    positions = study.samples.held_out
    weights = (piece_types(positions) > 0) * np.bincount(study.cases.held_out.square, minlength=64)
    quiet = ~ml.label_concepts(positions, ml.concepts.THREATENED_CONCEPTS).any(1) & weights.any(1)
    rows = np.flatnonzero(quiet)[: study.settings.n_all_levels]
    shares = weights[rows] / weights[rows].sum(1, keepdims=True)
    drawn = np.random.default_rng(study.settings.seed).multinomial(1, shares)
    return positions[rows], drawn.argmax(1)


def _when_quiet(
    study: Study,
    by_name: dict[str, Float[Tensor, "_run 64 width"]],
    quiet: ml.Positions,
    squares: Int[np.ndarray, " position"],
) -> Numbers:
    sae, features = study.steering.sae, study.steering.feature[squares]
    part = protocols.where(study.protocol, quiet, squares)
    along = protocols.control(study.model, sae, study.protocol, quiet, features, **part)
    # On squares, that control is the feature itself, and here no piece is the right one.
    names = [name for name in by_name if not (part and name == "other_square")]

    def edit(level: int, direction: str) -> list[ml.Edit]:
        return along(by_name[direction][0, squares], study.strength)

    leaves = ml.metrics.per_position(_moves_piece, quiet.real_squares(squares))
    metrics = {
        "kept": ml.metrics.best_move_rate(),
        "kl": ml.metrics.kl(),
        "value": ml.metrics.value(),
        "moves_piece": replace(leaves, limits=(0, 1)),
    }
    at_own_ratings = LevelRuns({0: (study.model, quiet)}, sae.cfg.metadata.hook_name)
    found = at_own_ratings.sweep_each(edit, {"direction": names}, metrics)
    kept, kl, value, moves_piece = (result.sel(level=0) for result in found.values())
    measures = {
        "kept": kept,
        "kl": kl,
        "value_change": value.change(),
        "value_distance": value.change().map(abs, "distance in value"),
        "moves_piece": moves_piece,
    }
    return {
        "moves_piece_unedited": moves_piece.baseline().sel(direction="feature").estimate(),
        "quiet": {
            name: {key: result.sel(direction=name).estimate() for key, result in measures.items()}
            | {"moves_piece_change": paired(moves_piece.change().sel(direction=name))}
            for name in names
        },
    }


def _moves_piece(output: Any, real_squares: Int[np.ndarray, " position"]) -> np.ndarray:
    origins = [chess.Move.from_uci(move).from_square for move in output.top_move]
    return np.equal(origins, real_squares)


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns nothing, since the report shows these numbers in a table."""
    return {}
