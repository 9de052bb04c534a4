"""Activations on disk: a folder of safetensors shards, each holding every hook point."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from maialens.plumbing.checksums import read_tensors, write_tensors
from maialens.plumbing.files import DamagedError, PathLike, read_json, write_json
from maialens.plumbing.folders import RECORD, job_folder
from maialens.sae.activations import Activations, Origin, Site

_FINISHED = "finished.json"


def open_store(folder: PathLike) -> dict[str, Activations]:
    """Open the activations that `collect(..., store=folder)` wrote.

    Args:
        folder: The store. Its collection must have finished.

    Returns:
        The activations by hook name. A shard is read, and checked against its checksum, each
        time that it is used.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     written = ml.collect(model, positions, "hook_pooled", store=folder)["hook_pooled"]
    ...     open_store(folder)["hook_pooled"].load().equal(written.load())
    True
    """
    folder = Path(folder).expanduser().absolute()
    if not (folder / _FINISHED).exists():
        raise FileNotFoundError(
            f"{folder} is not a finished store. Run collect(..., store=...) again."
        )
    finished = read_json(folder / _FINISHED)
    digests = finished["shards"]
    sites = read_json(folder / RECORD)["settings"]["sites"]
    return {
        name: Activations(
            Site(**site),
            [partial(_read, folder, *shard, name) for shard in enumerate(digests)],
            digests,
            [Origin(*origin) for origin in finished.get("origins", ())],
        )
        for name, site in sites.items()
    }


def write_store(
    store: PathLike,
    sites: list[Site],
    settings: dict[str, str],
    parts: Iterator[Any],
    run: Callable[[Iterator[Any]], Iterator[dict[str, Tensor]]],
) -> dict[str, Activations]:
    """Write a shard for each part of the inputs, or finish a store of the same ones.

    Args:
        store: The folder, which is locked meanwhile.
        sites: The hook points, and the model that they belong to.
        settings: Whatever else decides the activations, such as their dtype.
        parts: The inputs of each shard. Each has a `digest`.
        run: Gives the activations by hook name for each of the parts that are missing, in order.

    Returns:
        What `open_store` gives.
    """
    made_by = {"sites": {site.hook_name: asdict(site) for site in sites}} | settings
    with job_folder(store, made_by, ["shard-*", _FINISHED]) as folder:
        _write_shards(folder, parts, run)
    return open_store(folder)


def _write_shards(
    folder: Path, parts: Iterator[Any], run: Callable[[Iterator[Any]], Iterator[dict[str, Tensor]]]
) -> None:
    finished = read_json(folder / _FINISHED)["shards"] if (folder / _FINISHED).exists() else None
    digests: list[str] = []
    origins: list[Origin] = []
    running: deque[int] = deque()

    def missing() -> Iterator[Any]:
        for index, part in enumerate(parts):
            digests.append(digest := part.digest)
            origins.append(Origin.of(part))
            if finished and finished[index : index + 1] != [digest]:
                raise _other_positions(folder)
            if _shard_path(folder, index).exists():
                _checked(folder, index, digest)
            else:
                running.append(index)
                yield part

    for shard in run(missing()):
        index = running.popleft()
        write_tensors(_shard_path(folder, index), shard, positions=digests[index])
    if _shard_path(folder, len(digests)).exists() or digests != (finished or digests):
        raise _other_positions(folder)
    if finished is None:
        write_json(folder / _FINISHED, {"shards": digests, "origins": origins})


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def _read(folder: Path, index: int, digest: str, hook_name: str) -> Tensor:
    return _checked(folder, index, digest, [hook_name])[hook_name]


def _checked(
    folder: Path, index: int, digest: str, hook_names: Iterable[str] | None = None
) -> dict[str, Tensor]:
    if not (path := _shard_path(folder, index)).exists():
        raise DamagedError(f"{path} is missing. Collect again, which writes only what is missing.")
    tensors, metadata = read_tensors(path, "Remove it, and collect again.", hook_names)
    if metadata.get("positions") != digest:
        raise _other_positions(folder)
    return tensors


def _other_positions(folder: Path) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds the activations of other positions. Use another folder."
    )
