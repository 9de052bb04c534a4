"""Reading compressed text, and writing files whole or not at all."""

import bz2
import gzip
import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import platformdirs
import psutil
from safetensors import SafetensorError

from maialens.progress import progress_bar

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
_FORMAT_KEY = "maialens_format"

_OPENERS: dict[str, Callable[..., IO[Any]]] = {
    ".zst": zstd.open,
    ".gz": gzip.open,
    ".bz2": bz2.open,
}
COMPRESSED_SUFFIXES = tuple(_OPENERS)

MAX_CHARACTERS = 8_000_000
"""In one line or one game. An annotated game has some 10,000, and a large repertoire 1,000,000."""


def format_stamp() -> dict[str, int]:
    """What marks everything that maialens stores."""
    return {_FORMAT_KEY: FORMAT_VERSION}


def check_format(metadata: Mapping[str, Any], path: Path, *, required: bool = True) -> None:
    """Refuse what a later maialens wrote and, if `required`, what maialens did not write."""
    if _FORMAT_KEY not in metadata:
        if required:
            raise ValueError(f"{path} was not written by maialens, and is left as it is.")
    elif int(metadata[_FORMAT_KEY]) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {metadata[_FORMAT_KEY]}, and this maialens reads up to "
            f"{FORMAT_VERSION}. Upgrade maialens."
        )


def cache_folder() -> Path:
    """Where downloads and engine answers are kept: `$MAIALENS_CACHE`, or the user's cache."""
    return Path(os.environ.get("MAIALENS_CACHE") or platformdirs.user_cache_dir("maialens"))


def read_lines(path: PathLike, *, progress: bool = True) -> Iterator[str]:
    """Stream the lines of a plain, `.zst`, `.gz` or `.bz2` file. A cut-off archive is an error."""
    path = Path(path).expanduser()
    opener = _OPENERS.get(path.suffix.lower(), open)
    if opener is not open and not path.stat().st_size:
        raise ValueError(f"{path} is cut off or damaged (it is empty). Fetch it again.")
    with (
        # Only names and prose are ever outside ASCII, and neither is read.
        opener(path, "rt", encoding="utf-8-sig", errors="replace") as text,
        progress_bar(f"Reading {path.name}", path.stat().st_size, "B", show=progress) as bar,
    ):
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_CHARACTERS + 1), "")):
                if len(line) > MAX_CHARACTERS:
                    raise ValueError(f"{path} has a line of over {MAX_CHARACTERS:,} characters.")
                if "\0" in line:
                    raise ValueError(
                        f"{path} is not UTF-8 text: line {number + 1} holds a zero byte. If it is "
                        "UTF-16, save it as UTF-8; if it is compressed, give it its ending."
                    )
                if number % 1024 == 0:
                    bar.update(os.lseek(text.fileno(), 0, os.SEEK_CUR) - bar.n)
                yield line
            bar.update(bar.total - bar.n)
        except (EOFError, OSError, zlib.error, zstd.ZstdError) as error:
            raise ValueError(f"{path} is cut off or damaged ({error}). Fetch it again.") from error


def sample_digest(path: Path) -> str:
    """A hash of a file's size and its first 64 MB: a month of Lichess is too long to hash whole."""
    with path.open("rb") as file:
        return hashlib.sha256(b"%d:" % path.stat().st_size + file.read(2**26)).hexdigest()[:16]


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON object, stamped, whole or not at all."""
    with atomic(path) as draft:
        draft.write_text(json.dumps(format_stamp() | dict(content), indent=1, allow_nan=False))


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or was not written by maialens ({error}).") from error
    check_format(content, path)
    return content


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, and move what was written there to `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=path.parent, prefix=f"{_own_scratch()}{os.getpid()}-"
    ) as scratch:
        draft = Path(scratch, path.name)
        try:
            yield draft
        except SafetensorError as error:
            # How safetensors reports a full disk.
            raise OSError(f"Could not write {path}: {error}") from error
        draft.replace(path)


def clear_scratch(folder: Path) -> None:
    """Remove what killed processes of this machine were still writing in a folder."""
    for scratch in list(folder.glob(f"{_own_scratch()}*")):
        if not psutil.pid_exists(int(scratch.name.split("-")[-2])):
            shutil.rmtree(scratch)


def _own_scratch() -> str:
    return f".maialens-partial-{zlib.crc32(platform.node().encode()):x}-"
