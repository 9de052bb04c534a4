"""From "every head" or "each square of each CNN block" to a grid of hook points and indices.

The `hook` of an analysis is one of:

- a kind such as `"z"`, `"resid_pre"`, `"pattern"`, `"q_skill"` or `"post"`: that point in every
  block, along an axis `layer`;
- `"cnn"` (each block's output), `"cnn.hidden"` or `"cnn.resid_pre"`: along an axis `block`;
- one hook point, such as `"cnn.hook_out"`, `"pooled"` or `("z", 0)`;
- a list of hook points: along an axis `hook`;
- an SAE or a transcoder: its features.

`over` names further axes of those points (`token`, `head`, `neuron`, `feature`, `channel`, `query`,
`square`, ...), or maps their names to the labels wanted. Squares are those of the real board. Among
labels, `...` stands for all of them, and the feature `"error"` for an SAE's error term.

`groups` edits several cells at once instead of each alone. It maps a name to some cells of the
grid: rows of a result's `.top()`, or labels such as `[(0, 3), (1, 2)]` for layer and head.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.board.positions import Positions
from maialens.hooks import names
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch
from maialens.hooks.edits import Each, Index
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.saes import SAE

Where: TypeAlias = HookName | list[HookName] | SAE | None
"""A kind of hook point, one hook point, a list of them, or an SAE."""
Over = str | Sequence[str] | Mapping[str, object] | None
"""The names of some axes, or a mapping from their names to the labels wanted."""
Groups: TypeAlias = Mapping[Any, pd.DataFrame | pd.Series | Iterable[object]] | None
"""Named sets of cells, each of which is edited all at once."""
Target = tuple[Point, dict[str, Index]]
"""A hook point, and the part of its activation that a cell stands for."""

ERROR = "error"


class Grid:
    """The cells that an analysis goes over."""

    def __init__(
        self, call: Call, batch: Batch, hook: Where, over: Over, groups: Groups = None
    ) -> None:
        self.call, self._error = call, None
        """With the SAE attached, if the hook is one."""
        self._hook_axis: str | None = None
        if isinstance(hook, nn.Module):
            self.call, splice = call.with_features_of(hook)
            self._points, self._error = {None: splice.features}, splice.error
        else:
            self._hook_axis, self._points = _points_of(call, hook)
        self._known = _common_axes(list(self._points.values()), batch.n_tokens)
        wanted = _wanted_axes(over, next(iter(self._points.values())), self._known)
        if self._hook_axis:
            self._known[self._hook_axis] = list(self._points)
            wanted = {self._hook_axis: None} | wanted
        self.axes = {axis: self._labels(axis, labels) for axis, labels in wanted.items()}
        """The labels along each axis of the result."""
        self._groups = None
        if groups is not None:
            self._groups = [self._group(cells) for cells in groups.values()]
            self.axes = {"group": list(groups)}

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def cells(self) -> Iterator[list[Target]]:
        """What each cell edits, in the order of the result's numbers."""
        if self._groups is not None:
            return iter(self._groups)
        labels = product(*self.axes.values())
        return ([self._target(dict(zip(self.axes, cell, strict=True)))] for cell in labels)

    @property
    def points(self) -> list[Point]:
        """All the hook points that the cells are at."""
        if self._groups is not None:
            return list(dict.fromkeys(point for group in self._groups for point, _ in group))
        points = [self._points[key] for key in self.axes.get(self._hook_axis or "", [None])]
        if self._error is not None and ERROR in self.axes.get("feature", ()):
            points.append(self._error)
        return list(dict.fromkeys(points))

    def reduce(
        self, tensors: Mapping[Point, Tensor], batch: Batch, how: Callable[..., Tensor] = torch.sum
    ) -> Float[Tensor, "position *grid"]:
        """Tensors that are shaped like the activations, summed within each cell. A cell of
        padding is undefined."""
        kept = [axis for axis in self.axes if axis != self._hook_axis]

        def by_cell(point: Point) -> Tensor:
            tensor, axes = batch.on_real_board(tensors[point].cpu(), point), list(point.axes)
            if point is self._error:
                tensor, axes = tensor[..., None], [*axes, "feature"]
            tensor = tensor.movedim([1 + axes.index(a) for a in kept], [*range(1, 1 + len(kept))])
            return how(tensor.reshape(*tensor.shape[: 1 + len(kept)], -1), dim=-1)

        grids = []
        for key in self.axes.get(self._hook_axis or "", [None]):
            grid = by_cell(self._points[key])
            if self._error is not None and self._error in tensors:
                grid = torch.cat([grid, by_cell(self._error)], dim=1 + kept.index("feature"))
            for dim, axis in enumerate(kept, start=1):
                place_of = {label: i for i, label in enumerate([*self._known[axis], ERROR])}
                places = [place_of[label] for label in self.axes[axis]]
                grid = grid.index_select(dim, torch.tensor(places))
                if batch.present is not None and self._points[key].axes[axis].follows_input:
                    shape = [len(grid), *(-1 if a == axis else 1 for a in kept)]
                    grid = grid.where(batch.present.cpu()[:, places].view(shape), torch.nan)
            grids.append(grid)
        return torch.stack(grids, dim=1) if self._hook_axis else grids[0]

    def _target(self, cell: dict[str, Any]) -> Target:
        point = self._points[cell.pop(self._hook_axis) if self._hook_axis else None]
        if self._error is not None and cell.get("feature") == ERROR:
            return self._error, {axis: i for axis, i in cell.items() if axis != "feature"}
        return point, cell

    def _group(self, group: Any) -> list[Target]:
        axes = list(self.axes)
        group = _labels_in(group, axes) if isinstance(group, pd.DataFrame | pd.Series) else group
        rows = [label if isinstance(label, tuple | list) else (label,) for label in group]
        named = [name for name in getattr(group, "names", ()) if name] or axes
        if named != axes or any(len(row) != len(axes) for row in rows):
            raise ValueError(f"A group's cells must be labelled by {', '.join(axes)}.")
        cells = (cell for row in rows for cell in product(*map(self._labels, axes, row)))
        return [self._target(dict(zip(axes, cell, strict=True))) for cell in cells]

    def _labels(self, axis: str, wanted: Any) -> list[Any]:
        if axis not in self._known:
            raise ValueError(
                f"These hook points have no axis {axis!r}. They have: {', '.join(self._known)}."
            )
        known = self._known[axis]
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else ... if wanted is None else wanted
        given = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
        labels = [one for label in given for one in (known if label is ... else [_plain(label)])]
        allowed = {*known, *[ERROR] * (self._error is not None and axis == "feature")}
        for label in labels:
            # True and 1.0 both equal 1.
            if label not in allowed or isinstance(label, bool | float):
                raise ValueError(
                    f"There is no {axis} {label!r}. They run from {known[0]} to {known[-1]}."
                )
        if not labels:
            raise ValueError(f"The axis {axis!r} is empty: there is nothing to run.")
        return labels


def on_square(positions: Positions, square: str | Sequence[str]) -> dict[str, Index]:
    """Make the index that confines an edit to one square of the real board in each position.

    For the same square everywhere, an edit also takes `square="e4"` directly.

    Args:
        positions: The positions that the edit is for.
        square: One square's name for all of them, or one for each.

    Returns:
        Keyword arguments for an edit, or for `Edit.at`.

    >>> from maialens import edits
    >>> edits.zero("cnn.hook_stem", **on_square(positions[:2], ["e4", "d5"]))
    Edit('cnn.hook_stem', square=Each)
    """
    return {"square": Each(positions.one_each(square, "squares"))}


def _points_of(call: Call, hook: Any) -> tuple[str | None, dict[Any, Point]]:
    if isinstance(hook, list):
        return "hook", {point.name: point for point in call.select(hook)}
    for kind in ["z", "cnn"] if hook is None else [hook] * isinstance(hook, str):
        axis, found = names.in_each_block(kind, call.points)
        if found:
            return axis, dict(enumerate(map(call.point, found)))
    return None, {None: call.point(hook)}


def _labels_in(rows: pd.DataFrame | pd.Series, axes: list[str]) -> pd.Index:
    """The cells that a table names: in its columns, or in an index that has names."""
    table = pd.DataFrame(rows)
    if {*axes} <= {*table.columns}:
        return pd.MultiIndex.from_frame(table[axes])
    if any(rows.index.names):
        return rows.index
    if isinstance(rows, pd.Series) and rows.name is None:
        return pd.Index(rows)
    raise ValueError(f"A group's table must have {', '.join(axes)} as its columns or its index.")


def _common_axes(points: list[Point], n_tokens: int) -> dict[str, list[Any]]:
    first, *others = ({n: axis.labels(n_tokens) for n, axis in p.axes.items()} for p in points)
    return {n: labels for n, labels in first.items() if all(o.get(n) == labels for o in others)}


def _wanted_axes(over: Over, point: Point, known: Mapping[str, object]) -> dict[str, object]:
    if over is None:
        by_role = (n for role in ("unit", "place") for n in known if point.axes[n].role == role)
        over = list(by_role)[:1]
    if isinstance(over, Mapping):
        return dict(over)
    return dict.fromkeys([over] if isinstance(over, str) else over)


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic | Tensor) else label
