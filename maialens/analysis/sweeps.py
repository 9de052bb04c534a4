"""The sweep: a grid of edits, run over positions, under a metric."""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch

from maialens.analysis.levels import runs_by_level
from maialens.hooks.contract import Output
from maialens.hooks.edits import Edits
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike, as_metric
from maialens.measure.result import Axes, Result
from maialens.progress import progress_bar

Model = HookedModel[Any, Any]


def sweep(
    model: Model,
    positions: Any,
    edit: Callable[..., Edits],
    over: Axes,
    metric: MetricLike = None,
    *,
    levels: Iterable[int] | None = None,
) -> Result:
    """Score the model under `edit(**cell)` for every cell of a grid.

    Whatever comes before an edit runs once for the whole grid. The unedited run's score is the
    result's baseline.

    Args:
        edit: From one label of each axis, by name, to an edit or several.
        over: The grid: the name of each axis, and its labels.
        metric: By default, the log-odds of the unedited top move.
        levels: Repeat the grid with both players at each of these levels, as an axis `level`.

    >>> from maialens import edits, metrics
    >>> def damp(head, factor):
    ...     return edits.scale(("z", 0), factor, head=head)
    >>> result = sweep(model, positions, damp, {"head": [0, 1], "factor": [0, 1]}, metrics.kl())
    >>> result.axes, float(result.mean().sel(head=0, factor=1).round(5))
    (('head', 'factor'), 0.0)
    """
    if levels is None:
        return sweep_runs(Runs(model, positions), edit, over, metric)
    metric, levels, results = as_metric(metric), list(levels), {}
    reference = None
    with progress_bar("Sweeping levels", len(levels), "level") as bar:
        for level, runs in runs_by_level(model, positions, sorted(set(levels), reverse=True)):
            # A curve over levels is about one move: the highest level's, unless it is given.
            if reference is None and any(moves is None for moves in metric.moves):
                reference = runs.clean
            results[level] = sweep_runs(
                runs, edit, over, metric, reference=reference, progress=False
            )
            bar.update()
    return Result.stack("level", {level: results[level] for level in levels})


@torch.no_grad()
def sweep_runs(
    runs: Runs[Any, Any],
    edit: Callable[..., Edits],
    over: Axes,
    metric: MetricLike,
    *,
    reference: Output | None = None,
    source: Output | None = None,
    progress: bool = True,
) -> Result:
    """`sweep`, with the run that the metric refers to, and the one that edits are taken from."""
    metric, axes = as_metric(metric), {axis: list(labels) for axis, labels in over.items()}
    shape = [len(labels) for labels in axes.values()]
    if 0 in shape:
        raise ValueError(
            f"The axis {list(axes)[shape.index(0)]!r} is empty: there is nothing to run."
        )
    cells = (edit(**dict(zip(axes, cell, strict=True))) for cell in product(*axes.values()))
    values, score = torch.empty(len(runs.batch), math.prod(shape), device=runs.model.device), None
    with progress_bar("Sweeping", math.prod(shape), "cell", show=progress) as bar:
        for column, output in enumerate(runs.run_each(cells)):
            # Only now, so that the unedited run can resume from the first cell's prefix.
            score = score or metric.bind(runs.clean if reference is None else reference)
            values[:, column] = score(output)
            bar.update()
    assert score is not None
    baselines = {"unedited": score(runs.clean)} | (
        {} if source is None else {"source": score(source)}
    )
    return Result.of(metric.name, values.view(-1, *shape), runs.batch.game, axes, **baselines).on(
        runs.batch
    )
