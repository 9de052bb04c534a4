"""Does it take an SAE? Other directions in the feature's place, at the same length."""

from contextlib import suppress

import chess
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import maialens as ml
from maialens.paper import protocols
from maialens.paper.concept_detectors import NO_FEATURE
from maialens.paper.study import Study
from maialens.reports import (
    Numbers,
    draw_bars,
    draw_baseline,
    draw_series,
    style,
)
from maialens.reports.chess_study.effects import Effects
from maialens.reports.chess_study.steering import control_numbers, other_pieces

RIVALS = {
    "feature": "the square's feature",
    "mean_difference": "difference of means",
    "probe": "linear probe",
    "policy": "policy head's direction",
}
"""The directions that are about the square. The others have several random runs each."""


def run(study: Study) -> Numbers:
    """Returns the effects of each direction, and those of the reconstruction alone."""
    cases, by_name, numbers = study.cases.held_out, directions(study), {}
    for name, vectors in by_name.items():
        strengths = study.settings.strengths if name in RIVALS else [study.strength]
        if name == "other_square" and study.protocol == "squares":
            squares = other_pieces(cases, len(vectors), study.settings.seed)
            rates = study.steering.by_directions(cases, strengths, vectors, squares=squares)
        else:
            rates = study.steer_along(vectors, strengths)
        effects = Effects.of(rates)
        if name == "feature":
            own = effects
        cosines = torch.cosine_similarity(by_name["feature"], vectors, dim=-1)[:, cases.square]
        numbers[name] = control_numbers(own, effects, study.strength) | {"cosine": cosines.mean()}

    edits = protocols.reconstructed(study.steering.sae, study.protocol)
    metric = ml.metrics.best_move_rate(cases.best)
    rates = study.steering.runs(cases).sweep(lambda level: edits, {}, metric)
    reconstruction = Effects.of(rates).estimates()
    found = {"strength": study.strength, "directions": numbers, "reconstruction": reconstruction}
    return found | ({"on_squares": True} if study.protocol == "squares" else {})


def directions(study: Study) -> dict[str, Float[Tensor, "run 64 width"]]:
    """Find each square's feature as a direction, and the directions that are tried in its place.

    Args:
        study: The study, on whose training examples they are found.

    Returns:
        The directions by name: the `RIVALS`, `other_square` and `random`. `policy` is left out
        for a model whose policy head has no such direction, such as Maia-3. Under the protocol
        `squares`, `other_square` is the feature itself, to be added on `other_pieces`.
    """
    steering, n_runs, seed = study.steering, study.settings.n_random_runs, study.settings.seed
    own, rows = steering.feature, steering.sae.W_dec.cpu()
    by_policy = {}
    with suppress(ValueError):  # A model says in this way that it has no such direction.
        of_moves = [ml.move_direction(study.model, name).vector for name in chess.SQUARE_NAMES]
        by_policy["policy"] = torch.stack(of_moves)[None].cpu()
    if study.protocol == "squares":
        other_square, n_random = np.tile(own, (n_runs, 1)), 1
    else:
        among = np.unique(own[own != NO_FEATURE])
        other_square, n_random = steering.other_features(among, n_runs, seed), 64
    random = torch.Generator().manual_seed(seed)
    return {
        "feature": steering.rows,
        **{name: vectors[None] for name, vectors in study.threats.rivals().items()},
        **by_policy,
        "other_square": rows[other_square],
        "random": torch.randn(n_runs, n_random, rows.shape[1], generator=random).expand(-1, 64, -1),
    }


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns the figures of each direction's shift, at every strength and at the one picked."""
    figure, (axes,) = style.subplots(size=(6.4, 3.8))
    found = numbers["directions"]
    lines = {RIVALS[key]: found[key]["shift_by_strength"] for key in RIVALS if key in found}
    draw_series(axes, lines, xscale="log", xlabel="strength", ylabel="levels earlier")
    draw_baseline(axes, 0, "unedited")
    answer, (axes,) = style.subplots(size=(6.4, 2.6))
    other = "on another piece" if numbers.get("on_squares") else "another square's feature"
    names = RIVALS | {"other_square": other, "random": "a random direction"}
    draw_bars(
        axes, {names[key]: one["shift"] for key, one in found.items()}, xlabel="levels earlier"
    )
    return {"figure": figure, "answer": answer}
