"""Figure 4: raise the threatened square's feature, against random features at the same length."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from maialens import Each, Edit, HookedMaia, Result, edits, metrics, sweep, transition_points
from maialens.paper.cases import Cases
from maialens.paper.settings import Settings
from maialens.paper.threat_features import ThreatFeatures


def boost(sae: Any, features: Int[np.ndarray, " position"], strength: float) -> Edit:
    """Equations 10 to 12 with the SAE's error kept, which come to adding a decoder row.

    Epsilon is the step that moves the activation by its per-dimension spread.
    """
    metadata, directions = sae.cfg.metadata, torch.nn.functional.normalize(sae.W_dec[features])
    return edits.add(metadata.hook_name, Each(directions), strength * metadata.spread)


def best_move_rates(
    model: HookedMaia,
    sae: Any,
    cases: Cases,
    by_square: Int[np.ndarray, "run 64"],
    strengths: tuple[float, ...],
) -> Result:
    """Equation 13 for each position, by `level`, `run` and `strength`."""
    return sweep(
        model,
        cases.positions,
        lambda run, strength: boost(sae, by_square[run, cases.square], strength),
        {"run": range(len(by_square)), "strength": strengths},
        metrics.best_move_rate(cases.best),
        levels=range(11),
    )


@dataclass(frozen=True)
class Effects:
    fixed: Result
    """1 where a wrong answer became right; undefined where it was right already."""
    kept: Result
    """1 where a right answer stayed right; undefined where it was wrong."""
    shift: Result
    """Equation 14: how many levels earlier the transition comes. Never right counts as level 11."""

    @classmethod
    def of(cls, rates: Result) -> "Effects":
        was_right, data = rates.data["unedited"] == 1, rates.data.drop_vars("unedited")
        return cls(
            fixed=Result(data.where(~was_right.drop_vars("unedited")).rename("wrong moves fixed")),
            kept=Result(data.where(was_right.drop_vars("unedited")).rename("right moves kept")),
            shift=Result(-transition_points(rates).change().data.rename("levels earlier")),
        )

    def headline(self, strength: float) -> dict[str, Any]:
        """Each effect's mean over positions, levels and runs, and its 95% interval by game."""
        numbers: dict[str, Any] = {}
        for name, result in vars(self).items():
            at_strength = result.sel(strength=strength)
            numbers[name] = at_strength.mean(over=at_strength.axes).item()
            numbers[f"{name}_interval"] = (
                at_strength.interval(over=at_strength.axes).to_numpy().tolist()
            )
        return numbers


@dataclass(frozen=True)
class Boosting:
    strength: float
    """Chosen on the choosing games."""
    feature: Effects
    random: Effects


def gentlest_of_the_best(shift: Result) -> float:
    """The smallest strength whose shift is within one standard error of the largest."""
    mean = shift.mean()
    enough = shift.sel(strength=mean.idxmax("strength").item()).interval(confidence=0.68)[0].item()
    return float(mean["strength"].where(mean >= min(enough, mean.max().item())).min())


def run_boosting(
    model: HookedMaia,
    features: ThreatFeatures,
    choosing: Cases,
    held_out: Cases,
    settings: Settings,
) -> Boosting:
    sae, own = features.sae, features.by_square[None]
    on_choosing = Effects.of(best_move_rates(model, sae, choosing, own, settings.strengths))
    strength = gentlest_of_the_best(on_choosing.shift.sel(run=0))

    # Live features only: the model has no use for a dead one, which is too easy to beat.
    draw = np.random.default_rng(settings.seed)
    controls = [
        draw.choice(features.alive[features.alive != f], settings.n_random_runs) for f in own[0]
    ]
    rates = best_move_rates(
        model, sae, held_out, np.vstack([own, np.transpose(controls)]), settings.strengths
    )
    return Boosting(
        strength, Effects.of(rates.sel(run=[0])), Effects.of(rates.sel(run=slice(1, None)))
    )
