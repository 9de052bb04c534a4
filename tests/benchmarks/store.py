"""Collect a store, and train SAEs from it, in a process that may not hold as much as the store.

python -m tests.benchmarks.store FOLDER
"""

import resource
import sys
import time
from pathlib import Path

import maialens as ml
from maialens import cli

LIMIT, HOOK = 2.5e9, "cnn.hook_stem"


def main(folder):
    resource.setrlimit(resource.RLIMIT_DATA, (int(LIMIT), int(LIMIT)))
    start, games = time.perf_counter(), [str(ml.bundled_games())] * 2
    options = ["--hooks", HOOK, "--per-token", "--fp16", "--device", "cpu"]
    assert cli.main(["collect", "--games", *games, "--out", folder, *options]) == 0
    size, collected = (
        sum(path.stat().st_size for path in Path(folder).iterdir()),
        time.perf_counter(),
    )
    assert size > LIMIT

    # Enough steps to see every vector once.
    steps = size // (2 * 64) // 8192 + 1
    cfgs = [ml.SAETraining(width=width, steps=steps, batch_size=8192) for width in (16, 32)]
    for sae in ml.train_saes(ml.open_store(folder)[HOOK], cfgs, device="cpu"):
        first, *_, last = sae.cfg.metadata.history
        assert last["loss"] < first["loss"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"A store of {size / 1e9:.1f} GB in {collected - start:.0f} s, and two SAEs from one pass "
        f"over it in {time.perf_counter() - collected:.0f} s, with {LIMIT / 1e9:.1f} GB allowed. "
        f"Peak resident memory: {peak / 1e9:.1f} GB."
    )


if __name__ == "__main__":
    main(sys.argv[1])
