"""A result's numbers, rearranged: into groups of positions, or onto the mover's side."""

from collections.abc import Hashable, Iterable

import chess
import numpy as np
import pandas as pd
import xarray as xr

from maialens.board.plies import mover_square
from maialens.measure.arrays import ArrayLike

_SQUARES = set(chess.SQUARE_NAMES)


def membership(axis: str, labels: ArrayLike, n_positions: int) -> xr.DataArray:
    """Flags by position and group. A position may be in several groups, or in none."""
    given = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(given) != n_positions or isinstance(labels, str):
        raise ValueError(f"{axis} has {len(given)} labels for {n_positions} positions.")
    column = pd.Series(given, dtype=object).explode().dropna()
    if column.empty:
        raise ValueError(f"No position has a label for {axis}.")
    if isinstance(getattr(labels, "dtype", None), pd.CategoricalDtype):
        groups = [group for group in labels.dtype.categories if group in set(column)]  # type: ignore[union-attr]
    else:
        groups = sorted(set(column), key=lambda label: (isinstance(label, str), label))
    flags = np.zeros((n_positions, len(groups)), dtype=bool)
    flags[column.index, column.map({group: i for i, group in enumerate(groups)}).astype(int)] = True
    # The bins of `pandas.cut` are named by their text, which can be drawn and saved.
    names = [str(group) if isinstance(group, pd.Interval) else group for group in groups]
    return xr.DataArray(flags, {axis: index_of(axis, names)}, dims=("position", axis))


def index_of(axis: str, labels: Iterable[Hashable]) -> pd.Index:
    given = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    has_text = any(isinstance(label, str) for label in given)
    return pd.Index(given, object if has_text else None, name=axis, tupleize_cols=False)


def square_axes(data: xr.DataArray) -> list[str]:
    """The axes, and the labels that `sel` has left of axes, that name squares of the board."""
    along = (name for name, c in data.coords.items() if c.dims in ((), (name,)))
    return [str(name) for name in along if are_squares(data[name].to_numpy().flat)]


def are_squares(labels: Iterable[Hashable]) -> bool:
    """Whether all are squares, or all the squares are among them beside cells such as "biases"."""
    return (found := set(labels)) <= _SQUARES or found >= _SQUARES


def can_be_mirrored(data: xr.DataArray) -> bool:
    """Whether each square along those axes has its mirror image beside it."""
    labels = [set(data[axis].to_numpy().flat) for axis in square_axes(data)]
    return all(names == set(map(_mirrored, names)) for names in labels)


def from_movers_side(data: xr.DataArray) -> xr.DataArray:
    """With the ranks of Black's positions flipped along every axis of squares."""
    flips = {axis: list(map(_mirrored, data[axis].to_numpy())) for axis in square_axes(data)}
    flipped, white = data.sel(flips), data["white_to_move"].variable
    coords = {
        name: coordinate.variable.where(white, flipped[name].variable)
        for name, coordinate in data.coords.items()
        if name not in data.dims and flips.keys() & {*coordinate.dims}
    }
    mixed = data.copy(data=data.variable.where(white, flipped.variable).to_numpy())
    return mixed.assign_coords(coords).drop_vars(["white_to_move", "fen"], errors="ignore")


def _mirrored(name: str) -> str:
    if name not in _SQUARES:
        return name
    return chess.SQUARE_NAMES[mover_square(chess.parse_square(name), False)]
