"""How much memory each call takes on `mini` beyond its inputs and its result. Linux only.

python -m tests.benchmarks.memory [NAME ...]
python -m tests.benchmarks.memory --shape bt4 [NAME ...]

With `--shape`, the calls that keep gradients run on a random network as large as Leela's BT4 or
Maia-3's 79M. A few positions fill their chunks, which should take about 1 GiB.

Each call runs in a process of its own, whose peak is reset just before it.
"""

import argparse
import ctypes
import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import maialens as ml
from maialens.plumbing.memory import chunk_budget
from maialens_adapters.leela import HookedLeela, LeelaConfig
from maialens_adapters.maia3 import HookedMaia3, Maia3Config
from tests.benchmarks.calls import CALLS

LIMIT, LARGE_LIMIT = 500e6, 1.25 * chunk_budget(torch.device("cpu"))
WIDE = {"d_model": 1024, "n_heads": 32, "d_policy": 1024, "d_square_summary": 32}
BT4 = WIDE | {"n_layers": 15, "d_mlp": 1536, "d_board_summary": 256, "n_templates": 256}
BT4 |= {"d_board_features": 512, "d_embed_mlp": 1536, "d_policy_embed": 1024}
MAIA3_79M = WIDE | {"n_layers": 8, "d_mlp": 2048, "d_board_summary": 128, "n_templates": 128}
SHAPES = {
    "bt4": lambda: HookedLeela(LeelaConfig(**BT4)),
    "maia3-79m": lambda: HookedMaia3(Maia3Config(**MAIA3_79M)),
}
LARGE_CALLS = {
    "explain": lambda m, p, ts: ml.explain(m, p.original, p, p.moves).by("head"),
    "explain, features": lambda m, p, ts: ml.explain(m, p.original, p, p.moves).by(
        "feature", ts, half="looks_for"
    ),
    "attribution_patch": lambda m, p, ts: ml.attribution_patch(
        m, p.original, p, metric=ml.metrics.log_odds(p.moves)
    ),
    "find_circuit": lambda m, p, ts: ml.find_circuit(
        m, p.original, p, ml.metrics.log_odds(p.moves)
    ),
    "gradient_saliency": lambda m, p, ts: ml.gradient_saliency(m, p),
    "trace": lambda m, p, ts: ml.trace(m, ts, p[:2], p[:2].moves, max_features=32, keep=0.3),
}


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


def large_inputs(shape, n_positions, with_transcoders):
    """A random network, positions with a pawn removed, and an untrained transcoder for each MLP."""
    torch.manual_seed(0)
    model = SHAPES[shape]()
    games = ml.Positions.from_file(ml.bundled_games(), max_positions=2000, progress=False)[::7]
    games = games[games.legal_mask().sum(1) > 3]
    positions = ml.remove_piece(games, "a2", keep=games.moves, skip=True)[:n_positions]
    if not with_transcoders:
        return model, positions, []
    layers, cfg = range(model.cfg.n_layers), ml.SAETraining("topk", width=2048, k=30, steps=1)
    hooks = [model.point((kind, i)).name for i in layers for kind in ("mlp_in", "mlp_out")]
    found = ml.collect(model, games[:2], hooks, pooled=False)
    pairs = zip(hooks[::2], hooks[1::2], strict=True)
    transcoders = [ml.train_sae(found[x], cfg, target=found[y], device="cpu") for x, y in pairs]
    for transcoder in transcoders:
        # Training starts with a decoder of zeros, which would leave no feature to trace.
        transcoder.W_dec.data = 0.1 * transcoder.W_enc.data.T.contiguous()
    return model, positions, transcoders


def measure(name, n_positions, shape):
    if shape:
        call = LARGE_CALLS[name]
        inputs = large_inputs(shape, n_positions, name in ("explain, features", "trace"))
    else:
        positions = ml.Positions.from_file(
            ml.bundled_games(), max_positions=2 * n_positions, progress=False
        )
        # An explanation compares a move with the others, so it refuses a forced one.
        positions = positions[positions.legal_mask().sum(1) > 1][:n_positions]
        model, sae = ml.HookedMaia.from_pretrained("mini", "cpu"), ml.load_sae("mini", "cpu")
        call, inputs = CALLS[name], (model, positions, sae)
    # Memory that the set-up freed would otherwise be used again without raising the peak.
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    result = call(*inputs)
    return resident("VmHWM") - before, n_bytes(result, set()), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*")
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--positions", type=int)
    args = parser.parse_args()
    calls, limit = (LARGE_CALLS, LARGE_LIMIT) if args.shape else (CALLS, LIMIT)
    n_positions = args.positions or (16 if args.shape else 20_000)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sae_lens", "maialens.analysis.sweeps"])
    print(f"| call, on {n_positions:,} positions | result | beyond it | time |")
    for name in args.calls or calls:
        with context.Pool(1) as pool:
            peak, result, seconds = pool.apply(measure, (name, n_positions, args.shape))
        over = " (over)" if peak - result > limit else ""
        print(
            f"| {name} | {result / 1e6:,.0f} MB | {(peak - result) / 1e6:,.0f} MB{over} "
            f"| {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
