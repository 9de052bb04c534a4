"""Training SAEs with SAE-Lens's trainer: one, or several from one pass over the activations.

1. Activations are centred and scaled to unit spread, so that settings carry between hook points.
2. At each check an SAE is exported as it would be saved, with that scaling folded into its
   weights, and the export is what is scored.
3. The best export is returned. It reads raw activations, and needs nothing from maialens.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE

from maialens.cluster import Cluster
from maialens.files import PathLike
from maialens.hooks.staged import default_device
from maialens.progress import progress_bar
from maialens.sae.activations import Activations
from maialens.sae.config import SAETraining
from maialens.sae.trainee import Data, Trainee, Validation

Device = str | torch.device | None
Job = tuple[SAETraining, Path | None]


def train_sae(
    activations: Activations,
    cfg: SAETraining | None = None,
    *,
    validation: Validation | None = None,
    checkpoints: PathLike | None = None,
    device: Device = None,
    progress: bool = True,
) -> SAE[Any]:
    """Train an SAE. Its `cfg.metadata` says where it belongs, and holds its training `history`.

    Args:
        validation: Activations of other games, and their concept labels. With them, training
            stops when CC-AUC no longer improves, and the best SAE is returned; else the last.
        checkpoints: A folder from which an interrupted call resumes, to the same result.
    """
    job = (cfg or SAETraining(), None if checkpoints is None else Path(checkpoints))
    return _train(Data.of(activations, validation), [job], device, progress)[0]


def train_saes(
    activations: Activations,
    cfgs: Sequence[SAETraining],
    *,
    validation: Validation | None = None,
    checkpoints: PathLike | None = None,
    device: Device = None,
    cluster: Cluster | None = None,
    progress: bool = True,
) -> list[SAE[Any]]:
    """What `train_sae` gives for each of several settings.

    Those with the same `batch_size` and `seed` share one pass over the activations.

    Args:
        checkpoints: A folder, in which the SAEs' own are numbered from 0.
        cluster: From `ray_cluster`: each SAE is a task. Its workers must reach a store and
            `checkpoints` at the same paths.
    """
    data = Data.of(activations, validation)
    root = None if checkpoints is None else Path(checkpoints).expanduser().resolve()
    jobs = [(cfg, root and root / str(index)) for index, cfg in enumerate(cfgs)]
    if cluster is None:
        return _train(data, jobs, device, progress)
    saes = []
    with progress_bar("Training SAEs", len(jobs), "SAE", show=progress) as bar:
        for sae in cluster.map(_on_a_worker, data, jobs):
            saes.append(sae.to(default_device(device)))
            bar.update()
    return saes


def _on_a_worker(data: Data, job: Job) -> SAE[Any]:
    return _train(data, [job], None, progress=False)[0].to("cpu")


def _train(data: Data, jobs: list[Job], device: Device, progress: bool) -> list[SAE[Any]]:
    device = default_device(device)
    trainees = [Trainee(data, cfg, folder, device) for cfg, folder in jobs]
    passes = defaultdict(list)
    for trainee in trainees:
        if not trainee.finished:
            passes[trainee.cfg.batch_size, trainee.cfg.seed].append(trainee)
    mean, title = data.mean.to(device), f"Training on {data.activations.site.hook_name}"
    for (batch_size, seed), group in passes.items():
        steps = range(min(t.n_steps for t in group), max(t.cfg.steps for t in group))
        batches = islice(data.activations.batches(batch_size, seed, device), steps.start, None)
        with progress_bar(title, len(steps), "step", show=progress) as bar:
            for step, batch in zip(steps, batches, strict=False):
                scaled = (batch - mean) / data.spread
                for trainee in group:
                    # One that resumed further on waits for the others.
                    if trainee.n_steps == step and not trainee.finished:
                        trainee.step(scaled)
                bar.update()
                if all(trainee.finished for trainee in group):
                    break
    return [trainee.best for trainee in trainees]
