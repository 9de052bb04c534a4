"""From "every head" or "each square of each CNN block" to a grid of hook points and indices.

The `hook` of an analysis is one of:

- a kind such as `"z"`, `"resid_pre"`, `"pattern"`, `"q_skill"` or `"post"`: that point in every
  block, along an axis `layer`;
- `"cnn"` (each block's output), `"cnn.hidden"` or `"cnn.resid_pre"`: along an axis `block`;
- one hook point, such as `"cnn.hook_out"`, `"pooled"` or `("z", 0)`;
- an SAE or a transcoder: its features;
- a list of hook points or of SAEs: along an axis `hook`.

`over` names further axes of those points (`token`, `head`, `neuron`, `feature`, `channel`, `query`,
`square`, ...), or maps their names to the labels wanted. Squares are those of the real board. Among
labels, `...` stands for all of them, and the feature `"error"` for an SAE's error term. Labels may
also be *roles*, which are another square or unit in each position: `{"square": {"king": squares}}`.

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
from maialens.hooks.runs import Runs
from maialens.hooks.saes import SAE, feature_names, writes_at
from maialens.hooks.units import one_unit

Where: TypeAlias = HookName | list[HookName] | list[SAE] | SAE | None
"""A kind of hook point, one hook point, an SAE, or a list of hook points or of SAEs."""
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
        self.call = call
        """With the SAEs attached, if the hook has any."""
        self._errors: dict[Point, Point] = {}
        """For the features of each of those SAEs, its error term."""
        self._hook_axis, self._points = self._points_of(hook)
        first = next(iter(self._points.values()))
        self._known = _common_axes(list(self._points.values()), batch.n_tokens)
        if self._errors and "feature" not in self._known and over is None:
            raise ValueError("These SAEs differ in width, so no one axis holds their features.")
        wanted = _wanted_axes(over, first, self._known)
        if "feature" in wanted and isinstance(hook, nn.Module):
            wanted["feature"] = _by_index(hook, wanted["feature"])
        if self._hook_axis:
            self._known[self._hook_axis] = list(self._points)
            wanted = {self._hook_axis: None} | wanted
        self._roles: dict[str, dict[Any, np.ndarray]] = {}
        self._roles = {
            axis: {role: self._in_each(axis, given, len(batch)) for role, given in roles.items()}
            for axis, roles in wanted.items()
            if isinstance(roles, Mapping) and roles and axis != self._hook_axis
        }
        self.axes = {
            axis: list(self._roles.get(axis) or self._labels(axis, labels))
            for axis, labels in wanted.items()
        }
        """The labels along each axis of the result."""
        self._groups = None
        if groups is not None:
            self._groups = [self._group(cells) for cells in groups.values()]
            self.axes = {"group": list(groups)}

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def cells(self, rows: slice) -> Iterator[list[Target]]:
        """What each cell edits in a chunk of positions, in the order of the result's numbers."""
        each = (
            [self._target(dict(zip(self.axes, c, strict=True)))]
            for c in product(*self.axes.values())
        )

        def index_of(axis: str, label: Any) -> Index:
            return Each(self._roles[axis][label][rows]) if axis in self._roles else label

        for cell in each if self._groups is None else self._groups:
            yield [(point, {a: index_of(a, x) for a, x in at.items()}) for point, at in cell]

    @property
    def points(self) -> list[Point]:
        """All the hook points that the cells are at."""
        if self._groups is not None:
            return list(dict.fromkeys(point for group in self._groups for point, _ in group))
        points = [self._points[key] for key in self.axes.get(self._hook_axis or "", [None])]
        if ERROR in self.axes.get("feature", ()):
            points += [self._errors[point] for point in points if point in self._errors]
        return list(dict.fromkeys(points))

    def reduce(
        self, tensors: Mapping[Point, Tensor], runs: Runs, how: Callable[..., Tensor] = torch.sum
    ) -> Float[Tensor, "position *grid"]:
        """Tensors that are shaped like the activations, summed within each cell. A cell of
        padding is undefined."""
        batch, kept = runs.batch, [axis for axis in self.axes if axis != self._hook_axis]

        def by_cell(point: Point) -> Tensor:
            tensor, axes = batch.on_real_board(tensors[point].cpu(), point), list(point.axes)
            if point in self._errors.values():
                tensor, axes = tensor[..., None], [*axes, "feature"]
            tensor = tensor.movedim([1 + axes.index(a) for a in kept], [*range(1, 1 + len(kept))])
            return how(tensor.reshape(*tensor.shape[: 1 + len(kept)], -1), dim=-1)

        grids = []
        for key in self.axes.get(self._hook_axis or "", [None]):
            grid = by_cell(point := self._points[key])
            if self._errors.get(point) in tensors:
                grid = torch.cat([grid, by_cell(self._errors[point])], 1 + kept.index("feature"))
            for dim, axis in enumerate(kept, start=1):
                if batch.present is not None and point.axes[axis].follows_input:
                    shape = [len(grid), *(-1 if a == axis else 1 for a in kept)]
                    grid = grid.where(batch.present.cpu().view(shape), torch.nan)
                grid = self._taken(grid.movedim(dim, 1), axis, runs.rows, how).movedim(1, dim)
            grids.append(grid)
        return torch.stack(grids, dim=1) if self._hook_axis else grids[0]

    def _taken(self, grid: Tensor, axis: str, rows: slice, how: Callable[..., Tensor]) -> Tensor:
        """The wanted labels of an axis that comes first after the positions."""
        place_of = {label: i for i, label in enumerate([*self._known[axis], ERROR])}
        if axis not in self._roles:
            return grid[:, [place_of[label] for label in self.axes[axis]]]
        places = (np.vectorize(place_of.get)(given[rows]) for given in self._roles[axis].values())
        own = torch.arange(len(grid))[:, None]
        return torch.stack([how(grid[own, torch.from_numpy(at)], dim=1) for at in places], dim=1)

    def _points_of(self, hook: Any) -> tuple[str | None, dict[Any, Point]]:
        if isinstance(hook, nn.Module):
            return None, {None: self._features_of(hook)}
        if isinstance(hook, list) and any(isinstance(one, nn.Module) for one in hook):
            return "hook", {writes_at(sae): self._features_of(sae) for sae in hook}
        if isinstance(hook, list):
            return "hook", {point.name: point for point in self.call.select(hook)}
        for kind in ["z", "cnn"] if hook is None else [hook] * isinstance(hook, str):
            axis, found = names.in_each_block(kind, self.call.points)
            if found:
                return axis, dict(enumerate(map(self.call.point, found)))
        return None, {None: self.call.point(hook)}

    def _features_of(self, sae: SAE) -> Point:
        self.call, splice = self.call.with_features_of(sae)
        self._errors[splice.features] = splice.error
        return splice.features

    def _in_each(self, axis: str, given: Any, n_rows: int) -> np.ndarray:
        """A role's labels, as [position, label]."""
        is_one = isinstance(given, str) or not isinstance(given, Iterable)
        each = [given] * n_rows if is_one else list(given)
        if len(each) != n_rows:
            raise ValueError(
                f"A role has {len(each)} {axis}s for {n_rows} positions. Give one each."
            )
        if any(one is None for one in each):
            raise ValueError(f"Position {each.index(None)} has no {axis} for a role. Leave it out.")
        labels = [self._labels(axis, one) for one in each]
        if any(
            len(set(own)) != len(labels[0]) or len(own) != len(labels[0]) or ERROR in own
            for own in labels
        ):
            raise ValueError(f"A role must have equally many different {axis}s in every position.")
        return np.array(labels)

    def _target(self, cell: dict[str, Any]) -> Target:
        point = self._points[cell.pop(self._hook_axis) if self._hook_axis else None]
        if point in self._errors and cell.get("feature") == ERROR:
            return self._errors[point], {axis: i for axis, i in cell.items() if axis != "feature"}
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
        known = list(self._roles[axis]) if axis in self._roles else self._known[axis]
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else ... if wanted is None else wanted
        given = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
        labels = [one for label in given for one in (known if label is ... else [_plain(label)])]
        allowed = {*known, *[ERROR] * (bool(self._errors) and axis == "feature")}
        for label in labels:
            # True and 1.0 both equal 1.
            if label not in allowed or isinstance(label, bool | float):
                raise ValueError(
                    f"There is no {axis} {label!r}. They run from {known[0]} to {known[-1]}."
                )
        if not labels:
            raise ValueError(f"The axis {axis!r} is empty: there is nothing to run.")
        return labels


def on_square(
    positions: Positions, square: str | Sequence[str] | Sequence[Sequence[str]]
) -> dict[str, Index]:
    """Make the index that confines an edit to one square of the real board in each position.

    For the same square everywhere, an edit also takes `square="e4"` directly.

    Args:
        positions: The positions that the edit is for.
        square: One square's name for all of them, or one for each, or a list of equally many
            for each.

    Returns:
        Keyword arguments for an edit, or for `Edit.at`.

    >>> from maialens import edits
    >>> edits.zero("cnn.hook_stem", **on_square(positions[:2], ["e4", "d5"]))
    Edit('cnn.hook_stem', square=Each)
    """
    return {"square": Each(positions.one_each(square, "squares"))}


def _by_index(sae: SAE, features: Any) -> Any:
    """Labels of features, with indices in place of any names."""
    if isinstance(features, list | tuple):
        return [_by_index(sae, feature) for feature in features]
    is_name = isinstance(features, str) and features in feature_names(sae).values()
    return one_unit(sae, features, sae.cfg.d_sae) if is_name else features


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
