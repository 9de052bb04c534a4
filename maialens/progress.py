"""Progress bars."""

import sys

from tqdm.auto import tqdm


def progress_bar(description: str, total: int | None, unit: str, *, show: bool = True) -> tqdm:
    """A progress bar that appears only once a step has proved to be long."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=1.5,
        miniters=0,
        mininterval=0.2 if sys.stderr.isatty() else 5,
        disable=not show,
    )
