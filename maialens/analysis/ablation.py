"""Ablation: what is lost when a site is zeroed, averaged, or taken from another position?"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from maialens.analysis.directions import Direction
from maialens.analysis.sites import Groups, Over, Where, sites_in
from maialens.analysis.sweeps import Model, sweep_runs
from maialens.hooks import edits
from maialens.hooks.edits import Each, Edit
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike
from maialens.measure.result import Result

How = Literal["zero", "mean", "resample"]


def ablate(
    model: Model,
    positions: Any,
    hook: Where | Direction = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    how: How = "mean",
    reference: Any = None,
    hold_rating: bool = True,
    seed: int = 0,
    groups: Groups = None,
) -> Result:
    """Ablate each site, or the component along a direction. `.change()` gives the effects.

    Args:
        hook: Which activations (see `maialens.analysis.sites`), or a `Direction`.
        how: Put 0 there, the mean over `reference`, or its value in a random position of
            `reference` from another game.
        reference: By default, `positions` themselves.
        hold_rating: When resampling, run the other position at this one's ratings, so that only
            the board is ablated.
        groups: Ablate these sets of cells instead, each all at once.

    >>> ablate(model, positions, "z", how="zero").change().axes
    ('layer', 'head')
    """
    direction = hook if isinstance(hook, Direction) else None
    if direction:
        hook, over = model.point(direction.hook_name).name, over or ()
    runs = Runs(model, positions)
    with sites_in(model, hook, over, runs.batch) as sites:
        stand_in_at = _stand_ins(runs, how, reference, hold_rating, seed)

        @lru_cache(2)
        def stand_in(name: str) -> Tensor | Each | None:
            value = stand_in_at(name)
            if "skill" in name and value is not None:
                _require_other_ratings(runs, name, value)
            return value

        def edit(**cell: Any) -> Edit:
            name, index = sites.locate(runs.batch, cell)
            value = stand_in(name)
            if direction:
                return direction.remove(value, **index)
            return edits.replace(name, 0.0 if value is None else value, **index)

        return sweep_runs(runs, *sites.plan(edit, groups), metric)


def _require_other_ratings(runs: Runs[Any, Any], name: str, stand_in: Tensor | Each) -> None:
    values = torch.as_tensor(stand_in.values if isinstance(stand_in, Each) else stand_in)
    if torch.allclose(runs.activations([name])[name], values, atol=1e-5):
        raise ValueError(
            f"{name} depends on the ratings alone, and these would not change. Use positions or "
            "a reference= of mixed ratings, and for resampling hold_rating=False."
        )


def _stand_ins(
    runs: Runs[Any, Any], how: How, reference: Any, hold_rating: bool, seed: int
) -> Callable[[str], Tensor | Each | None]:
    model, batch = runs.model, runs.batch
    pool = batch if reference is None else model.to_tokens(reference)
    if how == "zero":
        return lambda name: None
    if pool.present is not None and not (pool.present.all() and pool.n_tokens == batch.n_tokens):
        raise ValueError(
            "These inputs differ in length, so padding would stand in for activations. Cut them "
            "all to one length, or pass how='zero'."
        )
    if how == "mean":
        if reference is None and len(batch) == 1:
            raise ValueError(
                "The mean of one position is that position. Pass reference=, or how='zero'."
            )
        others = Runs(model, pool)

        def mean(name: str) -> Tensor:
            sums = others.activations([name], read=lambda x, _: x.sum(0, keepdim=True))
            return sums[name].sum(0) / len(pool)

        return torch.no_grad()(mean)
    if how != "resample":
        raise ValueError(f"how={how!r} is not 'zero', 'mean' or 'resample'.")
    donors = pool[_from_other_games(batch.game, pool.game, seed)]
    if hold_rating and getattr(model, "rating_free_until", None):
        donors = model.to_tokens(
            donors, elo=batch.positions.elo, opponent_elo=batch.positions.opponent_elo
        )
    donor_runs = Runs(model, donors)
    return lambda name: Each(donor_runs.activations([name])[name])


def _from_other_games(
    games: Int[np.ndarray, " position"], pool: Int[np.ndarray, " donor"], seed: int
) -> Int[np.ndarray, " position"]:
    """For each position, a uniformly random row of the pool that is not from its game."""
    order = pool.argsort(kind="stable")
    own_start, own_end = (np.searchsorted(pool[order], games, side) for side in ("left", "right"))
    n_others = len(pool) - (own_end - own_start)
    if not n_others.all():
        raise ValueError("Resampling needs positions from other games. Pass them as reference=.")
    draw = np.random.default_rng(seed).integers(n_others)
    return order[draw + (draw >= own_start) * (own_end - own_start)]
