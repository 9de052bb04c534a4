"""One kind of result: a number for each position in each cell of a grid with named axes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from maialens.board.notation import BoardLike
from maialens.display import Figure, figure_of, html_of
from maialens.files import PathLike
from maialens.hooks.contract import Sample
from maialens.hooks.edits import Each
from maialens.measure import netcdf, regrouping, uncertainty
from maialens.measure.arrays import ArrayLike, as_array, as_flags, as_floats
from maialens.measure.regrouping import index_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Panel
else:
    Panel = object

Axes = Mapping[str, Iterable[Hashable]]
"""The names of a grid's axes, and the labels along each."""
Games: TypeAlias = ArrayLike | Sample
"""The positions that some numbers are about, or just an id for each one's game."""
Limits = tuple[float, float]
Label = TypeVar("Label", bound=Hashable)

_OPEN = (-np.inf, np.inf)
_BASELINES = ("unedited", "source")
_WITH_EACH_NUMBER = (*_BASELINES, "gap", "counted")
_RESERVED = {"position", "game", "identity", "fen", "white_to_move", "bound", *_WITH_EACH_NUMBER}


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A number for each position in each cell of a grid, with means and intervals by game.

    NaN marks a position for which a number is undefined. Means and intervals leave those out. A
    result of edits also has a *baseline*, the metric without the edit, which every method keeps.

    >>> result = Result.of("score", [[1, 2], [3, 6]], game=[0, 1], axes={"head": [0, 1]})
    >>> result.mean().values.tolist()
    [2.0, 4.0]
    """

    data: xr.DataArray
    """The numbers. The first axis is `position`, with the coordinates `game` and `identity`.
    `unedited` is the baseline, and `source` the metric of the run that was patched from. Where
    there is a `gap`, the mean is the sum of the numbers over the sum of the gaps. Where there is
    `counted`, as for an AUC, each number is only one position's contribution to the mean."""
    limits: Limits = field(default=_OPEN, kw_only=True)
    """The least and the greatest value that a mean can have. Intervals stay within them."""
    about: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """What made it: the `call`, the `model` with its fingerprint, and the call's `settings`. For a
    result that combines others, it is theirs under `parts`."""
    names: Mapping[Any, str] = field(default_factory=dict, kw_only=True)
    """The names of the features along the axis `feature`, for those that have one."""
    side: Literal["board", "mover"] | None = field(default=None, kw_only=True)
    """Whether squares are those of the real board, or are seen from the mover's side. It is `None`
    where you chose the labels, as in a `sweep`, and `from_mover` then takes them to be real."""

    @classmethod
    def of(
        cls,
        name: str,
        values: ArrayLike,
        game: Games,
        axes: Axes | None = None,
        *,
        limits: Limits | None = None,
        side: Literal["board", "mover"] | None = None,
        **baselines: ArrayLike,
    ) -> Self:
        """Make a result from numbers of your own.

        Args:
            name: What the numbers measure. Only results of one name can be subtracted.
            values: The numbers, of shape [position, *axes].
            game: The positions themselves, or an id for each one's game.
            axes: The name and the labels of each further axis.
            limits: The range of the numbers. By default it is 0 to 1 for flags, and else open.
            side: Whether any squares among the labels are the real board's, or the mover's.
            **baselines: `unedited`, and for a patch `source`. Each has the shape of `values`, or
                of its first axes.

        Returns:
            The result.
        """
        grid = {axis: index_of(axis, labels) for axis, labels in (axes or {}).items()}
        if reserved := grid.keys() & _RESERVED:
            raise ValueError(
                f"A result has its own {reserved.pop()!r}. Give the axis another name."
            )
        dims, given = ("position", *grid), as_array(values)
        coords: dict[str, Any] = grid | {"position": np.arange(len(game))}
        on_board = any(map(regrouping.are_squares, grid.values()))
        for key, column in _about(game, on_board).items():
            coords[key] = ("position", column)
        for key, value in baselines.items():
            baseline = as_array(value) if key == "counted" else as_floats(value)
            coords[key] = (dims[: baseline.ndim], baseline)
        limits = limits or ((0, 1) if given.dtype == bool else _OPEN)
        return cls(
            xr.DataArray(as_floats(given), coords, dims=dims, name=name), limits=limits, side=side
        )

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
            One result.
        """
        first, *_ = given = list(results.values())
        kept = [name for name in _WITH_EACH_NUMBER if name in first.data.coords]
        for result in given:
            first._check_same_positions(result, "stacked")
            if [name for name in _WITH_EACH_NUMBER if name in result.data.coords] != kept:
                raise ValueError(
                    "Some of these results have a baseline or are shares, and others not. Stack "
                    "results of one kind, such as the .change() or .without_baseline() of each."
                )
        arrays = [result._without_scalars() for result in given]
        joined = xr.concat(
            arrays,
            index_of(axis, results),
            coords=kept or "minimal",
            compat="override",
            join="exact",
        )
        name = ", ".join(dict.fromkeys(result.name for result in given))
        limits = min(r.limits[0] for r in given), max(r.limits[1] for r in given)
        return first._combined(joined.transpose("position", axis, ...).rename(name), given, limits)

    @staticmethod
    def load(path: PathLike) -> "Result":
        """Read a result that was saved.

        Args:
            path: The file that `save` wrote.

        Returns:
            The result, with its baselines and its `about`.
        """
        data, fields = netcdf.read(path)
        names = dict(fields.pop("names"))
        return Result(data, limits=tuple(fields.pop("limits")), names=names, **fields)

    def save(self, path: PathLike) -> Path:
        """Write the result, with the model and the settings that made it, as a netCDF file.

        Args:
            path: The file, usually ending in `.nc`. An earlier result there is replaced, and any
                other file is refused.

        Returns:
            The file's path.
        """
        fields = {name: getattr(self, name) for name in ("limits", "about", "side")}
        return netcdf.write(self.data, fields | {"names": list(self.names.items())}, path)

    @property
    def name(self) -> str:
        """What the numbers measure."""
        return str(self.data.name)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the axes other than `position`."""
        return tuple(str(dim) for dim in self.data.dims if dim != "position")

    @property
    def chance(self) -> float:
        """The value that means no effect: 0.5 for an AUC, and otherwise 0."""
        return 0.5 if self.name == "AUC" else 0.0

    @property
    def values(self) -> np.ndarray:
        """The numbers, of shape [position, *axes]."""
        return self.data.to_numpy()

    def sel(self, **labels: object) -> "Result":
        """Take a part of the grid.

        Args:
            **labels: A label, a list of them or a slice, by axis: `layer=1, head=[0, 3]`. A slice
                is of labels, so it includes both of its ends. `Each(labels)` picks each position's
                own.

        Returns:
            The result for that part. An axis with a single label is dropped.
        """
        if "position" in labels:
            self._check_positions_stand_alone()
            if isinstance(labels["position"], int | np.integer):
                labels["position"] = [labels["position"]]
        for axis, wanted in labels.items():
            labels[axis] = self._indexer(axis, wanted)
        data = self.data.sel(labels)
        own = [
            axis for axis in self.axes if axis in data.coords and data[axis].dims == ("position",)
        ]
        return self._with(data.drop_vars(own).transpose("position", ...))

    def where(self, condition: ArrayLike) -> "Result":
        """Leave some of the numbers out.

        Args:
            condition: Flags for each position, or for it and the first axes; or an xarray of flags
                along any of the axes.

        Returns:
            The result, undefined wherever the flag is false.
        """
        dims = self.data.dims[: as_array(condition).ndim]
        if isinstance(condition, xr.DataArray):
            dims = xr.align(self.data, condition, join="exact")[1].dims
        if "position" in dims:
            self._check_positions_stand_alone()
        flags = xr.Variable(dims, as_flags(condition, "The condition"))
        return self._with(self.data.where(flags))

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
        self._check_positions_stand_alone()
        data = self.data
        for axis, given in reversed(labels.items()):
            if axis in _RESERVED or axis in data.coords:
                raise ValueError(f"This result has its own {axis!r}. Give the groups another name.")
            flags = regrouping.membership(axis, given, data.sizes["position"])
            data = data.where(flags).transpose("position", axis, ...)
        return self._with(data)

    def from_mover(self) -> "Result":
        """Returns the result with its squares seen from the mover's side, so that Black's e7 is
        called e2. A mean over positions of both colours then adds like to like."""
        if self.side == "mover":
            return self
        if "white_to_move" not in self.data.coords or not regrouping.square_axes(self.data):
            raise ValueError("This result has no axis of squares to turn.")
        if not regrouping.can_be_mirrored(self.data):
            raise ValueError(
                "Some of these squares lack their mirror images, such as e7 for e2. Call "
                "from_mover() on a result of all 64 squares, and select from that."
            )
        return replace(self._with(regrouping.from_movers_side(self.data)), side="mover")

    def averaged(self, *axes: str) -> "Result":
        """Average each position's numbers over some axes.

        Args:
            *axes: Their names.

        Returns:
            The result without those axes.
        """
        data, is_defined = self.data.reset_coords(drop=True), self.data.notnull().variable
        coords = {
            # Over the same cells as the numbers themselves.
            name: self._coordinate(name).where(is_defined).mean(axes).variable
            for name in _WITH_EACH_NUMBER
            if name in self.data.coords and set(axes) & set(self.data[name].dims)
        }
        untouched = {k: v.variable for k, v in self.data.coords.items() if not {*axes} & {*v.dims}}
        return self._with(data.mean(axes).assign_coords(untouched | coords))

    def map(self, function: Callable[[xr.DataArray], xr.DataArray], name: str) -> "Result":
        """Derive another measure from each position's numbers, and from its baselines alike.

        Args:
            function: From an xarray like `data` to one that still has the axis `position`.
            name: What the new numbers measure.

        Returns:
            The derived result. It is undefined wherever all the numbers behind it are.
        """
        if "gap" in self.data.coords or "counted" in self.data.coords:
            raise ValueError(f"{self.name} is not a plain mean of numbers that could be mapped.")

        def derived(result: Result) -> xr.DataArray:
            return function(result.data).transpose("position", ...)

        data = derived(self.without_baseline())
        chosen = {a: data[a].item() for a in self.axes if a in data.coords and not data[a].ndim}
        defined = self.data.sel(chosen).reset_coords(drop=True).notnull()
        defined = defined.any({*defined.dims} - {*data.dims}).reindex_like(data, fill_value=True)

        def masked(numbers: xr.DataArray) -> xr.DataArray:
            return numbers.astype(float).where(defined.variable)

        kept = [baseline for baseline in _BASELINES if baseline in self.data.coords]
        baselines = {run: masked(derived(self.baseline(run))).variable for run in kept}
        about = {k: v.variable for k, v in self.data.coords.items() if v.dims == ("position",)}
        limits = (0, 1) if data.dtype == bool else _OPEN
        return self._with(masked(data).assign_coords(about | baselines).rename(name), limits)

    def baseline(self, run: str = "unedited") -> "Result":
        """Take the metric of a run that the edited ones are compared with.

        Args:
            run: `"unedited"`, or for a patch also `"source"`, the run that was patched from.

        Returns:
            A result of the same shape, with that run's numbers in every cell.
        """
        bare = self.without_baseline().data
        values = self._coordinate(run).variable.set_dims(bare.sizes).transpose(*bare.dims)
        return self._with(bare.copy(data=values.to_numpy()).where(bare.notnull()))

    def without_baseline(self) -> "Result":
        """Returns the same numbers without a baseline, so that they are ranked and tested raw."""
        return self._with(self.data.drop_vars(_BASELINES, errors="ignore"))

    def change(self) -> "Result":
        """Returns the metric less its value in the unedited run."""
        change = self.without_baseline().data - self._coordinate("unedited").variable
        # A distance from the unedited run, such as KL, can only grow.
        is_distance = self.limits == (0, np.inf) and not self.data["unedited"].any()
        limits = self.limits if is_distance else _OPEN
        return self._with(change.rename(f"change in {self.name}"), limits)

    def normalized(self) -> "Result":
        """Returns the change as a share of the mean gap to the run that was patched from: 0 is no
        effect, and 1 is all of it."""
        gaps = self._coordinate("source") - self._coordinate("unedited")
        gaps = gaps.where(self.data.notnull().any(set(self.axes) - set(gaps.dims)).variable)
        if not (abs(gap := gaps.mean("position")) > 1e-5).all():
            raise ValueError(
                f"The clean and the corrupt run have the same mean {self.name}, so there is no "
                "gap to take a share of. Use .change(), or inputs that the metric tells apart."
            )
        shares = (self.change().data / gap).where(gaps.notnull())
        # Kept, since the gap is an estimate too: an interval must resample it with the change.
        shares = shares.assign_coords(gap=(gaps / gap).variable)
        return self._with(shares.rename(f"share of the gap in {self.name}"), _OPEN)

    def __sub__(self, other: "Result") -> "Result":
        """The difference in each position, whose interval is a paired comparison. If both results
        have a baseline, the difference of those is its baseline."""
        self._check_same_positions(other, "subtracted")
        self._check_same_measure(other)
        ours, theirs = self.data.coords, other.data.coords
        shares = ["gap" in ours, "gap" in theirs]
        if any(shares) and not (
            all(shares) and ours["gap"].variable.equals(theirs["gap"].variable)
        ):
            raise ValueError("These are shares of different gaps. Subtract the changes instead.")
        bare = [result.data.reset_coords(drop=True) for result in (self, other)]
        difference = xr.apply_ufunc(np.subtract, *bare, join="exact")
        kept = ("game", "identity", "fen", "white_to_move", "gap")
        coords = {k: ours[k].variable for k in kept if k in ours}
        if "unedited" in ours and "unedited" in theirs:
            coords["unedited"] = ours["unedited"].variable - theirs["unedited"].variable
        if "counted" in ours and "counted" in theirs:
            coords["counted"] = (ours["counted"].variable + theirs["counted"].variable) > 0
        difference = difference.assign_coords(coords).rename(f"difference in {self.name}")
        return self._combined(difference, [self, other], _OPEN)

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
        ours, theirs = self._effect(), other._effect()
        ours._check_same_measure(theirs)
        if set(ours.axes) != set(theirs.axes):
            raise ValueError(f"One result has the axes {ours.axes}, and the other {theirs.axes}.")
        theirs = theirs._with(theirs.data.transpose(*ours.data.dims))
        means = xr.align(*(r.mean().reset_coords(drop=True) for r in (ours, theirs)), join="exact")
        pulls = np.concatenate([ours._pulls(), -theirs._pulls()])
        values = (means[0] - means[1]).to_numpy() + len(pulls) * pulls
        values = np.where(np.isnan(values).any(0), np.nan, values)
        game = np.concatenate([result.data["game"] for result in (ours, theirs)])
        counted = np.concatenate([result._counted() for result in (ours, theirs)])
        axes = {axis: ours.data[axis].to_numpy() for axis in ours.axes}
        found = Result.of(f"difference in {ours.name}", values, game, axes, counted=counted)
        return self._combined(found.data, [self, other], _OPEN)

    def mean(self, over: str | Sequence[str] = ()) -> xr.DataArray:
        """Take the mean over positions.

        Args:
            over: Further axes to take it over.

        Returns:
            The mean in each cell of the remaining axes.
        """
        pooled = self._pooled_axes(over)
        weights = self._weights().sum(pooled)
        return (self.data.sum(pooled, dtype=float) / weights.where(weights != 0)).rename(self.name)

    def count(self, over: str | Sequence[str] = ()) -> xr.DataArray:
        """Count the numbers that are behind each mean.

        Args:
            over: As for `mean`.

        Returns:
            The count in each cell of the remaining axes.
        """
        return self._counted().sum(self._pooled_axes(over))

    def interval(
        self,
        over: str | Sequence[str] = (),
        *,
        confidence: float = 0.95,
        n_resamples: int = 2000,
        seed: int = 0,
    ) -> xr.DataArray:
        """Find a bootstrap interval for each mean.

        Whole games are resampled, since positions of one game are not independent.

        Args:
            over: As for `mean`.
            confidence: The share of such intervals that should hold the true mean.
            n_resamples: How many times the games are resampled.
            seed: The seed of the resampling.

        Returns:
            The `low` and the `high` end, along a new axis `bound`. Both are NaN for a mean that
            rests on a single game.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence={confidence} must lie between 0 and 1, as 0.95 does.")
        mean = self.mean(over)
        sums, weights = self._by_game(over)
        options = (self.limits, confidence, n_resamples, seed)
        bounds = uncertainty.bootstrap_interval(sums, weights, *options)
        bounds = bounds.reshape(2, *mean.shape)
        return mean.expand_dims(bound=["low", "high"]).copy(data=bounds)

    def estimate(self) -> dict[str, float]:
        """Returns the `mean` over positions and all axes, its 95% interval (`low` and `high`), and
        the count `n`."""
        return self.summary(over=self.axes).to_dict("records")[0]

    def p_value(self) -> float:
        """Returns the two-sided p-value for a mean of 0 over positions and all axes, by a t-test
        over games. Where there is a baseline, the mean is that of the `change`."""
        effect = self._effect()
        if not effect.limits[0] < 0 < effect.limits[1]:
            raise ValueError(
                f"{self.name} is never below 0, so a test against 0 says nothing. Subtract the "
                "result of a control, or see whether .interval() holds the value of chance."
            )
        return uncertainty.p_values(*effect._by_game(self.axes)).item()

    def summary(self, over: str | Sequence[str] = (), **interval_options: float) -> pd.DataFrame:
        """Tabulate the means.

        Args:
            over: As for `mean`.
            **interval_options: Those of `interval`.

        Returns:
            A row for each cell, with its `mean`, its interval (`low`, `high`) and its count `n`.
        """
        mean, bounds = self.mean(over), self.interval(over, **interval_options)  # type: ignore[arg-type]
        columns = {"mean": mean, "low": bounds[0], "high": bounds[1], "n": self.count(over)}
        table = {name: column.to_numpy().ravel() for name, column in columns.items()}
        frame = pd.DataFrame(table, index=mean.to_series().index if mean.ndim else None)
        return self._with_names(frame.rename_axis(columns=self.name))

    def top(self, k: int = 10, *, correction: uncertainty.Correction = "holm") -> pd.DataFrame:
        """Find the cells with the largest effects, whichever their sign.

        Args:
            k: How many to give.
            correction: How `p` allows for the number of cells that these were picked from. With
                `"holm"`, a `p` below 0.05 anywhere in the grid has at most a 5% chance where no
                cell has an effect. With `"fdr"`, about 5% of such cells are false (Benjamini and
                Hochberg). `None` makes no allowance.

        Returns:
            Their rows of the `summary`: of the `change`, if there is a baseline. Each interval is
            for its cell alone. A column `p` tests against 0, or for an AUC against 0.5, where the
            measure could fall on either side of that.
        """
        effect = self._effect()
        if not effect.axes:
            return effect.summary()
        means = effect.mean()
        sizes = pd.Series(abs(means.to_numpy()).ravel()).dropna().nlargest(k)
        places = np.unravel_index(sizes.index.to_numpy(), means.shape)
        cells = {a: xr.Variable("cell", i) for a, i in zip(means.dims, places, strict=True)}
        labels = means.to_series().index[sizes.index]
        table = effect._with(effect.data.isel(cells)).summary().set_axis(labels)
        if effect.limits[0] < effect.chance < effect.limits[1]:
            sums, weights = effect._by_game(())
            p = uncertainty.p_values(sums - effect.chance * weights, weights)
            table["p"] = uncertainty.corrected(p, correction)[sizes.index]
        return self._with_names(table)

    def to_frame(self) -> pd.DataFrame:
        """Returns a data frame with a row for each position and cell."""
        return self.data.to_dataframe().reset_index()

    def plot(
        self,
        path: PathLike | None = None,
        *,
        board: BoardLike | None = None,
        ax: Panel | Sequence[Panel] | None = None,
    ) -> Figure:
        """Draw the mean, or the mean change if there is a baseline, as suits the axes.

        The real board's squares are drawn from the mover's side if White moves in some of the
        positions and Black in others.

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

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}: {size:,}" for axis, size in self.data.sizes.items())
        mean = self.mean()
        if mean.ndim in (1, 2):
            body = mean.to_pandas().to_string(float_format="{:.3f}".format, max_rows=24)
        elif mean.ndim == 0:
            body = f"mean {mean.item():.4g}"
        else:
            body = "See .top(), .sel() and .summary()."
        if n_undefined := int(self.data.isnull().sum()):
            body += f"\n{n_undefined:,} of {self.data.size:,} numbers are undefined, and left out."
        return f"{type(self).__name__}: {self.name} ({sizes})\n{body}"

    def _with(self, data: xr.DataArray, limits: Limits | None = None) -> "Result":
        kept: dict[str, Any] = {name: getattr(self, name) for name in ("about", "names", "side")}
        return Result(data, limits=limits or self.limits, **kept)

    def _combined(self, data: xr.DataArray, parts: Sequence["Result"], limits: Limits) -> "Result":
        if len({part.side == "mover" for part in parts if regrouping.square_axes(part.data)}) > 1:
            raise ValueError(
                "One result is from the mover's side and another is not. Call from_mover() on all."
            )
        about = self.about
        if any(part.about != about for part in parts):
            about = {"parts": [part.about for part in parts]}
        names = self.names if all(part.names == self.names for part in parts) else {}
        side = self.side if all(part.side == self.side for part in parts) else None
        return Result(data, limits=limits, about=about, names=names, side=side)

    def _indexer(self, axis: str, wanted: Any) -> Any:
        if isinstance(wanted, Each):
            if len(wanted.values) != self.data.sizes["position"]:
                raise ValueError(
                    f"Each(...) has {len(wanted.values)} labels. Give one per position."
                )
            return xr.DataArray(
                as_array(wanted.values), {"position": self.data["position"].variable}, "position"
            )
        if isinstance(wanted, Mapping):
            raise TypeError(f"For a label in each position, write {axis}=Each(labels).")
        if axis == "feature" and isinstance(wanted, str) and wanted in self.names.values():
            wanted = [feature for feature, name in self.names.items() if name == wanted]
            wanted = [feature for feature in wanted if feature in self.data[axis].to_numpy()]
            return wanted[0] if len(wanted) == 1 else wanted
        if isinstance(wanted, list | np.ndarray | pd.Series) and axis != "position":
            listed = pd.Series(
                list(np.atleast_1d(wanted)) if isinstance(wanted, np.ndarray) else list(wanted)
            )
            if listed.dtype != bool and listed.duplicated().any():
                raise ValueError(
                    f"Some of these labels of {axis} repeat, and every position would get all of "
                    f"them. For one in each position, write {axis}=Each(labels)."
                )
        return wanted

    def _with_names(self, table: pd.DataFrame) -> pd.DataFrame:
        if not (self.names and "feature" in table.index.names):
            return table
        features = table.index.get_level_values("feature")
        return table.assign(name=[self.names.get(feature, "") for feature in features])

    def _counted(self) -> xr.DataArray:
        if "counted" not in self.data.coords:
            return self.data.notnull()
        return self.data.notnull() & (self._coordinate("counted").variable > 0)

    def _pulls(self) -> np.ndarray:
        """How far each number moves its cell's mean, to first order. NaN for a single game."""
        weights = self._weights().transpose(*self.data.dims).to_numpy()
        n_games = (self._by_game(())[1] != 0).sum(0).reshape(weights.shape[1:])
        residuals = np.nan_to_num(self.values) - self.mean().to_numpy() * weights
        with np.errstate(invalid="ignore", divide="ignore"):
            # Residuals about a sample's own mean are a little too small.
            widening = np.where(n_games > 1, np.sqrt(n_games / (n_games - 1)), np.nan)
            return residuals / weights.sum(0) * widening

    def _effect(self) -> "Result":
        return self.change() if "unedited" in self.data.coords else self

    def _coordinate(self, name: str) -> xr.DataArray:
        if name not in self.data.coords:
            raise ValueError(f"This result has no {name} run to compare with.")
        return self.data[name].reset_coords(drop=True)

    def _without_scalars(self) -> xr.DataArray:
        """The data without the labels that `sel` leaves behind for the axes that it drops."""
        return self.data.drop_vars([name for name, c in self.data.coords.items() if not c.ndim])

    def _weights(self) -> xr.DataArray:
        """What each number adds to its mean's denominator."""
        if "gap" not in self.data.coords:
            return self.data.notnull()
        return self.data.notnull() * self._coordinate("gap").fillna(0).variable

    def _pooled_axes(self, over: str | Sequence[str]) -> list[str]:
        return ["position", *([over] if isinstance(over, str) else over)]

    def _by_game(self, over: str | Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each game's sum and weight in each cell, as [game, cell]."""
        games, game_of = np.unique(self.data["game"], return_inverse=True)

        def totals(array: xr.DataArray) -> np.ndarray:
            further = self._pooled_axes(over)[1:]
            by_position = array.sum(further, dtype=float) if further else array.fillna(0)
            rows = by_position.transpose("position", ...).to_numpy().reshape(len(game_of), -1)
            by_game = np.zeros((len(games), rows.shape[1]))
            np.add.at(by_game, game_of, rows.astype(float))
            return by_game

        return totals(self.data), totals(self._weights())

    def _check_same_measure(self, other: "Result") -> None:
        if self.name != other.name:
            raise ValueError(
                f"One result is of {self.name} and the other of {other.name}, so their difference "
                "means nothing. If they do measure one thing, give them one name with .map."
            )

    def _check_same_positions(self, other: "Result", verb: str) -> None:
        known = [
            n for n in ("game", "identity") if n in self.data.coords and n in other.data.coords
        ]
        if not all(np.array_equal(self.data[name], other.data[name]) for name in known):
            raise ValueError(
                f"Only results for the same positions, in one order, can be {verb}. For other "
                "positions, use a.compare(b)."
            )

    def _check_positions_stand_alone(self) -> None:
        if "counted" in self.data.coords:
            raise ValueError(
                f"{self.name} compares positions with one another, so a part of them does not give "
                "the score of that part. Score those positions anew, as with auc_result(among=...)."
            )


def _about(given: Games, on_board: bool) -> dict[str, np.ndarray]:
    """What a result remembers of its positions."""
    if isinstance(given, pd.DataFrame | xr.DataArray) or not isinstance(given, Sample):
        return {"game": as_array(given)}
    about = {name: getattr(given, name) for name in ("game", "identity") if hasattr(given, name)}
    positions: Any = getattr(given, "positions", given)
    if on_board and hasattr(positions, "white_to_move"):
        about |= {"fen": positions.fens, "white_to_move": positions.white_to_move}
    return about
