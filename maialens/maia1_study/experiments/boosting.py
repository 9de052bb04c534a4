"""Does the first paper's effect exist in released networks? They stand in the place of its levels.

1. The best detectors of a threat are the *candidates*. Each is added on the threatened square of
   the training cases, and the one with the largest shift is the threat's feature.
2. That feature, and other directions of the same length, are added in the held-out cases.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import chess
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import maialens as ml
from maialens.maia1_study.concepts import ANY_THREAT, moves_at, on_each
from maialens.maia1_study.study import Study
from maialens.reports import Numbers, across_repeats, draw_bars, draw_series, style
from maialens.reports.chess_study.effects import Effects, pick_strength
from maialens.reports.chess_study.intervention_set import InterventionSet, piece_types
from maialens.reports.chess_study.steering import (
    boosting_numbers,
    control_numbers,
    other_pieces,
    search_numbers,
)

N_CANDIDATES = 6
_SHARES = (
    "fixed",
    "kept",
    "fixed_by_level",
    "fixed_in_weakest",
    "fixed_by_strength",
    "kept_by_strength",
)
NAMES = {
    "feature": "the threat's feature",
    "mean_difference": "difference of means",
    "probe": "a linear probe's direction",
    "policy": "the gradient for “move this piece”",
    "other_square": "the feature, on another piece",
    "random": "a random direction",
}
Directions = Mapping[int, Float[Tensor, "run width"]]
"""For each network, a direction for each run."""


@dataclass(frozen=True)
class _Steering:
    study: Study
    cases: InterventionSet

    def effects(
        self,
        directions: Directions,
        strengths: Sequence[float],
        squares: Int[np.ndarray, "run position"] | None = None,
    ) -> Effects:
        """Add directions on the cases' squares, or on others, as seen from the mover's side."""
        positions, hook = self.cases.positions, self.study.settings.hook
        metric = ml.metrics.best_move_rate(self.cases.best)

        def in_network(elo: int) -> ml.Result:
            units = torch.nn.functional.normalize(directions[elo])
            spread = self.study.dictionaries[0][elo].cfg.metadata.spread

            def edit(run: int, strength: float) -> ml.Edit:
                at = positions.real_squares(self.cases.square if squares is None else squares[run])
                return ml.edits.add(hook, units[run], strength * spread, square=on_each(at))

            grid = {"run": range(len(units)), "strength": strengths}
            return ml.sweep(self.study.networks[elo], positions, edit, grid, metric)

        return Effects.of(ml.Result.stack("elo", {elo: in_network(elo) for elo in directions}))

    def of_reconstruction(self, dictionary: ml.compare.Crosscoder) -> Effects:
        metric = ml.metrics.best_move_rate(self.cases.best)
        rates = {
            elo: ml.sweep(
                one, self.cases.positions, partial(ml.reconstruction, dictionary[elo]), {}, metric
            )
            for elo, one in self.study.networks.items()
        }
        return Effects.of(ml.Result.stack("elo", rates))


def run(study: Study) -> Numbers:
    """Returns the first paper's numbers, and under `controls` those of its other directions."""
    settings, cases = study.settings, study.found_cases
    training, held_out = _Steering(study, cases.training), _Steering(study, cases.held_out)
    picks = [_picked(training, dictionary) for dictionary in study.dictionaries]
    # One strength for all directions, so that those which need no dictionary run only once.
    shifts = {index: shift for index, (_, shift) in enumerate(picks)}
    strength = pick_strength(ml.Result.stack("run", shifts).averaged("run"))
    rivals = {
        name: held_out.effects(directions, settings.strengths if name != "random" else [strength])
        for name, directions in _without_dictionary(study).items()
    }

    pieces = piece_types(cases.held_out.positions)
    is_pawn = pieces[np.arange(len(pieces)), cases.held_out.square] == chess.PAWN

    def of_weakest(effects: Effects, among: Bool[np.ndarray, " position"]) -> Numbers:
        fixed = effects.fixed.sel(elo=min(study.networks), strength=strength)
        return fixed.averaged("run").where(among).estimate()

    def with_dictionary(dictionary: ml.compare.Crosscoder, picked: Numbers) -> Numbers:
        feature, n_runs = picked["feature"], settings.n_random_runs
        live = dictionary.recovery.dropna().index.drop(feature, errors="ignore")
        others = np.random.default_rng(settings.seed).choice(live, n_runs).tolist()
        own = held_out.effects(_rows(dictionary, [feature]), settings.strengths)
        random = held_out.effects(_rows(dictionary, others), settings.strengths)
        elsewhere = other_pieces(cases.held_out, n_runs, settings.seed)
        misplaced = held_out.effects(_rows(dictionary, [feature] * n_runs), [strength], elsewhere)
        effects = {"feature": own, **rivals, "other_square": misplaced}
        controls = {
            "directions": {name: control_numbers(own, effects[name], strength) for name in NAMES},
            "reconstruction": held_out.of_reconstruction(dictionary).estimates(),
        }
        by_piece = {
            kind: {"feature": of_weakest(own, flags), "random": of_weakest(random, flags)}
            for kind, flags in (("any", is_pawn | True), ("pawn", is_pawn), ("piece", ~is_pawn))
        }
        more = {"controls": controls, "picked": picked, "fixed_in_weakest": by_piece}
        return boosting_numbers(own, random, strength) | more

    repeats = list(map(with_dictionary, study.dictionaries, (picked for picked, _ in picks)))
    merged = across_repeats(repeats, _SHARES)
    return search_numbers(cases, study.search) | merged | {"n_saes": len(repeats)}


def _rows(dictionary: ml.compare.Crosscoder, features: Sequence[int]) -> Directions:
    return {elo: sae.W_dec[list(features)] for elo, sae in dictionary.items()}


def _picked(training: _Steering, dictionary: ml.compare.Crosscoder) -> tuple[Numbers, ml.Result]:
    """The threat's feature with its rivals, and its shift by strength on the training cases."""
    study = training.study
    aucs = study.training_examples[ANY_THREAT].best_features(dictionary, N_CANDIDATES)
    shift = training.effects(_rows(dictionary, list(aucs)), study.settings.strengths).shift
    best = shift.mean().max("strength")
    candidates = {"feature": list(aucs), "auc": list(aucs.values()), "shift": best}
    run = int(best.argmax("run"))
    return {"feature": list(aucs)[run], "candidates": candidates}, shift.sel(run=run)


def _without_dictionary(study: Study) -> dict[str, Directions]:
    """The directions that are tried in the feature's place, all from the training games."""
    examples, settings = study.training_examples[ANY_THREAT], study.settings
    holds = examples.holds
    has_choice, moves = moves_at(examples.positions[holds], examples.square[holds], "from_square")
    positions, squares = examples.positions[holds][has_choice], examples.square[holds][has_choice]

    def gradient(network: ml.ChessModel) -> Float[Tensor, "1 width"]:
        hook, metric = settings.hook, ml.metrics.log_odds(moves)
        _, cache = network.run_with_cache(positions, hook, incl_bwd=True, metric=metric)
        found = network.to_real_board(cache[f"{hook}_grad"], positions, hook).as_subclass(Tensor)
        return found.flatten(2)[range(len(positions)), :, squares].mean(0, keepdim=True)

    random = torch.Generator().manual_seed(settings.seed)
    return {
        "mean_difference": {
            elo: (x[holds].mean(0) - x[~holds].mean(0))[None] for elo, x in examples.vectors.items()
        },
        "probe": {elo: one.get_parameter("0.weight") for elo, one in examples.probes.items()},
        "policy": {elo: gradient(network) for elo, network in study.networks.items()},
        "random": {
            elo: torch.randn(settings.n_random_runs, x.shape[1], generator=random)
            for elo, x in examples.vectors.items()
        },
    }


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns the figure of the moves that are fixed, and that of each direction's shift."""
    figure, (left, right) = style.subplots(2)
    names = {"feature": NAMES["feature"], "random": "random features"}
    by_network, by_strength = (
        {name: numbers[lines][key] for key, name in names.items()}
        for lines in ("fixed_by_level", "shift_by_strength")
    )
    rating, earlier = "the network's rating", "networks earlier"
    draw_series(left, by_network, True, xlabel=rating, ylabel="wrong moves fixed", ylim=(0, 1))
    draw_series(right, by_strength, xscale="log", xlabel="strength", ylabel=earlier)
    controls, (axes,) = style.subplots(size=(6.4, 2.6))
    found = numbers["controls"]["directions"]
    draw_bars(axes, {NAMES[key]: one["shift"] for key, one in found.items()}, xlabel=earlier)
    return {"figure": figure, "controls": controls, "titles": NAMES}
