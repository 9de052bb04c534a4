"""Loading the nine released Maia-1 networks."""

from pathlib import Path
from typing import Any

import torch

from maialens import ChessModel, load_model
from maialens.reports import PathLike, cache_folder

NAMES = {elo: f"maia-{elo}" for elo in range(1100, 2000, 100)}


def maia1_folder(folder: PathLike | None) -> Path | None:
    """Find the nine networks without downloading any.

    Args:
        folder: Where they are, in which case they are checked at once.

    Returns:
        That folder; or without one, the cache if it has all nine.
    """
    if folder:
        maia1_networks(folder, "cpu")
        return Path(folder)
    cache = cache_folder() / "models"
    return cache if all(path.is_file() for path in _files_in(cache).values()) else None


def maia1_networks(
    folder: PathLike | None, device: str | torch.device | None
) -> dict[int, ChessModel]:
    """Load the nine networks, each checked by its content.

    Args:
        folder: Where their files are. Without it they are downloaded, once.
        device: Where they run.

    Returns:
        The networks by rating.
    """
    networks: dict[int, Any] = {}
    for elo, source in (NAMES if folder is None else _files_in(folder)).items():
        if isinstance(source, Path) and not source.is_file():
            raise FileNotFoundError(f"There is no file {source}.")
        networks[elo] = load_model(source, device)
        if networks[elo].name != NAMES[elo]:
            raise ValueError(
                f"{source} is not the released {NAMES[elo]}: its SHA-256 differs. Fetch it again."
            )
    return networks


def _files_in(folder: PathLike) -> dict[int, Path]:
    return {elo: Path(folder, f"{name}.pb.gz").expanduser() for elo, name in NAMES.items()}
