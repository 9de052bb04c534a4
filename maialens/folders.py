"""Folders that a long job fills, and that remember which job it was."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maialens.files import PathLike, clear_scratch, read_json, write_json

RECORD = "made-by.json"


def check_folder(folder: PathLike, settings: Mapping[str, Any], outputs: Sequence[str]) -> None:
    """Refuse a folder in which this job would mix with another's work, or overwrite anything.

    Args:
        settings: Everything that decides the job's result.
        outputs: Glob patterns for what the job writes there.
    """
    folder = Path(folder).expanduser()
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. Name a folder.")
    if (folder / RECORD).exists():
        stored = read_json(folder / RECORD)["settings"]
        if differences := _differences(stored, json.loads(json.dumps(settings))):
            raise FileExistsError(
                f"{folder} was made with other settings ({'; '.join(differences)}). "
                "Use another folder, or remove this one."
            )
    elif foreign := [path.name for pattern in outputs for path in folder.glob(pattern)]:
        raise FileExistsError(
            f"{folder} already has {foreign[0]}, which would be overwritten. Use another folder."
        )


def claim_folder(folder: PathLike, settings: Mapping[str, Any], outputs: Sequence[str]) -> Path:
    """Start a job in a folder that `check_folder` accepts, or resume it there."""
    check_folder(folder, settings, outputs)
    folder = Path(folder).expanduser()
    for written in (folder, *(path for pattern in outputs for path in folder.glob(pattern))):
        clear_scratch(written)
    write_json(folder / RECORD, {"settings": settings})
    return folder


def _differences(stored: Any, wanted: Any, name: str = "") -> list[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        keys = dict.fromkeys([*stored, *wanted])
        return [
            text for key in keys for text in _differences(stored.get(key), wanted.get(key), key)
        ]
    return [] if stored == wanted else [f"{name} was {stored!r}, and is now {wanted!r}"]
