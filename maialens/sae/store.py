"""Activations on disk: a folder of safetensors shards, each holding every hook point."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maialens.files import PathLike, atomic, read_json, write_json
from maialens.folders import RECORD, claim_folder
from maialens.sae.activations import Activations, Site

_FINISHED = "finished.json"


def open_store(folder: PathLike) -> dict[str, Activations]:
    """The activations that `collect(..., store=folder)` wrote, by hook name."""
    folder = Path(folder).expanduser()
    if not (folder / _FINISHED).exists():
        raise FileNotFoundError(
            f"{folder} is not a finished store. Run collect(..., store=...) again."
        )
    paths = [_shard_path(folder, i) for i in range(read_json(folder / _FINISHED)["n_shards"])]
    sites = [Site(**site) for site in read_json(folder / RECORD)["settings"]["sites"].values()]
    return {
        site.hook_name: Activations(
            site, [partial(_read_shard, path, site.hook_name) for path in paths]
        )
        for site in sites
    }


def write_store(
    store: PathLike,
    sites: list[Site],
    dtype: torch.dtype,
    parts: Iterator[Any],
    run: Callable[[Any], dict[str, Tensor]],
) -> dict[str, Activations]:
    """A shard for each part. Those that are there already must be of the same positions."""
    settings = {"sites": {site.hook_name: asdict(site) for site in sites}, "dtype": str(dtype)}
    folder = claim_folder(store, settings, ["shard-*", _FINISHED])
    other_data = FileExistsError(
        f"{folder} holds the activations of other positions. Use another folder."
    )
    n_shards = 0
    for n_shards, part in enumerate(parts, start=1):
        path, metadata = _shard_path(folder, n_shards - 1), {"positions": part.digest}
        if path.exists():
            with _opened(path) as file:
                if file.metadata() != metadata:
                    raise other_data
        elif (folder / _FINISHED).exists() and n_shards > read_json(folder / _FINISHED)["n_shards"]:
            raise other_data
        else:
            with atomic(path) as partial_file:
                save_file(
                    {name: values.contiguous() for name, values in run(part).items()},
                    partial_file,
                    metadata,
                )
    if _shard_path(folder, n_shards).exists():
        raise other_data
    write_json(folder / _FINISHED, {"n_shards": n_shards})
    return open_store(folder)


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def _read_shard(path: Path, hook_name: str) -> Tensor:
    with _opened(path) as file:
        return file.get_tensor(hook_name)


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is damaged or missing. Remove it, and collect again.") from error
