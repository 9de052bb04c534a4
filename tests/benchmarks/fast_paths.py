"""What each fast path gains on the job that it is for: `python -m tests.benchmarks.fast_paths`.

Each job runs in turns with the path and without it, on the full-size Maia-2 with random weights.
A path that gains less than a quarter is not worth its lines.
"""

import sys
import time
from unittest.mock import PropertyMock, patch

import torch

import maialens as ml

ROUNDS = 5


def plainly(layer, compute, x):
    return compute(x)


def paths():
    """For each path: the job, and a context in which the path is off."""
    model = ml.HookedMaia(ml.MaiaConfig())
    many = ml.Positions.from_file(ml.bundled_games(), max_positions=1300)[::10][:128]
    one, few = many[5], many[:16]
    (activations,) = ml.collect(model, many, ("resid_post", 1)).values()
    sae = ml.train_sae(activations, ml.SAETraining("topk", 2048, k=32, steps=2, batch_size=64))
    kernels, layers = "maialens.hooks.kernels", "maialens.hooks.layers"

    def steering(positions, n_cells):
        over = {"feature": range(n_cells)}
        return lambda: ml.sweep(
            model, positions, lambda feature: ml.add_feature(sae, feature), over
        )

    def unstacked(runs, edit_sets):
        return map(runs.run, edit_sets)

    return {
        "oneDNN's products with AVX-512, 128 positions": (
            lambda: model(many),
            patch(f"{kernels}.linear", torch.nn.functional.linear),
        ),
        "the convolution of one board with AVX-512": (
            lambda: [model(one) for _ in range(8)],
            patch(f"{kernels}._convolve_one", lambda x, w: torch.conv2d(x, w, padding=1)),
        ),
        "Winograd's convolution, 128 positions": (
            lambda: model(many),
            patch(f"{kernels}._WIDE", 10**9),
        ),
        "sharing a layer's products, every head of 16 positions": (
            lambda: ml.ablate(model, few, how="zero"),
            patch(f"{layers}.shared_while_clean", plainly),
        ),
        "sharing an SAE's encoding, 256 cells of 16 positions": (
            steering(few, 256),
            patch("maialens.hooks.splice.shared_while_clean", plainly),
        ),
        "decoding only the changed features, the same": (
            steering(few, 256),
            patch("maialens.hooks.splice.is_plain_inference", lambda _: False),
        ),
        "several cells in a pass, every head of one position": (
            lambda: ml.ablate(model, one, how="zero"),
            patch("maialens.hooks.runs.Runs.run_each", unstacked),
        ),
        "several ratings in a pass, one position": (
            lambda: ml.skill_sweep(model, one),
            patch("maialens.hooks.runs.Runs.copies_per_pass", PropertyMock(return_value=1)),
        ),
        "sharing the first block's projections, 11 levels of 128 positions": (
            lambda: ml.skill_sweep(model, many),
            patch.object(ml.HookedMaia, "unrated_layers", []),
        ),
        "running only the policy head, 64 cells of 128 positions": (
            steering(many, 64),
            patch("maialens.model.maia.wants_only_the_policy", lambda: False),
        ),
        "zeroing only active features, 512 features of 16 positions": (
            lambda: ml.ablate(model, few, sae, {"feature": range(512)}, how="zero"),
            patch("maialens.analysis.ablation._is_of_features", lambda _: False),
        ),
    }


def seconds(job):
    start = time.process_time()
    job()
    return time.process_time() - start


if __name__ == "__main__":
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for name, (job, without) in paths().items():
        if all(word in name for word in sys.argv[1:]):
            with_it, without_it = [], []
            for _ in range(ROUNDS):
                with_it.append(seconds(job))
                with without:
                    without_it.append(seconds(job))
            print(f"| {name} | {min(without_it) / min(with_it):.2f} |", flush=True)
