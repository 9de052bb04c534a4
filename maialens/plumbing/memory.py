"""How much memory a job may take, and refusing beforehand what would not fit."""

import ctypes
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the file with the limit, the one with the usage, and the entries of
# `memory.stat` for the page cache, which counts as usage although the kernel gives it up.
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def chunk_budget(device: torch.device) -> int:
    """How many bytes one chunk of positions may take. It does not depend on what is free, so that
    a run's chunks, and with them its rounding, are the same every time."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 4
    return 2**30


@cache
def reuse_freed_memory() -> None:
    """Have glibc's allocator reuse the memory of activations, which it would otherwise hand back to
    the system after every layer. Mapping it again takes up to a third of a pass.

    See `man mallopt`. Other C libraries are left as they are.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, n_bytes in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**28)):
            ctypes.CDLL(None).mallopt(option, n_bytes)


def require_memory(
    n_bytes: int, what: str, way_out: str, device: torch.device | None = None
) -> None:
    """Raise `MemoryError` if so many bytes would not fit.

    On the CPU, the limits of a container, a cluster job and `ulimit -v` count too.

    Args:
        n_bytes: The size of what is about to be made.
        what: Its name, as the subject of the error's first sentence.
        way_out: The sentence that tells the user how to need less.
        device: Where it would be kept. By default, in the CPU's memory.
    """
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        rooms = [(torch.cuda.mem_get_info(device)[0] + cached, "of the GPU is free")]
    else:
        rooms = [(psutil.virtual_memory().available, "is free")]
        rooms += [(n, "is free within this container's or job's limit") for n in _cgroup_rooms()]
        rooms += [(n, "is free within `ulimit -v`") for n in _address_space_room()]
    available, where = min(rooms)
    if n_bytes > available:
        raise MemoryError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and {max(available, 0) / 1e9:,.1f} GB "
            f"{where}. {way_out}"
        )


def _cgroup_rooms() -> Iterator[int]:
    for folder, (limit, usage, page_cache) in _limited_cgroups():
        try:
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # The limit was lifted, or a sandbox hides these files.
            continue
        yield room + sum(int(stat.get(entry, 0)) for entry in page_cache)


@cache
def _limited_cgroups() -> list[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    """This process's cgroup and those above it, where they have a memory limit."""
    found = []
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, files = (_CGROUPS / controllers, _V1) if controllers else (_CGROUPS, _V2)
        # A container may be told the host's path, while its own cgroup is mounted as the root.
        own = PurePosixPath(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            limit = _text(folder / files[0]).strip()
            # For no limit, v2 says "max" and v1 gives nearly 2 ** 63.
            if limit.isdigit() and int(limit) < 2**62:
                found.append((folder, files))
    return found


def _address_space_room() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
