"""Distributed alignment search (Geiger et al., 2024): gradient descent on a subspace.

1. Run both sides of every pair once. Keep their outputs, the change between them at each hook
   point, and the activation from which a run can resume before that point.
2. For a minibatch, resume the edited side with only the part of the change that lies in the
   subspace. Move the basis so that each pair's metric comes nearer to that of its source.
3. For a placebo, do the same with the output's change reversed, which asks for an effect that is
   the opposite of the true one.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.analysis.patching import Pair
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Output
from maialens.hooks.edits import Each, Edit, Index, within_span
from maialens.hooks.indexing import flags_in
from maialens.hooks.point import Point
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.torch_settings import with_gradients
from maialens.measure.metrics import Metric, call_for, for_rows
from maialens.plumbing.memory import require_memory
from maialens.plumbing.progress import progress_bar

Basis = Float[Tensor, "rank width"]
Rows = Int[np.ndarray, " row"]
_PAIRS_FOR_AXES = 256
_QUADRATIC_WITHIN = 0.1
"""The loss is the absolute error, so that a few pairs with large gaps do not decide the subspace.
It is rounded off within this share of the mean gap."""


class Goal(NamedTuple):
    """One subspace to search for."""

    point: Point
    rank: int
    is_placebo: bool


@dataclass(frozen=True, eq=False)
class Site:
    """What the search keeps for one hook point."""

    stage: int
    """The last stage from which a run reaches the point."""
    arriving: Tensor
    """What enters that stage in the run that is edited."""
    changes: Float[Tensor, "pair place width"]
    """The source's vectors less that run's, and 0 at the places that are not patched."""


class Search:
    """The runs of some pairs, ready for any number of searches at some hook points."""

    def __init__(
        self,
        call: Call,
        pair: Pair,
        metric: Metric,
        points: Sequence[Point],
        index: Mapping[str, Index],
    ) -> None:
        self._call = call_for(metric, call)
        self._pair, self._metric = pair, metric
        stages: dict[Point, int] = {}

        def prepare(base: Runs) -> dict[Any, Any]:
            source, kept = pair.source_of(base), dict[Any, Any]()
            clean = (base if pair.direction == "noise" else source).clean
            score = pair[base.rows].scorer(for_rows(metric, base.rows, base.n_rows), clean)
            for point in points:
                stages[point], kept[point, "arriving"] = base.start_for([point])
                before, after = (_by_place(point, runs.to_patch(point)) for runs in (base, source))
                patched = places_of(point, for_chunk(index, base.rows), base.batch)
                kept[point, "changes"] = (after - before) * patched[..., None].to(before)
            kept |= {"base": base.clean, "clean": clean}
            if not base.rows.start:
                _require_room(kept, base)
            return kept | {"source": score(source.clean), "unedited": score(base.clean)}

        kept = by_chunk(self._call, pair.edited, prepare)
        self._sites = {p: Site(stages[p], kept[p, "arriving"], kept[p, "changes"]) for p in points}
        self._base, self._clean, self._targets = kept["base"], kept["clean"], kept["source"]
        self._gaps = (kept["source"] - kept["unedited"]).cpu().numpy()

    @with_gradients()
    def run(
        self,
        goals: Sequence[Goal],
        is_training: Bool[np.ndarray, " pair"],
        steps: int,
        batch_size: int,
        lr: float,
        seed: int,
    ) -> dict[Goal, Basis]:
        """An orthonormal basis for each goal, whatever the other goals are."""
        training = np.flatnonzero(is_training & np.isfinite(self._gaps))
        if not len(training) or not (gap := float(abs(self._gaps[training]).mean())) > 1e-5:
            raise ValueError(
                f"The clean and the corrupt runs of the training pairs have the same "
                f"{self._metric.name}, so there is nothing to restore. Use inputs that the metric "
                "tells apart."
            )
        for point in (p for p, site in self._sites.items() if not site.changes.any()):
            warnings.warn(
                f"The clean and the corrupt run do not differ where {point.name} is patched, so "
                "the subspace there is arbitrary, and restores nothing.",
                stacklevel=2,
            )
        bases = self._first_bases(goals, training, seed)
        optimizer = torch.optim.Adam(bases.values(), lr, betas=(0.8, 0.95), eps=1e-12)
        with progress_bar("Searching", steps, "step") as bar:
            for step, rows in zip(
                range(steps), minibatches(training, batch_size, seed), strict=False
            ):
                for goal, errors in self.errors(bases, rows):
                    loss = F.smooth_l1_loss(errors / gap, 0 * errors, beta=_QUADRATIC_WITHIN)
                    bases[goal].grad = _gradient(loss, bases[goal], goal.point)
                optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
                optimizer.step()
                bar.update()
        return {
            goal: self._in_order(goal.point, basis.detach(), training)
            for goal, basis in bases.items()
        }

    def errors(
        self, bases: Mapping[Goal, Basis], rows: Rows
    ) -> Iterator[tuple[Goal, Float[Tensor, " row"]]]:
        """For each goal in turn, some pairs' metric under its interchange, less their source's."""
        pair, base = self._pair[rows], self._base[rows]
        score = pair.scorer(metric_of_rows(self._metric, rows), self._clean[rows])
        for goal, basis in bases.items():
            site = self._sites[goal.point]
            change = Each(within_span(site.changes[rows], basis[None]))
            call = self._call.with_hooks([Edit(goal.point.name, _add, (change,), row_wise=True)])
            output = call.run(pair.edited, slice(site.stage, None), site.arriving[rows])
            scores = score(reversed_from(base, output) if goal.is_placebo else output)
            yield goal, scores - self._targets[rows]

    def _first_bases(self, goals: Sequence[Goal], rows: Rows, seed: int) -> dict[Goal, Basis]:
        """A search starts from the axes along which the runs differ most. Those have the true
        effect, so they would hold a placebo back, and it starts at random."""
        sample = np.random.default_rng(seed).permutation(rows)[:_PAIRS_FOR_AXES]
        axes = {point: _principal_axes(site.changes[sample]) for point, site in self._sites.items()}

        def first(point: Point, rank: int, is_placebo: bool) -> Basis:
            if not is_placebo:
                return axes[point][:rank] * point.width**0.5
            return torch.from_numpy(
                np.random.default_rng(seed).standard_normal((rank, point.width))
            )

        device = self._call.model.device
        return {
            goal: first(*goal).float().contiguous().to(device).requires_grad_() for goal in goals
        }

    def _in_order(self, point: Point, basis: Basis, rows: Rows) -> Basis:
        """The principal axes within a span, pointing from the corrupt run to the clean one. The
        search itself settles only the span."""
        changes = self._sites[point].changes
        basis = torch.linalg.qr(basis.cpu().double().T).Q.T
        along = (changes @ basis.T.to(changes.dtype).to(changes.device))[rows]
        axes = _principal_axes(-along if self._pair.direction == "noise" else along)
        return (axes @ basis).to(changes.dtype).to(changes.device)


def _principal_axes(changes: Float[Tensor, "row place width"]) -> Float[Tensor, "width width"]:
    """A row for each axis, with the largest mean square first, and with no negative mean."""
    flat = changes.flatten(0, 1).cpu().double()
    axes = torch.linalg.eigh(flat.T @ flat).eigenvectors.flip(1)
    return axes.where(flat.sum(0) @ axes >= 0, -axes).T


def reversed_from(unedited: Output, edited: Output) -> Output:
    """The output whose logits and values lie as far from the unedited ones, on the other side."""
    reflected = {
        name: x.where(x.isinf(), 2 * getattr(unedited, name) - x)
        for name, x in vars(edited).items()
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    return replace(edited, **reflected)


def places_of(point: Point, index: Mapping[str, Index], batch: Batch) -> Bool[Tensor, "row place"]:
    """The squares or tokens that an index picks, as the network orders them, without padding."""
    shape = (len(batch), *point.shape(batch.n_tokens))
    picked = (flags_in(point, *one, shape, batch).flatten(1) for one in index.items())
    return reduce(torch.logical_and, picked, Reading(point).present(batch))


def for_chunk(index: Mapping[str, Index], rows: slice) -> dict[str, Index]:
    return {axis: own[rows] if isinstance(own, Each) else own for axis, own in index.items()}


def metric_of_rows(metric: Metric, rows: Rows) -> Metric:
    """As `for_rows`, for rows that need not be consecutive."""
    if metric.narrow is None:
        raise ValueError(
            "A plain function is given all the positions at once, and a search takes a few at a "
            "time. Pass metrics.per_position(function), with any arrays that it needs."
        )

    def part(given: Any) -> Any:
        if isinstance(given, str) or not hasattr(given, "__len__"):
            return given
        if isinstance(given, list | tuple | range):
            return [given[row] for row in rows]
        return getattr(given, "iloc", given)[rows]

    return metric.narrow(part)


def minibatches(rows: Rows, size: int, seed: int) -> Iterator[Rows]:
    """Without end, each pass over the rows in a new order."""
    random = np.random.default_rng(seed)
    while True:
        yield from np.array_split(random.permutation(rows), math.ceil(len(rows) / size))


def _by_place(point: Point, activation: Tensor) -> Float[Tensor, "row place width"]:
    return point.to_vectors(activation, pooled=False).reshape(len(activation), -1, point.width)


def _add(x: Tensor, point: Point, change: Float[Tensor, "row place width"]) -> Tensor:
    return x + point.from_vectors(change.view(point.to_vectors(x, pooled=False).shape))


def _gradient(loss: Tensor, basis: Basis, point: Point) -> Basis:
    (slope,) = torch.autograd.grad(loss, basis, allow_unused=True) if loss.requires_grad else [None]
    if slope is None or not slope.isfinite().all():
        raise ValueError(
            f"This metric has no gradient at {point.name}. Use a smooth one, such as log_odds, "
            "and a hook point that comes before what it reads."
        )
    return slope


def _require_room(kept: Mapping[Any, Tensor | Output], chunk: Runs) -> None:
    fields = (vars(x).values() if isinstance(x, Output) else [x] for x in kept.values())
    n_bytes = sum(x.nbytes for own in fields for x in own if isinstance(x, Tensor))
    require_memory(
        n_bytes * chunk.n_rows // len(chunk.batch),
        "The activations to search in",
        "Use fewer pairs, or fewer hook points in a call.",
        chunk.model.device,
    )
