"""The one way to name squares, tokens and units: in edits, in grids and in metrics.

An *index* names some entries of one axis. It is a label, a collection of labels, a slice, a mask or
a summary's rows, and then holds in every position. `Each(indices)` gives each position its own, and
those may differ in length. A square is named as on the real board, unless it is a `MoverSquare`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Bool, Int
from torch import Tensor

from maialens.hooks.axes import Axis
from maialens.hooks.contract import Batch
from maialens.hooks.point import UNIT, Point
from maialens.hooks.tables import Table, flagged_in_each, labels_in
from maialens.plumbing.columns import require_row_order
from maialens.plumbing.sides import MoverSquare

Selection = int | np.integer | str | slice | Iterable[int] | Iterable[str] | np.ndarray | Tensor
"""Some entries of an axis: by index, by a mask, or for squares by name."""


@dataclass(frozen=True)
class Each:
    """Marks an argument of an edit or a metric as having one value for each position.

    >>> from maialens import edits, steer
    >>> both = steer(model, positions[:2], edits.zero(("z", 0), head=Each([0, 1])))
    >>> second = steer(model, positions[1], edits.zero(("z", 0), head=1))
    >>> torch.allclose(both.probs[1:], second.probs, atol=1e-5)
    True
    """

    values: Tensor | np.ndarray | Sequence[Selection | float | None]
    """The values, in the order of the positions. Squares or units may be one for each position, a
    list of any length for each, or a mask such as `label_concepts` gives."""

    def __post_init__(self) -> None:
        require_row_order(self.values, "Each(...)")
        values: Any = self.values
        is_flags = isinstance(values, pd.DataFrame) and values.dtypes.eq(bool).all()
        # By their labels, since a pivot sorts the squares by file.
        if is_flags and not isinstance(values.columns, pd.RangeIndex):
            object.__setattr__(self, "values", flagged_in_each(values))
        if hasattr(self.values, "iloc"):
            object.__setattr__(self, "values", self.values.to_numpy())  # type: ignore[union-attr]

    def __getitem__(self, rows: slice) -> "Each":
        return Each(self.values[rows])


Index = Selection | Each
"""The entries of an axis that an edit changes: the same in all positions, or `Each` its own."""
Flags = Bool[Tensor, "row entry"]
"""A row for each position, or a single row for all of them."""


def flags_along(axis: Axis, index: Index, batch: Batch) -> Flags:
    """What an index picks along an axis of a batch, with squares in the real board's order."""
    order = batch.square_order if axis.squares else None
    is_padded = axis.follows_input and batch.is_padded
    return flags_of(index, axis, axis.length(batch.n_tokens), order, is_padded)


def flags_of(
    index: Index,
    axis: Axis,
    length: int,
    order: Int[Tensor, "batch square"] | None = None,
    is_padded: bool = False,
) -> Flags:
    """As `flags_along`, given the batch's `square_order` and whether the axis has padding."""
    if is_padded and _counts_from_end(index):
        raise ValueError(
            "These inputs differ in length, so their last tokens are padding in some. For each "
            "one's own last token, pass token=model.to_tokens(inputs).last."
        )
    if isinstance(index, Table) and not _is_plain_mask(index):
        index = labels_in(index, order is not None and bool((order != order[0]).any()))
    if isinstance(index, slice):
        index = axis.squares[index] if axis.squares else range(length)[index]
    rows: Any = index.values if isinstance(index, Each) else [index]
    row, labels = _flattened(rows)
    if labels.dtype == bool and (np.bincount(row, minlength=len(rows)) == length).all():
        return torch.from_numpy(labels.reshape(len(rows), length))
    flags = np.zeros((2, len(rows), length), dtype=bool)
    plain, from_mover = torch.from_numpy(flags)
    if order is None:
        flags[0, row, _checked_indices(labels, length)] = True
        return plain
    sides = np.array([isinstance(name, MoverSquare) for name in labels], dtype=int)
    flags[sides, row, _square_numbers(labels, axis)] = True
    return plain | from_mover.expand_as(order).gather(1, order) if sides.any() else plain


def flags_in(
    point: Point, name: str, index: Index, shape: Sequence[int], batch: Batch | None
) -> Bool[Tensor, "..."]:
    """What an index along one axis picks, shaped to broadcast against an activation."""
    name = point.unit_axis if name == UNIT else name
    axis, dims = point.axes.get(name, Axis(0)), point.dimensions_of(name)
    if axis.squares and batch is None:
        raise ValueError("An edit that names a square must be run by the model, as a hook.")
    order = batch.square_order if axis.squares and batch is not None else None
    is_padded = axis.follows_input and batch is not None and batch.is_padded
    length = math.prod(shape[dim] for dim in dims)
    try:
        chosen = flags_of(index, axis, length, order, is_padded)
    except IndexError as error:
        raise IndexError(f"{point.name} has {length} along {name!r}: {error}") from None
    if order is not None:
        chosen = chosen.expand_as(order).gather(1, order.argsort(1))
    sizes = [size if dim in dims else 1 for dim, size in enumerate(shape)]
    return chosen.view(len(chosen), *sizes[1:])


def is_present(axis: Axis, batch: Batch) -> Flags:
    """Which entries of an axis are not padding, in each position."""
    if batch.present is None or not axis.follows_input:
        return torch.ones(1, 1, dtype=torch.bool)
    return batch.present.cpu()


def reaches(axis: Axis, index: Index, batch: Batch) -> Bool[Tensor, " batch"]:
    """For each position, whether an index picks anything there that is not padding."""
    return (flags_along(axis, index, batch) & is_present(axis, batch)).any(1).expand(len(batch))


def _flattened(rows: Any) -> tuple[Int[np.ndarray, " label"], np.ndarray]:
    """All the rows' labels in one array, and the row that each is from."""
    rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
    if isinstance(rows, np.ndarray) and rows.dtype != object:
        return np.arange(len(rows)).repeat(rows[:1].size), np.array(rows).ravel()
    each = list(map(_listed, rows))
    labels = [label for own in each for label in own]
    # As objects, names keep their type.
    kind = object if any(isinstance(label, str) for label in labels) else None
    return np.arange(len(each)).repeat(list(map(len, each))), np.array(labels, kind)


def names_of(index: Index) -> set[str]:
    """The names of the squares that an index picks in any position."""
    rows = index.values if isinstance(index, Each) else [index]
    return {label for label in _flattened(rows)[1].tolist() if isinstance(label, str)}


def _is_plain_mask(table: Table) -> bool:
    """Whether it is a column of flags that go by their order, having no labels of their own."""
    is_flags = isinstance(table, pd.Series) and table.dtype == bool
    return is_flags and isinstance(table.index, pd.RangeIndex)


def _listed(selection: Any) -> list[Any]:
    if isinstance(selection, xr.DataArray):
        return labels_in(selection, has_both_colours=False)
    if isinstance(selection, Tensor | np.ndarray):
        return selection.ravel().tolist()
    if isinstance(selection, Iterable) and not isinstance(selection, str):
        return [label for part in selection for label in _listed(part)]
    return [] if selection is None else [selection]


def _checked_indices(labels: np.ndarray, length: int) -> Int[np.ndarray, " label"]:
    if labels.size and labels.dtype.kind not in "iu":
        raise ValueError(
            f"{labels.tolist()[0]!r} is not an index. Give whole numbers, or a mask of {length} "
            "flags. Wrap a mask for each position in Each(...)."
        )
    return labels.astype(int)


def _square_numbers(names: np.ndarray, axis: Axis) -> list[int]:
    numbers = {name: number for number, name in enumerate(axis.squares)}
    try:
        return [numbers[name] for name in names.tolist()]
    except KeyError as error:
        (name,) = error.args
        concept = repr(name) if isinstance(name, str) and len(name) > 2 else "concept"
        raise ValueError(
            f"{error} is not the name of a square. Name squares as on the real board, from "
            f"{axis.squares[0]!r} to {axis.squares[-1]!r}, or give a mask of {len(numbers)} flags. "
            "Wrap a mask for each position in Each(...), so that a concept's squares are "
            f"Each(label_concepts(positions, {concept}))."
        ) from None


def _counts_from_end(index: Index) -> bool:
    index = [index.start or 0, index.stop or 0] if isinstance(index, slice) else index
    labels = _flattened(index.values if isinstance(index, Each) else [index])[1]
    return labels.dtype.kind == "i" and bool((labels < 0).any())
