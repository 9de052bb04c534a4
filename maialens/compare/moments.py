"""Two networks' vectors at the same places of the same positions, and their covariances.

Networks that were trained apart have unrelated bases, so their vectors are never added or
subtracted. They meet only in the covariances here, which are summed a chunk at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from maialens.hooks.call import Call
from maialens.hooks.contract import Batch
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs, each_chunk

Vectors = Float[Tensor, "batch place _width"]
Matrix = Float[Tensor, "_n_in _n_out"]


@dataclass(frozen=True)
class Layers:
    """Some hook points of one network, read on some positions."""

    call: Call
    batch: Batch
    readings: Sequence[Reading]

    def vectors(self, rows: slice) -> list[Vectors]:
        return self.vectors_in(Runs(self.call.for_rows(rows, len(self.batch)), self.batch[rows]))

    def vectors_in(self, runs: Runs) -> list[Vectors]:
        found = runs.activations([reading.point for reading in self.readings])
        vectors = (reading.vectors(found[reading.point], runs.batch) for reading in self.readings)
        return [x.reshape(len(x), -1, x.shape[-1]).float() for x in vectors]


@dataclass(frozen=True)
class Chunk:
    """The vectors of both networks' layers, for some positions."""

    first: Sequence[Vectors]
    second: Sequence[Vectors]
    present: Bool[Tensor, "batch place"]
    """Which places are not padding."""
    rows: slice
    """Which chunk of all the positions this is, or is a part of."""

    def only(self, flags: Bool[Tensor, " batch"]) -> Self:
        first, second = ([x[flags] for x in side] for side in (self.first, self.second))
        return replace(self, first=first, second=second, present=self.present[flags])

    def centred(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> Self:
        """Less each layer's mean, and with zeros for padding."""

        def less(vectors: Sequence[Vectors], means: Sequence[Tensor]) -> list[Vectors]:
            found = [x - mean.to(x) for x, mean in zip(vectors, means, strict=True)]
            return found if self.present.all() else [x * self.present[..., None] for x in found]

        return replace(self, first=less(self.first, first), second=less(self.second, second))


def chunks_of(first: Layers, second: Layers) -> Iterator[Chunk]:
    """Both networks' vectors, a chunk at a time, on the first network's device."""
    device = first.call.model.device
    for runs in each_chunk(first.call, first.batch, whole=second.call.needs_whole_batch):
        theirs = [x.to(device) for x in second.vectors(runs.rows)]
        present = first.readings[0].present(runs.batch).to(device)
        yield Chunk(first.vectors_in(runs), theirs, present, runs.rows)


def require_same_places(first: Layers, second: Layers, cure: str) -> None:
    """Refuse layers whose vectors cannot be paired, square with square or token with token."""
    (one, places), *others = (
        (reading, list(reading.labels(layers.batch).values()))
        for layers in (first, second)
        for reading in layers.readings
    )
    for other, theirs in others:
        if theirs != places:
            raise ValueError(
                f"{one.point.name} and {other.point.name} do not have vectors on the same squares "
                f"or tokens. {cure}"
            )


@dataclass(frozen=True)
class Spread:
    """The mean and the covariance of one layer's vectors, in double precision."""

    mean: Float[Tensor, "place width"]
    """One row for all places, or a row for each."""
    covariance: Float[Tensor, "width width"]

    def with_ridge(self, ridge: float) -> Float[Tensor, "width width"]:
        """The covariance, plus a share of the mean variance in every direction."""
        variance = self.covariance.diagonal().mean().clamp(min=1e-30)
        return self.covariance + ridge * variance * torch.eye(len(self.covariance)).to(variance)


@dataclass(frozen=True)
class Moments:
    first: Sequence[Spread]
    second: Sequence[Spread]
    cross: Sequence[Sequence[Matrix]]
    """The covariance of each of the first network's layers with each of the second's."""


class Sums:
    """What `Moments` are made from. Products are taken about the first chunk's mean, so that single
    precision is enough for them, and are added up in double precision."""

    def __init__(self) -> None:
        self._shifts: list[list[Tensor]] = []
        self._totals: list[Tensor] = []

    def add(self, chunk: Chunk) -> None:
        if not len(chunk.present):
            return
        self._shifts = self._shifts or [
            [x[chunk.present].mean(0) for x in side] for side in (chunk.first, chunk.second)
        ]
        chunk = chunk.centred(*self._shifts)
        first, second = ([x.flatten(0, 1) for x in side] for side in (chunk.first, chunk.second))
        terms = [
            chunk.present.sum(0),
            torch.cat(first, dim=1).T @ torch.cat(second, dim=1),
            *(x.sum(0) for x in (*chunk.first, *chunk.second)),
            *(x.T @ x for x in (*first, *second)),
        ]
        pairs = zip_longest(self._totals, terms, fillvalue=torch.zeros(()))
        self._totals = [total + term.cpu().double() for total, term in pairs]

    def moments(self, by_place: bool = False) -> Moments:
        """With `by_place`, each square or token is centred on a mean of its own."""
        counts, products, *others = self._totals
        sums, squares = others[: len(others) // 2], others[len(others) // 2 :]
        if not by_place:
            counts, sums = counts.sum(0, keepdim=True), [x.sum(0, keepdim=True) for x in sums]
        means = [total / counts.clamp(min=1)[:, None] for total in sums]
        shifts, n_first = [*self._shifts[0], *self._shifts[1]], len(self._shifts[0])
        spreads = [
            Spread(mean + shift.cpu(), (square - mean.T @ total) / counts.sum())
            for mean, shift, square, total in zip(means, shifts, squares, sums, strict=True)
        ]
        cross = products - torch.cat(means[:n_first], dim=1).T @ torch.cat(sums[n_first:], dim=1)
        widths = [len(shift) for shift in shifts]
        blocks = [
            row.split(widths[n_first:], dim=1)
            for row in (cross / counts.sum()).split(widths[:n_first])
        ]
        return Moments(spreads[:n_first], spreads[n_first:], blocks)


def ridge_map(source: Spread, cross: Matrix, ridge: float) -> Matrix:
    """The matrix that best predicts one layer's centred vectors from the source's."""
    if not ridge > 0:
        raise ValueError(f"ridge={ridge} must be positive, since a layer may have dead units.")
    return torch.linalg.solve(source.with_ridge(ridge), cross)
