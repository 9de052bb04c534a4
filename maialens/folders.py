"""Folders that a long job fills, and that remember which job it was."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maialens.files import SCRATCH_PREFIX, PathLike, read_json, write_json

RECORD = "made-by.json"


def claim_folder(folder: PathLike, settings: Mapping[str, Any], outputs: Sequence[str]) -> Path:
    """Start a job in a folder, or resume it. Another job's work is never mixed in or overwritten.

    Args:
        settings: Everything that decides the job's result.
        outputs: Glob patterns for what the job writes there.
    """
    folder, settings = Path(folder).expanduser(), json.loads(json.dumps(settings))
    if (folder / RECORD).exists():
        if differences := _differences(read_json(folder / RECORD)["settings"], settings):
            raise FileExistsError(
                f"{folder} was made with other settings ({'; '.join(differences)}). "
                "Use another folder, or remove this one."
            )
        # What a killed run was still writing.
        for scratch in list(folder.rglob(f"{SCRATCH_PREFIX}*")):
            shutil.rmtree(scratch, ignore_errors=True)
    else:
        if foreign := [path.name for pattern in outputs for path in folder.glob(pattern)]:
            raise FileExistsError(
                f"{folder} already has {foreign[0]}, which would be overwritten. Use another folder."
            )
        write_json(folder / RECORD, {"settings": settings})
    return folder


def _differences(stored: Any, wanted: Any, name: str = "") -> list[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        keys = dict.fromkeys([*stored, *wanted])
        return [
            text for key in keys for text in _differences(stored.get(key), wanted.get(key), key)
        ]
    return [] if stored == wanted else [f"{name} was {stored!r}, and is now {wanted!r}"]
