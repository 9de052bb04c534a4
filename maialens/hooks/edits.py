"""Patching, ablating and steering are one thing: an `Edit` of the activation at a hook point.

An edit is a plain hook, so `model.run_with_hooks(inputs, fwd_hooks=[edit])` runs it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from maialens.hooks.names import HookName
from maialens.hooks.point import Point


@dataclass(frozen=True)
class Each:
    """Marks an argument of an edit as one value for each position, as in `feature=Each([3, 7])`."""

    values: Tensor | np.ndarray | Sequence[Any]


Index = int | np.integer | slice | Sequence[int] | np.ndarray | Tensor | Each
Amount = float | int | np.number | Tensor | Each


@dataclass(frozen=True)
class Edit:
    hook_name: HookName
    fn: Callable[..., Tensor]
    """Takes the activation, its hook point and `args`; returns the edited activation."""
    args: tuple[Any, ...] = ()
    """`fn` gets each as a tensor with a batch axis first, of length 1 unless it is an `Each`."""
    index: Mapping[str, Index] = field(default_factory=dict)
    """The part that changes, by axis name, such as `{"head": 3}`. Everything else is kept."""
    fingerprint: str | None = None
    """The only model for which the edit makes sense, if it is made of learned directions."""
    sae: Any = None
    """The SAE whose hook point it edits. Unless that is attached, it is for as long as the edit."""

    def __call__(
        self, activation: Float[Tensor, "batch *axes"], hook: Point
    ) -> Float[Tensor, "batch *axes"]:
        self.check_rows(len(activation))
        # A copy where part of it is kept, since `fn` may work in place.
        given = activation.clone() if self.index else activation
        edited = self.fn(given, hook, *(_batched(arg, activation) for arg in self.args))
        return edited.where(self._mask(activation, hook), activation) if self.index else edited

    def at(self, **index: Index) -> Self:
        """The same edit, confined to some heads, tokens, neurons or any other named axis."""
        return dataclasses.replace(self, index={**self.index, **index})

    def for_rows(self, rows: slice) -> Self:
        """The edit for a slice of the batch."""

        def sliced(value: Any) -> Any:
            return Each(value.values[rows]) if isinstance(value, Each) else value

        index = {axis: sliced(value) for axis, value in self.index.items()}
        return dataclasses.replace(self, args=tuple(map(sliced, self.args)), index=index)

    def check_rows(self, n_rows: int) -> None:
        for value in (*self.args, *self.index.values()):
            if isinstance(value, Each) and len(value.values) != n_rows:
                raise ValueError(
                    f"An edit at {self.hook_name} has {len(value.values)} values in Each(...) "
                    f"for {n_rows} positions. Give one for each."
                )

    def __repr__(self) -> str:
        where = "".join(
            f", {axis}={'Each' if isinstance(i, Each) else i}" for axis, i in self.index.items()
        )
        return f"Edit({self.hook_name!r}{where})"

    def _mask(self, activation: Tensor, point: Point) -> Bool[Tensor, "..."]:
        mask = torch.tensor(True)
        for name, index in self.index.items():
            axis = point.axis(name)
            size, n_rows = activation.shape[axis], len(activation) if isinstance(index, Each) else 1
            chosen = torch.zeros(n_rows, size, dtype=torch.bool)
            try:
                if isinstance(index, Each):
                    columns = torch.as_tensor(index.values).cpu().reshape(n_rows, -1)
                    chosen[torch.arange(n_rows)[:, None], columns] = True
                else:
                    chosen[:, index.cpu() if isinstance(index, Tensor) else index] = True
            except IndexError as error:
                raise IndexError(f"{point.name} has {size} along {name!r}: {error}") from None
            shape = [n_rows] + [size if i == axis else 1 for i in range(1, activation.ndim)]
            mask = mask & chosen.view(shape)
        return mask.to(activation.device)


Edits = Edit | Sequence[Edit]


def as_list(edits: Edits) -> list[Edit]:
    given = list(edits) if isinstance(edits, Iterable) else [edits]
    for edit in given:
        if not isinstance(edit, Edit):
            raise TypeError(
                f"{edit!r} is not an Edit. Make one with direction.add(amount), "
                "edits.add(hook, vector) or Edit(hook, fn)."
            )
    return given


def _batched(arg: Any, like: Tensor) -> Tensor:
    values = arg.values if isinstance(arg, Each) else arg
    if isinstance(values, list | tuple) and isinstance(values[0], Tensor):
        values = torch.stack(list(values))
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    tensor = tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device)
    return tensor if isinstance(arg, Each) else tensor[None]


def spread(per_row: Tensor, like: Tensor) -> Tensor:
    """One number per row, shaped to broadcast against `like`."""
    if per_row.ndim != 1:
        raise ValueError("Give one number, or Each(numbers) for one in each position.")
    return per_row.view(-1, *[1] * (like.ndim - 1))


def replace(hook_name: HookName, value: Amount, **index: Index) -> Edit:
    """Put a number, one row's activation, or `Each(activations)` in the activation's place."""

    def fn(x: Tensor, point: Point, value: Tensor) -> Tensor:
        if value.ndim > 1 and value.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"{point.name} has shape {tuple(x.shape[1:])} in each position, not "
                f"{tuple(value.shape[1:])}. For a whole batch, pass Each(activations)."
            )
        return (spread(value, x) if value.ndim == 1 else value).to(x).expand_as(x).clone()

    return Edit(hook_name, fn, (value,), index)


def zero(hook_name: HookName, **index: Index) -> Edit:
    return replace(hook_name, 0.0, **index)


def scale(hook_name: HookName, factor: Amount, **index: Index) -> Edit:
    return Edit(hook_name, lambda x, _, factor: x * spread(factor, x), (factor,), index)


def add(
    hook_name: HookName, vector: Tensor | np.ndarray | Each, amount: Amount = 1.0, **index: Index
) -> Edit:
    """Add `amount` times a vector: the same at every token or square, or one for each of them."""

    def fn(x: Tensor, point: Point, vector: Tensor, amount: Tensor) -> Tensor:
        return x + point.from_vectors(_checked(vector, point) * spread(amount, vector))

    return Edit(hook_name, fn, (vector, amount), index)


def project(
    hook_name: HookName,
    vector: Tensor | np.ndarray | Each,
    onto: Tensor | Each | None = None,
    **index: Index,
) -> Edit:
    """Remove the component along a vector, or make it that of another activation, `onto`."""

    def fn(x: Tensor, point: Point, vector: Tensor, *onto: Tensor) -> Tensor:
        # A vector that spans all places is one direction; any other is removed at each place.
        whole = tuple(range(1 if vector.ndim > 2 else len(point.places) + 1, len(point.places) + 2))
        length = _checked(vector, point).flatten(1).norm(dim=1)
        if not length.all():
            raise ValueError("A vector of length 0 has no direction to remove.")
        unit = point.to_vectors(point.from_vectors(vector / spread(length, vector)), pooled=False)
        gap = point.to_vectors(onto[0] - x if onto else -x, pooled=False)
        return x + point.from_vectors((gap * unit).sum(whole, keepdim=True) * unit)

    return Edit(hook_name, fn, (vector,) if onto is None else (vector, onto), index)


def _checked(vector: Tensor, point: Point) -> Float[Tensor, "batch *place width"]:
    if vector.shape[1:] not in {(point.width,), (*point.places.values(), point.width)}:
        raise ValueError(
            f"{point.name} takes vectors of length {point.width}, not of shape "
            f"{tuple(vector.shape[1:])}. For one in each position, pass Each(vectors)."
        )
    return vector
