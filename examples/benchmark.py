"""The times in `docs/performance.md`. Run it on a quiet machine.

python -m examples.benchmark
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

import maialens as ml


def report(job: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    print(f"{job}: {time.perf_counter() - start:.2f} s", flush=True)


def time_analyses(name: str, model: ml.HookedMaia, positions: ml.Positions) -> None:
    model(positions[:8])  # The first call sets up kernels.
    report(f"{name}, forward, {len(positions)} positions", partial(model, positions))
    for job in (ml.skill_sweep, ml.patch_ratings):
        report(
            f"{name}, {job.__name__}, {len(positions)} positions", partial(job, model, positions)
        )


def time_browser(model: ml.HookedMaia, positions: ml.Positions, width: int) -> None:
    (activations,) = ml.collect(model, positions, "blocks.1.hook_resid_post").values()
    sae = ml.train_sae(activations, ml.SAETraining(width=width, steps=1))
    with tempfile.TemporaryDirectory() as folder:
        report(
            f"browser, {width:,} features, {len(positions):,} positions",
            lambda: ml.feature_catalogue(model, sae, positions).save_html(folder),
        )


def main() -> None:
    torch.manual_seed(0)
    positions = ml.Positions.from_file(ml.bundled_games(), max_positions=2000)
    mini = ml.HookedMaia.from_pretrained("mini")
    time_analyses("mini", mini, positions[:256])
    time_analyses("full size, random weights", ml.HookedMaia(ml.MaiaConfig()), positions[:32])
    time_browser(mini, positions, 16_384)


if __name__ == "__main__":
    main()
