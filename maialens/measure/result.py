"""One kind of result: a number for each position in each cell of a grid with named axes.

This file has the methods that make one result from others, and `summaries.py` has those that sum
over positions. The work on the arrays is done in the modules that they name.
"""

import pkgutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from maialens.board.notation import BoardLike
from maialens.hooks.edits import Each
from maialens.hooks.real_board import is_on_real_board
from maialens.measure import combining, coordinates, groups, netcdf, selecting, squares
from maialens.measure.arrays import ArrayLike, as_array, as_floats
from maialens.measure.controls import against_controls
from maialens.measure.coordinates import OPEN, Axes, Games, Limits
from maialens.measure.means import Means
from maialens.measure.summaries import Over, Summaries
from maialens.plumbing.display import Figure, figure_of, html_of
from maialens.plumbing.files import PathLike
from maialens.plumbing.sides import Side

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Panel
else:
    Panel = object

Label = TypeVar("Label", bound=Hashable)

SAVED_AS = "saved_as"
"""The entry of a stored `about` that names the kind of a result with more to it than its grid."""
# By name, since they are built on this package.
_KINDS = {
    "Faithfulness": "maialens.circuits.faithfulness:Faithfulness",
    "Curve": "maialens.circuits.edge_study:Curve",
}


@dataclass(frozen=True, eq=False, repr=False)
class Result(Summaries):
    """A number for each position in each cell of a grid, with means and intervals by game.

    NaN marks a position for which a number is undefined. Means and intervals leave those out. A
    result of edits also has a *baseline*, the metric without the edit, which every method keeps.

    >>> result = Result.of("score", [[1, 2], [3, 6]], game=[0, 1], axes={"head": [0, 1]})
    >>> result.mean().values.tolist()
    [2.0, 4.0]
    """

    @classmethod
    def of(
        cls,
        name: str,
        values: ArrayLike,
        game: Games,
        axes: Axes | None = None,
        *,
        limits: Limits | None = None,
        chance: float = 0.0,
        side: Side | None = None,
        scored: ArrayLike | None = None,
        **baselines: ArrayLike,
    ) -> Self:
        """Make a result from numbers of your own.

        Args:
            name: What the numbers measure. Only results of one name can be subtracted.
            values: The numbers, of shape [position, *axes].
            game: The positions themselves, or an id for each one's game.
            axes: The name and the labels of each further axis.
            limits: The range of the numbers. By default it is 0 to 1 for flags, and else open.
            chance: The value that means no effect, from which cells are ranked and tested.
            side: Whether any squares among the labels are the real `"board"`'s or the `"mover"`'s.
                Labels that are `MoverSquare`s say so themselves.
            scored: For each position, a whole number other than 0 that stands for the moves that
                were measured. Results whose ids differ are not subtracted or compared.
            **baselines: `unedited`, and for a patch `source`. Each has the shape of `values`, or
                of its first axes.

        Returns:
            The result.

        >>> Result.of("x", [3, 5], game=[0, 1], unedited=[1, 1]).change().mean().item()
        3.0
        """
        if side not in ("board", "mover", None):
            raise ValueError(f"side={side!r} is not 'board', 'mover' or None.")
        side = side or ("board" if is_on_real_board(values) else None)
        beside = baselines if scored is None else baselines | {"scored": scored}
        data = coordinates.labelled(name, values, game, axes or {}, beside)
        limits = limits or ((0, 1) if as_array(values).dtype == bool else OPEN)
        data = squares.as_movers(data) if side == "mover" else data
        return cls(data, limits=limits, chance=chance, side=side)

    @classmethod
    def ratio(cls, name: str, parts: ArrayLike, wholes: ArrayLike, game: Games) -> Self:
        """Make a result whose mean is the sum of some parts over the sum of their wholes.

        Args:
            name: What the ratio measures.
            parts: Each position's term of the numerator.
            wholes: Each position's term of the denominator.
            game: The positions themselves, or an id for each one's game.

        Returns:
            The result, which has no axes.

        >>> Result.ratio("share", parts=[1, 9], wholes=[10, 30], game=[0, 1]).mean().item()
        0.25
        """
        scale = np.nanmean(as_floats(wholes))
        return cls.of(name, as_floats(parts) / scale, game, gap=as_floats(wholes) / scale)

    @staticmethod
    def stack(axis: str, results: Mapping[Label, "Result"]) -> "Result":
        """Put results for the same positions side by side.

        Args:
            axis: The name of the new axis, which comes first.
            results: The results, by their labels along it.

        Returns:
            One result. Each part still knows what it scored, so parts that could not be subtracted
            before cannot be afterwards.

        >>> low, high = Result.of("x", [1, 3], game=[0, 1]), Result.of("x", [5, 7], game=[0, 1])
        >>> Result.stack("run", {"low": low, "high": high}).mean().to_series().to_dict()
        {'low': 2.0, 'high': 6.0}
        """
        given = _on_one_side(list(results.values()))
        data = combining.stacked([r.data for r in given], groups.index_of(axis, results))
        limits = min(r.limits[0] for r in given), max(r.limits[1] for r in given)
        chance = given[0].chance if len({r.chance for r in given}) == 1 else np.nan
        return _combined(data, given, limits, chance)

    @staticmethod
    def load(path: PathLike) -> "Result":
        """Read a result that was saved.

        Args:
            path: The file that `save` wrote.

        Returns:
            The result, with its baselines and its `about`. One from a graph's `faithfulness` has
            its random circuits and its own methods again.
        """
        data, stored = netcdf.read(path)
        kind, result = _KINDS.get(stored["about"].pop(SAVED_AS, None)), Result(data, **stored)
        return pkgutil.resolve_name(kind)._restored(result) if kind else result

    def save(self, path: PathLike) -> Path:
        """Write the result, with the model and the settings that made it, as a netCDF file.

        Args:
            path: The file, usually ending in `.nc`. An earlier result there is replaced, and any
                other file is refused.

        Returns:
            The file's path.
        """
        return netcdf.write(self.data, self._fields(), path)

    def sel(self, **labels: object) -> "Result":
        """Take a part of the grid.

        Args:
            **labels: A label, a list of them or a slice, by axis: `layer=1, head=[0, 3]`. A slice
                is of labels, so it includes both of its ends. `Each(labels)` picks each position's
                own. A square's name is read as `side` says, and a `MoverSquare`, as in a table
                from `top`, finds the real square in each position.

        Returns:
            The result for that part. An axis with a single label is dropped.

        >>> result = Result.of("x", [[1, 2], [3, 6]], game=[0, 1], axes={"head": [0, 1]})
        >>> result.sel(head=1).values.tolist(), result.sel(head=Each([1, 0])).values.tolist()
        ([2.0, 6.0], [2.0, 3.0])
        """
        data, side = selecting.selected(self.data, self.side, self.names, labels)
        return self._with(data, side=side)

    def where(self, condition: ArrayLike) -> "Result":
        """Leave some of the numbers out.

        Args:
            condition: Flags for each position, or for it and the first axes; or an xarray of flags
                along any of the axes. One that was made from a summary, such as
                `result.mean() > 0`, is mapped back to each position's own squares.

        Returns:
            The result, undefined wherever the flag is false.

        >>> Result.of("x", [1, 2, 6], game=[0, 1, 2]).where([True, False, True]).mean().item()
        3.5
        """
        return self._with(self.data.where(selecting.flags_for(self.data, self.side, condition)))

    def groupby(self, **labels: ArrayLike) -> "Result":
        """Split the positions into groups, which become a new axis.

        Args:
            **labels: The new axis's name, with a label for each position: `ply=positions.ply`. A
                position with a list of labels is in each of those groups, and one with `None` is in
                no group.

        Returns:
            The result with the new axes first. In each group, the other positions are undefined.

        >>> Result.of("score", [1, 2, 6], game=[0, 1, 2]).groupby(kind=["a", "a", "b"]).mean().data
        array([1.5, 6. ])
        """
        coordinates.require_positions_alone(self.data)
        if taken := labels.keys() & {*coordinates.RESERVED, *self.data.coords}:
            raise ValueError(
                f"This result has its own {taken.pop()!r}. Give the groups another name."
            )
        flags = [groups.membership(axis, given, len(self.data)) for axis, given in labels.items()]
        return _Grouped.by(self, flags)

    def from_mover(self) -> "Result":
        """Returns the result with its squares seen from the mover's side, so that Black's e7 is
        called e2. Summaries of both colours do this by themselves."""
        if self.side == "mover":
            return self
        return self._with(squares.from_movers_side(self.data), side="mover")

    def averaged(self, *axes: str) -> "Result":
        """Average each position's numbers over some axes.

        Args:
            *axes: Their names.

        Returns:
            The result without those axes.

        >>> Result.of("x", [[1, 2], [3, 6]], [0, 1], {"head": [0, 1]}).averaged("head").values
        array([1.5, 4.5])
        """
        return self._with(coordinates.averaged(self.data, axes))

    def map(self, function: Callable[[xr.DataArray], xr.DataArray], name: str) -> "Result":
        """Derive another measure from each position's numbers, and from its baselines alike.

        Args:
            function: From an xarray like `data` to one that still has the axis `position`. It sees
                squares as `data` has them, so call `from_mover()` first to use a summary's.
            name: What the new numbers measure.

        Returns:
            The derived result. It is undefined wherever all the numbers behind it are.

        >>> Result.of("x", [-1, 2, 3, 4], range(4)).map(lambda x: x > 0, "positive").mean().item()
        0.75
        """
        data, limits = coordinates.mapped(self.data, squares.keeping_side(function, self.side))
        return self._with(data.rename(name), limits=limits, chance=0.0)

    def baseline(self, run: str = "unedited") -> "Result":
        """Take the metric of a run that the edited ones are compared with.

        Args:
            run: `"unedited"`, or for a patch also `"source"`, the run that was patched from.

        Returns:
            A result of the same shape, with that run's numbers in every cell.

        >>> Result.of("x", [3, 5], game=[0, 1], unedited=[1, 2]).baseline().mean().item()
        1.5
        """
        return self._with(coordinates.baseline(self.data, run))

    def without_baseline(self) -> "Result":
        """Returns the same numbers without a baseline, so that they are ranked and tested raw."""
        return self._with(coordinates.without_baselines(self.data))

    def change(self) -> "Result":
        """Returns the metric less its value in the unedited run."""
        data = coordinates.change(self.data)
        # A distance from the unedited run, such as KL, can only grow.
        is_distance = self.limits == (0, np.inf) and not self.data["unedited"].any()
        limits = coordinates.limits_of_difference(self.limits, self.limits)
        return self._with(data, limits=self.limits if is_distance else limits, chance=0.0)

    def normalized(self) -> "Result":
        """Returns the change as a share of the mean gap to the run that was patched from: 0 is no
        effect, and 1 is all of it."""
        data, limits = coordinates.share_of_gap(self.data, self.limits)
        return self._with(data, limits=limits, chance=0.0)

    def __sub__(self, other: "Result") -> "Result":
        """The difference in each position, whose interval is a paired comparison. If both results
        have a baseline, the difference of those is its baseline. Results that scored different
        moves are refused."""
        if not isinstance(other, Result):
            return NotImplemented
        ours, theirs = both = _on_one_side([self, other])
        limits = coordinates.limits_of_difference(self.limits, other.limits)
        return _combined(combining.paired_difference(ours.data, theirs.data), both, limits)

    def compare(self, other: "Result") -> "Result":
        """Take this mean less that of other positions, for an unpaired comparison.

        For the same positions, subtract instead. Games that both results draw on stay together.

        Args:
            other: A result of the same measure, with the same axes.

        Returns:
            The difference of the means, or of the mean changes if there are baselines, with its
            interval and p-value. It is undefined where either side rests on a single game.

        >>> ours, theirs = Result.of("x", [4, 6], [0, 1]), Result.of("x", [1, 2, 3], [2, 3, 4])
        >>> round(ours.compare(theirs).mean().item(), 6)
        3.0
        """
        ours, theirs = both = _on_one_side([self._effect(), other._effect()], as_summarised=True)
        limits = coordinates.limits_of_difference(ours.limits, theirs.limits)
        return _combined(combining.unpaired_difference(ours.data, theirs.data), both, limits)

    def against(
        self,
        controls: "Result",
        axis: str | None = None,
        *,
        over: Over = (),
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Test an effect against many controls, such as random directions of the same length.

        Beating the controls' mean shows little, since each control has some effect of its own. This
        asks whether the effect could be just one more control. Its interval covers the variation
        between controls as well as that between games.

        Args:
            controls: The same measure on the same positions, with one more axis, along which the
                controls lie. Twenty or more are best, and there must be two.
            axis: The name of that axis, if the controls have several that this result lacks. The
                others are then kept in the table.
            over: Further axes to take the means over.
            confidence: The share of such intervals that should hold the true difference.

        Returns:
            A row for each cell. `mean` is the effect less the controls' mean, with its interval
            (`low`, `high`), the count `n` and `p`. `beaten` says beyond how many of the `controls`
            the effect lies, on the side of `mean`. Where there are baselines, the effects are the
            changes from those.

        >>> effect = Result.of("x", [2.0, 2.2, 1.8, 2.0], range(4))
        >>> random = Result.of("x", [[-3, -1, 1, 3]] * 4, range(4), {"seed": range(4)})
        >>> effect.against(random)[["mean", "p", "beaten"]].round(2).values.tolist()
        [[2.0, 0.54, 3.0]]
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence={confidence} must lie between 0 and 1, as 0.95 does.")
        own = [name for name in controls.axes if name not in self.axes and axis in (None, name)]
        if len(own) != 1 or controls.data.sizes[own[0]] < 2:
            raise ValueError(
                f"The controls have the axes {controls.axes}, and the effect {self.axes}. The "
                "controls need one axis of their own, with two or more along it, as from a sweep "
                'over seeds or Result.stack("seed", ...). If they have several, name it with axis=.'
            )
        leads = self._effect() - controls._effect()
        pooled = [over] if isinstance(over, str) else over
        columns = against_controls(leads._means(()).data, own[0], pooled, leads.limits, confidence)
        return leads._table(leads._means([*own, *pooled]), columns)

    def to_frame(self) -> pd.DataFrame:
        """Returns a data frame with a row for each position and cell. With squares, it has their
        `side`."""
        frame = self.data.to_dataframe().reset_index()
        has_side = (self.side == "mover" or squares.square_axes(self.data)) and "side" not in frame
        return frame.assign(side=self.side or "board") if has_side else frame

    def plot(
        self,
        path: PathLike | None = None,
        *,
        board: BoardLike | None = None,
        ax: Panel | Sequence[Panel] | None = None,
    ) -> Figure:
        """Draw the mean, or the mean change if there is a baseline, as suits the axes.

        Squares are drawn from the side that `mean` sees them from.

        Args:
            path: A `.png`, `.svg` or `.pdf` file to save the figure to.
            board: The pieces to draw on a map of squares. Those of a single position are drawn
                without it.
            ax: Matplotlib axes to draw on, or one for each panel. By default a new figure is made.

        Returns:
            A matplotlib figure.
        """
        return figure_of(self._effect(), path, board, ax)

    def _repr_html_(self) -> str:
        return html_of(self)

    def _effect(self) -> "Result":
        return self.change() if "unedited" in self.data.coords else self

    def _fields(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(Summaries) if f.name != "data"}

    def _with(self, data: xr.DataArray, **changes: Any) -> "Result":
        """A plain result of other numbers, with this one's fields."""
        kept = self._fields() | changes
        kept["side"] = squares.side_after(data, self.data, kept["side"])
        return Result(data, **kept)


class _Grouped(Result):
    """A result split into groups, which keeps each number once for as long as it can.

    `data` has every number in every group, so it is built only for a method that needs it.
    """

    __slots__ = ("_flags", "_whole")
    _whole: Result
    _flags: Sequence[xr.DataArray]

    @classmethod
    def by(cls, whole: Result, flags: Sequence[xr.DataArray]) -> Result:
        # Groups that are squares have a say in the side, which only the whole array settles.
        if not flags or any(map(squares.square_axes, flags)):
            return whole._with(groups.split(whole.data, flags))
        grouped = object.__new__(cls)
        for name, value in (whole._fields() | {"_whole": whole, "_flags": flags}).items():
            object.__setattr__(grouped, name, value)
        return grouped

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `dataclasses.replace` passes all the numbers, and so gets a plain result.
        return Result(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.by, (self._whole, self._flags)

    @cached_property
    def data(self) -> xr.DataArray:
        return groups.split(self._whole.data, self._flags)

    @property
    def name(self) -> str:
        return self._whole.name

    @property
    def axes(self) -> tuple[str, ...]:
        return (*(str(flags.dims[1]) for flags in self._flags), *self._whole.axes)

    def sel(self, **labels: object) -> Result:
        own = self.axes[: len(self._flags)]
        if "position" in labels or any(isinstance(labels.get(axis), Each) for axis in own):
            return super().sel(**labels)
        whole = self._whole.sel(**{k: wanted for k, wanted in labels.items() if k not in own})
        kept = []
        for axis, flags in zip(own, self._flags, strict=True):
            flags = flags.sel({axis: labels[axis]}) if axis in labels else flags
            if axis in flags.dims:
                kept.append(flags)
            else:
                whole = whole._with(whole.data.where(flags))
        return self.by(whole, kept)

    def groupby(self, **labels: ArrayLike) -> Result:
        more = None if labels.keys() & {*self.axes} else self._whole.groupby(**labels)
        if not isinstance(more, _Grouped):
            return super().groupby(**labels)
        return self.by(self._whole, [*more._flags, *self._flags])

    def from_mover(self) -> Result:
        return self.by(self._whole.from_mover(), self._flags)

    def change(self) -> Result:
        return self.by(self._whole.change(), self._flags)

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, "Result", 1)

    def _effect(self) -> Result:
        return self.by(self._whole._effect(), self._flags)

    def _ranked(self) -> Result:  # type: ignore[override]
        return self.by(self._whole._ranked(), self._flags)

    def _means(self, over: Over, groups: Sequence[xr.DataArray] = ()) -> Means:
        return self._whole._means(over, self._flags)

    def _side_of(self, cells: xr.DataArray) -> Side | None:
        return self._whole._side_of(cells)


def _on_one_side(parts: Sequence[Result], *, as_summarised: bool = False) -> Sequence[Result]:
    """The results, turned to the mover's side if one of them is from there already. With
    `as_summarised` they are also turned where a summary of all their positions would be."""
    if not parts:
        raise ValueError("There are no results to combine.")
    on_board = [part for part in parts if squares.square_axes(part.data)]
    is_mixed = len({colour for part in on_board for colour in squares.colours_of(part.data)}) > 1
    all_turn = all(squares.turns_by_itself(part.data, part.side) for part in on_board)
    if not any(part.side == "mover" for part in on_board):
        if not (as_summarised and is_mixed and all_turn):
            return parts
    elif any(part.side is None for part in on_board):
        raise ValueError(
            "One result is from the mover's side, and another has squares that you labelled "
            "yourself. If those are real squares, call from_mover() on it."
        )
    return [part.from_mover() if part in on_board else part for part in parts]


def _combined(
    data: xr.DataArray, parts: Sequence[Result], limits: Limits, chance: float = 0.0
) -> Result:
    about, names = parts[0].about, parts[0].names
    if any(part.about != about for part in parts):
        about = {"parts": [part.about for part in parts]}
    names = names if all(part.names == names for part in parts) else {}
    deciding = [part for part in parts if squares.square_axes(part.data)] or parts
    sides = {squares.side_after(data, part.data, part.side) for part in deciding}
    side = sides.pop() if len(sides) == 1 else None
    return Result(data, limits=limits, chance=chance, about=about, names=names, side=side)
