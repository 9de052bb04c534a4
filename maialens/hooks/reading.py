"""How an activation becomes vectors: the one place that pools, mirrors and leaves out padding.

Whatever is learned from activations (a probe, a direction, an SAE) keeps the `Pooling` with which
it was made, and reads with that ever after.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self, get_args

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from maialens.hooks.axes import Axis
from maialens.hooks.contract import Batch
from maialens.hooks.point import Point

Pooling = Literal["each", "mean", "last", "whole"]
"""A position has a vector at `"each"` token or square. Or it has one vector: their `"mean"`, that
of the `"last"` token, or the `"whole"` of them together, from the mover's side."""


@dataclass(frozen=True)
class Reading:
    point: Point
    pooling: Pooling = "each"

    def __post_init__(self) -> None:
        if self.pooling not in get_args(Pooling):
            raise ValueError(f"pooling={self.pooling!r} is not one of {get_args(Pooling)}.")

    @classmethod
    def of_positions(cls, point: Point, pooled: bool | None) -> Self:
        """One vector for each position. Unless `pooled` says otherwise, squares are kept apart.
        Tokens are averaged, as in the paper, but a sequence is read at its last token."""
        axes = point.place_axes.values()
        if pooled is None and any(axis.follows_input for axis in axes):
            return cls(point, "last")
        is_pooled = not any(axis.squares for axis in axes) if pooled is None else pooled
        return cls(point, "mean" if is_pooled else "whole")

    @classmethod
    def of_sae(cls, point: Point, pooled: bool) -> Self:
        return cls(point, "mean" if pooled else "each")

    @property
    def places(self) -> Mapping[str, Axis]:
        """The axis of tokens or squares at each of which there is a vector, if there is one."""
        return self.point.place_axes if self.pooling == "each" else {}

    @property
    def squares(self) -> tuple[str, ...]:
        """The names of the places, if they are squares."""
        return next((axis.squares for axis in self.places.values()), ())

    def labels(self, batch: Batch) -> dict[str, list[int] | list[str]]:
        """What results call the places, by the name of their axis."""
        return {name: axis.labels(batch.n_tokens) for name, axis in self.places.items()}

    def n_places(self, batch: Batch) -> int:
        return math.prod(map(len, self.labels(batch).values()))

    def present(self, batch: Batch) -> Bool[Tensor, "batch place"]:
        """Which places are not padding."""
        if batch.present is None or not self.places:
            return torch.ones(len(batch), self.n_places(batch), dtype=torch.bool)
        return batch.present.cpu()

    def check(self, batch: Batch) -> None:
        """Refuse to read a batch if padding would be mixed into the vectors."""
        if batch.present is None:
            return
        if self.pooling == "mean" or not self.point.places:
            raise ValueError(
                f"This model's inputs may differ in length, so padding could be in "
                f"{self.point.name}'s vectors. Pass pooled=False, and a hook point that has an "
                "axis `token`."
            )
        if self.pooling == "whole" and batch.is_padded:
            raise ValueError(
                "These inputs differ in length, so a vector for each token would hold padding. Cut "
                "them to one length, or leave out pooled= to read each one's last token."
            )

    def check_labels(self, n_labels: int, batch: Batch) -> None:
        """Refuse labels for each square or token, unless there is a vector at just those places."""
        if not self.places or n_labels != self.n_places(batch):
            has = "".join(f"{len(labels)} {name}s" for name, labels in self.labels(batch).items())
            raise ValueError(
                f"These concepts have {n_labels} labels in each position, and {self.point.name} "
                f"has {has or 'a single vector'} there. Use concepts of the whole position, or for "
                "squares a hook point that has them, such as one in Maia-2's CNN."
            )

    def vectors(self, activation: Tensor, batch: Batch) -> Float[Tensor, "batch *place width"]:
        """The vectors as the network holds them: from the mover's side, and with any padding."""
        self.check(batch)
        vectors = self.point.to_vectors(activation, self.pooling == "mean")
        if self.pooling != "last":
            return vectors
        n_tokens = vectors.shape[1] if batch.present is None else batch.present.sum(1)
        return vectors[torch.arange(len(vectors)), n_tokens - 1]

    def by_place(
        self, values: Float[Tensor, "batch ..."], batch: Batch, padding: float
    ) -> Float[Tensor, "batch place n"]:
        """The vectors, or anything computed from each of them, with squares in the order of the
        real board, and with a given number in the place of padding."""
        values = values.reshape(len(batch), self.n_places(batch), -1)
        if self.squares:
            values = _in_order(values, batch.square_order, dim=1)
        if not batch.is_padded:
            return values
        return values.where(self.present(batch)[..., None].to(values.device), padding)

    def without_padding(self, vectors: Tensor, batch: Batch) -> Float[Tensor, "*row width"]:
        """The vectors as they are or, where inputs may differ in length, a row for each token."""
        if batch.present is None or not self.places:
            return vectors
        return vectors[batch.present.to(vectors.device)]

    def by_axis(self, tensor: Tensor, batch: Batch) -> Shaped[Tensor, "batch *axes"]:
        """A tensor in the activation's layout, with one dimension for each of the point's `axes`,
        so that ranks and files are joined, and with its squares in the order of the real board."""
        return self._reordered(tensor, batch.square_order if self.point.has_squares else None)

    def as_in_network(self, tensor: Tensor, batch: Batch) -> Shaped[Tensor, "batch *axes"]:
        """As `by_axis`, but from the real board's order of squares to the network's."""
        return self._reordered(tensor, batch.square_order.argsort(1))

    def _reordered(self, tensor: Tensor, order: Tensor | None) -> Tensor:
        for dim, axis in enumerate(self.point.axes.values(), start=1):
            tensor = tensor.flatten(dim, dim + len(axis.parts) - 1) if axis.parts else tensor
            if axis.squares and order is not None:
                tensor = _in_order(tensor, order, dim)
        return tensor


def _in_order(tensor: Tensor, order: Int[Tensor, "batch square"], dim: int) -> Tensor:
    """Each row's squares in its own order. `take_along_dim` is several times slower."""
    shape = [-1] + [order.shape[1] if i == dim else 1 for i in range(1, tensor.ndim)]
    tensor, index = torch.broadcast_tensors(tensor, order.to(tensor.device).view(shape))
    return tensor.gather(dim, index)
