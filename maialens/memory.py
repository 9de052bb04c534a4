"""Refusing beforehand what would not fit in memory."""

import psutil
import torch


def require_memory(
    n_bytes: int, what: str, way_out: str, device: torch.device | None = None
) -> None:
    on_gpu = device is not None and device.type == "cuda"
    if on_gpu:
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        available = torch.cuda.mem_get_info(device)[0] + cached
    else:
        available = psutil.virtual_memory().available
    if n_bytes > available:
        raise MemoryError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB "
            f"{'of the GPU ' if on_gpu else ''}is free. {way_out}"
        )
