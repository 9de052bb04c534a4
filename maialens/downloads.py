"""Files fetched once into the user's cache, and checked."""

import hashlib
from pathlib import Path

from maialens.files import atomic, cache_folder, clear_scratch


class DownloadError(RuntimeError):
    """A file could not be fetched whole."""


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(url: str, file_name: str, sha256: str, *, how_to_pass: str) -> Path:
    """The cached file, downloaded first unless it is there with the right checksum."""
    path = cache_folder() / "models" / file_name
    if path.is_file() and sha256_of(path) == sha256:
        return path
    clear_scratch(path.parent)
    import gdown  # Slow to import, and seldom needed.

    try:
        with atomic(path) as partial:
            gdown.download(url, str(partial), use_cookies=False, timeout=60)
            if (found := sha256_of(partial)) != sha256:
                raise ValueError(f"what arrived has SHA-256 {found}")
    except Exception as error:
        raise DownloadError(
            f"Could not download {file_name}: {error}\n"
            f"Get it from {url} (SHA-256 {sha256}) and pass its path: {how_to_pass}"
        ) from error
    return path
