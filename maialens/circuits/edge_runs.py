"""The runs that edges are scored and patched with, for one chunk of pairs of positions.

`PairOfRuns.scores` is edge attribution with integrated gradients (Hanna et al., 2024):

1. Record what every writer adds to the stream, in both runs.
2. Average the metric's gradient at every reader, over some runs whose inputs lie between the two.
3. In a post-norm network, carry each writer's change through the norms that follow it.
4. Score each edge by its writer's change times its reader's gradient, summed over the tokens.

Steps 1 and 2 run the network a fixed number of times, and step 4 is one product for each sublayer.

`PairOfRuns.patched` really runs a circuit. Sublayer by sublayer:

1. Build a stream for each reader, by adding up the writers and applying any norms between them. A
   writer with an edge to that reader adds what it has just written, and any other what it wrote in
   the base run.
2. Run the sublayer on those streams, and keep what its writers write.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from maialens.circuits.wiring import (
    Activations,
    Fan,
    Gradients,
    Sublayer,
    Vectors,
    Wiring,
    scale_of,
    subtract_along,
    token_and_head,
    vectors,
)
from maialens.hooks import edits
from maialens.hooks.contract import Joiner
from maialens.hooks.edits import Each, Edit
from maialens.hooks.gradients import Watcher
from maialens.hooks.layers import LayerNorm
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.torch_settings import with_gradients
from maialens.measure.metrics import Score

Members = Float[Tensor, "position _token place"]
"""1 where a token is at a place. If all are at one place, a single token stands for them all."""


class PairOfRuns:
    """A `base` run, and an `other` one whose input is given to the edges of a circuit."""

    def __init__(self, wiring: Wiring, base: Runs, other: Runs, members: Members) -> None:
        self._wiring, self.runs, self._other_runs = wiring, base, other
        self._base, self._other = (runs.activations(wiring.recorded) for runs in (base, other))
        self._members = members.to(self._base[wiring.start])
        streams = [self._base, self._other]
        if ratings := wiring.ratings_in_stream:
            base_ratings = [edits.replace(point.name, Each(self._base[point])) for point in ratings]
            streams.insert(1, other.activations([wiring.start], base_ratings))
        self._first_changes = torch.cat([vectors(wiring.start, x) for x in streams], 2).diff(dim=2)

    def swapped(self) -> Self:
        """The same two runs, with the other one as the base."""
        found = copy.copy(self)
        found.runs, found._other_runs = self._other_runs, self.runs
        found._base, found._other = self._other, self._base
        found._first_changes = -self._first_changes
        return found

    def output(self) -> Any:
        """The base run's output."""
        last = self._wiring.sublayers[-1].before
        return self._run(last, None, self._base[last])[0]

    def scores(self, score: Score, steps: int | None) -> Float[Tensor, "position place edge"]:
        """How much of the other run's score less the base run's each edge carries."""
        gradients, found = self._mean_gradients(score, steps), []
        for sublayer, changes in self._changes_by_writer():
            from_sides = {
                point: (change * gradients.at[point]).movedim(token_and_head(point), (1, 2)).sum(-1)
                for point, change in self._changes(self._other, [*sublayer.side_inputs]).items()
            }
            by_token = Fan(sublayer.slopes(gradients) @ changes.mT, from_sides).flat()
            found.append(einsum(self._members, by_token, "b t place, b t edge -> b place edge"))
        return torch.cat(found, dim=-1)

    def patched(self, edges: Int[Tensor, " _some"], *, all_but: bool = False) -> Any:
        """The model's output when some edges, or all but those, are the circuit. Every other edge
        carries what it did in the base run."""
        circuit = torch.full((self._members.shape[-1], len(self._wiring.edges)), float(all_but))
        circuit = circuit.put_(edges, torch.full(edges.shape, float(not all_but))).to(self._members)
        *hidden, (output, into_output) = zip(
            self._wiring.sublayers, self._wiring.fans(circuit), strict=True
        )
        written: list[tuple[Sublayer, Vectors | None]] = []
        for sublayer, fan in hidden:
            # With no edge into it, a sublayer repeats the base run.
            changes = self._rewritten(sublayer, fan, written) if fan.flat().any() else None
            written.append((sublayer, changes))
        stream, _ = output.fed(self._streams(into_output, written))
        return self._run(output.before, None, stream)[0]

    def _mean_gradients(self, score: Score, steps: int | None) -> Gradients:
        """Step 2. The runs lie at the middles of equal steps from the base run to the other."""
        wiring, shares = self._wiring, [(i + 0.5) / steps for i in range(steps)] if steps else [0]
        watched = {point for sublayer in wiring.sublayers for point in sublayer.watched}
        inputs, total = [wiring.start, *wiring.ratings_at_heads], Gradients()
        streams = [sublayer.before for sublayer in wiring.sublayers]
        for share in shares:
            between = {point: self._base[point].lerp(self._other[point], share) for point in inputs}
            hooks = [edits.replace(point.name, Each(between[point])) for point in inputs[1:]]
            readers = dict.fromkeys(watched, watcher := Watcher())
            with with_gradients():
                output, run = self._run(
                    inputs[0], None, between[inputs[0]], hooks, streams, readers
                )
                found = watcher.gradients(lambda out: score(out) / len(shares), output)
            for sublayer in wiring.sublayers:
                sublayer.add_gradients(total, found, run)
        return total

    def _changes_by_writer(self) -> Iterator[tuple[Sublayer, Vectors]]:
        """Step 3: for each sublayer, each earlier writer's part of the change in its stream. They
        are updated in place, since copying them would take longer than the runs."""
        *hidden, output = self._wiring.sublayers
        *places, n_writers, width = self._first_changes.shape
        n_later = sum(len(sublayer.writers) for sublayer in hidden)
        changes = self._first_changes.new_empty(*places, n_writers + n_later, width)
        changes[:, :, :n_writers] = self._first_changes
        for sublayer in hidden:
            yield sublayer, changes[:, :, :n_writers]
            own = slice(n_writers, n_writers := n_writers + len(sublayer.writers))
            changes[:, :, own] = sublayer.written(self._changes(self._other, sublayer.writes_from))
            if sublayer.norm_after:
                runs = self._base, self._other
                sums = [vectors(sublayer.before, run) + sublayer.added(run) for run in runs]
                _carry_through(sublayer.norm_after, sums, changes[:, :, :n_writers])
        self._require_whole_change(changes)
        yield output, changes

    def _require_whole_change(self, changes: Vectors) -> None:
        last = self._wiring.sublayers[-1].before
        base, other = vectors(last, self._base), vectors(last, self._other)
        if (base + changes.sum(2, keepdim=True) - other).abs().max() > 1e-3 * other.abs().max():
            raise ValueError(
                f"The stream of {self.runs.model.name} holds more than its input, heads and MLPs "
                "write to it, so their edges would not account for it. Use attribution_patch."
            )

    def _rewritten(
        self, sublayer: Sublayer, fan: Fan, written: Sequence[tuple[Sublayer, Vectors | None]]
    ) -> Vectors:
        """How far what a sublayer's writers write in the patched run is from the base run."""
        stream, hooks = sublayer.fed(self._streams(fan, written))
        for point, by_place in fan.from_sides.items():
            if point.ratings_only:
                hooks.append(edits.replace(point.name, Each(self._other[point])))
            kept = (self._members @ by_place)[..., None].movedim((1, 2), token_and_head(point))
            held = Each(self._base[point]), Each(kept)
            hooks.append(Edit(point.name, _keeping, held, row_wise=True))
        inner = [point for point in sublayer.writes_from if point is not sublayer.after]
        after, run = self._run(sublayer.before, sublayer.after, stream, hooks, inner)
        return sublayer.written(self._changes(run | {sublayer.after: after}, sublayer.writes_from))

    def _streams(self, fan: Fan, written: Sequence[tuple[Sublayer, Vectors | None]]) -> Vectors:
        """The stream that each reader of a sublayer gets."""
        kept = einsum(self._members, fan.from_stream, "b t place, place r w -> b t r w")
        sizes = [len(self._wiring.first_writers), *(len(one.writers) for one, _ in written)]
        from_first, *from_later = kept.split(sizes, dim=-1)
        streams = (from_first @ self._first_changes).add_(vectors(self._wiring.start, self._base))
        for (sublayer, changes), from_it in zip(written, from_later, strict=True):
            streams += sublayer.added(self._base)
            if changes is not None and from_it.any():
                streams += from_it @ changes
            if sublayer.norm_after:
                streams = sublayer.norm_after.without_hooks(streams)
        return streams

    def _changes(self, run: Activations, points: Sequence[Point]) -> Activations:
        return {point: run[point] - self._base[point] for point in points}

    def _run(
        self,
        start: Point,
        stop: Point | None,
        stream: Tensor,
        hooks: Sequence[Edit] = (),
        kept: Sequence[Point] = (),
        readers: dict[Point, Watcher] | None = None,
    ) -> tuple[Any, dict[Point, Tensor]]:
        """What the base batch gives from one stream to another, and some activations on the way."""
        call, batch, readers = self.runs.call, self.runs.batch, readers or {}
        found = {point: Joiner(len(batch)) for point in kept}

        def keep(activation: Tensor, point: Point) -> Tensor:
            found[point].add(activation.detach())
            return readers[point](activation, point) if point in readers else activation

        stages = slice(call.stage_of(start, batch), call.stage_of(stop, batch) if stop else None)
        output = call.with_hooks(hooks).run(
            batch, stages, stream, readers | dict.fromkeys(kept, keep)
        )
        return output, {point: joiner.whole() for point, joiner in found.items()}


def _carry_through(norm: LayerNorm, inputs: Sequence[Vectors], parts: Vectors) -> None:
    """Turn the parts of the difference between two inputs of a norm into parts of that between its
    outputs, in place. The map is linear and exact: it is the norm's finite difference."""
    first, second = map(norm.centred, inputs)
    one, other = scale_of(norm, first), scale_of(norm, second)
    middle, ones = (first + second) / 2, torch.ones_like(first)
    # A part loses its mean, if the norm centres. Along the stream itself it mostly changes the
    # scale, which the norm divides out again.
    directions = torch.cat([ones - norm.centred(ones), middle], dim=2)
    lost = torch.cat([ones, middle * (2 / (one + other)).square()], dim=2) / first.shape[-1]
    subtract_along(lost, parts @ directions.mT, parts)
    parts *= (1 / one + 1 / other) / 2 * norm.weight


def _keeping(activation: Tensor, _: Point, base: Tensor, kept: Tensor) -> Tensor:
    return base.lerp(activation, kept)
