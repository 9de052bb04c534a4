"""Two batches whose difference is explained, and running a split over them.

1. Find where the difference enters the network: at the board, at the ratings, or at both.
2. Take the pairs of positions a chunk at a time, and compute each chunk's shares.
3. Check that the shares sum to the real change in every position.
4. Return them as a `Split`, which can come back here for its real effects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from maialens.analysis.patching import Pair
from maialens.analysis.sweeps import Scores, score_chunks
from maialens.circuits.interventions import real_effects
from maialens.circuits.network import Chess, rating_inputs
from maialens.circuits.shares import Chunk, Shares
from maialens.circuits.split import Cells, Split
from maialens.hooks.call import Call
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.splice import Splice
from maialens.measure.metrics import Metric
from maialens.measure.result import Axes, Result
from maialens.model.chess_model import ChessBatch
from maialens.plumbing.cluster import Cluster

_TOLERANCE = 1e-3
_NAMES = {
    "change": "share of the change",
    "looks_for": "share by what is looked for",
    "writes": "share by what is written",
}
# A chunk holds two recorded passes, the linear pass and its gradients; and of a dictionary's
# features, those of both runs, their change and its product with the gradient.
_PASSES_HELD, _COPIES_OF_FEATURES = 5, 6


class ChangedSquares(NamedTuple):
    """Where the difference between two runs can be split by square."""

    point: Point | None
    """The first hook point with squares that it passes through, if there is one."""
    bypassing: list[Point]
    """The inputs whose part of the difference goes around that point."""


class SplitAndTotal(NamedTuple):
    split: Split
    total: Result


@dataclass(frozen=True)
class Comparison:
    """A model, with clean and corrupt positions and the metric in which they differ."""

    model: Chess
    call: Call
    pair: Pair[ChessBatch]
    """Its corrupt positions are run in chunks, and its clean ones supply any patches."""
    metric: Metric
    about: dict[str, Any]

    @property
    def inputs(self) -> list[Point]:
        """The hook points at which the two runs may begin to differ, in order."""
        ratings = rating_inputs(self.call)
        if self.pair.differ_in_ratings_only and ratings:
            return ratings
        return [self.model.input_point, *ratings]

    def changed_squares(self) -> ChangedSquares:
        """The first hook point with squares that the whole difference passes through. In Maia-2 the
        ratings pass through none, so it is then the first that the change of board does."""
        call, inputs = self.call, self.inputs
        cuts = [cut for cut in call.cuts(self.pair.corrupt) if "square" in cut.place_axes]

        def first_after(point: Point) -> Point | None:
            return next((cut for cut in cuts if call.order(cut) >= call.order(point)), None)

        after_board, after_all = first_after(inputs[0]), first_after(inputs[-1])
        if self.pair.differ_in_ratings_only:
            return ChangedSquares(after_all, [])
        one, other = self.pair.clean.positions, self.pair.corrupt.positions
        if (one.elo == other.elo).all() and (one.opponent_elo == other.opponent_elo).all():
            return ChangedSquares(after_board, [])
        if after_all:
            return ChangedSquares(after_all, [])
        return ChangedSquares(after_board, rating_inputs(call))

    def split(
        self,
        half: str,
        cells: Cells,
        shares_of: Callable[[Chunk], Shares],
        cluster: Cluster | None,
        splices: Sequence[Splice] = (),
    ) -> SplitAndTotal:
        """Compute the shares of every chunk, and check their sum."""

        def work(chunk: Chunk) -> Scores:
            shares = shares_of(chunk)
            return {"values": cells.arrange(shares).cpu(), "total": shares.total.cpu()}

        sizes = (splice.n_features(self.pair.corrupt.n_tokens) for splice in splices)
        call = self.call.holding(_PASSES_HELD, _COPIES_OF_FEATURES * max(sizes, default=0))
        found = self._by_chunk(call.on(cluster), work)
        if not torch.allclose(found["values"].flatten(1).sum(1), found["total"], 1e-4, _TOLERANCE):
            raise ValueError(
                "The parts do not sum to the change. A hook on the model, or a layer of its own, "
                "does something that cannot be split exactly. Remove any hooks."
            )
        data = cells.marked(self._result(_NAMES[half], found, cells.axes).data)
        measure = partial(self._real_effects, half, cells, splices)
        return SplitAndTotal(
            Split(data, cells, measure, about=self.about, names=dict(cells.names), side="board"),
            self._result(f"change in {self.metric.name}", found | {"values": found["total"]}, {}),
        )

    def _real_effects(
        self,
        half: str,
        cells: Cells,
        splices: Sequence[Splice],
        labels: Sequence[Any],
        cluster: Cluster | None,
    ) -> Result:
        if not (targets := cells.targets(labels)):
            raise ValueError(f"There is no {cells.unit} to measure. Name at least one.")
        call = self.call.with_splices(splices).holding(1).on(cluster)
        found = self._by_chunk(call, lambda chunk: {"values": real_effects(chunk, half, targets)})
        return self._result("real effect", found, {cells.unit: labels})

    def _by_chunk(self, call: Call, work: Callable[[Chunk], Scores]) -> Scores:
        made_with = self.about["model"]["fingerprint"], "fp32"
        if (self.model.fingerprint, self.model.precision) != made_with:
            raise ValueError(
                "The model's weights have changed since this explanation was made, or its "
                "precision has. Make the explanation again."
            )
        pair, inputs = self.pair, self.inputs

        def on_chunk(corrupt: Runs, metric: Metric) -> Scores:
            return work(Chunk(corrupt, pair.source_of(corrupt), inputs, metric))

        return score_chunks(call, self.pair.corrupt, self.metric, on_chunk)

    def _result(self, name: str, found: Scores, axes: Axes) -> Result:
        values, scored = found["values"], found["scored"]
        result = Result.of(name, values, self.pair.corrupt, axes, side="board", scored=scored)
        return replace(result, about=self.about)
