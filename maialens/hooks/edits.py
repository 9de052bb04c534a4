"""Patching, ablating and steering are one thing: an `Edit` of the activation at a hook point.

An edit is a hook that knows its place, so `model.run_with_hooks(positions, [edit])` runs it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.hooks.contract import Batch
from maialens.hooks.indexing import Each, Index, flags_in
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.real_board import RealBoardArray, RealBoardTensor, unmarked
from maialens.hooks.saes import SAE
from maialens.hooks.torch_settings import full_precision

__all__ = ["add", "project", "replace", "scale", "zero"]


Amount = float | int | np.number | Tensor | Each
"""One number for all positions, or `Each` its own."""
INDEPENDENCE = 1e-5
"""Unit vectors span a dimension only if its singular value is this share of the largest or more."""


@dataclass(frozen=True)
class Edit:
    """A change to the activation at one hook point. `maialens.edits` makes the common ones.

    >>> clipped = Edit(("post", 0), lambda x, point, limit: x.minimum(limit), args=(0.5,))
    >>> model.run_with_cache(positions, fwd_hooks=[clipped])[1]["post", 0].max().item()
    0.5
    """

    hook_name: HookName
    """The hook point at which the edit acts."""
    fn: Callable[..., Tensor]
    """Takes the activation, its hook point and `args`, and returns the edited activation. It gets
    a large batch in chunks, so it must treat each position on its own."""
    args: tuple[Amount | np.ndarray, ...] = ()
    """Further arguments of `fn`. Each arrives as a tensor whose first axis is the batch, with
    length 1 unless it is an `Each`."""
    index: Mapping[str, Index] = field(default_factory=dict)
    """The part of the activation that changes, by axis name, such as `{"head": 3}`."""
    fingerprint: str | None = None
    """The fingerprint of the only model that the edit suits, if it holds learned directions."""
    sae: SAE | None = None
    """The SAE that the hook point belongs to, if any. Unless it is attached already, the edit
    attaches it, with its error term, for its own run."""
    _: KW_ONLY
    row_wise: bool = False
    """Whether `fn` is known to treat each position on its own. Otherwise that is tested whenever
    a batch is split into chunks."""
    takes_part: bool = False
    """Whether `fn` also takes `part`: flags for what `index` picks, or `None` for everything."""

    def __call__(
        self, activation: Float[Tensor, "batch *axes"], hook: Point, batch: Batch | None = None
    ) -> Float[Tensor, "batch *axes"]:
        self._check_rows(len(activation))
        self._check_side(hook, batch)
        flags = (flags_in(hook, *index, activation.shape, batch) for index in self.index.items())
        part = reduce(torch.logical_and, flags).to(activation.device) if self.index else None
        if hook.is_causal:
            part = ~activation.isneginf() if part is None else ~activation.isneginf() & part
        # A copy where part of it is kept, since `fn` may work in place.
        given = activation if part is None else activation.clone()
        fn = partial(self.fn, part=part) if self.takes_part else self.fn
        edited = fn(given, hook, *(_batched(arg, activation) for arg in self.args))
        if not isinstance(edited, Tensor) or edited.shape != activation.shape:
            raise ValueError(
                f"An edit at {hook.name} must return a tensor of shape {tuple(activation.shape)}."
            )
        return edited if part is None else edited.where(part, activation)

    def at(self, **index: Index) -> Self:
        """Confine the edit to a part of the activation.

        Args:
            **index: The entries to change along named axes, such as `head=[0, 2]` or
                `square="e4"`. Squares are those of the real board.

        Returns:
            The same edit, which now leaves everything else as it was.
        """
        return dataclasses.replace(self, index={**self.index, **index})

    def for_rows(self, rows: slice, n_rows: int) -> Self:
        """Narrow the edit to one chunk of a batch.

        Args:
            rows: The chunk.
            n_rows: The length of the whole batch.

        Returns:
            The edit with that chunk's part of each `Each`.
        """
        self._check_rows(n_rows)
        if len(range(n_rows)[rows]) == n_rows:
            return self

        def sliced(value: Any) -> Any:
            return value[rows] if isinstance(value, Each) else value

        return dataclasses.replace(
            self,
            fn=self.fn if self.row_wise else partial(_refusing_to_mix, self.fn),
            args=tuple(map(sliced, self.args)),
            index={axis: sliced(value) for axis, value in self.index.items()},
            row_wise=True,
        )

    def __repr__(self) -> str:
        where = "".join(
            f", {axis}={'Each' if isinstance(i, Each) else i}" for axis, i in self.index.items()
        )
        return f"Edit({self.hook_name!r}{where})"

    def _check_side(self, point: Point, batch: Batch | None) -> None:
        for values in (arg.values for arg in self.args if isinstance(arg, Each)):
            on_board = isinstance(values, RealBoardTensor | RealBoardArray) and values.ndim > 2
            if on_board and point.has_squares and batch is not None and batch.is_mirrored:
                raise ValueError(
                    f"These values are on the real board, and {point.name} holds its squares from "
                    "the mover's side. Turn them with model.from_real_board."
                )

    def _check_rows(self, n_rows: int) -> None:
        for axis, index in self.index.items():
            is_list = isinstance(index, list | tuple | np.ndarray | Tensor) or hasattr(
                index, "iloc"
            )
            given: Any = index.cpu() if isinstance(index, Tensor) else index
            labels = np.ravel(given) if is_list else np.array([])
            if len(labels) == n_rows and labels.dtype != bool and len(set(labels)) < n_rows:
                raise ValueError(
                    f"{axis}= lists as many {axis}s as there are positions, some of them twice, "
                    "and would edit them all in every position. For one in each, write "
                    f"Each({axis}s)."
                )
        for value in (*self.args, *self.index.values()):
            if isinstance(value, Each) and len(value.values) != n_rows:
                raise ValueError(
                    f"An edit at {self.hook_name} has {len(value.values)} values in Each(...) "
                    f"for {n_rows} positions. Give one for each."
                )


Edits = Edit | Sequence[Edit]
"""One edit, or several that act in the same run."""


def replace(hook_name: HookName, value: Amount, **index: Index) -> Edit:
    """Make the edit that puts a value in an activation's place.

    Args:
        hook_name: The hook point.
        value: A number, one position's activation, or `Each(activations)`.
        **index: The part that changes, such as `head=3` or `square="e4"`. By default all of it.

    Returns:
        The edit.

    >>> replace(("z", 0), 1.0, head=3)
    Edit(('z', 0), head=3)
    """

    def fn(x: Tensor, point: Point, value: Tensor) -> Tensor:
        if value.ndim > 1 and value.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"{point.name} has shape {tuple(x.shape[1:])} in each position, not "
                f"{tuple(value.shape[1:])}. For a whole batch, pass Each(activations)."
            )
        return (spread(value, x) if value.ndim == 1 else value).to(x).expand_as(x).clone()

    return Edit(hook_name, fn, (value,), index, row_wise=True)


def zero(hook_name: HookName, **index: Index) -> Edit:
    """Make the edit that sets an activation to 0.

    Args:
        hook_name: The hook point.
        **index: The part that changes, such as `head=3` or `square="e4"`. By default all of it.

    Returns:
        The edit.

    >>> zero("cnn.hook_stem", square="e4")
    Edit('cnn.hook_stem', square=e4)
    """
    return replace(hook_name, 0.0, **index)


def scale(hook_name: HookName, factor: Amount, **index: Index) -> Edit:
    """Make the edit that multiplies an activation.

    Args:
        hook_name: The hook point.
        factor: One number, or `Each(numbers)`.
        **index: The part that changes, such as `head=3` or `square="e4"`. By default all of it.

    Returns:
        The edit.

    >>> scale(("post", 1), 2.0, neuron=7)
    Edit(('post', 1), neuron=7)
    """

    def fn(x: Tensor, _: Point, factor: Tensor) -> Tensor:
        return x * spread(factor, x)

    return Edit(hook_name, fn, (factor,), index, row_wise=True)


def add(
    hook_name: HookName, vector: Tensor | np.ndarray | Each, amount: Amount = 1.0, **index: Index
) -> Edit:
    """Make the edit that adds a vector to an activation.

    Args:
        hook_name: The hook point.
        vector: One vector for every token or square. Or one for each of them, from the mover's
            side, either as [place, width] or in the shape of the activation. `Each(vectors)` gives
            each position its own.
        amount: How many times to add it: one number, or `Each(numbers)`.
        **index: The part that changes, such as `token=0` or `square="e4"`. By default all of it.

    Returns:
        The edit.

    >>> add("hook_pooled", torch.ones(400), amount=0.5)
    Edit('hook_pooled')
    """

    def fn(x: Tensor, point: Point, vector: Tensor, amount: Tensor) -> Tensor:
        vector = point.as_vectors(vector).to(x)
        return x + point.from_vectors(vector * spread(amount, vector))

    return Edit(hook_name, fn, (vector, amount), index, row_wise=True)


def project(
    hook_name: HookName,
    vector: Tensor | np.ndarray | Each,
    onto: Tensor | Each | None = None,
    **index: Index,
) -> Edit:
    """Make the edit that removes an activation's component along a vector.

    Args:
        hook_name: The hook point.
        vector: The direction, shaped as for `add`. Its length does not matter.
        onto: An activation, or `Each(activations)`, whose component takes the place of the one
            that is removed.
        **index: The part that changes, such as `token=0` or `head=3`. By default all of it. The
            direction is then that part of the vector.

    Returns:
        The edit.

    >>> project("hook_pooled", torch.ones(400))
    Edit('hook_pooled')
    """
    return _projection(hook_name, vector, 1, onto, index)


def project_span(
    hook_name: HookName,
    vectors: Float[Tensor, "rank *place width"],
    onto: Tensor | Each | None = None,
    **index: Index,
) -> Edit:
    """As `project`, for the subspace that some vectors span."""
    rank = len(vectors)
    return _projection(hook_name, vectors if rank > 1 else vectors[0], rank, onto, index)


@full_precision()
def within_span(
    vectors: Float[Tensor, "batch place width"], basis: Float[Tensor, "#batch rank width"]
) -> Float[Tensor, "batch place width"]:
    """The orthogonal projections onto the span of a basis, which need not be orthonormal."""
    lengths = basis.norm(dim=-1, keepdim=True)
    basis = basis / lengths.where(lengths > 0, 1)
    if basis.shape[1] == 1:
        return vectors @ basis.mT @ basis
    # A pseudo-inverse, since the parts of a basis that lie in one head may not be independent.
    inverse = torch.linalg.pinv(basis.cpu().double(), rtol=INDEPENDENCE)
    return vectors @ inverse.to(basis.dtype).to(basis.device) @ basis


def _projection(
    hook_name: HookName,
    vectors: Tensor | np.ndarray | Each,
    rank: int,
    onto: Tensor | Each | None,
    index: Mapping[str, Index],
) -> Edit:
    """With a rank above 1, `vectors` has a first axis of that length."""

    def fn(x: Tensor, point: Point, given: Tensor, *onto: Tensor, part: Tensor | None) -> Tensor:
        basis = point.as_vectors(given.flatten(0, 1) if rank > 1 else given).to(x)
        if not basis.flatten(1).any(1).all():
            raise ValueError("A vector of length 0 has no direction to remove.")
        # A vector that spans all places is one direction; any other is removed at each place.
        width = basis[0].numel()
        basis, gap = basis.reshape(-1, rank, width), onto[0] - x if onto else -x

        def by_place(tensor: Tensor) -> Tensor:
            return point.to_vectors(tensor, pooled=False).reshape(len(tensor), -1, width)

        if part is not None:
            gap = gap.where(part, 0)
            entries = by_place(part.to(x).expand(-1, *x.shape[1:])).any(1, keepdim=True)
            # Where only places are picked, all the positions can share one basis.
            if (entries != entries[..., :1]).any():
                basis = basis * entries
        change = within_span(by_place(gap), basis)
        return x + point.from_vectors(change.view(point.to_vectors(x, pooled=False).shape))

    args = (vectors,) if onto is None else (vectors, onto)
    return Edit(hook_name, fn, args, index, row_wise=True, takes_part=True)


def as_list(edits: Edits) -> list[Edit]:
    given = list(edits) if isinstance(edits, Iterable) else [edits]
    for edit in given:
        if not isinstance(edit, Edit):
            raise TypeError(
                f"{edit!r} is not an Edit. Make one with direction.add(amount), "
                "edits.add(hook, vector) or Edit(hook, fn)."
            )
    return given


def spread(per_row: Tensor, like: Tensor) -> Tensor:
    """One number per row, shaped to broadcast against `like`."""
    if per_row.ndim != 1:
        raise ValueError("Give one number, or Each(numbers) for one in each position.")
    return per_row.view(-1, *[1] * (like.ndim - 1))


def _batched(arg: Any, like: Tensor) -> Tensor:
    values = arg.values if isinstance(arg, Each) else arg
    if isinstance(values, list | tuple) and isinstance(values[0], Tensor):
        values = torch.stack(list(values))
    tensor = unmarked(values) if isinstance(values, Tensor) else torch.tensor(np.array(values))
    tensor = tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device)
    return tensor if isinstance(arg, Each) else tensor[None]


def _refusing_to_mix(fn: Callable[..., Tensor], x: Tensor, point: Point, *args: Tensor) -> Tensor:
    """`fn`, unless what it does to the first position depends on the last."""

    def first_beside(other: int) -> Tensor:
        return fn(x[[0, other]], point, *(arg[[0, -1]] if len(arg) > 1 else arg for arg in args))[0]

    usual = first_beside(-1)
    is_repeatable = torch.equal(usual, first_beside(-1))
    if is_repeatable and not torch.allclose(usual, first_beside(0), atol=1e-5):
        raise ValueError(
            f"The edit at {point.name} mixes positions, so its result would depend on how the "
            "batch is split. Pass what it needs in `args`, or use a plain (name, function) hook, "
            "which gets the whole batch."
        )
    return fn(x, point, *args)
