"""One kind of result: a number for each position in each cell of a grid with named axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int
from torch import Tensor

from maialens.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Axes = Mapping[str, Sequence[Any] | np.ndarray]
"""The names of a grid's axes, and the labels along each."""


def as_floats(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().float().cpu().numpy()
    return values if values.dtype.kind == "f" else values.astype(float)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """NaN marks a position for which a number is undefined. Means and intervals leave those out."""

    data: xr.DataArray
    """Its first axis is `position`. Along that it has the coordinate `game`, and where they apply
    `unedited`, the metric without the edit, and `source`, the metric of the run patched from.
    A normalised result has `gap` instead, and its mean is the ratio of the two sums."""

    @classmethod
    def of(
        cls,
        name: str,
        values: Tensor | np.ndarray,
        game: Int[np.ndarray, " position"],
        axes: Axes | None = None,
        **baselines: Tensor | np.ndarray,
    ) -> Self:
        """From values of shape [position, *axes]."""
        grid = {axis: list(labels) for axis, labels in (axes or {}).items()}
        if reserved := grid.keys() & {
            "position",
            "game",
            "unedited",
            "source",
            "gap",
            "fen",
            "bound",
        }:
            raise ValueError(f"A result has its own {reserved.pop()!r}. Call the axis otherwise.")
        by_position = {"game": game} | {key: as_floats(value) for key, value in baselines.items()}
        coords: dict[str, Any] = grid | {
            key: ("position", value) for key, value in by_position.items()
        }
        coords["position"] = np.arange(len(game))
        return cls(xr.DataArray(as_floats(values), coords, dims=("position", *grid), name=name))

    @classmethod
    def ratio(
        cls,
        name: str,
        parts: Tensor | np.ndarray,
        wholes: Tensor | np.ndarray,
        game: Int[np.ndarray, " position"],
    ) -> Self:
        """A result whose mean is the sum of the parts over the sum of the wholes."""
        scale = as_floats(wholes).mean()
        return cls.of(name, as_floats(parts) / scale, game, gap=as_floats(wholes) / scale)

    @staticmethod
    def stack(axis: str, results: Mapping[Any, "Result"]) -> "Result":
        """Results for the same positions, side by side along a new first axis."""
        arrays = [result.data for result in results.values()]
        labels = pd.Index(list(results), name=axis)
        baselines = [name for name in ("unedited", "source", "gap") if name in arrays[0].coords]
        joined = xr.concat(
            arrays, labels, coords=baselines or "minimal", compat="equals", join="exact"
        )
        return Result(joined.transpose("position", axis, ...))

    @property
    def name(self) -> str:
        return str(self.data.name)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes other than `position`."""
        return tuple(str(dim) for dim in self.data.dims if dim != "position")

    @property
    def values(self) -> np.ndarray:
        """[position, *axes]"""
        return self.data.to_numpy()

    def sel(self, **labels: Any) -> "Result":
        """A part of the grid, by label: `result.sel(layer=1, head=[0, 3])`."""
        if np.isscalar(labels.get("position")):
            labels["position"] = [labels["position"]]
        return Result(self.data.sel(labels))

    def mean(self, over: str | Sequence[str] = ()) -> xr.DataArray:
        """The mean over positions, and over any further axes."""
        pooled = self._pooled_axes(over)
        weights = self._weights().sum(pooled)
        return (self.data.sum(pooled, dtype=float) / weights.where(weights != 0)).rename(self.name)

    def count(self, over: str | Sequence[str] = ()) -> xr.DataArray:
        """How many numbers are behind each mean."""
        return self.data.count(self._pooled_axes(over))

    def interval(
        self,
        over: str | Sequence[str] = (),
        *,
        confidence: float = 0.95,
        n_resamples: int = 2000,
        seed: int = 0,
    ) -> xr.DataArray:
        """A percentile bootstrap interval for `mean(over)`, along a new axis `bound`.

        Whole games are resampled, since positions of one game are not independent. A mean that
        rests on a single game has no interval: its bounds are NaN.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence={confidence} must lie between 0 and 1, as 0.95 does.")
        mean, pooled = self.mean(over), self._pooled_axes(over)
        games, game_of = np.unique(self.data["game"], return_inverse=True)

        def by_game(array: xr.DataArray) -> np.ndarray:
            ordered = array.transpose(*pooled, *mean.dims).to_numpy()
            rows = ordered.reshape(len(game_of), -1, mean.size)
            totals = np.zeros((len(games), mean.size))
            np.add.at(totals, game_of, np.nansum(rows, axis=1, dtype=float))
            return totals

        sums, counts = by_game(self.data), by_game(self._weights())
        random = np.random.default_rng(seed)
        means = []
        # A hundred at a time: the draws for all of them could outgrow memory.
        for size in np.diff([*range(0, n_resamples, 100), n_resamples]):
            draws = random.multinomial(len(games), np.full(len(games), 1 / len(games)), size)
            with np.errstate(invalid="ignore", divide="ignore"):
                means.append((draws @ sums) / (draws @ counts))
        bounds, enough = np.full((2, mean.size), np.nan), (counts != 0).sum(0) > 1
        tails = [(1 - confidence) / 2, (1 + confidence) / 2]
        bounds[:, enough] = np.nanquantile(np.concatenate(means)[:, enough], tails, axis=0)
        # An AUC is resampled through a linear approximation, which does not know its range.
        bounds = bounds.clip(0, 1) if self.name == "AUC" else bounds
        return mean.expand_dims(bound=["low", "high"]).copy(data=bounds.reshape(2, *mean.shape))

    def estimate(self) -> dict[str, float]:
        """The `mean` over positions and all axes, its 95% interval (`low`, `high`), and `n`."""
        return self.summary(over=self.axes).to_dict("records")[0]

    def averaged(self, *axes: str) -> "Result":
        """Each position's mean over some axes."""
        return Result(self.data.mean(axes))

    def where(self, condition: Any) -> "Result":
        """Undefined outside a condition: a flag for each position, or an xarray of flags."""
        flags = (
            condition if isinstance(condition, xr.DataArray) else xr.Variable("position", condition)
        )
        return Result(self.data.where(flags))

    def __sub__(self, other: "Result") -> "Result":
        """The difference in each position, whose interval is a paired comparison."""
        if not np.array_equal(self.data["game"], other.data["game"]):
            raise ValueError("Only results for the same positions can be subtracted.")
        if "gap" in self.data.coords or "gap" in other.data.coords:
            raise ValueError("A share's mean is a ratio of sums. Subtract the changes instead.")
        mine, theirs = (r.data.reset_coords(drop=True) for r in (self, other))
        difference = xr.apply_ufunc(np.subtract, mine, theirs, join="exact")
        named = difference.rename(f"difference in {self.name}")
        return Result(named.assign_coords(game=self.data["game"].variable))

    def p_value(self) -> float:
        """Wilcoxon's signed-rank test that games' means are centred on 0: for a `change()` or a
        difference, a paired test."""
        from scipy import stats

        # SciPy keeps the type, and in fp32 a small p would come out as 0.
        by_position = self.data.astype(float).mean(self.axes).to_series()
        by_game = by_position.groupby(self.data["game"].to_numpy()).mean().dropna()
        return float(stats.wilcoxon(by_game).pvalue) if by_game.any() else 1.0

    def change(self) -> "Result":
        """The metric less its value in the unedited run."""
        change = (self.data - self._baseline("unedited")).rename(f"change in {self.name}")
        return Result(change.drop_vars(["unedited", "source"], errors="ignore"))

    def normalized(self) -> "Result":
        """The change as a share of the mean gap to the run that was patched from: 0 is no effect,
        and 1 is all of it."""
        gaps = self._baseline("source") - self._baseline("unedited")
        if not (abs(gap := gaps.mean("position")) > 1e-5).all():
            raise ValueError(
                f"The clean and the corrupt run have the same mean {self.name}, so there is no "
                "gap to take a share of. Use .change(), or inputs that the metric tells apart."
            )
        shares = (self.change().data / gap).where(gaps.notnull())
        # Kept, since the gap is an estimate too: an interval must resample it with the change.
        return Result(
            shares.assign_coords(gap=gaps / gap).rename(f"share of the gap in {self.name}")
        )

    def summary(self, over: str | Sequence[str] = (), **interval_options: Any) -> pd.DataFrame:
        """A row for each cell: its mean, its interval, and how many numbers are behind them."""
        mean, bounds = self.mean(over), self.interval(over, **interval_options)
        columns = {"mean": mean, "low": bounds[0], "high": bounds[1], "n": self.count(over)}
        table = {name: column.to_numpy().ravel() for name, column in columns.items()}
        frame = pd.DataFrame(table, index=mean.to_series().index if mean.ndim else None)
        return frame.rename_axis(columns=self.name)

    def top(self, k: int = 10) -> pd.DataFrame:
        """The summary of the `k` largest effects in size: of the change, if there is a baseline."""
        effect = self.change() if "unedited" in self.data.coords else self
        if not effect.axes:
            return effect.summary()
        sizes = effect.mean().to_series().abs().dropna().nlargest(k)
        where = sizes.index.to_frame(index=False)
        cells = effect.data.sel(
            {axis: xr.DataArray(where[axis].to_list(), dims="cell") for axis in where}
        )
        return Result(cells).summary().set_axis(sizes.index)

    def to_frame(self) -> pd.DataFrame:
        """A row for each position and cell."""
        return self.data.to_dataframe().reset_index()

    def on(self, batch: Any) -> "Result":
        """With the boards of its positions, if it is by square, so that a picture can show them."""
        if "square" not in self.axes or not hasattr(batch, "positions"):
            return self
        return Result(self.data.assign_coords(fen=("position", batch.positions.fens)))

    def plot(self, path: PathLike | None = None, *, board: Any = None) -> "Figure":
        """A figure of the mean, or of the mean change if there is a baseline, as suits the axes.

        Args:
            path: Save it here too, as PNG, SVG or PDF.
            board: Pieces to draw under squares. Those of a single position are drawn anyway.
        """
        from maialens.viz.results import plot_result

        return plot_result(self, path, board)

    def _repr_html_(self) -> str:
        from maialens.viz.notebook import result_html

        return result_html(self)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}: {size:,}" for axis, size in self.data.sizes.items())
        mean = self.mean()
        if mean.ndim in (1, 2):
            body = mean.to_pandas().to_string(float_format="{:.3f}".format, max_rows=24)
        else:
            body = (
                f"mean {mean.item():.4g}"
                if mean.ndim == 0
                else "See .top(), .sel() and .summary()."
            )
        n_undefined = int(self.data.isnull().sum())
        note = (
            f"\n{n_undefined:,} of {self.data.size:,} numbers are undefined, and left out."
            if n_undefined
            else ""
        )
        return f"{type(self).__name__}: {self.name} ({sizes})\n{body}{note}"

    def _weights(self) -> xr.DataArray:
        """What each number adds to its mean's denominator."""
        return self.data.notnull() * (
            self._baseline("gap").fillna(0) if "gap" in self.data.coords else 1.0
        )

    def _pooled_axes(self, over: str | Sequence[str]) -> list[str]:
        return ["position", *([over] if isinstance(over, str) else over)]

    def _baseline(self, name: str) -> xr.DataArray:
        if name not in self.data.coords:
            raise ValueError(f"This result has no {name} run to compare with.")
        return self.data[name].reset_coords(drop=True)
