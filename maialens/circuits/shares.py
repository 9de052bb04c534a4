"""Each head's, square's or feature's share of the change between two runs, in one chunk.

1. Record the corrupt run and the clean run.
2. Replay the network as the linear map that takes the one to the other (`linear.py`).
3. Take the gradient of the logit difference in that replay.
4. An activation's share is its change times its gradient.

The shares sum to the whole change as long as every path from the inputs to the logits is counted
once. Squares at one hook point lie side by side, so that holds by itself. Heads follow one another,
and a path counts for the *first* head on it: for a rating in Maia-2, the head whose query it
enters. Dictionaries follow one another too, and a path counts for the *last*.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from maialens.circuits.dictionaries import StopGradients, decompose, feature_shares, points_of
from maialens.circuits.linear import Linear, Recording, held_at
from maialens.circuits.network import head_outputs
from maialens.circuits.passes import (
    Activations,
    Hooks,
    LinearPass,
    dot,
    gradients,
    record,
    replay,
)
from maialens.hooks.contract import Batch
from maialens.hooks.point import Point
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs
from maialens.hooks.splice import Splice
from maialens.hooks.torch_settings import with_gradients
from maialens.measure.metrics import Metric
from maialens.model.chess_model import ChessOutput

ByPosition = Float[Tensor, " position"]


class Chunk(NamedTuple):
    """Some pairs of positions, and what is to be explained in them."""

    corrupt: Runs
    clean: Runs
    inputs: Sequence[Point]
    """The hook points at which the difference enters: the board, the ratings, or both."""
    metric: Metric


class Shares(NamedTuple):
    """The parts of the change in one chunk."""

    total: ByPosition
    """The real change, to which the rest should sum."""
    units: Mapping[Point, Float[Tensor, "position _unit"]]
    """For each hook point that is split, the share of each of its heads, squares or features."""
    remainders: Mapping[str, ByPosition]
    """What belongs to no unit: `"biases"` and `"other"`."""
    errors: Mapping[Point, ByPosition] = {}
    """For each hook point of features, the share of its dictionary's error."""


class LinearChange:
    """Steps 1 to 3: both real runs of a chunk, and the linear network between them."""

    def __init__(self, chunk: Chunk, watched: Sequence[Point]) -> None:
        self._inputs, self._watched = chunk.inputs, watched
        self.corrupt = record(chunk.corrupt, chunk.inputs, watched)
        self.clean = record(chunk.clean, chunk.inputs, watched)
        self._score = chunk.metric.bind(self.clean.output)
        self._scorings = Recording(), Recording()
        with self._scorings[0]:
            before = self._score(self.corrupt.output)
        with self._scorings[1]:
            self.total = self._score(self.clean.output) - before

    def score(self, output: ChessOutput) -> ByPosition:
        """The metric of a replay, made linear between the two runs as the network is."""
        with with_gradients(), Linear(*self._scorings):
            return self._score(output)

    def replay(self, runs: Runs, hooks: Hooks | None = None) -> LinearPass:
        """The linear network, on the inputs of one of the two runs."""
        linear = Linear(self.corrupt.recording, self.clean.recording)
        return replay(runs, self._inputs, linear, hooks, self._watched)

    def gradients(self, replayed: LinearPass, at: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of the logit difference at some tensors of a replay."""
        score = self.score(replayed.output)
        return gradients([score], [torch.ones_like(score)], at)

    def change(self, point: Point) -> Tensor:
        return self.clean.activations[point] - self.corrupt.activations[point]

    def share_of(self, points: Sequence[Point], slopes: Sequence[Tensor]) -> ByPosition:
        """The share of some whole activations together, given the gradient at each."""
        pairs = zip(points, slopes, strict=True)
        return torch.stack([dot(slope, self.change(point)) for point, slope in pairs]).sum(0)


class FirstHeads(NamedTuple):
    """The change at some hook points of the heads, counting only paths through no earlier head."""

    changes: Activations
    gradients: Activations
    """Of the logit difference, by all later paths."""
    through_no_head: ByPosition
    """The share of the paths that reach the logits without passing any head."""


def first_heads(chunk: Chunk, linear: LinearChange, points: Sequence[Point]) -> FirstHeads:
    """Replay the clean inputs with every head's output held at its corrupt value. Whatever change
    still arrives at a head has then passed through no other head."""
    before, arriving = linear.corrupt.activations, Activations()

    def hold(x: Tensor, point: Point) -> Tensor:
        arriving[point] = x
        return held_at(before[point], x)

    held = linear.replay(chunk.clean, dict.fromkeys(head_outputs(chunk.clean.call), hold))
    found = {point: held.activations[point] for point in points}
    return FirstHeads(
        changes={point: x.detach() - before[point] for point, x in (found | arriving).items()},
        gradients=dict(zip(found, linear.gradients(held, [*found.values()]), strict=True)),
        through_no_head=linear.score(held.output).detach() - linear.score(linear.corrupt.output),
    )


def by_head(chunk: Chunk) -> Shares:
    """Each head's share, and as `"other"` that of the paths through none."""
    points = head_outputs(chunk.clean.call)
    linear = LinearChange(chunk, points)
    heads = first_heads(chunk, linear, points)
    shares = {z: (heads.gradients[z] * heads.changes[z]).sum((1, 3)) for z in points}
    return Shares(linear.total, shares, {"other": heads.through_no_head})


def by_square(chunk: Chunk, point: Point, bypassing: Sequence[Point]) -> Shares:
    """Each square's share at a hook point, and as `"other"` that of any inputs that bypass it."""
    linear = LinearChange(chunk, [point])
    replayed = linear.replay(chunk.corrupt)
    at = [replayed.activations[p] for p in (point, *bypassing)]
    slope, *at_bypassing = linear.gradients(replayed, at)
    shares = sum_by_square(slope * linear.change(point), point, chunk.corrupt.batch)
    other = {"other": linear.share_of(bypassing, at_bypassing)} if bypassing else {}
    return Shares(linear.total, {point: shares}, other)


def by_feature(chunk: Chunk, splices: Sequence[Splice]) -> Shares:
    """The shares of the dictionaries' features and errors, and as `"other"` that of the paths
    through no dictionary."""
    linear, stops = LinearChange(chunk, points_of(splices)), StopGradients(splices)
    replayed = linear.replay(chunk.corrupt, stops.hooks)
    outputs = [stops.outputs[splice.writes] for splice in splices]
    slopes = linear.gradients(replayed, outputs + [replayed.activations[p] for p in chunk.inputs])
    features, errors = {}, {}
    for splice, slope in zip(splices, slopes, strict=False):
        before = decompose(splice, linear.corrupt.activations)
        after = decompose(splice, linear.clean.activations)
        features[splice.features] = feature_shares(splice, after.features - before.features, slope)
        errors[splice.features] = dot(slope, after.error - before.error)
    other = linear.share_of(chunk.inputs, slopes[len(splices) :])
    return Shares(linear.total, features, {"other": other}, errors)


def sum_by_square(shares: Tensor, point: Point, batch: Batch) -> Float[Tensor, "position square"]:
    """From a share for each entry of an activation to one for each square of the real board."""
    on_board = Reading(point).by_axis(shares, batch)
    return on_board.movedim(1 + list(point.axes).index("square"), 1).flatten(2).sum(2)
