"""A direction in activation space, of one dimension or several, and the edits along it."""

import pkgutil
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from maialens.hooks import edits
from maialens.hooks.edits import Amount, Each, Edit, Index
from maialens.hooks.names import HookName
from maialens.hooks.reading import Pooling
from maialens.plumbing.files import PathLike
from maialens.plumbing.records import packed, read_record, unpacked, write_record

_RESULT, _SUBSPACES = "maialens:Result", "maialens.analysis.subspaces:Subspaces"
_NOT_GIVEN: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """A vector at a hook point, which can be added to the activation there or removed from it.

    With a `rank` above 1 it is a subspace, which is removed, ablated or patched as a whole.

    >>> Direction("hook_pooled", torch.ones(400)).unit.add(2.0)
    Edit('hook_pooled')
    >>> plane = Direction("hook_pooled", torch.eye(400)[:2], rank=2)
    >>> plane, plane[1].vector.argmax().item()
    (Direction('hook_pooled', rank 2, shape (2, 400)), 1)
    """

    hook_name: HookName
    """The hook point."""
    vector: Float[Tensor, "*place width"]
    """One vector for every token or square, or one for each of them, from the mover's side. With
    a `rank` above 1, so many of those along a first axis. They need not be orthogonal."""
    fingerprint: str | None = None
    """The fingerprint of the model in which it was found. Any other model then refuses it."""
    pooling: Pooling | None = None
    """What the component along it is measured on: `"each"` token or square, their `"mean"`, the
    `"last"` token, or the `"whole"` of them together, with the vector's width last. A direction
    that maialens finds keeps the one with which it was found. By default it is each, except that
    Maia-2's tokens are averaged. A single vector is still added or removed at every place."""
    _: KW_ONLY
    rank: int = _NOT_GIVEN
    """The number of dimensions. By default it is 1, so a matrix is a vector for each token or
    square. One with orthonormal rows is more likely a basis, and must be given its rank."""
    report: Any = None
    """If `find_subspace` found it, a `Result`: the share of the gap that it restores on held-out
    games, beside the controls."""
    held_out: Bool[np.ndarray, " position"] | None = None
    """If `find_subspace` found it, which of the pairs were kept for the report."""

    def __post_init__(self) -> None:
        if self.rank is _NOT_GIVEN:
            _refuse_basis(self.vector)
            object.__setattr__(self, "rank", 1)
        if self.rank == 1:
            # So that Direction(hook, vectors[:rank], rank=rank) holds for every rank.
            if self.vector.ndim == 2 and len(self.vector) == 1:
                object.__setattr__(self, "vector", self.vector[0])
            return
        if self.rank < 1 or self.vector.ndim < 2 or len(self.vector) != self.rank:
            raise ValueError(
                f"rank={self.rank} does not suit a tensor of shape {tuple(self.vector.shape)}. "
                "Give one vector for each dimension, along the first axis."
            )
        rows = F.normalize(self.vector.detach().cpu().double().flatten(1), eps=1e-30)
        if (spanned := torch.linalg.matrix_rank(rows, rtol=edits.INDEPENDENCE)) < self.rank:
            raise ValueError(
                f"These {self.rank} vectors span only {spanned} dimensions. Leave out those that "
                "are combinations of the others, such as one of a probe's classes."
            )

    @classmethod
    def spanning(cls, directions: Iterable["Direction"]) -> Self:
        """Join directions into the subspace that they span.

        Args:
            directions: Independent directions at one hook point of one model.

        Returns:
            A direction that has all their vectors, in order.

        >>> features = Direction.spanning(ml.feature_direction(sae, i) for i in (7, 434))
        >>> features.rank, features[1].vector.equal(ml.feature_direction(sae, 434).vector)
        (2, True)
        """
        if not (given := list(directions)):
            raise ValueError("There are no directions to join. Give one or more.")

        def shared(name: str, values: Iterable[Any]) -> Any:
            if len(distinct := set(values) - {None}) > 1:
                listed = " and ".join(sorted(map(repr, distinct)))
                raise ValueError(f"Directions must have one {name} to be joined, not {listed}.")
            return next(iter(distinct), None)

        names = ("hook_name", "fingerprint", "pooling")
        fields = {name: shared(name, (getattr(one, name) for one in given)) for name in names}
        shared("shape", (tuple(one.vectors.shape[1:]) for one in given))
        first = cls(vector=given[0].vectors[0], rank=1, **fields)
        return first._with(torch.cat([one.vectors.to(first.vector) for one in given]))

    @classmethod
    def load(cls, path: PathLike) -> Any:
        """Read a direction that was saved.

        Args:
            path: The file that `save` wrote.

        Returns:
            The direction, on the CPU, with any report. It serves a model on any device. From
            a file that `Subspaces.save` wrote, it is those `Subspaces`.
        """
        tensors, fields = read_record(path, "direction")
        if "labels" in fields:
            return pkgutil.resolve_name(_SUBSPACES)._restored(tensors, fields["labels"])
        hook, fields["rank"] = fields.pop("hook_name"), fields.get("rank", 1)
        if "report" in tensors:
            # By its public name, since results are built on this package.
            fields["report"] = unpacked(tensors["report"], pkgutil.resolve_name(_RESULT).load)
        if "held_out" in tensors:
            fields["held_out"] = tensors["held_out"].numpy()
        return cls(hook if isinstance(hook, str) else tuple(hook), tensors["vector"], **fields)

    def save(self, path: PathLike) -> Path:
        """Write the direction as a safetensors file, whose tensor is called `vector`.

        Args:
            path: The file. An earlier direction there is replaced, and any other file is refused.

        Returns:
            The file's path.
        """
        fields = {name: getattr(self, name) for name in ("hook_name", "fingerprint", "pooling")}
        tensors = {"vector": self.vector}
        if self.rank > 1:
            fields["rank"] = int(self.rank)
        if self.report is not None:
            tensors["report"] = packed(self.report.save)
        if self.held_out is not None:
            tensors["held_out"] = torch.tensor(self.held_out)
        return write_record(path, "direction", tensors, fields)

    @property
    def vectors(self) -> Float[Tensor, "rank *place width"]:
        """The vector of each dimension, with a first axis even if there is only one."""
        return self.vector if self.rank > 1 else self.vector[None]

    def __getitem__(self, dimensions: int | np.integer | slice | list[int]) -> Self:
        """One of the dimensions, or the subspace of several."""
        chosen = np.atleast_1d(np.arange(self.rank)[dimensions])
        return self._with(self.vectors[chosen.tolist()])

    @property
    def unit(self) -> Self:
        """The same direction, with each vector of length 1."""
        if not (self._lengths > 0).all():
            raise ValueError("This vector has length 0, so it has no direction.")
        return replace(self, vector=(self.vectors / self._lengths).view_as(self.vector))

    def random(self, seed: int) -> Self:
        """Draw a control for this direction.

        Args:
            seed: Each seed gives another one, and always the same.

        Returns:
            A direction that is uniformly random, at the same hook point and of the same length and
            rank. Its vectors are orthogonal.

        >>> Direction("hook_pooled", torch.ones(400)).random(seed=0)
        Direction('hook_pooled', shape (400,), length 20)
        """
        random = torch.Generator().manual_seed(int(seed))
        noise = torch.randn(self.vectors.shape, generator=random, dtype=torch.float32, device="cpu")
        basis, triangle = torch.linalg.qr(noise.flatten(1).T)
        # With the noise's own signs, since those that QR chooses are not random.
        basis = (basis * triangle.diagonal().sign()).T.reshape(noise.shape)
        return self._with(basis.to(self.vector) * self._lengths)

    def add(self, amount: Amount = 1.0, **index: Index) -> Edit:
        """Make the edit that adds this vector.

        Args:
            amount: How many times to add it: one number, or `Each(numbers)`.
            **index: Where to add it, such as `token=0` or `square="e4"`. By default everywhere.

        Returns:
            The edit.
        """
        if self.rank > 1:
            raise ValueError(
                f"This direction has {self.rank} dimensions, so there is no one vector to add. "
                "Take one of them, as in direction[0].add(amount)."
            )
        edit = edits.add(self.hook_name, self._for_edits[0], amount, **index)
        return replace(edit, fingerprint=self.fingerprint)

    def remove(self, onto: Tensor | Each | None = None, **index: Index) -> Edit:
        """Make the edit that removes the activation's component along this vector or subspace.

        Args:
            onto: An activation, or `Each(activations)`, whose component takes its place.
            **index: Where to remove it, such as `token=0` or `square="e4"`. By default everywhere.

        Returns:
            The edit.
        """
        edit = edits.project_span(self.hook_name, self._for_edits, onto, **index)
        return replace(edit, fingerprint=self.fingerprint)

    @property
    def _for_edits(self) -> Float[Tensor, "rank *place width"]:
        """A whole board's direction has its channels last, which [place, width] makes plain."""
        is_board = self.pooling == "whole" and self.vectors.ndim > 3
        return self.vectors.flatten(1, -2) if is_board else self.vectors

    @property
    def _lengths(self) -> Tensor:
        """Shaped to broadcast against `vectors`."""
        return edits.spread(self.vectors.flatten(1).norm(dim=1), self.vectors)

    def _with(self, vectors: Float[Tensor, "rank *place width"]) -> Self:
        """Another span at the same hook point, of which the report says nothing."""
        vector = vectors[0] if len(vectors) == 1 else vectors
        return replace(self, vector=vector, rank=len(vectors), report=None, held_out=None)

    def __repr__(self) -> str:
        shape, length = tuple(self.vector.shape), self.vector.norm()
        if self.rank > 1:
            return f"Direction({self.hook_name!r}, rank {self.rank}, shape {shape})"
        kind = "rank 1, a vector for each square or token, " * (len(shape) > 1)
        return f"Direction({self.hook_name!r}, {kind}shape {shape}, length {length:.3g})"


def _refuse_basis(vector: Tensor) -> None:
    """A basis of as many vectors as there are squares or tokens would pass as one for each."""
    if vector.ndim != 2 or (n_rows := len(vector)) < 2:
        return
    rows = torch.as_tensor(vector).detach().cpu().double()
    if (rows @ rows.T - torch.eye(n_rows, device="cpu")).abs().max() < 0.01:
        raise ValueError(
            f"These {n_rows} rows are orthonormal, as a basis is. Pass rank={n_rows} for the "
            "subspace that they span, or rank=1 if they are one vector for each square or token."
        )
