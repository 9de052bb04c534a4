"""Awareness of a threat, or "move this piece"?

A direction for the threat should do nothing where there is none, and should bring out whichever
answer is best. A direction for moving the piece moves it anyway, and helps only where that is best.
"""

from typing import Any

import numpy as np
import torch
import xarray as xr

import maialens as ml
from maialens.board.responses import RESPONSES
from maialens.board.vocabulary import FROM_SQUARE
from maialens.hooks.runs import Runs
from maialens.paper.cases import piece_types
from maialens.paper.effects import Effects, best_move_rates
from maialens.paper.experiments.controls import RIVALS
from maialens.paper.steering import Steering
from maialens.paper.study import Study
from maialens.reports.numbers import Numbers, paired


def run(study: Study) -> Numbers:
    steering = study.steering
    cases = steering.held_out
    strong = study.model(cases.positions.with_elo(ml.LEVEL_ELOS[-1])).top_index
    needed = ml.threat_responses(cases.positions, cases.square, strong)
    quiet, squares = _quiet_positions(study)
    numbers: Numbers = {
        "needed": {kind: (needed == kind).sum() for kind in RESPONSES},
        "fixes": {name: _fixes(steering, name, needed) for name in RIVALS},
        "n_quiet": len(quiet),
    }
    if len(quiet):
        runs = Runs(study.model, quiet)
        numbers["moves_piece_unedited"] = _moves_piece(runs.clean, squares).estimate()
        numbers["quiet"] = {
            name: _when_quiet(steering, name, runs, squares) for name in steering.directions
        }
    return numbers


def _quiet_positions(study: Study) -> tuple[ml.Positions, np.ndarray]:
    """Those with no threat, each with a piece on a square drawn as often as the cases have it."""
    positions = study.samples.held_out
    weights = (piece_types(positions) > 0) * np.bincount(
        study.steering.held_out.square, minlength=64
    )
    quiet = ~ml.label_concepts(positions, ml.concepts.THREATENED_CONCEPTS).any(1) & weights.any(1)
    rows = np.flatnonzero(quiet)[: study.settings.n_all_levels]
    shares = weights[rows] / weights[rows].sum(1, keepdims=True)
    return positions[rows], np.random.default_rng(study.settings.seed).multinomial(
        1, shares
    ).argmax(1)


def _when_quiet(
    steering: Steering, name: str, runs: Runs[Any, Any], squares: np.ndarray
) -> Numbers:
    clean, game, directions = runs.clean, runs.batch.game, steering.directions[name]
    after = runs.run(steering.edit(squares, steering.strength, directions=directions))
    each = {
        "kept": after.top_index == clean.top_index,
        "kl": ml.metrics.kl().bind(clean)(after),
        "value_change": after.value - clean.value,
        "value_distance": (after.value - clean.value).abs(),
    }
    moves_piece = _moves_piece(after, squares)
    return {key: ml.Result.of(key, values, game).estimate() for key, values in each.items()} | {
        "moves_piece": moves_piece.estimate(),
        "moves_piece_change": paired(moves_piece - _moves_piece(clean, squares)),
    }


def _moves_piece(output: Any, squares: np.ndarray) -> ml.Result:
    leaves = FROM_SQUARE[output.top_index.cpu().numpy()] == squares
    return ml.Result.of("moves the piece", leaves, output.positions.game)


def _fixes(steering: Steering, name: str, needed: np.ndarray) -> Numbers:
    cases = steering.held_out
    top = steering.top_moves([steering.strength], directions=steering.directions[name])
    top = top.sel(run=0, strength=steering.strength)
    fixed = Effects.of(best_move_rates(top, cases)).fixed
    by_level = torch.from_numpy(top.values.T).long()
    done = np.transpose([ml.threat_responses(cases.positions, cases.square, m) for m in by_level])

    def share_of_fixes(kind: str) -> Numbers:
        flags: xr.DataArray = fixed.data.copy(data=(done == kind).astype(float))
        return ml.Result(flags).where(fixed.data == 1).estimate()

    return {
        "by_kind": {kind: share_of_fixes(kind) for kind in (*RESPONSES, "none")},
        "where_moving_is_best": fixed.where(needed == "move").estimate(),
        "elsewhere": fixed.where(needed != "move").estimate(),
    }


def draw(numbers: Numbers) -> dict[str, Any]:
    return {}
