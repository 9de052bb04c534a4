"""A network as nodes and edges, for circuits without a dictionary.

A *writer* adds to the residual stream: the input, the ratings, a head, an MLP, or a CNN's block. A
*reader* takes the stream in: a head's queries, keys or values, the geometric bias, an MLP, a CNN's
block, or the output. An edge joins each writer to each later reader. Two things reach a head
without passing through the stream, and have an edge to it too: the geometric bias of its layer,
and in Maia-2 the ratings.

A `Sublayer` is the step from one residual stream to the next. It says what its writers add, what
the gradient at its readers is, and how to give each of its readers a stream of its own. Here every
stream is laid out as a vector on each token, and a CNN's tokens are its squares.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.sweeps import Model
from maialens.circuits.network import exact_call
from maialens.hooks import edits
from maialens.hooks.call import Call
from maialens.hooks.edits import Each, Edit
from maialens.hooks.layers import LayerNorm
from maialens.hooks.point import Point
from maialens.hooks.post_norm import PostNormBlock
from maialens.hooks.transformer import Block

Activations = Mapping[Point, Tensor]
Vectors = Float[Tensor, "position token _each d_model"]
"""On each token, a vector for each of some writers or readers."""


class Node(NamedTuple):
    kind: str
    layer: int
    head: int | None = None

    @property
    def id(self) -> str:
        if self.kind in ("input", "rating", "logit"):
            return self.kind
        return f"{self.layer}/{self.kind}{'' if self.head is None else self.head}"


INPUT, RATING = Node("input", -1), Node("rating", -1)


@dataclass
class Gradients:
    """Sums of the metric's gradients over several runs."""

    at: dict[Point, Any] = field(default_factory=lambda: defaultdict(float))
    """The sum at each hook point."""
    rescalings: dict[Point, list[tuple[Tensor, Vectors]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """For each stream that heads read through a norm, what the norm's scale takes from their
    gradients in each run: an amount for each reader, and a direction on each token."""


class Sublayer:
    """A residual block. It writes the whole of its change to the stream, so the stream is a plain
    sum even where an activation function follows the addition."""

    norm_after: LayerNorm | None = None
    """The norm that follows the addition, in a post-norm network."""

    def __init__(self, node: Node, before: Point, after: Point) -> None:
        self.before, self.after = before, after
        self.writers = [node]
        self.readers = [(node, "")]
        """Each reader's node, and which of that node's inputs it is."""
        self.side_inputs: dict[Point, tuple[Node, str]] = {}
        """The hook points at which something reaches the heads from outside the stream. Each has
        its source, and the name of the input that it enters."""
        self.writes_from = [before, after]
        """The hook points that `written` reads."""
        self.watched = [before, after]
        """The hook points whose gradients `add_gradients` reads."""

    def written(self, changes: Activations) -> Vectors:
        """The change in what each writer adds, from changes in the activations."""
        return self.added(changes)

    def added(self, run: Activations) -> Vectors:
        """What the whole sublayer adds to the stream, biases included."""
        return vectors(self.after, run) - vectors(self.before, run)

    def add_gradients(self, total: Gradients, found: Activations, run: Activations) -> None:
        """Add what `slopes` needs of one run's gradients to their sums."""
        total.at[self.before] += found[self.before] - found[self.after]

    def slopes(self, total: Gradients) -> Vectors:
        """The summed gradient with respect to the stream as each reader gets it."""
        return vectors(self.before, total.at)

    def fed(self, streams: Vectors) -> tuple[Tensor, list[Edit]]:
        """The stream to start from and the edits to make, so that each reader gets its own."""
        _, *files = self.before.places.values()  # A CNN holds its squares as ranks and files.
        return self.before.from_vectors(streams[:, :, 0].unflatten(1, (-1, *files))), []


class Output(Sublayer):
    """All that follows the last stream, as one reader."""

    def __init__(self, n_layers: int, stream: Point) -> None:
        super().__init__(Node("logit", n_layers), stream, stream)
        self.writers, self.writes_from = [], []

    def add_gradients(self, total: Gradients, found: Activations, run: Activations) -> None:
        total.at[self.before] += found[self.before]


class MLPLayer(Sublayer):
    def __init__(self, layer: int, block: Block) -> None:
        super().__init__(Node("mlp", layer), block.hook_resid_mid, block.hook_resid_post)
        self._in, self._out = block.hook_mlp_in, block.hook_mlp_out
        self.writes_from, self.watched = [self._out], [self._in]
        self.norm_after = block.ln2 if isinstance(block, PostNormBlock) else None

    def added(self, run: Activations) -> Vectors:
        return vectors(self._out, run)

    def add_gradients(self, total: Gradients, found: Activations, run: Activations) -> None:
        total.at[self.before] += found[self._in]


class AttentionLayer(Sublayer):
    """Each head reads through its own copy of the stream. Whatever reads the stream itself, such
    as the geometric bias, is one more reader."""

    def __init__(self, layer: int, block: Block) -> None:
        super().__init__(INPUT, block.hook_resid_pre, block.hook_resid_mid)
        attn, self._block = block.attn, block
        self.writers = [Node("head", layer, head) for head in range(attn.n_heads)]
        self.readers = [(head, kind) for kind in "qkv" for head in self.writers]
        self._projections = [attn.hook_q, attn.hook_k, attn.hook_v]
        # The first part of the scores is that of the stream's own queries and keys.
        for name, (point, *_) in list(attn.sources.items())[1:]:
            if point.ratings_only:
                self.side_inputs[point] = (RATING, "q")
            else:
                self.side_inputs[point] = (Node(name, layer), "scores")
                self.readers.append((Node(name, layer), ""))
        self._reads_stream_itself = len(self.readers) > 3 * attn.n_heads
        self.writes_from = [attn.hook_z, block.hook_attn_out]
        self.watched = [*self._projections, *self.side_inputs]
        self.watched += [self.before, block.hook_attn_out] * self._reads_stream_itself
        self.norm_after = block.ln1 if isinstance(block, PostNormBlock) else None

    def written(self, changes: Activations) -> Vectors:
        attn = self._block.attn
        return einsum(changes[attn.hook_z], attn.W_O, "b t head d, head d m -> b t head m")

    def added(self, run: Activations) -> Vectors:
        return vectors(self._block.hook_attn_out, run)

    def add_gradients(self, total: Gradients, found: Activations, run: Activations) -> None:
        """Taking every head's gradient back to the stream in each run would cost more than the run.
        So they are summed at the queries, keys and values, and `slopes` takes them back once."""
        for point in self.side_inputs:
            total.at[point] += found[point]
        if self._reads_stream_itself:
            # What passes around the attention has the same gradient as the attention's output.
            total.at[self.before] += found[self.before] - found[self._block.hook_attn_out]
        by_reader = torch.cat([found[point] for point in self._projections], dim=2)
        if self.norm_after is None:
            centred = self._block.ln1.centred(run[self.before])[:, :, None]
            scale = scale_of(self._block.ln1, centred)
            normalized, by_reader = centred / scale, by_reader.div_(scale)
            projected = einsum(normalized[:, :, 0], self._weights, "b t m, r d m -> b t r d")
            amounts = torch.linalg.vecdot(projected, by_reader) / self.before.width
            total.rescalings[self.before].append((amounts[:, :, None], normalized))
        total.at[self._projections[0]] += by_reader

    def slopes(self, total: Gradients) -> Vectors:
        found = einsum(total.at[self._projections[0]], self._weights, "b t r d, r d m -> b t r m")
        if rescalings := total.rescalings[self.before]:
            amounts, directions = (torch.cat(x, dim=2) for x in zip(*rescalings, strict=True))
            subtract_along(directions, amounts.mT, found)
        if not self._reads_stream_itself:
            return found
        return torch.cat([found, super().slopes(total) - found.sum(2, keepdim=True)], dim=2)

    @cached_property
    def _weights(self) -> Float[Tensor, "reader d_head d_model"]:
        """The heads' projections, with the gain and the centring of any norm before them."""
        attn, norm = self._block.attn, self._block.ln1
        weights = torch.cat([attn.W_Q.mT, attn.W_K.mT, attn.W_V.mT])
        return weights if self.norm_after else norm.centred(weights * norm.weight)

    def fed(self, streams: Vectors) -> tuple[Tensor, list[Edit]]:
        by_kind = zip(
            self._block.head_inputs.values(), streams.split(len(self.writers), 2), strict=False
        )
        return streams[:, :, -1], [edits.replace(point.name, Each(x)) for point, x in by_kind]


class Fan(NamedTuple):
    """A number for each edge into one sublayer."""

    from_stream: Float[Tensor, "*batch reader writer"]
    from_sides: dict[Point, Float[Tensor, "*batch head"]]

    def flat(self) -> Float[Tensor, "*batch edge"]:
        return torch.cat([self.from_stream.flatten(-2), *self.from_sides.values()], dim=-1)


class Wiring:
    """A model's sublayers and edges. Edges are numbered by sublayer, in the order of `Fan.flat`."""

    def __init__(self, model: Model) -> None:
        self.call = exact_call(model)
        if self.call.hooks or self.call.needs_whole_batch:
            raise ValueError(
                "A circuit is of the plain model. Remove its hooks with model.reset_hooks()."
            )
        self.sublayers = _sublayers(self.call)
        self.start = self.sublayers[0].before
        """The first residual stream."""
        sides = [point for sublayer in self.sublayers for point in sublayer.side_inputs]
        self.ratings_at_heads = [point for point in sides if point.ratings_only]
        ratings = [point for point in self.call.points.values() if point.ratings_only]
        self.ratings_in_stream = [] if self.ratings_at_heads else ratings
        """The ratings' embeddings, if they enter the network as a part of its first stream."""
        self.first_writers = [INPUT, RATING] if self.ratings_in_stream else [INPUT]
        streams = [sublayer.before for sublayer in self.sublayers]
        written = [point for sublayer in self.sublayers for point in sublayer.writes_from]
        self.recorded = list(dict.fromkeys([*streams, *written, *sides, *self.ratings_in_stream]))
        """The hook points at which the clean and the corrupt run are kept."""

    @cached_property
    def edges(self) -> list[tuple[Node, Node, str]]:
        """Each edge's source, its target, and which of the target's inputs it enters."""
        found = []
        for sublayer, writers in self._with_earlier_writers():
            found += [(writer, *reader) for reader, writer in product(sublayer.readers, writers)]
            for source, into in sublayer.side_inputs.values():
                found += [(source, head, into) for head in sublayer.writers]
        return found

    def labels(self, places: Sequence[str]) -> pd.MultiIndex:
        """Each edge at each place, as a graph's table names it."""
        rows = [(a.id, b.id, into, place) for place in places for a, b, into in self.edges]
        return pd.MultiIndex.from_tuples(rows, names=["source", "target", "into", "place"])

    def fans(self, by_edge: Float[Tensor, "*batch edge"]) -> Iterator[Fan]:
        """The inverse of `Fan.flat`, for each sublayer in turn."""
        for sublayer, writers in self._with_earlier_writers():
            sides, n_readers = sublayer.side_inputs, len(sublayer.readers)
            sizes = [n_readers * len(writers), *[len(sublayer.writers)] * len(sides)]
            own, *by_side, by_edge = by_edge.split([*sizes, by_edge.shape[-1] - sum(sizes)], -1)
            yield Fan(own.unflatten(-1, (n_readers, -1)), dict(zip(sides, by_side, strict=True)))

    def sized(self, n_tokens: int, n_passes: float, n_places: int) -> Call:
        """The call, with chunks so small that a few vectors for each reader and writer fit."""
        n_ends = sum(len(one.writers) for one in self.sublayers) + 6 * len(
            self.sublayers[0].readers
        )
        n_numbers = torch.Size(self.start.shape(n_tokens)).numel()
        return self.call.holding(n_passes, n_ends * n_numbers + 2 * len(self.edges) * n_places)

    def _with_earlier_writers(self) -> Iterator[tuple[Sublayer, list[Node]]]:
        writers = self.first_writers
        for sublayer in self.sublayers:
            yield sublayer, writers
            writers = writers + sublayer.writers


def _sublayers(call: Call) -> list[Sublayer]:
    model: Any = call.model
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    found: list[Sublayer] = []
    for layer, block in enumerate(blocks):
        found += [AttentionLayer(layer, block), MLPLayer(layer, block)]
    if not blocks and len(model.residual_streams) > 1:
        streams = enumerate(pairwise(map(call.point, model.residual_streams)))
        found = [Sublayer(Node("block", layer), *ends) for layer, ends in streams]
    if not found or any(one.before.sizes != one.after.sizes for one in found):
        raise ValueError(
            f"{model.name} has no heads, MLPs or residual blocks that add to one stream, so it has "
            "no edges to score. Use patch or attribution_patch."
        )
    return [*found, Output(len(blocks or found), found[-1].after)]


def vectors(point: Point, run: Activations) -> Vectors:
    """A stream's activation, as the vectors of a single writer or reader."""
    x = point.to_vectors(run[point], pooled=False)
    return x.reshape(len(x), -1, 1, point.width)


def token_and_head(point: Point) -> tuple[int, int]:
    """The dimensions of a side input that say which head it reaches, and on which token."""
    token = next(name for name, axis in point.axes.items() if axis.is_over_places)
    return point.axis(token), point.axis("head")


def subtract_along(
    directions: Vectors, amounts: Float[Tensor, "position token each direction"], x: Vectors
) -> None:
    """Take so much of some directions from each vector, in place."""
    x.view(-1, *x.shape[2:]).baddbmm_(amounts.flatten(0, 1), directions.flatten(0, 1), alpha=-1)


def scale_of(norm: LayerNorm, centred: Vectors) -> Float[Tensor, "position token _each 1"]:
    """What a norm divides by."""
    return (centred.square().mean(-1, keepdim=True) + norm.eps).sqrt()
