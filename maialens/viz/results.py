"""A result's mean, drawn as suits its axes."""

import math
import re
from collections.abc import Hashable
from itertools import cycle, product
from textwrap import fill, shorten
from typing import Any

import chess
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from maialens.analysis.skill import SkillSweep
from maialens.board.notation import BoardLike, parse_board
from maialens.board.ratings import LEVEL_ELOS
from maialens.measure import squares
from maialens.measure.result import Result
from maialens.plumbing.files import PathLike
from maialens.viz import style
from maialens.viz.boards import draw_squares

# Axes whose labels are quantities, which a line may join. Other whole numbers are names.
_ORDERED_AXES = (
    "level",
    "opponent_level",
    "elo",
    "opponent_elo",
    "strength",
    "amount",
    "factor",
    "ply",
    "rating",
    "edges",
)
_MOST_BARS, _MOST_COLUMNS, _MOST_PANELS = 25, 128, 64
_POINTS_PER_LETTER = 6.5
_FROM_MOVER = "from the mover's side"
_SQUARE_CONCEPT = re.compile(r"(.+_)([a-h][1-8])(_mine|_opponent|)")


class TooManyPanelsError(ValueError):
    pass


def plot_result(
    result: Result,
    path: PathLike | None = None,
    board: BoardLike | None = None,
    ax: style.Panels = None,
) -> Figure:
    if not result.axes and {"counted", "gap"} & {*result.data.coords}:
        # Only the mean of such numbers means anything, so they get a bar and not a histogram.
        result = Result.stack("measure", {result.name: result})
    mean, title = _concepts_as_squares(result.mean())
    title = title or _side_as_title(result, mean)
    lone = [axis for axis in mean.dims if mean.sizes[axis] == 1 and axis != "square"]
    if mean.ndim > 1 and (dropped := lone[: mean.ndim - 1]):
        result = result.sel(**{str(axis): mean[axis].item() for axis in dropped})
        mean = mean.squeeze(dropped, drop=True)
    mean = _with_networks(_with_names(mean, result), result)
    dims = list(map(str, mean.dims))
    ordered = [a for a in dims if a in _ORDERED_AXES or mean[a].dtype.kind == "f"]
    others = [axis for axis in dims if axis not in ordered[:1]]
    few_lines = len(others) < 2 and all(mean.sizes[a] <= len(style.LINE_COLOURS) for a in others)

    if "square" in dims and "square" in squares.square_axes(mean):
        if dims == ["square"]:
            off_board = mean.to_series().drop(chess.SQUARE_NAMES, errors="ignore")
            listed = ", ".join(f"{cell} {value:+.2f}" for cell, value in off_board.items())
            title = "\n".join(filter(None, [title, listed]))
        pieces, mean = _board_of(result, mean, board), mean.reindex(square=chess.SQUARE_NAMES)
        figure = _plot_maps(mean, result.chance, ["square"], pieces, title, ax)
    elif len(dims) > 1 and not (ordered and few_lines):
        figure = _plot_maps(mean, result.chance, dims[-2:], None, title, ax)
    else:
        n_bars = min(mean.shape[-1], _MOST_BARS) if dims and not ordered else 12
        figure, (axes,) = style.subplots(size=(6, 1.1 + 0.22 * max(n_bars, 4)), given=ax)
        axes.set_title(title, fontsize=10)
        if not dims:
            axes.hist(result.values[~np.isnan(result.values)], bins=30, color=style.BLUE)
            axes.set(xlabel=style.plain(result.name), ylabel="positions")
        elif ordered:
            _draw_lines(axes, mean, _with_names(result.interval(), result), ordered[0], others)
        else:
            _draw_bars(axes, result)
    return style.saved(figure, path)


def plot_skill_sweep(
    sweep: SkillSweep, path: PathLike | None, position: int, n_moves: int
) -> Figure:
    figure, (axes,) = style.subplots(size=(6, 3.8))
    as_elo = LEVEL_ELOS.__getitem__ if sweep.axis == "level" else int
    outputs = {as_elo(label): sweep[label][position] for label in sorted(sweep.outputs)}
    probs = np.array([output.probs[0].tolist() for output in outputs.values()])
    one = next(iter(outputs.values())).positions
    (board,) = one.boards
    likeliest = probs.max(0).argsort()[::-1][: min(n_moves, board.legal_moves.count())]
    for index, colour, marker in zip(likeliest, cycle(style.LINE_COLOURS), cycle("osD^v")):
        move = board.san(chess.Move.from_uci(one.move_names(index[None])[0]))
        axes.plot(
            list(outputs), probs[:, index], color=colour, label=move, marker=marker, markersize=4
        )
    axes.set(xlabel="rating of both players", ylabel="probability", ylim=(0, None))
    figure.legend(loc="outside right center", frameon=False)
    return style.saved(figure, path)


def draw_line(
    axes: Axes, mean: xr.DataArray, bounds: xr.DataArray, label: str | None, colour: str
) -> None:
    x = mean[mean.dims[0]].to_numpy()
    axes.plot(x, mean, "o-", color=colour, label=label, markersize=4)
    axes.fill_between(x, *bounds.to_numpy(), color=colour, alpha=0.2, linewidth=0)


def _concepts_as_squares(mean: xr.DataArray) -> tuple[xr.DataArray, str]:
    """One concept on many squares, such as `threatened_*`, is best seen on a board."""
    names = mean["concept"].to_numpy().tolist() if "concept" in mean.dims else []
    matches = [match for name in names if (match := _SQUARE_CONCEPT.fullmatch(str(name)))]
    families = {f"{match[1]}*{match[3]}" for match in matches}
    if len(matches) < max(len(names), 16) or len(families) > 1 or "square" in mean.coords:
        return mean, ""
    on_board = mean.assign_coords(concept=[match[2] for match in matches], side="mover")
    return on_board.rename(concept="square"), f"{style.plain(families.pop())}, {_FROM_MOVER}"


def _side_as_title(result: Result, mean: xr.DataArray) -> str:
    if squares.stated_side(mean) == "mover":
        return _FROM_MOVER
    is_mixed = "side" in mean.coords and len(squares.colours_of(result.data)) > 1
    return "on the real board, with both colours to move" if is_mixed else ""


def _named(feature: Hashable, result: Result) -> str:
    return f"{feature} {shorten(result.names.get(feature, ''), 40, placeholder='...')}".strip()


def _with_networks(cells: xr.DataArray, result: Result) -> xr.DataArray:
    """A map of two networks' layers says whose each axis is, and gives the layers short names."""
    if result.about.get("call") != "similarity" or cells.dims != ("first", "second"):
        return cells
    models = {"first": result.about["model"], "second": result.about["settings"]["second"]}
    short = {
        a: cells.indexes[a].str.replace(r"hook_|\.hook_resid_post$", "", regex=True) for a in models
    }
    titles = {axis: f"{axis}: {model['name']}" for axis, model in models.items()}
    return cells.assign_coords(short).rename(titles)


def _with_names(cells: xr.DataArray, result: Result) -> xr.DataArray:
    if not (result.names and "feature" in cells.dims):
        return cells
    return cells.assign_coords(feature=[_named(f, result) for f in cells.indexes["feature"]])


def _board_of(result: Result, mean: xr.DataArray, given: BoardLike | None) -> chess.Board | None:
    """The pieces to draw, from the side that the squares are named from."""
    data = result.data
    fens = set(data["fen"].to_numpy().tolist()) if "fen" in data.coords else set()
    if given is None and len(fens) == 1:
        given = fens.pop()
    if given is None:
        return None
    board = parse_board(given)
    return board.mirror() if squares.stated_side(mean) == "mover" and not board.turn else board


def _draw_lines(
    axes: Axes, mean: xr.DataArray, bounds: xr.DataArray, along: str, others: list[str]
) -> None:
    mean, bounds = mean.sortby(along), bounds.sortby(along)
    lines: dict[str | None, dict[str, int]] = {None: {}}
    for axis in others:
        lines = {style.plain(label): {axis: i} for i, label in enumerate(mean.indexes[axis])}
    for (label, line), colour in zip(lines.items(), style.LINE_COLOURS, strict=False):
        draw_line(axes, mean.isel(line), bounds.isel(line), label, colour)
    axes.set(xlabel=style.plain(along), ylabel=style.plain(mean.name))
    if along == "edges":  # A circuit's sizes run from 0 to many thousands.
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    if others:
        style.legend_beside(axes, style.plain(others[0]))


def _draw_bars(axes: Axes, result: Result) -> None:
    (axis,), n_cells = result.axes, result.count().size
    table = result.summary() if n_cells <= _MOST_BARS else result.top(_MOST_BARS)
    places, origin = np.arange(len(table)), np.nan_to_num(result.chance)
    labels = [style.plain(_named(x, result) if axis == "feature" else x) for x in table.index]
    axes.barh(places, table["mean"] - origin, left=origin, color=style.BLUE, tick_label=labels)
    axes.hlines(places, table["low"], table["high"], color="black", linewidth=1)
    axes.axvline(origin, color=style.GREY, linewidth=0.8)
    axes.invert_yaxis()
    shown = "" if n_cells <= _MOST_BARS else f" (the largest {len(table)} of {n_cells:,})"
    allowance = shown and f", with intervals that allow for all {n_cells:,}"
    axes.set(xlabel=style.plain(result.name) + allowance, ylabel=style.plain(axis) + shown)


def _plot_maps(
    mean: xr.DataArray,
    chance: float,
    inner: list[str],
    board: chess.Board | None,
    title: str,
    ax: style.Panels,
) -> Figure:
    """A heat map over the `inner` axes for each cell of the others, all on one scale."""
    outer = {str(axis): mean[axis].to_numpy() for axis in mean.dims if axis not in inner}
    if (n_panels := math.prod(map(len, outer.values()))) > _MOST_PANELS:
        raise TooManyPanelsError(
            f"That would be {n_panels} panels. Pick some with .sel(...) first."
        )
    if inner == ["square"]:
        figure, panels = style.subplots(n_panels, (3.5, 3.5) if outer else (4.6, 3.7), 4, ax)
    elif outer:
        per_row = min(8, len(list(outer.values())[-1]))
        figure, panels = style.subplots(n_panels, (2.6, 2.4), per_row, ax)
    else:
        # Long labels are turned upright, and need room below the map.
        longest = max(len(str(label)) for label in mean[mean.dims[1]].to_numpy())
        height = min(4.8, 1.6 + 0.4 * mean.shape[0]) + 0.08 * min(longest, 30) * (longest > 6)
        figure, panels = style.subplots(size=(6, height), given=ax)
    colours = _colour_scale(mean, chance)
    for panel, labels in zip(panels, product(*outer.values()), strict=True):
        cell = dict(zip(outer, labels, strict=True))
        if inner == ["square"]:
            image = draw_squares(panel, mean.sel(cell).to_numpy(), board, **colours)
        else:
            image = _draw_grid(panel, mean.sel(cell), colours)
        labelled = style.plain(", ".join(f"{k} {v}" for k, v in cell.items()))
        # On axes that were given, the figure's own title is not ours to set.
        panel.set_title("\n".join(filter(None, [title * (ax is not None), labelled])), fontsize=10)
    if ax is None:
        figure.suptitle(title, fontsize=11)
    # A single panel, and not a list of it, makes room in a way that `tight_layout` understands.
    figure.colorbar(
        image,
        ax=panels if panels[1:] else panels[0],
        label=fill(style.plain(mean.name), 20 if outer or mean.shape[0] < 4 else 60),
        shrink=0.9 if outer else 1,
    )
    return figure


def _colour_scale(mean: xr.DataArray, chance: float) -> dict[str, Any]:
    if not np.nan_to_num(chance):
        return style.colour_scale(mean.to_numpy(), str(mean.name))
    scale = style.colour_scale(mean.to_numpy() - chance, "change")
    return scale | {end: scale[end] + chance for end in ("vmin", "vmax")}


def _draw_grid(axes: Axes, mean: xr.DataArray, colours: dict) -> AxesImage:
    n_rows, n_columns = mean.shape
    # More columns than pixels would hide the very cells that stand out.
    if n_columns > _MOST_COLUMNS:
        largest = np.sort(abs(mean).max(mean.dims[:1]).fillna(0).to_numpy().argsort()[-_MOST_BARS:])
        mean = mean.isel({mean.dims[1]: largest})
    image = axes.imshow(mean, aspect="auto", interpolation="nearest", **colours)
    for axis, dim, size in zip(
        (axes.yaxis, axes.xaxis), mean.dims, (n_rows, n_columns), strict=True
    ):
        labels = mean[dim].to_numpy()
        every = len(labels) <= _MOST_BARS
        ticks = (
            range(len(labels))
            if every
            else MaxNLocator(integer=True).tick_values(0, len(labels) - 1)
        )
        places = [int(tick) for tick in ticks if 0 <= tick < len(labels)]
        axis.set_ticks(places, [style.plain(labels[place]) for place in places])
        shown = "" if len(labels) == size else f" (the largest {len(labels)} of {size:,})"
        axis.set_label_text(style.plain(dim) + shown)
    # Columns are equally wide, so the longest label decides.
    lengths = [len(label.get_text()) + 1 for label in axes.get_xticklabels()]
    points_each = 72 * axes.bbox.width / axes.figure.dpi / len(lengths)
    if max(lengths) * _POINTS_PER_LETTER > points_each:
        axes.tick_params("x", labelrotation=90, labelsize=min(10, 0.8 * points_each))
    return image
