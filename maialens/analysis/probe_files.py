"""A probe's scores, kept among the tensors of its file."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from torch import Tensor

from maialens.measure.result import Result


def as_bytes(result: Result) -> UInt8[Tensor, " byte"]:
    """The netCDF file of a result."""
    with tempfile.TemporaryDirectory() as folder:
        return torch.from_numpy(np.fromfile(result.save(Path(folder, "result.nc")), np.uint8))


def result_in(content: UInt8[Tensor, " byte"] | None) -> Any:
    if content is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        content.numpy().tofile(path := Path(folder, "result.nc"))
        return Result.load(path)
