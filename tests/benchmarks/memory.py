"""How much memory each call takes on `mini` beyond its inputs and its result. Linux only.

python -m tests.benchmarks.memory [NAME ...]

Each call runs in a process of its own, whose peak is reset just before it.
"""

import argparse
import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import maialens as ml
from tests.benchmarks.calls import CALLS

LIMIT = 500e6


def n_bytes(thing, seen):
    """Of the arrays in a result."""
    if id(thing) in seen or isinstance(thing, torch.nn.Module | ml.Positions):
        return 0
    seen.add(id(thing))
    if isinstance(thing, torch.Tensor | np.ndarray | xr.DataArray):
        return thing.nbytes
    parts = thing if isinstance(thing, tuple | list) else getattr(thing, "__dict__", thing)
    parts = parts.values() if isinstance(parts, dict) else parts
    return (
        sum(n_bytes(part, seen) for part in parts)
        if hasattr(parts, "__len__") and not isinstance(parts, str)
        else 0
    )


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, n_positions):
    model, sae = ml.HookedMaia.from_pretrained("mini", "cpu"), ml.load_sae("mini", "cpu")
    positions = ml.Positions.from_file(
        ml.bundled_games(), max_positions=n_positions, progress=False
    )
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    result = CALLS[name](model, positions, sae)
    return resident("VmHWM") - before, n_bytes(result, set()), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=list(CALLS))
    parser.add_argument("--positions", type=int, default=20_000)
    args = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sae_lens", "maialens.analysis.sweeps"])
    print(f"| call, on {args.positions:,} positions | result | beyond it | time |")
    for name in args.calls:
        with context.Pool(1) as pool:
            peak, result, seconds = pool.apply(measure, (name, args.positions))
        over = " (over)" if peak - result > LIMIT else ""
        print(
            f"| {name} | {result / 1e6:,.0f} MB | {(peak - result) / 1e6:,.0f} MB{over} "
            f"| {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
