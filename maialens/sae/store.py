"""Activations on disk: a folder of safetensors shards, each holding every hook point."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maialens.files import PathLike, atomic, read_json, write_json
from maialens.folders import RECORD, claim_folder
from maialens.sae.activations import Activations, Site

_FINISHED = "finished.json"


def open_store(folder: PathLike) -> dict[str, Activations]:
    """The activations that `collect(..., store=folder)` wrote, by hook name."""
    folder = Path(folder).expanduser().absolute()
    if not (folder / _FINISHED).exists():
        raise FileNotFoundError(
            f"{folder} is not a finished store. Run collect(..., store=...) again."
        )
    shards = list(enumerate(read_json(folder / _FINISHED)["shards"]))
    sites = read_json(folder / RECORD)["settings"]["sites"]
    return {
        name: Activations(Site(**site), [partial(_read, folder, *shard, name) for shard in shards])
        for name, site in sites.items()
    }


def write_store(
    store: PathLike,
    sites: list[Site],
    settings: dict[str, str],
    parts: Iterator[Any],
    run: Callable[[Iterator[Any]], Iterator[dict[str, Tensor]]],
) -> dict[str, Activations]:
    """A shard for each part. Whatever is there already must be of the same positions."""
    made_by = {"sites": {site.hook_name: asdict(site) for site in sites}} | settings
    folder = claim_folder(store, made_by, ["shard-*", _FINISHED])
    finished = read_json(folder / _FINISHED)["shards"] if (folder / _FINISHED).exists() else None
    digests: list[str] = []
    running: deque[int] = deque()

    def missing() -> Iterator[Any]:
        for index, part in enumerate(parts):
            digests.append(digest := part.digest)
            if finished and finished[index : index + 1] != [digest]:
                raise _other_positions(folder)
            if _shard_path(folder, index).exists():
                _opened(folder, index, digest)
            else:
                running.append(index)
                yield part

    for shard in run(missing()):
        index, tensors = running.popleft(), {name: v.contiguous() for name, v in shard.items()}
        with atomic(_shard_path(folder, index)) as draft:
            save_file(tensors, draft, {"positions": digests[index]})
    if _shard_path(folder, len(digests)).exists() or digests != (finished or digests):
        raise _other_positions(folder)
    write_json(folder / _FINISHED, {"shards": digests})
    return open_store(folder)


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def _read(folder: Path, index: int, digest: str, hook_name: str) -> Tensor:
    return _opened(folder, index, digest).get_tensor(hook_name)


def _opened(folder: Path, index: int, digest: str) -> Any:
    path = _shard_path(folder, index)
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is damaged or missing. Remove it, and collect again.") from error
    if file.metadata() != {"positions": digest}:
        raise _other_positions(folder)
    return file


def _other_positions(folder: Path) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds the activations of other positions. Use another folder."
    )
