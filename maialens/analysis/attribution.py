"""Attribution patching: an estimate of `patch` in every cell, from gradients.

The effect of patching a cell is about its change in activation times the metric's gradient there.
Integrated gradients average that gradient along the way from one activation to the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from maialens.analysis.grid import Groups, Over, Where
from maialens.analysis.patching import Pair, PatchDirection, patch, side_by_side
from maialens.analysis.sweeps import Model, Scores
from maialens.hooks import edits
from maialens.hooks.contract import Inputs
from maialens.hooks.edits import Each
from maialens.hooks.gradients import slopes_at_output
from maialens.hooks.point import Point
from maialens.hooks.runs import PASSES_FOR_GRADIENTS, Runs
from maialens.hooks.torch_settings import with_gradients
from maialens.measure.metrics import MetricLike, Score
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.plumbing.cluster import Cluster


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """Estimates of what `patch` would give."""

    _patch: Callable[[list[Any]], Result]

    def verify(self, k: int = 10) -> pd.DataFrame:
        """Check the largest estimates by really patching their cells.

        Args:
            k: How many to check.

        Returns:
            A row for each, with the `estimate` of the change, and the `patched` change with its
            interval.
        """
        top = self.top(k)
        patched = self._patch(list(top.index) if self.axes else [()])
        if not np.allclose(
            patched.data["unedited"], self.data["unedited"], atol=1e-3, equal_nan=True
        ):
            raise ValueError(
                "The model's hooks, SAEs or weights have changed since these estimates."
            )
        return side_by_side(top, patched.change(), ("estimate", "patched"))


@recorded
def attribution_patch(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    hook: Where = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    direction: PatchDirection = "denoise",
    steps: int | None = None,
    groups: Groups = None,
    cluster: Cluster | None = None,
) -> Attribution:
    """Estimate what `patch` would give, in a few passes however many cells there are.

    Args:
        model: The model.
        clean: The positions in which the behaviour appears.
        corrupt: For each of them, a position in which it does not.
        hook: Which activations, as for `patch`.
        over: The axes that get a cell for each label, as for `patch`.
        metric: What to measure. It must have a gradient. By default, the log-odds of the clean
            run's top move.
        direction: `"denoise"` patches from clean into corrupt, and `"noise"` the other way.
        steps: Use integrated gradients, with this many passes for each hook point. The estimates
            for a hook point then sum to the effect of patching all of it.
        groups: Estimate these sets of cells instead, each as the sum of its cells.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The estimated metric, with the same axes as from `patch`. Its `.verify()` checks the
        largest estimates.

    >>> hanging = ml.Positions.from_fens("4k3/8/8/3q4/4P3/8/8/4K3 w - - 0 40", elo=1500)
    >>> gone, metric = ml.move_piece(hanging, "d5", "d6"), ml.metrics.value()
    >>> attribution_patch(model, hanging, gone, "hook_board", "square", metric).top(1).index[0]
    'd6'
    """
    if steps is not None and steps < 1:
        raise ValueError(f"steps={steps} must be 1 or more, or None for the plain gradient.")
    pair = Pair(model.to_tokens(clean), model.to_tokens(corrupt), direction)
    grid = pair.grid(model.new_call().on(cluster).holding(PASSES_FOR_GRADIENTS), hook, over, groups)
    if grid.direction:
        (point,) = grid.points
        split_along = {axis for cell in grid for target in cell for axis in target.labels}
        if split_along.difference(point.place_axes if grid.direction.vectors.ndim == 2 else ()):
            raise ValueError(
                "A direction's estimate can be split only over the tokens or squares at each of "
                "which it has a component. Leave over= out, or use patch."
            )

    def work(base: Runs, source: Runs, score: Score) -> Scores:
        if steps is None:
            check_not_flat(base, score)
            slopes = base.gradients(grid.points, score)
        effects = {}
        for point in grid.points:
            before, after = base.to_patch(point), source.to_patch(point)
            # Masked attention scores are minus infinity in both runs.
            if grid.direction:
                after = grid.direction.remove(Each(after))(before, point)
            change = (after - before).where(after != before, 0)
            slope = (
                _mean_slope(base, score, point, before, change, steps)
                if steps
                else slopes.pop(point)
            )
            effects[point] = change * slope
        unedited = score(base.clean).cpu()
        changes = grid.reduce(effects, base)
        return {"values": changes + unedited.view(-1, *[1] * len(grid.axes)), "unedited": unedited}

    estimate = pair.tabulate(grid.call, metric, grid.axes, work)

    def really(labels: list[Any]) -> Result:
        cells = dict(enumerate([label] if groups is None else groups[label] for label in labels))
        return patch(model, clean, corrupt, hook, over, metric, direction=direction, groups=cells)

    return Attribution(estimate.data, really, side=estimate.side)


@with_gradients()
def check_not_flat(runs: Runs, score: Score) -> None:
    """Refuse a metric whose gradient is only rounding error, as judged on the first chunk."""
    if runs.rows.start:
        return
    scores, slopes = slopes_at_output(score, runs.clean)
    if all((x.abs() < 1e-6).all() for x in (scores, *slopes)):
        raise ValueError(
            "The metric is flat at this run, as KL is at its own reference, so its gradient "
            "is only rounding error. Use log_odds, or integrated gradients (steps=)."
        )


def _mean_slope(
    runs: Runs, score: Score, point: Point, before: Tensor, change: Tensor, steps: int
) -> Tensor:
    total = torch.zeros_like(before)
    for step in range(steps):
        midpoint = edits.replace(point.name, Each(before + change * (step + 0.5) / steps))
        total += runs.gradients([point], score, midpoint)[point]
    return total / steps
