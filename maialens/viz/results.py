"""A result's mean, drawn as suits its axes."""

from itertools import cycle
from typing import Any

import chess
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from maialens.analysis.skill import SkillSweep
from maialens.board.ratings import LEVEL_ELOS
from maialens.measure.result import Result
from maialens.viz import style
from maialens.viz.boards import draw_squares

# Axes whose labels are quantities, which a line may join. Other whole numbers are names.
_ORDERED_AXES = ("level", "opponent_level", "strength", "amount", "factor")
_MOST_BARS = 25


def plot_result(result: Result, board: str | chess.Board | None = None) -> Figure:
    """An edit's result is drawn as its change from the unedited run. `board` goes under squares."""
    if "unedited" in result.data.coords:
        result = result.change()
    if len(result.axes) > 2:
        raise ValueError(f"A picture has room for two of {result.axes}. Pick with .sel(...) first.")
    if "square" in result.axes:
        return _plot_squares(result, chess.Board(board) if isinstance(board, str) else board)
    figure, (axes,) = style.subplots(size=(6, 4))
    ordered = [a for a in result.axes if a in _ORDERED_AXES or result.data[a].dtype.kind == "f"]
    others = [axis for axis in result.axes if axis not in ordered[:1]]
    if not result.axes:
        axes.hist(result.values[~np.isnan(result.values)], bins=30, color=style.BLUE)
        axes.set(xlabel=style.plain(result.name), ylabel="positions")
    elif ordered and all(result.data.sizes[axis] <= len(style.LINE_COLOURS) for axis in others):
        _draw_lines(axes, result, ordered[0], others)
    elif len(result.axes) == 1:
        _draw_bars(axes, result)
    else:
        _draw_grid(figure, axes, result.mean())
    return figure


def plot_skill_sweep(sweep: SkillSweep, position: int = 0, n_moves: int = 5) -> Figure:
    figure, (axes,) = style.subplots(size=(6, 4))
    levels, probs = list(sweep.outputs), sweep.probs[position].cpu()
    one = sweep[levels[0]][position]
    (board,) = one.positions.boards
    likeliest = probs.amax(0).topk(min(n_moves, board.legal_moves.count())).indices
    for index, colour in zip(likeliest.numpy(), cycle(style.LINE_COLOURS)):
        move = board.san(chess.Move.from_uci(one.positions.move_names(index[None])[0]))
        axes.plot(
            [LEVEL_ELOS[level] for level in levels],
            probs[:, index],
            "o-",
            color=colour,
            label=move,
            markersize=4,
        )
    axes.set(xlabel="rating of both players", ylabel="probability", ylim=(0, None))
    axes.legend()
    return figure


def draw_line(
    axes: Axes, mean: xr.DataArray, bounds: xr.DataArray, label: str | None, colour: str
) -> None:
    x = mean[mean.dims[0]].to_numpy()
    axes.plot(x, mean, "o-", color=colour, label=label, markersize=4)
    axes.fill_between(x, *bounds.to_numpy(), color=colour, alpha=0.2, linewidth=0)


def _draw_lines(axes: Axes, result: Result, along: str, others: list[str]) -> None:
    lines = (
        {None: result}
        if not others
        else {
            style.plain(label): result.sel(**{others[0]: label})
            for label in result.data[others[0]].to_numpy()
        }
    )
    for (label, line), colour in zip(lines.items(), style.LINE_COLOURS, strict=False):
        draw_line(axes, line.mean(), line.interval(), label, colour)
    axes.set(xlabel=style.plain(along), ylabel=style.plain(result.name))
    if others:
        axes.legend(title=style.plain(others[0]))


def _draw_bars(axes: Axes, result: Result) -> None:
    (axis,), n_cells = result.axes, result.data.shape[1]
    table = result.summary() if n_cells <= _MOST_BARS else result.top(_MOST_BARS)
    places = np.arange(len(table))
    axes.barh(
        places, table["mean"], color=style.BLUE, tick_label=list(map(style.plain, table.index))
    )
    axes.hlines(places, table["low"], table["high"], color="black", linewidth=1)
    axes.axvline(0, color=style.GREY, linewidth=0.8)
    axes.invert_yaxis()
    shown = "" if n_cells <= _MOST_BARS else f" (the largest {len(table)} of {n_cells:,})"
    axes.set(xlabel=style.plain(result.name), ylabel=style.plain(axis) + shown)


def _draw_grid(figure: Figure, axes: Axes, mean: xr.DataArray) -> None:
    image = axes.imshow(mean, aspect="auto", interpolation="nearest", **_colours(mean))
    for axis, dim in zip((axes.yaxis, axes.xaxis), mean.dims, strict=True):
        labels = mean[dim].to_numpy()
        places = [
            int(i)
            for i in MaxNLocator(16, integer=True).tick_values(0, len(labels) - 1)
            if 0 <= i < len(labels)
        ]
        axis.set_ticks(places, [style.plain(labels[i]) for i in places])
        axis.set_label_text(style.plain(dim))
    figure.colorbar(image, label=style.plain(mean.name))


def _plot_squares(result: Result, board: chess.Board | None) -> Figure:
    mean = result.mean().reindex(square=chess.SQUARE_NAMES)
    maps = {
        f"{axis} {label}": mean.sel({axis: label})
        for axis in set(result.axes) - {"square"}
        for label in mean[axis].to_numpy()
    } or {"": mean}
    if len(maps) > 16:
        raise ValueError(f"That would be {len(maps)} boards. Pick some with .sel(...) first.")
    figure, panels = style.subplots(len(maps), size=(3.4, 3.4) if len(maps) > 1 else (4.6, 3.6))
    for panel, (title, values) in zip(panels, maps.items(), strict=True):
        image = draw_squares(panel, values.to_numpy(), board, **_colours(mean))
        panel.set_title(style.plain(title))
    figure.colorbar(image, ax=panels, label=style.plain(result.name), shrink=0.9)
    return figure


def _colours(mean: xr.DataArray) -> dict[str, Any]:
    """Centred on zero wherever the sign matters."""
    if mean.min() >= 0 and not str(mean.name).startswith(("change", "share", "fall", "gradient")):
        return {"cmap": "viridis", "vmin": float(mean.min()), "vmax": float(mean.max())}
    limit = float(abs(mean).max()) or 1.0
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
