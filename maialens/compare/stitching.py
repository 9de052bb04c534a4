"""Stitching: one network's activation, carried into another network by a fitted affine map."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens.analysis.descent import Descent, RowIndices, Teacher, kept_if_room, towards
from maialens.analysis.grid import Grid, Over
from maialens.analysis.matches import Player
from maialens.analysis.sweeps import Model, Scores, tabulate
from maialens.board.positions import Positions
from maialens.compare.moments import (
    Layers,
    Matrix,
    Spread,
    Sums,
    chunks_of,
    require_same_places,
    ridge_map,
)
from maialens.hooks import edits
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs, Output
from maialens.hooks.edits import Each, Edit, Index
from maialens.hooks.names import HookName
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.torch_settings import own_settings
from maialens.measure.metrics import Metric, MetricLike
from maialens.measure.recording import about_call
from maialens.measure.result import Result
from maialens.model.chess_model import require_chess


@dataclass(frozen=True)
class Affine:
    """Sends a vector x to `x @ weight + bias`."""

    weight: Matrix
    bias: Float[Tensor, " n_out"]

    @classmethod
    def fitted(cls, source: Spread, target: Spread, cross: Matrix, ridge: float) -> Self:
        weight = ridge_map(source, cross, ridge)
        return cls(weight.float(), (target.mean - source.mean @ weight)[0].float())

    def __call__(self, x: Float[Tensor, "*batch n_in"]) -> Float[Tensor, "*batch n_out"]:
        return torch.nn.functional.linear(x, self.weight.T.to(x), self.bias.to(x))

    @own_settings()
    def after(self, first: Self) -> Self:
        return type(self)(first.weight @ self.weight, self(first.bias))


@dataclass(frozen=True, eq=False, repr=False)
class Stitch:
    """One network up to a hook point, then a map, and then another network from a hook point on.

    `stitched(positions)` runs it, and gives the target's kind of output.

    >>> stitched = ml.compare.stitch(model, model, positions, "cnn.hook_stem")
    >>> stitched(positions).top_move == model(positions).top_move
    True
    """

    source: Model
    """The network whose activation is read."""
    hook: str
    """The hook point at which it is read."""
    target: Model
    """The network that finishes the run."""
    into: str
    """The target's hook point whose activation is replaced."""
    map: Affine
    """The map, with its `weight` and `bias`. It is the same on every square or token."""
    back: Affine
    """The least-squares map the other way, from the target's activation to the source's."""

    @property
    def name(self) -> str:
        """What the stitched network is called in a game's tags."""
        return f"{self.source.name} at {self.hook} into {self.target.name} at {self.into}"

    @property
    def round_trip(self) -> Self:
        """The control: the target's own activation, mapped to the source's and back. It suffers the
        map's damage, and has none of what only the source knows."""
        identity = Affine(torch.eye(len(self.map.bias)), torch.zeros_like(self.map.bias))
        there_and_back = self.map.after(self.back)
        return replace(self, source=self.target, hook=self.into, map=there_and_back, back=identity)

    def __call__(self, positions: Inputs) -> Any:
        """Run the stitched network, for the cost of about one forward pass."""
        source, batch = self._source_on(positions), self.target.to_tokens(positions)

        def finish(runs: Runs) -> Output:
            (vectors,) = source.vectors(runs.rows)
            return self._finish(runs.call, runs.batch, self.map(vectors))

        batch.check_scorable()
        return by_chunk(self.target.new_call(), batch, finish, source.call.needs_whole_batch)

    def edit(self, positions: Inputs, **index: Index) -> Edit:
        """Make the edit that patches the source's mapped activation into the target.

        Args:
            positions: The positions to read it in. The edit suits just as many, which may be
                others.
            **index: The part of the target's activation that is replaced, such as `square="e4"`.
                By default all of it.

        Returns:
            The edit, for the target.
        """
        source = self._source_on(positions)
        mapped = by_chunk(source.call, source.batch, lambda r: self.map(*source.vectors_in(r)))
        edit = edits.replace(self.into, Each(self._as_activation(mapped)), **index)
        return replace(edit, fingerprint=self.target.fingerprint)

    def patch(self, positions: Inputs, over: Over = None, metric: MetricLike = None) -> Result:
        """Patch the source into the target, and compare that with the map's own damage.

        Args:
            positions: The positions, best from games that the map was not fitted to.
            over: An axis of the target's activation, such as `"square"`, to patch one entry at a
                time; or labels or roles, as for `ml.patch`. By default the whole activation.
            metric: What to measure. By default, the log-odds of the target's own top move.

        Returns:
            The metric along those axes. Its baseline is the same patch from the `round_trip`, so
            `.change()` is the effect of how the source differs from a linear function of the
            target.
        """
        batch, call = self.target.to_tokens(positions), self.target.new_call()
        grid = Grid(call, batch, self.into, () if over is None else over)

        def through(one: Stitch) -> Result:
            source = one._source_on(positions)

            def work(runs: Runs, own: Metric) -> Scores:
                mapped = Each(one._as_activation(one.map(*source.vectors(runs.rows))))
                return grid.score(runs, lambda _: mapped, own.bind(runs.clean))

            return tabulate(call, batch, metric, grid.axes, work)

        patched, damaged = through(self), through(self.round_trip)
        data = patched.data.assign_coords(unedited=damaged.data.variable)
        about = about_call("Stitch.patch", self.target, {"stitch": self.name, "metric": metric})
        return replace(patched, data=data, about=about)

    def player(self, elo: int = 1500) -> Player:
        """Let the stitched network play in `play_match`.

        Args:
            elo: The rating that both networks are given, if they take one.

        Returns:
            A player of its top moves.
        """
        return _StitchedPlayer(require_chess(self.target, "A player"), elo, stitched=self)

    def __repr__(self) -> str:
        return f"Stitch({self.name})"

    def _source_on(self, positions: Inputs) -> Layers:
        return _layer(self.source, positions, self.hook)

    def _as_activation(self, vectors: Float[Tensor, "batch place width"]) -> Tensor:
        point = self.target.point(self.into)
        if len(point.places) != 1:
            vectors = vectors.reshape(len(vectors), *point.places.values(), point.width)
        return point.from_vectors(vectors).to(self.target.device, self.target.dtype)

    def _finish(self, call: Call, batch: Batch, vectors: Float[Tensor, "batch place width"]) -> Any:
        """The target's output. What comes before the stitch is skipped, unless a path goes around
        it."""
        activation, stage = (
            self._as_activation(vectors),
            call.cuts(batch).get(call.point(self.into)),
        )
        if stage is not None and self.target.fast_paths:
            return call.run(batch, slice(stage, None), activation)
        return call.with_hooks([edits.replace(self.into, Each(activation))]).run(batch)


@dataclass(frozen=True, kw_only=True)
class _StitchedPlayer(Player):
    stitched: Stitch

    @property
    def name(self) -> str:
        return self.stitched.name

    def moves(self, positions: Positions) -> Int[np.ndarray, " position"]:
        return self.stitched(positions).top_index.cpu().numpy()


@own_settings()
def stitch(
    source: Model,
    target: Model,
    positions: Inputs,
    hook: HookName,
    into: HookName | None = None,
    *,
    ridge: float = 1e-4,
    steps: int = 0,
    teacher: Teacher | None = None,
    batch_size: int = 128,
    lr: float = 0.05,
    seed: int = 0,
) -> Stitch:
    """Fit a map that carries one network's activation into another network.

    The map is affine, and the same on every square or token. It is fitted by ridge regression, and
    may then be trained on the KL divergence of the stitched network's policy. Neither network
    changes.

    Args:
        source: The network whose activation is read.
        target: The network that finishes the run. It may have another architecture.
        positions: The positions to fit the map to. Some thousands are enough.
        hook: The source's hook point.
        into: The target's hook point, if it has another name. Both must have vectors on the same
            squares or tokens.
        ridge: The regression's penalty, as a share of the mean variance of the map's input.
        steps: For how many steps to train the map further.
        teacher: The model, or the output for these positions, whose policy that training aims at.
            By default it is the target.
        batch_size: The number of positions in each step.
        lr: The first learning rate, for a map between whitened activations.
        seed: The seed for the batches.

    Returns:
        The stitched network, which runs, patches and plays.

    >>> stitched = stitch(model, model, positions, "cnn.hook_stem")
    >>> stitched.patch(positions, metric=ml.metrics.kl()).mean().item() < 1e-3
    True
    """
    if teacher is not None and not steps:
        raise ValueError("A teacher is used only in training. Pass steps=, such as 300.")
    descent = Descent(steps, batch_size, lr, seed) if steps else None
    ours, theirs = _layer(source, positions, hook), _layer(target, positions, into or hook)
    require_same_places(ours, theirs, "Stitch at hook points that do.")
    sums = Sums()
    for chunk in chunks_of(ours, theirs):
        sums.add(chunk)
    moments = sums.moments()
    (x,), (y,), cross = moments.first, moments.second, moments.cross[0][0]
    maps = Affine.fitted(x, y, cross, ridge), Affine.fitted(y, x, cross.T, ridge)
    names = [layers.readings[0].point.name for layers in (ours, theirs)]
    found = Stitch(source, names[0], target, names[1], *maps)
    if descent is None:
        return found

    theirs.batch.check_scorable()
    loss = towards(target if teacher is None else teacher, positions, theirs.batch)
    vectors = kept_if_room(ours.call, ours.batch, lambda runs: ours.vectors_in(runs)[0])
    step = _Step(found.map, x, y)

    def output(rows: RowIndices) -> Output:
        mapped = step.map()(vectors(rows))
        return found._finish(theirs.call, theirs.batch[rows], mapped)

    descent.run([step.change], output, loss, len(theirs.batch))
    return replace(found, map=step.map())


class _Step:
    """A change to a map, in units of the whitened source and of the target's spread. One learning
    rate then suits every network, and correlated units do not slow the training."""

    _RIDGE = 1e-2

    def __init__(self, start: Affine, source: Spread, target: Spread) -> None:
        variances, directions = torch.linalg.eigh(source.with_ridge(self._RIDGE))
        scale = (target.covariance.diagonal().mean() / len(variances)).sqrt()
        # Symmetric, so that it does not depend on the signs of the directions.
        self._whitening = (directions * variances.rsqrt() @ directions.T).float()
        self._start, self._mean, self._scale = start, source.mean[0].float(), float(scale)
        self.change = torch.zeros(len(variances) + 1, len(start.bias))

    def map(self) -> Affine:
        weight, bias = self._whitening @ self.change[1:] * self._scale, self.change[0] * self._scale
        return Affine(self._start.weight + weight, self._start.bias + bias - self._mean @ weight)


def _layer(model: Model, positions: Inputs, hook: HookName) -> Layers:
    return Layers(model.new_call(), model.to_tokens(positions), [Reading(model.point(hook))])
