"""Which pieces an answer rests on. Results are by `square` of the real board."""

from typing import Any

import chess
import numpy as np
import torch

from maialens.analysis.sites import on_real_board
from maialens.analysis.sweeps import Model
from maialens.board.counterfactuals import without_each_piece
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike, as_metric
from maialens.measure.result import Result
from maialens.progress import progress_bar

_SQUARES = {"square": chess.SQUARE_NAMES}
_PIECE_PLANES = 12


@torch.no_grad()
def removal_saliency(model: Model, positions: Any, metric: MetricLike = None) -> Result:
    """How much the metric falls when each piece is taken off the board.

    Undefined for empty squares, and where the position or the metric's move would become illegal.
    Histories are dropped throughout, since an altered board has none.
    """
    metric, positions = as_metric(metric), model.to_tokens(positions).positions
    bare = positions.without_history()
    original = model(bare)
    score, needed = metric.bind(original), metric.needs_legal(original).cpu().numpy()
    before = score(original).cpu().numpy()
    values = np.full((len(bare), 64), np.nan)
    rounds = list(without_each_piece(bare, needed))
    with progress_bar("Removing pieces", len(rounds), "piece") as bar:
        for altered, rows, squares in rounds:
            values[rows, squares] = (before - score(model(altered)).cpu().numpy())[rows]
            bar.update()
    return Result.of(f"fall in {metric.name}", values, positions.game, _SQUARES).on(original)


def gradient_saliency(model: Model, positions: Any, metric: MetricLike = None) -> Result:
    """The metric's gradient by each piece's presence: a one-pass estimate of `removal_saliency`.

    Undefined for empty squares. Of a model that reads history, only the present board counts.
    """
    metric, runs = as_metric(metric), Runs(model, positions)
    score = metric.bind(runs.clean)
    gradient = runs.gradients(["hook_board"], score)["hook_board"][:, :_PIECE_PLANES]
    pieces = runs.batch.planes[:, :_PIECE_PLANES].bool()
    defined = pieces.any(1) & ~score(runs.clean).isnan()[:, None, None]
    values = (gradient * pieces).sum(1).where(defined, torch.nan).flatten(1).cpu()
    return Result.of(
        f"gradient of {metric.name}", on_real_board(values, runs.batch), runs.batch.game, _SQUARES
    ).on(runs.batch)
