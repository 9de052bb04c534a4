"""From "every head" or "each square of each CNN block" to a grid of hook points and indices.

The `hook` of an analysis is one of:

- a kind such as `"z"`, `"resid_pre"`, `"pattern"`, `"q_skill"` or `"post"`: that point in every
  block, along an axis `layer`;
- `"cnn"` (each block's output), `"cnn.hidden"` or `"cnn.resid_pre"`: along an axis `block`;
- one hook point, such as `"cnn.hook_out"`, `"pooled"` or `("z", 0)`;
- an SAE or a transcoder: its features;
- a list of hook points or of SAEs: along an axis `hook`;
- a `Direction`: the component along it, or in its subspace if it has several dimensions.

`over` names further axes of those points (`token`, `head`, `neuron`, `feature`, `channel`, `query`,
`square`, ...), or maps their names to the labels wanted. Squares are those of the real board,
unless they are `MoverSquare`s. Among labels, `...` stands for all of them, and the feature
`"error"` for an SAE's error term. Labels may also be *roles*, which are other squares or units in
each position: `{"square": {"king": squares}}`.

`groups` edits several cells at once instead of each alone. It maps a name to some cells of the
grid: rows of a result's `.top()`, or labels such as `[(0, 3), (1, 2)]` for layer and head. A group
that spans several kinds of hook point is a dict from each kind to its cells:
`{"z": [(0, 3)], "mlp_out": [1]}` is one head and the whole of one MLP.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.analysis.roles import Role
from maialens.analysis.sweeps import Scores, only_where, score_cells
from maialens.hooks import edits, names
from maialens.hooks.axes import Axis
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Each, Edit, Index
from maialens.hooks.indexing import flags_along, flags_in, is_present, reaches
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs
from maialens.hooks.saes import SAE, feature_names, writes_at
from maialens.hooks.tables import Table, cells_in, labels_in, names_in
from maialens.hooks.units import one_unit
from maialens.measure.metrics import Score
from maialens.plumbing.sides import MoverSquare

Where: TypeAlias = HookName | list[HookName] | list[SAE] | SAE | Direction | None
"""A kind of hook point, one hook point, an SAE, a list of points or of SAEs, or a direction."""
Over = str | Sequence[str] | Mapping[str, object] | None
"""The names of some axes, or a mapping from their names to the labels wanted."""
Groups: TypeAlias = Mapping[Any, Table | Iterable[object]] | None
"""Named sets of cells, each of which is edited all at once."""

ERROR = "error"


class Target(NamedTuple):
    """A part of one hook point's activation."""

    point: Point
    labels: dict[str, Any]
    """For each axis that is confined, a label or a `Role`."""

    def part(self, rows: slice) -> dict[str, Index]:
        """The part in a chunk of the positions, as an edit takes it."""
        return {a: x.each[rows] if isinstance(x, Role) else x for a, x in self.labels.items()}


class Grid:
    """The cells that an analysis goes over."""

    def __init__(
        self, call: Call, batch: Batch, hook: Where, over: Over, groups: Groups = None
    ) -> None:
        self.call = call
        """With the SAEs attached, if the hook has any."""
        self._has_both_colours = batch.has_both_colours
        self.direction = hook if isinstance(hook, Direction) else None
        """If there is one, only the component along it is edited."""
        if self.direction:
            call.check_fingerprint(
                self.direction.fingerprint, "This direction", self.direction.hook_name
            )
            hook, over = call.point(self.direction.hook_name).name, over or ()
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
        self.roles = {
            axis: {
                name: Role(name, given, first.axes[axis], batch) for name, given in roles.items()
            }
            for axis, roles in wanted.items()
            if isinstance(roles, Mapping) and roles and axis in self._known
        }
        """For the axes whose labels are roles, what each stands for."""
        if self._hook_axis:
            self._known[self._hook_axis] = list(self._points)
            wanted = {self._hook_axis: None} | wanted
        self.axes = {axis: self._labels(axis, labels) for axis, labels in wanted.items()}
        """The labels along each axis of the result."""
        self._groups = None
        if groups is not None:
            self._groups = [self._mixed_group(cells, batch) for cells in groups.values()]
            self.axes = {"group": list(groups)}

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[list[Target]]:
        """What each cell edits, in the order of the result's numbers."""
        if self._groups is not None:
            return iter(self._groups)
        cells = product(*self.axes.values())
        return ([self._target(dict(zip(self.axes, cell, strict=True)))] for cell in cells)

    @property
    def points(self) -> list[Point]:
        """All the hook points that the cells are at."""
        if self._groups is not None:
            return list(dict.fromkeys(point for group in self._groups for point, _ in group))
        points = [self._points[key] for key in self.axes.get(self._hook_axis or "", [None])]
        if ERROR in self.axes.get("feature", ()) and "feature" not in self.roles:
            points += [self._errors[point] for point in points if point in self._errors]
        return list(dict.fromkeys(points))

    def score(
        self, runs: Runs, stand_in: Callable[[Target], Tensor | Each | None], score: Score
    ) -> Scores:
        """A chunk's score with each cell replaced by its stand-in, of which `None` is zero. It is
        undefined where a cell is only padding, or a role that the position lacks."""

        def edit(target: Target) -> Edit:
            value, index = stand_in(target), target.part(runs.rows)
            if self.direction:
                return self.direction.remove(value, **index)
            return edits.replace(target.point.name, 0.0 if value is None else value, **index)

        def reach(target: Target) -> Tensor:
            index = target.part(runs.rows).items()
            along = [reaches(target.point.axes[axis], own, runs.batch) for axis, own in index]
            return torch.stack([everywhere, *along]).all(0)

        found = score_cells(runs, ([*map(edit, cell)] for cell in self), len(self), score)
        if not (self.roles or runs.batch.is_padded):
            return found
        everywhere = torch.ones(len(runs.batch), dtype=torch.bool)
        reached = (torch.stack([*map(reach, cell)] or [everywhere]).any(0) for cell in self)
        return only_where(found, reached)

    def reduce(
        self, tensors: Mapping[Point, Tensor], runs: Runs, mean: bool = False
    ) -> Float[Tensor, "position *grid"]:
        """Tensors that are shaped like the activations, summed or averaged within each cell. It is
        undefined where a cell is only padding, or a role that the position lacks."""
        if self._groups is not None:
            return torch.stack([_sum_over(group, tensors, runs) for group in self._groups], dim=1)
        kept = [axis for axis in self.axes if axis != self._hook_axis]

        def by_entry(point: Point) -> Tensor:
            tensor, axes = Reading(point).by_axis(tensors[point].cpu(), runs.batch), [*point.axes]
            if point in self._errors.values():
                tensor, axes = tensor[..., None], [*axes, "feature"]
            tensor = tensor.movedim([1 + axes.index(a) for a in kept], [*range(1, 1 + len(kept))])
            others = tensor.reshape(*tensor.shape[: 1 + len(kept)], -1)
            return others.mean(-1) if mean else others.sum(-1)

        grids = []
        for key in self.axes.get(self._hook_axis or "", [None]):
            grid = by_entry(point := self._points[key])
            if self._errors.get(point) in tensors:
                grid = torch.cat([grid, by_entry(self._errors[point])], 1 + kept.index("feature"))
            for dim, name in enumerate(kept, start=1):
                by_label = self._by_label(grid.movedim(dim, -1), name, point.axes[name], runs, mean)
                grid = by_label.movedim(-1, dim)
            grids.append(grid)
        return torch.stack(grids, dim=1) if self._hook_axis else grids[0]

    def _by_label(self, grid: Tensor, name: str, axis: Axis, runs: Runs, mean: bool) -> Tensor:
        """From the entries of the last axis to its labels."""
        batch, labels = runs.batch, self.axes[name]

        def by_position(flags: Tensor) -> Tensor:
            return flags.view(len(flags), *[1] * (grid.ndim - 2), -1)

        if name not in self.roles and not any(isinstance(x, MoverSquare) for x in labels):
            entry_of = {label: i for i, label in enumerate([*self._known[name], ERROR])}
            grid = grid.where(by_position(is_present(axis, batch)), torch.nan)
            return grid[..., [entry_of[label] for label in labels]]

        def within(label: Any) -> Tensor:
            index = self.roles[name][label].each[runs.rows] if name in self.roles else label
            flags = by_position(flags_along(axis, index, batch) & is_present(axis, batch))
            total = grid.where(flags, 0).sum(-1)
            return (total / flags.sum(-1) if mean else total).where(flags.any(-1), torch.nan)

        return torch.stack(list(map(within, labels)), dim=-1)

    def _points_of(self, hook: Any) -> tuple[str | None, dict[Any, Point]]:
        if isinstance(hook, nn.Module):
            return None, {None: self._features_of(hook)}
        if isinstance(hook, list) and any(isinstance(one, nn.Module) for one in hook):
            return "hook", {writes_at(sae): self._features_of(sae) for sae in hook}
        if isinstance(hook, list):
            return "hook", {point.name: point for point in self.call.select(hook)}
        hook = self.call.model.usual_hook if hook is None else hook
        if isinstance(hook, str):
            axis, found = names.in_each_block(hook, self.call.points)
            if found:
                return axis, dict(enumerate(map(self.call.point, found)))
        return None, {None: self.call.point(hook)}

    def _features_of(self, sae: SAE) -> Point:
        self.call, splice = self.call.with_features_of(sae)
        self._errors[splice.features] = splice.error
        return splice.features

    def _target(self, cell: dict[str, Any]) -> Target:
        point = self._points[cell.pop(self._hook_axis) if self._hook_axis else None]
        cell |= {axis: roles[cell[axis]] for axis, roles in self.roles.items()}
        if point in self._errors and cell.get("feature") == ERROR:
            return Target(self._errors[point], {a: x for a, x in cell.items() if a != "feature"})
        return Target(point, cell)

    def _mixed_group(self, group: Any, batch: Batch) -> list[Target]:
        if not isinstance(group, Mapping):
            return self._group(group)
        targets = []
        for hook, cells in group.items():
            if self.direction or isinstance(hook, Direction):
                raise ValueError("A direction cannot be part of a mixed group. Use sweep.")
            grid = Grid(self.call, batch, hook, None)
            self.call = grid.call
            if isinstance(cells, Table):
                named = (axis for axis in grid._known if axis in names_in(cells))
                over = [axis for axis in named if axis != grid._hook_axis]
                targets += Grid(self.call, batch, hook, over)._group(cells)
            else:
                # Where a label stops short, it stands for all that it leaves open.
                rows = (label if isinstance(label, tuple | list) else (label,) for label in cells)
                targets += grid._group(
                    [(*row, *[None] * (len(grid.axes) - len(row))) for row in rows]
                )
        return targets

    def _group(self, group: Any) -> list[Target]:
        axes = list(self.axes)
        group = cells_in(group, axes, self._has_both_colours) if isinstance(group, Table) else group
        rows = [label if isinstance(label, tuple | list) else (label,) for label in group]
        if any(len(row) != len(axes) for row in rows):
            raise ValueError(f"A group's cells must be labelled by {', '.join(axes)}.")
        cells = (cell for row in rows for cell in product(*map(self._labels, axes, row)))
        return [self._target(dict(zip(axes, cell, strict=True))) for cell in cells]

    def _labels(self, axis: str, wanted: Any) -> list[Any]:
        if axis not in self._known:
            raise ValueError(
                f"These hook points have no axis {axis!r}. They have: {', '.join(self._known)}."
            )
        known = list(self.roles[axis]) if axis in self.roles else self._known[axis]
        wanted = labels_in(wanted, self._has_both_colours) if isinstance(wanted, Table) else wanted
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else ... if wanted is None else wanted
        given = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
        labels = [one for label in given for one in (known if label is ... else [_plain(label)])]
        has_error = bool(self._errors) and axis == "feature" and axis not in self.roles
        allowed = {*known, *[ERROR] * has_error}
        for label in labels:
            # True and 1.0 both equal 1.
            if label not in allowed or (isinstance(label, bool | float) and axis not in self.roles):
                raise ValueError(
                    f"There is no {axis} {label!r}. They run from {known[0]} to {known[-1]}."
                )
        if not labels:
            raise ValueError(f"The axis {axis!r} is empty: there is nothing to run.")
        return labels


def _sum_over(group: list[Target], tensors: Mapping[Point, Tensor], runs: Runs) -> Tensor:
    """Each position's sum over a group's cells, in which an overlap counts once."""
    chosen: dict[Point, Tensor] = {}
    for target in group:
        point, shape = target.point, tensors[target.point].shape
        along = (
            flags_in(point, *index, shape, runs.batch) for index in target.part(runs.rows).items()
        )
        flags = reduce(torch.logical_and, along, torch.tensor(True))
        chosen[point] = flags | chosen.get(point, False)
    sums = (
        tensors[point].cpu().where(flags, 0).flatten(1).sum(1) for point, flags in chosen.items()
    )
    return sum(sums, torch.zeros(len(runs.batch)))


def _by_index(sae: SAE, features: Any) -> Any:
    """Labels of features, with indices in place of any names."""
    if isinstance(features, Mapping):
        return {role: _by_index(sae, own) for role, own in features.items()}
    if isinstance(features, list | tuple):
        return [_by_index(sae, feature) for feature in features]
    is_name = isinstance(features, str) and features in feature_names(sae).values()
    return one_unit(sae, features, sae.cfg.d_sae) if is_name else features


def _common_axes(points: list[Point], n_tokens: int) -> dict[str, list[Any]]:
    first, *others = ({n: axis.labels(n_tokens) for n, axis in p.axes.items()} for p in points)
    return {n: labels for n, labels in first.items() if all(o.get(n) == labels for o in others)}


def _wanted_axes(over: Over, point: Point, known: Mapping[str, object]) -> dict[str, object]:
    if over is None:
        by_role = (n for role in ("unit", "place") for n in known if point.axes[n].role == role)
        over = list(by_role)[:1]
    if isinstance(over, Mapping):
        # Without a name of its own, a role takes its axis's.
        return {axis: {f"own {axis}": x} if isinstance(x, Each) else x for axis, x in over.items()}
    return dict.fromkeys([over] if isinstance(over, str) else over)


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic | Tensor) else label
