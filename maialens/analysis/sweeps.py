"""The sweep: a grid of edits, run over positions, under a metric.

Patching, ablation and steering are all sweeps. The outer loop is over chunks of the positions and
the inner one over the grid's cells, so memory grows with neither.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maialens.analysis.ratings import at_elo, rated_batch, rating_axis
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.edits import Each, Edit, Edits, as_list
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs, by_chunk
from maialens.measure.metrics import Metric, MetricLike, Score, as_metric, for_rows
from maialens.measure.result import Axes, Result
from maialens.progress import progress_bar

Model = HookedModel[Any, Any]
Scores = dict[str, Tensor]
"""One chunk's `values`, as [position, *grid], and any baselines of them."""

_BYTES_OF_EDITS_AT_ONCE = 2**27


def sweep(
    model: Model,
    positions: Inputs,
    edit: Callable[..., Edits],
    over: Axes,
    metric: MetricLike = None,
    *,
    levels: Iterable[int] | None = None,
    elos: Iterable[int] | None = None,
) -> Result:
    """Score the model under an edit for every cell of a grid.

    Whatever comes before an edit runs only once for the whole grid.

    Args:
        model: The model.
        positions: The positions to run.
        edit: A function that takes one label of each axis, by name, and returns an edit or
            several. It is called once for each cell.
        over: The grid: the name of each axis, and its labels.
        metric: What to measure. By default, the log-odds of the unedited top move.
        levels: Repeat the grid with both players at each of these rating levels. A metric without
            moves of its own is then about the highest level's top move.
        elos: Repeat it at these ratings instead.

    Returns:
        The metric along the axes of `over`, after `level` or `elo` if those are given. Its
        baseline is the unedited run.

    >>> from maialens import edits, metrics
    >>> def damp(head, factor):
    ...     return edits.scale(("z", 0), factor, head=head)
    >>> result = sweep(model, positions, damp, {"head": [0, 1], "factor": [0, 1]}, metrics.kl())
    >>> result.axes, float(result.mean().sel(head=0, factor=1))
    (('head', 'factor'), 0.0)
    """
    metric, axes = as_metric(metric), {axis: list(labels) for axis, labels in over.items()}
    axis, ratings = ("", {}) if levels is None and elos is None else rating_axis(levels, elos)
    if empty := [name for name, labels in axes.items() if not labels]:
        raise ValueError(f"The axis {empty[0]!r} is empty: there is nothing to run.")
    if axis in axes:
        raise ValueError(f"The grid has an axis {axis!r} already. Call it otherwise.")
    batch = rated_batch(model, positions) if ratings else model.to_tokens(positions)

    def work(cells: list[list[Edit]], runs: Runs, metric: Metric) -> Scores:
        own = [[edit.for_rows(runs.rows, runs.n_rows) for edit in cell] for cell in cells]
        if not ratings:
            return score_cells(runs, own, len(own), metric.bind(runs.clean))
        # A curve over ratings is about one move.
        is_about_top_move = any(moves is None for moves in metric.moves)
        strongest = at_elo(runs, max(ratings.values())).clean if is_about_top_move else None
        found = []
        for rerated in (at_elo(runs, elo) for elo in ratings.values()):
            score = metric.bind(rerated.clean if strongest is None else strongest)
            found.append(score_cells(rerated, own, len(own), score))
        return {key: torch.stack([scores[key] for scores in found], dim=1) for key in found[0]}

    cells = (
        as_list(edit(**dict(zip(axes, cell, strict=True)))) for cell in product(*axes.values())
    )
    call = model.new_call()
    lots = [score_chunks(call, batch, metric, partial(work, lot)) for lot in _in_lots(cells)]
    scores = lots[0] | {"values": torch.cat([lot["values"] for lot in lots], dim=-1)}
    return as_result(scores, batch, metric, ({axis: list(ratings)} if ratings else {}) | axes)


def tabulate(
    call: Call, batch: Batch, metric: MetricLike, axes: Axes, work: Callable[[Runs, Metric], Scores]
) -> Result:
    """The result of some work that scores one chunk of the positions at a time."""
    metric = as_metric(metric)
    return as_result(score_chunks(call, batch, metric, work), batch, metric, axes)


def score_chunks(
    call: Call, batch: Batch, metric: Metric, work: Callable[[Runs, Metric], Scores]
) -> Scores:
    def on_chunk(runs: Runs) -> Scores:
        return work(runs, for_rows(metric, runs.rows, runs.n_rows))

    return by_chunk(call, batch, on_chunk, whole=metric.narrow is None)


def score_cells(runs: Runs, cells: Iterable[Edits], n_cells: int, score: Score) -> Scores:
    """One chunk's score under each cell's edits, and without any."""
    values = torch.empty(len(runs.batch), n_cells, device=runs.model.device)
    with progress_bar("Sweeping", n_cells, "cell", show=len(values) == runs.n_rows) as bar:
        for column, output in enumerate(runs.run_each(cells)):
            values[:, column] = score(output)
            bar.update()
    return {"values": values, "unedited": score(runs.clean)}


def as_result(scores: Scores, batch: Batch, metric: Metric, axes: Axes) -> Result:
    baselines = {key: value for key, value in scores.items() if key != "values"}
    values = scores["values"].reshape(len(batch), *(len(list(labels)) for labels in axes.values()))
    return Result.of(metric.name, values, batch, axes, limits=metric.limits, **baselines)


def _in_lots(cells: Iterable[list[Edit]]) -> Iterator[list[list[Edit]]]:
    """Cells in lots whose arrays fit in memory together. Each lot is one pass over the chunks."""
    lot: list[list[Edit]] = []
    counted, n_bytes = set[int](), 0
    for cell in cells:
        if n_bytes > _BYTES_OF_EDITS_AT_ONCE:
            yield lot
            lot, counted, n_bytes = [], set(), 0
        lot.append(cell)
        for array in (a.values if isinstance(a, Each) else a for edit in cell for a in edit.args):
            if isinstance(array, Tensor | np.ndarray) and id(array) not in counted:
                counted.add(id(array))
                n_bytes += array.nbytes
    yield lot
