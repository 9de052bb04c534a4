"""Any network's weights on disk: torch's files and safetensors."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from maialens.files import PathLike, atomic, check_format, format_stamp

WEIGHTS_FILE = "model.safetensors"


def find(source: PathLike, known_names: Collection[str]) -> Path:
    """A file, or the one in a folder from `write`."""
    path = Path(source).expanduser()
    path = path / WEIGHTS_FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Models known by name: {', '.join(known_names)}."
        )
    return path


def name_of(path: Path) -> str:
    """Never a bare name, which could pass for the released model of that name."""
    return f"{path.resolve().parent.name}/{path.name}"


def read(path: Path) -> dict[str, Tensor]:
    """A checkpoint's weights, in fp32."""
    if path.suffix == ".safetensors":
        check_format(_metadata(path), path, required=False)
    stored: Any
    try:
        if path.suffix == ".safetensors":
            stored = load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored = stored.get("model_state_dict", stored)
        return {key.removeprefix("module."): _as_fp32(tensor) for key, tensor in stored.items()}
    # A damaged pickle or zip can fail in nearly any way.
    except Exception as error:
        raise _unreadable(path, error) from error


def check(weights: Mapping[str, Tensor], like: Mapping[str, Tensor], path: Path, kind: str) -> None:
    """Refuse weights unless they are all there, finite and of the expected shapes."""
    common = like.keys() & weights.keys()
    faults = {
        "lacks": like.keys() - common,
        "has the unknown": weights.keys() - common,
        "has the wrong shape for": {key for key in common if weights[key].shape != like[key].shape},
        "has NaN or infinity in": {key for key in common if not weights[key].isfinite().all()},
    }
    for fault, keys in faults.items():
        if keys:
            raise ValueError(
                f"{path} is not a sound {kind} checkpoint: "
                f"it {fault} {', '.join(sorted(keys)[:3])}."
            )


def write(state: dict[str, Tensor], folder: PathLike) -> Path:
    path = Path(folder).expanduser() / WEIGHTS_FILE
    if path.exists() and not _metadata(path).keys() >= format_stamp().keys():
        raise FileExistsError(f"{path} was not written by maialens. Save to another folder.")
    weights = {key: tensor.cpu().contiguous() for key, tensor in state.items()}
    with atomic(path) as partial:
        save_file(
            weights, partial, metadata={key: str(value) for key, value in format_stamp().items()}
        )
    return path


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise _unreadable(path, error) from error


def _as_fp32(tensor: Tensor) -> Tensor:
    # A copy, so that the model does not depend on a mapped file that may be replaced.
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is cut off, or is not a checkpoint that holds only weights "
        f"({type(error).__name__}). Fetch it again."
    )
