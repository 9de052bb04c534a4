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
from maialens import edits

LIMIT = 500e6
HEADS, BLOCK = {"head": [0, 1]}, {"block": [0], "square": ["e4", "d5"]}


def boost(sae):
    return lambda amount: ml.add_feature(sae, 434, amount)


CALLS = {
    "model": lambda m, p, sae: m(p),
    "run_with_hooks": lambda m, p, sae: m.run_with_hooks(
        p, [edits.zero("cnn.hook_stem", square="e4")]
    ),
    "run_with_cache": lambda m, p, sae: m.run_with_cache(
        p, "pooled", fwd_hooks=[edits.zero(("z", 0))]
    ),
    "run_with_saes": lambda m, p, sae: m.run_with_saes(p, sae),
    "steer": lambda m, p, sae: ml.steer(m, p, boost(sae)(2)),
    "sweep": lambda m, p, sae: ml.sweep(m, p, boost(sae), {"amount": [1, 2]}, levels=[0, 10]),
    "ablate": lambda m, p, sae: ml.ablate(m, p, "z", HEADS),
    "ablate, resampling": lambda m, p, sae: ml.ablate(m, p, "cnn", BLOCK, how="resample"),
    "patch": lambda m, p, sae: ml.patch(m, p, p.with_elo(1000), sae, {"feature": [434, "error"]}),
    "patch_ratings": lambda m, p, sae: ml.patch_ratings(m, p, over=HEADS),
    "path_patch": lambda m, p, sae: ml.path_patch(m, p, p.with_elo(1000)),
    "attribution_patch": lambda m, p, sae: ml.attribution_patch(m, p, p.with_elo(1000)),
    "attribution_patch, CNN": lambda m, p, sae: ml.attribution_patch(m, p, p.with_elo(1000), "cnn"),
    "scorecard": lambda m, p, sae: ml.scorecard(m, sae, p),
    "logit_lens": lambda m, p, sae: ml.logit_lens(m, p),
    "logit_attribution": lambda m, p, sae: ml.logit_attribution(m, p, by="head"),
    "gradient_saliency": lambda m, p, sae: ml.gradient_saliency(m, p),
    "removal_saliency": lambda m, p, sae: ml.removal_saliency(m, p),
    "skill_sweep": lambda m, p, sae: ml.skill_sweep(m, p, levels=[0, 10]),
    "rating_grid": lambda m, p, sae: ml.rating_grid(m, p, elos=[1000, 2000]),
    "interpolate_skill": lambda m, p, sae: ml.interpolate_skill(m, p, levels=[0.5]),
    "rating_slopes": lambda m, p, sae: ml.rating_slopes(m, p, sae),
    "attention_by_source": lambda m, p, sae: ml.attention_by_source(m, p),
    "plays_like": lambda m, p, sae: ml.plays_like(m, p, boost(sae)(2)),
    "skill_vector": lambda m, p, sae: ml.skill_vector(m, p),
    "mean_difference": lambda m, p, sae: ml.mean_difference(m, p, p.white_to_move, "cnn.hook_stem"),
    "train_probe": lambda m, p, sae: ml.train_probe(m, p, "in_check"),
    "top_positions": lambda m, p, sae: ml.top_positions(m, sae, p),
    "promoted_moves": lambda m, p, sae: ml.promoted_moves(m, sae, 434, p),
    "matching_concepts": lambda m, p, sae: ml.matching_concepts(m, sae, 434, p),
    "feature_catalogue": lambda m, p, sae: ml.feature_catalogue(m, sae, p),
    "ablate, a plain function": lambda m, p, sae: ml.ablate(m, p, "z", HEADS, lambda o: o.value),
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
