"""Which pieces an answer rests on, and by estimate which heads or features."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import chess
import torch
from torch import Tensor

from maialens.analysis.attribution import check_not_flat
from maialens.analysis.grid import Grid, Where
from maialens.analysis.sweeps import Model, Scores, as_result, score_chunks, tabulate
from maialens.board.counterfactuals import without_each_piece
from maialens.hooks.contract import Inputs, Joiner
from maialens.hooks.gradients import Watcher
from maialens.hooks.point import Point
from maialens.hooks.runs import PASSES_FOR_GRADIENTS, Runs
from maialens.hooks.torch_settings import with_gradients
from maialens.measure.metrics import Metric, MetricLike, as_metric, moves_needed
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.model.chess_model import ChessBatch, require_chess
from maialens.plumbing.cluster import Cluster

PIECES = "pieces"


@recorded
def removal_saliency(
    model: Model, positions: Inputs, metric: MetricLike = None, *, cluster: Cluster | None = None
) -> Result:
    """Measure how much a metric falls when each piece is taken off the board.

    Args:
        model: The model.
        positions: The positions to run.
        metric: What to measure. By default, the log-odds of the top move.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The fall, by `square` of the real board. It is undefined for empty squares, and where the
        position or the metric's move would become illegal.

    >>> hanging = ml.Positions.from_fens("4k3/8/8/3q4/4P3/8/8/4K3 w - - 0 40", elo=1500)
    >>> removal_saliency(model, hanging, ml.metrics.log_odds("Ke2")).top(1).index[0]
    'e4'
    """
    batch = require_chess(model, "removal_saliency").to_tokens(positions)

    def work(runs: Runs[ChessBatch], metric: Metric) -> Scores:
        score, needed = metric.bind(runs.clean), moves_needed(metric, runs.clean).cpu().numpy()
        before, falls = score(runs.clean).cpu(), torch.full((len(needed), 64), torch.nan)
        for altered, rows, squares in without_each_piece(runs.batch.positions, needed):
            after = score(runs.call.run(model.to_tokens(altered))).cpu()
            falls[rows, squares] = (before - after)[rows]
        return {"values": falls}

    metric, axes = as_metric(metric), {"square": chess.SQUARE_NAMES}
    return _named(
        tabulate(model.new_call().on(cluster), batch, metric, axes, work), f"fall in {metric.name}"
    )


@overload
def gradient_saliency(
    model: Model,
    positions: Inputs,
    metric: MetricLike = None,
    *,
    hook: Mapping[str, Where],
    cluster: Cluster | None = None,
) -> dict[str, Result]: ...
@overload
def gradient_saliency(
    model: Model,
    positions: Inputs,
    metric: MetricLike = None,
    *,
    hook: Where = PIECES,
    cluster: Cluster | None = None,
) -> Result: ...
@recorded
def gradient_saliency(
    model: Model,
    positions: Inputs,
    metric: MetricLike = None,
    *,
    hook: Where | Mapping[str, Where] = PIECES,
    cluster: Cluster | None = None,
) -> Result | dict[str, Result]:
    """Estimate how much a metric falls without each piece, head or feature, in one backward pass.

    The estimate is the activation times the metric's gradient there. For pieces it stands in for
    `removal_saliency`, and for other units for the fall under `ablate(how="zero")`. In a model that
    reads history, a piece counts on the earlier boards too, for as long as it has stood on its
    square.

    Args:
        model: The model.
        positions: The positions to run.
        metric: What to measure. It must have a gradient. By default, the log-odds of the top move.
        hook: `"pieces"`, or any activations that `ablate` takes, such as `"z"` or an SAE. A dict
            of several, under names of your own, estimates them all in the same pass.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The estimated fall, or a dict of them. For pieces it is by `square` of the real board, and
        undefined for empty squares. For other units it has the axes that `ablate` gives by default.

    >>> hanging = ml.Positions.from_fens("4k3/8/8/3q4/4P3/8/8/4K3 w - - 0 40", elo=1500)
    >>> gradient_saliency(model, hanging).top(1).index[0]
    'd5'
    >>> found = gradient_saliency(model, hanging, hook={"pieces": "pieces", "heads": "z"})
    >>> found["pieces"].top(1).index[0], found["heads"].axes
    ('d5', ('layer', 'head'))
    """
    batch = require_chess(model, "gradient_saliency").to_tokens(positions)
    call, metric = model.new_call().on(cluster).holding(PASSES_FOR_GRADIENTS), as_metric(metric)
    hooks, grids = hook if isinstance(hook, Mapping) else {"": hook}, dict[str, Grid]()
    if not hooks:
        raise ValueError('The dict of hooks is empty. Name some, as in hook={"heads": "z"}.')
    for name, own in hooks.items():
        where, over = (model.input_point.name, "square") if own == PIECES else (own, None)
        grids[name] = Grid(call, batch, where, over)
        call = grids[name].call

    def work(runs: Runs[ChessBatch], metric: Metric) -> Scores:
        points = [point for grid in grids.values() for point in grid.points]
        activations, slopes = _forward_and_backward(runs, points, metric)
        is_defined = ~metric.bind(runs.clean)(runs.clean).isnan().cpu()

        def falls(name: str, grid: Grid) -> Tensor:
            if hooks[name] == PIECES:
                board, pieces = model.input_point, runs.batch.piece_inputs
                found = grid.reduce({board: slopes[board] * pieces}, runs)
                found = found.where(grid.reduce({board: pieces.float()}, runs) > 0, torch.nan)
            else:
                removed = {point: activations[point] for point in grid.points}
                if grid.direction:
                    remove = grid.direction.remove(None)
                    removed = {p: x - remove(x.clone(), p, runs.batch) for p, x in removed.items()}
                found = grid.reduce({p: x * slopes[p] for p, x in removed.items()}, runs)
            return found.where(is_defined.view(-1, *[1] * len(grid.axes)), torch.nan)

        return {f"values of {name}": falls(name, grid) for name, grid in grids.items()}

    scores = score_chunks(call, batch, metric, work)
    values = {name: scores.pop(f"values of {name}") for name in grids}
    results = {
        name: _named(
            as_result(scores | {"values": values[name]}, batch, metric, grid.axes, "board"),
            f"gradient of {metric.name}",
        )
        for name, grid in grids.items()
    }
    return results if isinstance(hook, Mapping) else results[""]


def _forward_and_backward(
    runs: Runs[Any], points: Sequence[Point], metric: Metric
) -> tuple[dict[Point, Tensor], dict[Point, Tensor]]:
    """The activations at some hook points, and the metric's gradients there."""
    activations, watcher = Joiner(len(runs.batch)), Watcher()

    def keep(activation: Tensor, point: Point) -> Tensor:
        activations.add({point: activation.detach()})
        return watcher(activation, point)

    runs.batch.check_scorable()
    with with_gradients():
        output = runs.call.run(runs.batch, readers=dict.fromkeys(points, keep))
        # This is the unedited run, so no other pass need be made for that.
        runs.clean = output.detach()
        score = metric.bind(runs.clean)
        check_not_flat(runs, score)
        return activations.whole(), watcher.gradients(score, output)


def _named(result: Result, name: str) -> Result:
    return Result(result.data.rename(name), side=result.side)
