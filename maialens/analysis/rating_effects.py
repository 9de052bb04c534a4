"""Where the rating shows inside the network."""

import numpy as np
import torch
from einops import einsum
from torch import Tensor

from maialens.analysis.grid import Grid, Over, Where
from maialens.analysis.ratings import ALL_LEVELS, at_level, rated_batch
from maialens.analysis.sweeps import Model
from maialens.hooks.contract import Inputs
from maialens.hooks.runs import Runs, by_chunk
from maialens.measure.result import Result


def attention_by_source(model: Model, positions: Inputs) -> Result:
    """Split the attention scores, before the softmax, into the board's part and the rating's.

    The two parts sum to `hook_attn_scores`. In layer 1, the board's part has already been shaped
    by what the rating did in layer 0.

    Args:
        model: A model whose queries have a part from the ratings, as Maia-2's do.
        positions: The positions to run.

    Returns:
        The scores by `part` (`"board"` or `"rating"`), `layer`, `head`, `query` and `key`.

    >>> attention_by_source(model, positions).axes
    ('part', 'layer', 'head', 'query', 'key')
    """
    call, batch = model.new_call(), model.to_tokens(positions)
    layers, parts = range(max(1, model.cfg.n_layers)), {"board": "q_board", "rating": "q_skill"}
    by_kind = [[call.point((kind, i)) for i in layers] for kind in ("k", *parts.values())]

    def work(runs: Runs) -> Tensor:
        found = runs.activations([point for points in by_kind for point in points])
        keys, *queries = (torch.stack([found[point] for point in points]) for points in by_kind)
        scores = einsum(
            torch.stack(queries), keys, "s l b q head d, l b k head d -> b s l head q k"
        )
        return scores / keys.shape[-1] ** 0.5

    axes = Grid(call, batch, "attn_scores", ("head", "query", "key")).axes
    return Result.of("attention score", by_chunk(call, batch, work), batch, {"part": parts, **axes})


def rating_slopes(
    model: Model, positions: Inputs, hook: Where = "post", over: Over = None
) -> Result:
    """Measure how much each unit's activation rises for each rating level.

    Args:
        model: The model.
        positions: The boards. Their own ratings are not used.
        hook: Which activations, as for `patch`. By default the MLPs' neurons.
        over: The axes that get a cell for each label, as for `patch`. The activation is averaged
            over all other axes.

    Returns:
        The least-squares slope over all 11 levels, with the same axes as from `patch`.

    >>> rating_slopes(model, positions, sae).axes
    ('feature',)
    """
    batch, centred = rated_batch(model, positions), np.array(ALL_LEVELS) - np.mean(ALL_LEVELS)
    grid = Grid(model.new_call(), batch, hook, over)

    def work(runs: Runs) -> Tensor:
        slopes = torch.zeros(())
        for level, weight in zip(ALL_LEVELS, centred / (centred @ centred), strict=True):
            found = at_level(runs, level).activations(grid.points)
            slopes = slopes + float(weight) * grid.reduce(found, runs.batch, torch.mean)
        return slopes

    return Result.of("activation per level", by_chunk(grid.call, batch, work), batch, grid.axes)
