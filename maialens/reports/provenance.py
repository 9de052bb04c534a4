"""Which code made a result. The version number alone does not change between commits."""

import hashlib
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict


class Code(TypedDict):
    """The code that made a result."""

    version: str | None
    """The version of maialens, or `None` for a result of format 1, which has no record."""
    digest: str | None
    """A hash of the Python source of maialens and its adapters, or `None` likewise."""


UNRECORDED = Code(version=None, digest=None)


@cache
def present_code() -> Code:
    """The code that is running. It is read once, so a later edit on disk does not count."""
    adapters = (entry.module.split(".")[0] for entry in entry_points(group="maialens.models"))
    specs = filter(None, map(find_spec, sorted({"maialens", *adapters})))
    folders = [Path(place) for spec in specs for place in spec.submodule_search_locations or ()]
    return Code(version=version("maialens"), digest=source_digest(folders))


def source_digest(folders: list[Path]) -> str:
    """A hash of the Python files in some folders, which is the same on every platform."""
    digest = hashlib.sha256()
    for folder in folders:
        for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.py")):
            if (folder / name).is_file():  # An editor's lock may be a dangling link.
                source = (folder / name).read_bytes().replace(b"\r\n", b"\n")
                digest.update(f"{name}:{len(source)}:".encode() + source)
    return digest.hexdigest()[:16]
