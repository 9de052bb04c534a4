"""Files fetched once into the user's cache. `fetch` accepts them only on their SHA-256."""

import shutil
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from maialens.files import OWN_PREFIX, atomic, cache_folder, sha256_of
from maialens.locks import locked

RETRIES = 2
"""How often a dropped connection is taken up again before the next source is tried."""


class DownloadError(RuntimeError):
    """A file could not be fetched whole."""


def fetch_from_hub(repository: str, file_name: str, *, loader: str) -> Path:
    """A file from a Hugging Face repository, which the hub's client caches.

    `loader` names the function that takes a copy fetched by hand, for the error message.
    """
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(repository, file_name))
    # The client passes on whatever its HTTP library raises.
    except Exception as error:
        raise DownloadError(
            f"Could not download {file_name}: {error}\nGet it from the Hugging Face repository "
            f"{repository}, and pass its path: {loader}('path/to/{file_name}')"
        ) from error


def fetch(
    sources: Mapping[str, str],
    file_name: str,
    sha256: str,
    *,
    how_to_pass: str,
    local_copies: Sequence[Path] = (),
) -> Path:
    """A file with a known checksum, downloaded unless it is on this machine already.

    Args:
        sources: The addresses to try in turn, each with a few words on whose it is.
        file_name: The file's name in the cache.
        sha256: The checksum that the file must have, wherever it comes from.
        how_to_pass: How to use a copy fetched by hand, for the error message.
        local_copies: Places where another program may have put the file. They are only read.

    Returns:
        The path of the file, in the cache or among `local_copies`.
    """
    path = cache_folder() / "models" / file_name
    if _matches(path, sha256):
        return path
    for copy in local_copies:
        if _matches(copy, sha256):
            _say(f"Using {copy.absolute()}, which has the released file's SHA-256.")
            return copy
    unfinished, failures = path.with_name(f"{OWN_PREFIX}download-{file_name}"), []
    with locked(path.parent, wait=True):
        if _matches(path, sha256):  # Another process fetched it while this one waited.
            return path
        for url, whose in sources.items():
            # A folder for each address, so that bytes from two are never joined.
            folder = unfinished / f"{zlib.crc32(url.encode()):x}"
            try:
                arrived = _download(url, folder / file_name, sha256)
            # gdown passes on whatever its HTTP client and HTML parser raise.
            except Exception as error:
                failures.append(f"  {url} ({whose}): {' '.join(str(error).split())}\n")
                _say(f"Could not get {file_name} from {whose}.")
                continue
            with atomic(path) as draft:
                arrived.replace(draft)
            shutil.rmtree(unfinished)
            _say(f"Got {file_name} from {whose}, {url}. It has the released file's SHA-256.")
            return path
        if not (n_kept := _size(unfinished)):
            shutil.rmtree(unfinished, ignore_errors=True)
    kept = f"The {n_kept:,} bytes that arrived are kept, and the same call goes on from there.\n"
    raise DownloadError(
        f"Could not download {file_name}:\n{''.join(failures)}{kept if n_kept else ''}"
        f"Get it from {next(iter(sources))} (SHA-256 {sha256}) and pass its path: {how_to_pass}"
    )


def _download(url: str, path: Path, sha256: str) -> Path:
    """gdown keeps what has arrived beside `path`, and asks only for the rest."""
    import gdown  # Slow to import, and seldom needed.

    path.parent.mkdir(parents=True, exist_ok=True)
    n_before = _size(path.parent)
    try:
        gdown.download(url, str(path), use_cookies=False, timeout=60, resume=True, retries=RETRIES)
    except gdown.exceptions.DownloadError as error:
        # Start afresh only if the server would not send the rest. A quota raises a subclass.
        stuck = 0 < n_before == _size(path.parent)
        if not stuck or isinstance(error, gdown.exceptions.FileURLRetrievalError):
            raise
    else:
        if (found := sha256_of(path)) == sha256:
            return path
        if not n_before:
            path.unlink()
            raise ValueError(f"What arrived has SHA-256 {found}, and was discarded.")
    shutil.rmtree(path.parent)
    return _download(url, path, sha256)


def _matches(path: Path, sha256: str) -> bool:
    try:
        return sha256_of(path) == sha256
    except OSError:
        return False


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
