"""The numbers by which steering and its controls are reported, in one layout for every study."""

import chess
import numpy as np
from jaxtyping import Int

from maialens.reports import Numbers, over_controls, over_runs, paired, series
from maialens.reports.chess_study.effects import Effects
from maialens.reports.chess_study.intervention_set import InterventionSet, piece_types
from maialens.reports.chess_study.search import Search
from maialens.reports.chess_study.study import Split


def search_numbers(cases: Split, search: Search) -> Numbers:
    """Count the cases, and the positions that they were found among.

    Args:
        cases: The cases of both splits.
        search: The search that found them.

    Returns:
        The counts.
    """
    return {
        "n_positions": len(cases.held_out),
        "n_games": len(set(cases.held_out.positions.game)),
        "n_choosing_positions": len(cases.training),
        "search": {**search.counts, "left_out": cases.left_out, "read": search.read_report},
    }


def boosting_numbers(own: Effects, random: Effects, strength: float) -> Numbers:
    """Compare raising a feature with raising random ones.

    Args:
        own: The feature's effects, by `run` and `strength`. It has one run.
        random: The same for the random features, each of which is a run.
        strength: The strength that was picked.

    Returns:
        The effects at every strength, and in detail at that one.
    """
    chosen, control = own.sel(strength=strength), random.sel(strength=strength)
    axis = "level" if "level" in chosen.fixed.axes else "elo"
    # Every case is answered rightly at the highest level.
    can_be_wrong = {axis: chosen.fixed.data[axis].values[:-1].tolist()}
    return {
        "strength": strength,
        "feature": chosen.estimates(),
        "random": control.estimates(),
        "feature_less_random": over_controls(chosen.shift.sel(run=0), control.shift),
        "fixed_by_level": {
            "feature": series(chosen.fixed.sel(**can_be_wrong), axis),
            "random": over_runs(control.fixed.sel(**can_be_wrong), axis),
        },
        "fixed_by_strength": series(own.fixed, "strength"),
        "kept_by_strength": series(own.kept, "strength"),
        "shift_by_strength": {
            "feature": series(own.shift, "strength"),
            "random": over_runs(random.shift, "strength"),
        },
    }


def control_numbers(own: Effects, other: Effects, strength: float) -> Numbers:
    """Compare raising a feature with adding another direction.

    Args:
        own: The feature's effects, by `run` and `strength`. It has one run.
        other: The same for the other direction, which has several runs if it is a random one.
        strength: The strength that was picked.

    Returns:
        The other direction's effects, and the feature's lead over it as `feature_less`.
    """
    ours, chosen = own.shift.sel(strength=strength).averaged("run"), other.sel(strength=strength)
    is_random = chosen.shift.data.sizes["run"] > 1
    lead = (
        over_controls(ours, chosen.shift)
        if is_random
        else paired(ours - chosen.shift.averaged("run"))
    )
    by_strength = series(other.shift, "strength")
    return chosen.estimates() | {"feature_less": lead, "shift_by_strength": by_strength}


def other_pieces(cases: InterventionSet, n_runs: int, seed: int) -> Int[np.ndarray, "run position"]:
    """Draw the square of another of the mover's pieces, for each run and case.

    Args:
        cases: The cases.
        n_runs: How many to draw for each.
        seed: The seed of the draw.

    Returns:
        Squares from the mover's side. The king's is drawn only where it is the one other piece.
    """
    pieces = piece_types(cases.positions)
    pieces[np.arange(len(cases)), cases.square] = 0
    noise = np.random.default_rng(seed).random((n_runs, *pieces.shape))
    return np.where(pieces > 0, noise + (pieces != chess.KING), -1).argmax(-1)
