"""The sweep: a grid of edits, run over positions, under a metric.

Patching, ablation and steering are all sweeps. The outer loop is over chunks of the positions and
the inner one over the grid's cells, so memory grows with neither.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import chess
import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from maialens.analysis.ratings import Rated, at_elo, rated_batch, rating_axis, ratings_of
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.edits import Each, Edit, Edits, as_list
from maialens.hooks.indexing import names_of, reaches
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs, by_chunk
from maialens.measure.metrics import (
    Metric,
    MetricLike,
    Score,
    as_metric,
    call_for,
    for_rows,
    scored_by,
)
from maialens.measure.recording import recorded
from maialens.measure.result import Axes, Result
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.progress import progress_bar
from maialens.plumbing.sides import Side

Model = HookedModel[Any, Any]
Scores = dict[str, Tensor]
"""One chunk's `values`, as [position, *grid], any baselines of them, and what was `scored`."""

_BYTES_OF_EDITS_AT_ONCE = 2**27


@recorded
def sweep(
    model: Rated,
    positions: Inputs,
    edit: Callable[..., Edits],
    over: Axes,
    metric: MetricLike = None,
    *,
    levels: Iterable[int] | None = None,
    elos: Iterable[int] | None = None,
    cluster: Cluster | None = None,
) -> Result:
    """Score the model under an edit for every cell of a grid.

    Whatever comes before an edit runs only once for the whole grid.

    Args:
        model: The model, or a mapping from ratings to networks, which repeats the grid on each.
            `edit` then also gets `elo`, to make the edit for that network. A metric without moves
            of its own is about the strongest network's top move.
        positions: The positions to run.
        edit: A function that takes one label of each axis, by name, and returns an edit or
            several. It is called once for each cell.
        over: The grid: the name of each axis, and its labels.
        metric: What to measure. By default, the log-odds of the unedited top move.
        levels: Repeat the grid with both players at each of these rating levels. A metric without
            moves of its own is then about the highest level's top move.
        elos: Repeat it at these ratings instead.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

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
    if isinstance(model, Mapping):
        return _of_networks(model, positions, edit, axes, metric, levels, elos, cluster)
    axis, ratings = ("", {}) if levels is None and elos is None else rating_axis(levels, elos)
    if empty := [name for name, labels in axes.items() if not labels]:
        raise ValueError(f"The axis {empty[0]!r} is empty: there is nothing to run.")
    if axis in axes:
        raise ValueError(f"The grid has an axis {axis!r} already. Give yours another name.")
    batch = rated_batch(model, positions) if ratings else model.to_tokens(positions)

    def work(cells: list[list[Edit]], runs: Runs, metric: Metric) -> Scores:
        own = [[edit.for_rows(runs.rows, runs.n_rows) for edit in cell] for cell in cells]
        if not ratings:
            found = score_cells(runs, own, len(own), metric.bind(runs.clean))
            return only_where(found, _beyond_padding(runs, own)) if runs.batch.is_padded else found
        # A curve over ratings is about one move.
        is_about_top_move = any(moves is None for moves in metric.moves)
        strongest = at_elo(runs, max(ratings.values())).clean if is_about_top_move else None
        by_rating = []
        for rerated in (at_elo(runs, elo) for elo in ratings.values()):
            score = metric.bind(rerated.clean if strongest is None else strongest)
            by_rating.append(score_cells(rerated, own, len(own), score))
        return {
            key: torch.stack([scores[key] for scores in by_rating], dim=1) for key in by_rating[0]
        }

    on_real_board: list[bool] = []

    def cell_for(labels: tuple[Any, ...]) -> list[Edit]:
        cell = as_list(edit(**dict(zip(axes, labels, strict=True))))
        # A label that looks like a square could also be a concept's, from the mover's side.
        for label in (x for x in labels if isinstance(x, str) and x in chess.SQUARE_NAMES):
            indices = (index for one in cell for index in one.index.values())
            on_real_board.append(any(label in names_of(index) for index in indices))
        return cell

    cells = map(cell_for, product(*axes.values()))
    call = model.new_call().on(cluster)
    parts = [score_chunks(call, batch, metric, partial(work, some)) for some in _fitting(cells)]
    scores = parts[0] | {"values": torch.cat([part["values"] for part in parts], dim=-1)}
    grid = ({axis: list(ratings)} if ratings else {}) | axes
    return as_result(scores, batch, metric, grid, "board" if all(on_real_board) else None)


def _of_networks(
    networks: Mapping[int, Model],
    positions: Inputs,
    edit: Callable[..., Edits],
    over: Axes,
    metric: Metric,
    levels: Iterable[int] | None,
    elos: Iterable[int] | None,
    cluster: Cluster | None,
) -> Result:
    axis, ratings = ratings_of(networks, levels, elos)
    if metric.narrow and any(moves is None for moves in metric.moves):
        # A curve over ratings is about one move.
        top = networks[highest := max(ratings.values())](positions, elo=highest).top_index
        metric = metric.narrow(lambda moves: top if moves is None else moves)

    def at(elo: int) -> Result:
        batch = networks[elo].to_tokens(positions, elo)
        return sweep(networks[elo], batch, partial(edit, elo=elo), over, metric, cluster=cluster)

    return Result.stack(axis, {label: at(elo) for label, elo in ratings.items()})


def tabulate(
    call: Call, batch: Batch, metric: MetricLike, axes: Axes, work: Callable[[Runs, Metric], Scores]
) -> Result:
    """The result of some work that scores one chunk of the positions at a time."""
    metric = as_metric(metric)
    return as_result(score_chunks(call, batch, metric, work), batch, metric, axes, "board")


def score_chunks(
    call: Call, batch: Batch, metric: Metric, work: Callable[[Runs, Metric], Scores]
) -> Scores:
    def on_chunk(runs: Runs) -> Scores:
        own, scored = for_rows(metric, runs.rows, runs.n_rows), Scores()

        # Only the work knows its reference run, so this is where we learn what it scores.
        def bind(reference: Any) -> Score:
            if not scored and (ids := scored_by(own, reference)) is not None:
                scored["scored"] = torch.from_numpy(ids)
            return own.bind(reference)

        return work(runs, replace(own, bind=bind)) | scored

    return by_chunk(call_for(metric, call), batch, on_chunk, whole=metric.narrow is None)


def score_cells(runs: Runs, cells: Iterable[Edits], n_cells: int, score: Score) -> Scores:
    """One chunk's score under each cell's edits, and without any."""
    values = torch.empty(len(runs.batch), n_cells, device=runs.model.device)
    # A plain function gets all the positions at once, so only one output at a time is kept.
    unedited = score(runs.clean).clone()
    runs.release_clean()
    with progress_bar("Sweeping", n_cells, "cell", show=len(values) == runs.n_rows) as bar:
        for column, scores in enumerate(map(score, runs.run_each(cells))):
            values[:, column] = scores
            bar.update()
    return {"values": values, "unedited": unedited}


def only_where(scores: Scores, is_defined: Iterable[Bool[Tensor, " position"]]) -> Scores:
    """The scores, left undefined in the positions that each cell's flags do not mark."""
    flags = torch.stack(list(is_defined), dim=1).to(scores["values"].device)
    return scores | {"values": scores["values"].where(flags, torch.nan)}


def _beyond_padding(runs: Runs, cells: Iterable[list[Edit]]) -> Iterator[Bool[Tensor, " position"]]:
    """For each cell, the positions in which it edits more than padding."""
    everywhere = torch.ones(len(runs.batch), dtype=torch.bool)

    def reach(edit: Edit, call: Call) -> Tensor:
        axes = call.point(edit.hook_name).axes
        tokens = (name for name in edit.index if name in axes and axes[name].follows_input)
        along = [reaches(axes[name], edit.index[name], runs.batch) for name in tokens]
        return torch.stack([everywhere, *along]).all(0)

    for cell in cells:
        call = runs.call.with_hooks(cell)
        yield torch.stack([reach(edit, call) for edit in cell] or [everywhere]).any(0)


def as_result(
    scores: Scores, batch: Batch, metric: Metric, axes: Axes, side: Side | None
) -> Result:
    baselines: dict[str, Any] = {key: value for key, value in scores.items() if key != "values"}
    values = scores["values"].reshape(len(batch), *(len(list(labels)) for labels in axes.values()))
    return Result.of(metric.name, values, batch, axes, limits=metric.limits, side=side, **baselines)


def _fitting(cells: Iterable[list[Edit]]) -> Iterator[list[list[Edit]]]:
    """The cells, so many at a time that their arrays fit in memory. Each list costs one pass."""
    fitting, copies = list[list[Edit]](), _Copies()
    for cell in cells:
        if copies.n_bytes > _BYTES_OF_EDITS_AT_ONCE:
            yield fitting
            fitting, copies = [], _Copies()
        fitting.append([copies.of_edit(edit) for edit in cell])
    yield fitting


class _Copies:
    """Edits wait for their turn, while the function that made them may reuse their arrays."""

    def __init__(self) -> None:
        self.n_bytes = 0
        self._latest: dict[int, Any] = {}

    def of_edit(self, edit: Edit) -> Edit:
        index = {axis: self._of(value) for axis, value in edit.index.items()}
        return replace(edit, args=tuple(map(self._of, edit.args)), index=index)

    def _of(self, value: Any) -> Any:
        if isinstance(value, Each):
            return Each(self._of(value.values))
        if isinstance(value, list):
            return [*map(self._of, value)]
        if not isinstance(value, Tensor | np.ndarray):
            return value
        known = self._latest.get(id(value), ...)
        is_alike = type(known) is type(value) and known.shape == value.shape
        if not (is_alike and known.dtype == value.dtype and (known == value).all()):
            self._latest[id(value)] = value.clone() if isinstance(value, Tensor) else value.copy()
            self.n_bytes += value.nbytes
        return self._latest[id(value)]
