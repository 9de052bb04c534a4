"""A small object on disk: a safetensors file of its tensors, with its other fields as JSON."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import UInt8
from torch import Tensor

from maialens.plumbing.checksums import read_tensors, write_tensors
from maialens.plumbing.files import DamagedError, PathLike

T = TypeVar("T")
_CURE = "Restore it from a copy."


def write_record(
    path: PathLike, kind: str, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]
) -> Path:
    """Write the file whole or not at all, over no file but an earlier one of the same kind."""
    if (path := Path(path).expanduser()).exists():
        try:
            read_record(path, kind)
        except (ValueError, IsADirectoryError):
            raise FileExistsError(f"{path} is not a saved {kind}. Save to another file.") from None
    write_tensors(path, tensors, kind=kind, fields=fields)
    return path


def read_record(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the fields that `write_record` was given."""
    tensors, metadata = read_tensors(path := Path(path).expanduser(), _CURE)
    if metadata.get("kind") != kind or metadata.get("checksums", {}).keys() != tensors.keys():
        raise DamagedError(f"{path} is damaged, or is not a saved {kind}.")
    # Copies, so that the object does not depend on a mapped file that may be replaced.
    return {name: x.clone() for name, x in tensors.items()}, metadata["fields"]


def packed(save: Callable[[Path], Path]) -> UInt8[Tensor, " byte"]:
    """The file that `save` writes, as a tensor that a record can hold."""
    with tempfile.TemporaryDirectory() as folder:
        return torch.from_numpy(np.fromfile(save(Path(folder, "packed")), np.uint8))


def unpacked(content: UInt8[Tensor, " byte"], load: Callable[[Path], T]) -> T:
    """What `load` makes of a file that was `packed`."""
    with tempfile.TemporaryDirectory() as folder:
        content.numpy().tofile(path := Path(folder, "packed"))
        return load(path)
