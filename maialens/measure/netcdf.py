"""A result on disk: a netCDF file that xarray opens without maialens.

The numbers are the variable `values`, and all else that a result knows is an attribute of it.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from maialens.files import DamagedError, PathLike, atomic, check_format, format_stamp

_ENGINE: Any = "h5netcdf"


def write(data: xr.DataArray, fields: dict[str, Any], path: PathLike) -> Path:
    """`fields` go into attributes as JSON. No file is replaced but an earlier result."""
    path = Path(path).expanduser()
    if path.exists():
        try:
            read(path)
        except ValueError:
            raise FileExistsError(f"{path} is not a result. Save to another file.") from None
    # netCDF has no column that mixes types, as the features 7 and "error" do.
    mixed = {
        str(name): labels.to_numpy().tolist()
        for name, labels in data.coords.items()
        if labels.dtype == object and not all(isinstance(x, str) for x in labels.to_numpy().flat)
    }
    as_text = {name: data[name].variable.copy(data=_text(data[name].variable)) for name in mixed}
    fields = fields | {"name": data.name, "labels": mixed}
    attrs = {name: json.dumps(value, default=_plain) for name, value in fields.items()}
    stored = data.assign_coords(as_text).rename("values").drop_attrs()
    stored = stored.assign_attrs(attrs | format_stamp() | {"long_name": str(data.name)})
    arrays = {"values": stored, **stored.coords}
    checked = {name: {"fletcher32": True} for name, x in arrays.items() if _is_numbers(x)}
    with atomic(path) as draft, draft.open("w+b") as file:
        stored.to_netcdf(file, engine=_ENGINE, encoding=checked)  # type: ignore[call-overload]
    return path


def read(path: PathLike) -> tuple[xr.DataArray, dict[str, Any]]:
    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            data = xr.load_dataarray(file, engine=_ENGINE, decode_timedelta=False)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise DamagedError(
                f"{path} is cut off or damaged, or is not a result ({error}). "
                "Restore it from a copy."
            ) from error
    check_format(data.attrs, path)
    fields = {
        k: json.loads(v) for k, v in data.attrs.items() if k not in ("long_name", *format_stamp())
    }
    for name, labels in fields.pop("labels").items():
        found = pd.Index(
            map(_hashable, labels if data[name].ndim else [labels]), object, tupleize_cols=False
        )
        data = data.assign_coords(
            {name: (data[name].dims, found.to_numpy().reshape(data[name].shape))}
        )
    return data.drop_attrs().drop_encoding().rename(fields.pop("name")), fields


def _is_numbers(array: xr.DataArray) -> bool:
    return array.dtype.kind in "iuf" and array.ndim > 0 and array.size > 0


def _text(labels: xr.Variable) -> np.ndarray:
    return np.array([str(label) for label in labels.to_numpy().flat], object).reshape(labels.shape)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise ValueError(f"The label {value!r} cannot be saved. Use numbers, text, or tuples of those.")


def _hashable(label: object) -> object:
    return tuple(map(_hashable, label)) if isinstance(label, list) else label
