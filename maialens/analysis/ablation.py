"""Ablation: what is lost when a unit is zeroed, averaged, or taken from another position?"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from maialens.analysis.grid import Grid, Groups, Over, Where
from maialens.analysis.sweeps import Model, Scores, score_cells, tabulate
from maialens.cluster import Cluster
from maialens.hooks import edits
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Each, Edit, Index
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs, each_chunk
from maialens.measure.metrics import Metric, MetricLike, Score
from maialens.measure.recording import recorded
from maialens.measure.result import Result

How = Literal["zero", "mean", "resample"]
StandIns = Callable[[Runs], Callable[[Point], Tensor | Each | None]]
"""For a chunk, gives what takes each activation's place, where `None` is zero."""


@recorded
def ablate(
    model: Model,
    positions: Inputs,
    hook: Where | Direction = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    how: How = "mean",
    reference: Inputs | None = None,
    hold_rating: bool = True,
    seed: int = 0,
    groups: Groups = None,
    cluster: Cluster | None = None,
) -> Result:
    """Ablate one head, square or other unit at a time, or the component along a direction.

    Args:
        model: The model.
        positions: The positions to run.
        hook: Which activations, as for `patch`; or a `Direction`.
        over: The axes that get a cell for each label, as for `patch`.
        metric: What to measure. By default, the log-odds of the unedited top move.
        how: What takes the activation's place: `"zero"`; its `"mean"` over `reference`; or, with
            `"resample"`, its value in a random position of `reference` from another game.
        reference: The positions to average over or draw from. By default, `positions`.
        hold_rating: When resampling, run the other position at this one's ratings, so that only
            the board is ablated.
        seed: The seed for resampling.
        groups: Ablate these sets of cells instead, each all at once.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The metric, with the same axes as from `patch`. Its `.change()` gives the effects.

    >>> ablate(model, positions, "z", how="zero").change().axes
    ('layer', 'head')
    """
    batch, call = model.to_tokens(positions), model.new_call().on(cluster)
    direction = hook if isinstance(hook, Direction) else None
    if direction:
        hook, over = call.point(direction.hook_name).name, over or ()
    grid = Grid(call, batch, hook, over, groups)
    pool = None if reference is None else model.to_tokens(reference)
    stand_ins = _stand_ins(grid, batch, how, pool, hold_rating, seed)
    _require_other_ratings(grid, batch, stand_ins)

    def work(runs: Runs, metric: Metric) -> Scores:
        score = metric.bind(runs.clean)
        if how == "zero" and groups is None and _is_of_features(grid):
            return _zeroing_active_features(runs, grid, score)
        stand_in = lru_cache(2)(stand_ins(runs))

        def edit(point: Point, index: dict[str, Index]) -> Edit:
            value = stand_in(point)
            if direction:
                return direction.remove(value, **index)
            return edits.replace(point.name, 0.0 if value is None else value, **index)

        cells = ([edit(*target) for target in cell] for cell in grid.cells(runs.rows))
        return score_cells(runs, cells, len(grid), score)

    return tabulate(grid.call, batch, metric, grid.axes, work)


def _is_of_features(grid: Grid) -> bool:
    """Whether each cell is one feature of one SAE."""
    splices, points = grid.call.splices, grid.points
    is_of_sae = any([splice.features] == points for splice in splices)
    return is_of_sae and list(grid.axes) == ["feature"] and grid.call.model.fast_paths


def _zeroing_active_features(runs: Runs, grid: Grid, score: Score) -> Scores:
    """A fast path: zeroing a feature that is 0 changes nothing, and positions do not affect one
    another. So the n-th run zeroes each position's own n-th active feature."""
    (point,), features = grid.points, torch.tensor(grid.axes["feature"], device=runs.model.device)
    values = runs.to_patch(point)[..., features]
    is_active = values.reshape(len(values), -1, len(features)).any(1)
    columns = is_active.byte().topk(max(int(is_active.sum(1).max()), 1)).indices
    cells = (edits.zero(point.name, feature=Each(features[own])) for own in columns.T)
    found = score_cells(runs, cells, columns.shape[1], score)
    unchanged = found["unedited"][:, None].repeat(1, len(features)).to(found["values"])
    return found | {"values": unchanged.scatter(1, columns, found["values"])}


def _stand_ins(
    grid: Grid, batch: Any, how: How, reference: Batch | None, hold_rating: bool, seed: int
) -> StandIns:
    model, pool = grid.call.model, batch if reference is None else reference
    if how not in ("zero", "mean", "resample"):
        raise ValueError(f"how={how!r} is not 'zero', 'mean' or 'resample'.")
    if how == "zero":
        return lambda runs: lambda point: None
    if pool.is_padded or pool.n_tokens != batch.n_tokens:
        raise ValueError(
            "These inputs differ in length, so padding would stand in for activations. Cut them "
            "all to one length, or pass how='zero'."
        )
    if how == "mean":
        if reference is None and len(batch) == 1:
            raise ValueError(
                "The mean of one position is that position. Pass reference=, or how='zero'."
            )
        sums: dict[Point, Any] = dict.fromkeys(grid.points, 0)
        for runs in each_chunk(grid.call, pool) if sums else ():
            sums = {p: sums[p] + runs.to_patch(p).sum(0).cpu().double() for p in sums}
        means = {
            p: (total / len(pool)).to(model.dtype).to(model.device) for p, total in sums.items()
        }
        return lambda runs: means.get

    donors = pool[_from_other_games(batch.game, pool.game, seed)]
    if hold_rating and model.takes_ratings:
        donors = model.to_tokens(donors, batch.positions.elo, batch.positions.opponent_elo)

    def from_donors(runs: Runs) -> Callable[[Point], Each]:
        theirs = runs.of(donors)
        return lambda point: Each(theirs.to_patch(point))

    return from_donors


def _require_other_ratings(grid: Grid, batch: Batch, stand_ins: StandIns) -> None:
    for point in (point for point in grid.points if point.ratings_only):

        def is_same(runs: Runs, point: Point = point) -> bool:
            value: Any = stand_ins(runs)(point)
            value = value.values if isinstance(value, Each) else value
            return value is not None and torch.allclose(runs.to_patch(point), value, atol=1e-5)

        if all(map(is_same, each_chunk(grid.call, batch))):
            raise ValueError(
                f"{point.name} depends on the ratings alone, and these would not change. Use "
                "positions or a reference= of mixed ratings, and for resampling hold_rating=False."
            )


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
