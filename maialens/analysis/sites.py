"""From "every head" or "each square of each CNN block" to hook points and indices.

A `hook` is one of:

- a kind such as `"z"`, `"resid_pre"`, `"pattern"`, `"q_skill"` or `"post"`: that point in every
  block, along an axis `layer`;
- `"cnn"` (each block's output), `"cnn.hidden"` or `"cnn.resid_pre"`: along an axis `block`;
- one hook point, such as `"cnn.hook_out"`, `"pooled"` or `("z", 0)`;
- a list of hook points: along an axis `hook`;
- an SAE: its features, attached with the error term.

`over` names further axes of those points (`token`, `head`, `neuron`, `feature`, `channel`, `query`,
`square`, ...), or maps names to the labels wanted. Squares are those of the real board.

`groups` edits several sites at once instead of each alone. It maps a name to some cells of the
grid: rows of a result's `.top()`, or labels such as `[(0, 3), (1, 2)]` for layer and head.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import chess
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.sweeps import Model
from maialens.board.plies import mover_square
from maialens.board.positions import Positions
from maialens.hooks.contract import Batch
from maialens.hooks.edits import Each, Edit, Edits, Index
from maialens.hooks.names import HookName, UnknownHookError
from maialens.hooks.point import Point
from maialens.hooks.splice import SAE, hook_name_of

Where = HookName | list[HookName] | SAE | None
Over = str | Sequence[str] | Mapping[str, Any] | None
Groups = Mapping[Any, Any] | None

_DEFAULT_AXES = ("head", "neuron", "feature", "square", "token")


class Sites:
    def __init__(
        self, model: Model, hook: HookName | list[HookName] | None, over: Over, n_tokens: int
    ) -> None:
        self.hook_axis, self.points = _points(model, hook)
        available = _common_axes([point.sizes_for(n_tokens) for point in self.points.values()])
        if over is None:
            over = [axis for axis in _DEFAULT_AXES if axis in available][:1]
        wanted = (
            dict(over)
            if isinstance(over, Mapping)
            else dict.fromkeys([over] if isinstance(over, str) else over)
        )
        if self.hook_axis:
            available[self.hook_axis] = list(self.points)
            wanted = {self.hook_axis: None} | wanted
        self.axes = {axis: _labels(axis, labels, available) for axis, labels in wanted.items()}
        if self.hook_axis:
            self.points = {label: self.points[label] for label in self.axes[self.hook_axis]}

    @property
    def names(self) -> list[str]:
        return [point.name for point in self.points.values()]

    def locate(self, batch: Any, cell: Mapping[str, Any]) -> tuple[str, dict[str, Index]]:
        """The hook name and the index of one cell of the grid."""
        index = dict(cell)
        point = self.points[index.pop(self.hook_axis) if self.hook_axis else None]
        if "square" in index:
            index |= on_square(batch.positions, index.pop("square"))
        return point.name, index

    def plan(
        self, edit: Callable[..., Edit], groups: Groups
    ) -> tuple[Callable[..., Edits], Mapping[str, list[Any]]]:
        """A sweep's edit and grid: for each site alone, or for each group of them."""
        if groups is None:
            return edit, self.axes
        cells = {name: self._cells(group) for name, group in groups.items()}
        return lambda group: [edit(**cell) for cell in cells[group]], {"group": list(cells)}

    def _cells(self, group: Any) -> list[dict[str, Any]]:
        labels = group.index if isinstance(group, pd.DataFrame | pd.Series) else group
        rows = [label if isinstance(label, tuple | list) else (label,) for label in labels]
        named = [name for name in getattr(labels, "names", ()) if name] or list(self.axes)
        if named != list(self.axes) or any(len(row) != len(named) for row in rows):
            raise ValueError(f"A group's cells must be labelled by {', '.join(self.axes)}.")
        return [
            {
                axis: _labels(axis, label, self.axes)[0]
                for axis, label in zip(named, row, strict=True)
            }
            for row in rows
        ]

    def reduce(
        self, tensors: Mapping[str, Tensor], batch: Any, how: Callable[..., Tensor] = torch.sum
    ) -> Float[Tensor, "position *grid"]:
        """Tensors shaped like the activations, summed within each cell of the grid."""
        kept = {axis: labels for axis, labels in self.axes.items() if axis != self.hook_axis}
        grids = []
        for point in self.points.values():
            tensor, axes = tensors[point.name].cpu(), list(point.sizes)
            if "square" in kept:
                tensor, axes = on_real_board(tensor.flatten(-2), batch), [*axes[:-2], "square"]
            tensor = tensor.movedim(
                [1 + axes.index(axis) for axis in kept], list(range(1, 1 + len(kept)))
            )
            tensor = how(tensor.reshape(*tensor.shape[: 1 + len(kept)], -1), dim=-1)
            for dim, (axis, labels) in enumerate(kept.items(), start=1):
                places = list(map(chess.parse_square, labels)) if axis == "square" else labels
                tensor = tensor.index_select(dim, torch.tensor(places))
            grids.append(tensor)
        return torch.stack(grids, dim=1) if self.hook_axis else grids[0]


@contextmanager
def sites_in(model: Model, hook: Where, over: Over, batch: Batch) -> Iterator[Sites]:
    """The sites, for as long as a `with` block keeps their SAE attached."""
    if not isinstance(hook, torch.nn.Module):
        yield Sites(model, hook, over, batch.n_tokens)
        return
    with model.saes_unless_attached([hook]):
        name = model.point(hook_name_of(hook)).name
        yield Sites(model, f"{name}.hook_sae_acts_post", over, batch.n_tokens)


def on_square(positions: Positions, square: str) -> dict[str, Index]:
    """The index of a square of the real board, as in `edit.at(**on_square(positions, "e4"))`."""
    squares = positions.real_squares(np.full(len(positions), chess.parse_square(square)))
    return {"rank": Each(squares // 8), "file": Each(squares % 8)}


def on_real_board(
    by_square: Float[Tensor, "position *rest 64"], batch: Any
) -> Float[Tensor, "position *rest 64"]:
    """From the mover's squares to the real board's."""
    squares = torch.from_numpy(mover_square(np.arange(64), batch.positions.white_to_move[:, None]))
    return by_square.take_along_dim(squares.view(-1, *[1] * (by_square.ndim - 2), 64), dim=-1)


def _points(
    model: Model, hook: HookName | list[HookName] | None
) -> tuple[str | None, dict[Any, Point]]:
    if hook is None:
        hook = "z" if model.cfg.n_layers else "cnn"
    if isinstance(hook, list):
        return "hook", {name: model.point(name) for name in model.hook_names(hook)}
    if isinstance(hook, str) and hook not in model.hook_dict:
        if hook.startswith("cnn") and "hook_" not in hook:
            kind, blocks = hook[len("cnn.") :] or "resid_post", range(model.cfg.n_cnn_blocks)
            return "block", {i: model.point(f"cnn.blocks.{i}.hook_{kind}") for i in blocks}
        with suppress(UnknownHookError):
            return "layer", {i: model.point((hook, i)) for i in range(max(1, model.cfg.n_layers))}
    return None, {None: model.point(hook)}


def _common_axes(shapes: list[dict[str, int]]) -> dict[str, list[Any]]:
    shared = dict(set.intersection(*(set(sizes.items()) for sizes in shapes)))
    axes: dict[str, list[Any]] = {
        axis: list(range(shared[axis])) for axis in shapes[0] if axis in shared
    }
    # Offered only as squares of the real board: a rank would be the mover's.
    if axes.pop("rank", None) and axes.pop("file"):
        axes["square"] = list(chess.SQUARE_NAMES)
    return axes


def _labels(axis: str, wanted: Any, available: dict[str, list[Any]]) -> list[Any]:
    if axis not in available:
        raise ValueError(
            f"These hook points have no axis {axis!r}. They have: {', '.join(available)}."
        )
    labels = available[axis] if wanted is None else np.atleast_1d(wanted).tolist()
    if unknown := set(labels) - set(available[axis]):
        first, *_, last = available[axis] * 2
        raise ValueError(f"There is no {axis} {unknown.pop()!r}. They run from {first} to {last}.")
    return labels
