"""How alike two networks' layers are.

1. The games are split in two, and the covariances of each half are summed.
2. Each position is scored with the covariances of the half that it is not in.

So no map is scored on what it was fitted to, and CKA lacks the usual estimate's upward bias, which
comes from pairing each game with itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.analysis.sweeps import Model
from maialens.compare.moments import (
    Chunk,
    Layers,
    Matrix,
    Moments,
    Spread,
    Sums,
    chunks_of,
    require_same_places,
    ridge_map,
)
from maialens.hooks.contract import Inputs
from maialens.hooks.model import HookedModel
from maialens.hooks.names import NamesFilter, in_each_block
from maialens.hooks.point import Point
from maialens.hooks.reading import Reading
from maialens.hooks.torch_settings import own_settings
from maialens.measure.recording import about_call
from maialens.measure.result import Result

Measure = Literal["cka", "linear", "orthogonal"]
Terms = Float[Tensor, "batch term first second"]
"""Each position's part in the sums from which a measure is made, for each pair of layers."""
Cells = Float[np.ndarray, "position first second"]

_FEWEST_GAMES = 4


@own_settings()
@torch.no_grad()
def similarity(
    first: Model,
    second: Model,
    positions: Inputs,
    hooks: NamesFilter = None,
    second_hooks: NamesFilter = None,
    *,
    measure: Measure = "cka",
    pooled: bool | None = None,
    centre_places: bool = False,
    ridge: float = 1e-4,
    seed: int = 0,
) -> Result:
    """Measure how alike each layer of one network is to each layer of another.

    Args:
        first: One network.
        second: The other, which may have another architecture, or be the same.
        positions: The positions, from some tens of games or more.
        hooks: The hook points: names, a kind such as `"cnn"` or `"post"` for that point of every
            block, or a function that picks names. By default each network's residual streams.
        second_hooks: The second network's, if they are others.
        measure: `"cka"` is linear centred kernel alignment (Kornblith et al., 2019). `"linear"` is
            the share of the second layer's variance that a linear map from the first explains, on
            games that it was not fitted to. `"orthogonal"` is the same for a rotation and one
            scale.
        pooled: Whether to average over each position's squares or tokens first. By default squares
            and the tokens of a sequence are paired one by one, and all else is averaged.
        centre_places: Whether to subtract each square's or token's own mean. Otherwise two layers
            are alike in part because both tell the squares apart, whatever stands on them.
        ridge: The linear map's penalty, as a share of the first layer's mean variance.
        seed: The seed for splitting the games in two.

    Returns:
        The measure, along the axes `first` and `second`, whose labels are hook names. It is 1 for
        a layer and a rotated copy of it, and about 0 for unrelated ones.

    >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=600)[::10]
    >>> alike = similarity(model, model, games, "cnn").mean()
    >>> alike.values.diagonal().round(3).min().item(), alike.min().item() < 0.9
    (1.0, True)
    """
    if not (isinstance(first, HookedModel) and isinstance(second, HookedModel)):
        raise TypeError("similarity takes two models. For a stitch, pass its source or its target.")
    if measure not in get_args(Measure):
        raise ValueError(f"measure={measure!r} is not one of {get_args(Measure)}.")
    points = _points(first, hooks), _points(second, hooks if second_hooks is None else second_hooks)
    pooled = not all(map(_has_real_places, [*points[0], *points[1]])) if pooled is None else pooled
    ours, theirs = (
        Layers(m.new_call(), m.to_tokens(positions), [Reading.of_sae(p, pooled) for p in own])
        for m, own in zip((first, second), points, strict=True)
    )
    require_same_places(ours, theirs, "Pass pooled=True, or other hook points.")
    half = _halves(ours.batch.game, seed).to(first.device)

    sums = Sums(), Sums()
    for chunk in chunks_of(ours, theirs):
        sums[0].add(chunk.only(half[chunk.rows]))
        sums[1].add(chunk.only(~half[chunk.rows]))
    scorers = [_scorer(one.moments(centre_places), measure, ridge) for one in reversed(sums)]
    terms = torch.empty(len(half), 3 if measure == "cka" else 2, *map(len, points))
    for chunk in chunks_of(ours, theirs):
        for score, own in zip(scorers, (half[chunk.rows], ~half[chunk.rows]), strict=True):
            terms[chunk.rows][own.cpu()] = score(chunk.only(own)).cpu()

    axes = {"first": [p.name for p in points[0]], "second": [p.name for p in points[1]]}
    by_term = terms.double().transpose(0, 1).numpy()
    with np.errstate(invalid="ignore", divide="ignore"):
        if measure == "cka":
            counted = np.ones(len(terms), bool)
            result = Result.of("CKA", _cka(*by_term), ours.batch, axes, counted=counted)
        else:
            error, total = by_term / by_term[1].mean(0)
            name = f"variance explained by a{'n' * (measure == 'orthogonal')} {measure} map"
            result = Result.of(name, total - error, ours.batch, axes, gap=total)
    settings = {"second": about_call("", second, {})["model"], "positions": ours.batch}
    settings |= {"measure": measure, "pooled": pooled, "centre_places": centre_places}
    about = about_call("similarity", first, settings | {"ridge": ridge, "seed": seed})
    return replace(result, about=about)


def _points(model: Model, hooks: NamesFilter) -> list[Point]:
    call = model.new_call()
    if isinstance(hooks, str) and hooks not in call.points:
        hooks = in_each_block(hooks, call.points)[1] or hooks
    return call.select(model.residual_streams if hooks is None else hooks)


def _has_real_places(point: Point) -> bool:
    """Maia-2's tokens are learned mixtures, so one network's third is not another's."""
    return any(axis.squares or axis.follows_input for axis in point.place_axes.values())


def _halves(game: Int[np.ndarray, " position"], seed: int) -> Bool[Tensor, " position"]:
    games, game_of = np.unique(game, return_inverse=True)
    if len(games) < _FEWEST_GAMES:
        raise ValueError(
            "Each half of the games is scored with what the other half shows, which takes at "
            f"least {_FEWEST_GAMES} games, and these positions are from {len(games)}."
        )
    return torch.from_numpy(np.random.default_rng(seed).permutation(len(games))[game_of] % 2 == 0)


def _scorer(moments: Moments, measure: Measure, ridge: float) -> Callable[[Chunk], Terms]:
    means = [[one.mean for one in side] for side in (moments.first, moments.second)]
    if measure == "cka":
        return lambda chunk: _alignments(chunk.centred(*means), moments)
    fit = partial(ridge_map, ridge=ridge) if measure == "linear" else _scaled_rotation
    maps = [[fit(x, xy) for xy in row] for x, row in zip(moments.first, moments.cross, strict=True)]
    return lambda chunk: _squared_errors(chunk.centred(*means), maps)


def _scaled_rotation(source: Spread, cross: Matrix) -> Matrix:
    """The solution of the orthogonal Procrustes problem, at the scale that then fits best."""
    left, lengths, right = torch.linalg.svd(cross, full_matrices=False)
    return left @ right * lengths.sum() / (left.T @ source.covariance @ left).trace()


def _alignments(chunk: Chunk, moments: Moments) -> Terms:
    """x'Cy, x'Ax and y'By, where C is the covariance of two layers, and A and B are their own."""

    def form(x: Tensor, matrix: Matrix, y: Tensor) -> Float[Tensor, " batch"]:
        return torch.linalg.vecdot((x @ matrix.to(x)).flatten(1), y.flatten(1))

    def own(vectors: Sequence[Tensor], spreads: Sequence[Spread]) -> Float[Tensor, "batch layer"]:
        pairs = zip(vectors, spreads, strict=True)
        return torch.stack([form(x, spread.covariance, x) for x, spread in pairs], dim=1)

    across = _by_pair(chunk, moments.cross, form)
    first, second = own(chunk.first, moments.first), own(chunk.second, moments.second)
    return torch.stack(torch.broadcast_tensors(across, first[:, :, None], second[:, None]), dim=1)


def _squared_errors(chunk: Chunk, maps: Sequence[Sequence[Matrix]]) -> Terms:
    """The second layers' squared errors under the maps, and under their means."""
    errors = _by_pair(chunk, maps, lambda x, matrix, y: (x @ matrix.to(x) - y).square().sum((1, 2)))
    totals = torch.stack([y.square().sum((1, 2)) for y in chunk.second], dim=1)
    return torch.stack([errors, totals[:, None].expand_as(errors)], dim=1)


def _by_pair(
    chunk: Chunk,
    matrices: Sequence[Sequence[Matrix]],
    term: Callable[[Tensor, Matrix, Tensor], Tensor],
) -> Float[Tensor, "batch first second"]:
    rows = [
        torch.stack([term(x, matrix, y) for matrix, y in zip(row, chunk.second, strict=True)], 1)
        for x, row in zip(chunk.first, matrices, strict=True)
    ]
    return torch.stack(rows, dim=1)


def _cka(across: Cells, first: Cells, second: Cells) -> Cells:
    """Numbers whose mean is the CKA, and which vary by game as it would. A position counts twice:
    in its own terms, and in the covariances with which the other half is scored."""
    scale = np.sqrt(first.mean(0) * second.mean(0))
    cka = across.mean(0) / scale
    pull = across / scale - cka * (first / first.mean(0) + second / second.mean(0)) / 2
    return cka + 2 * pull
