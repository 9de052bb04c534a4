"""Training SAEs with SAE-Lens's trainer: one, or several from one pass over the activations.

1. Activations are centred and scaled to unit spread, so that settings carry between hook points.
2. At each check an SAE is exported as it would be saved, with that scaling folded into its
   weights, and the export is what is scored.
3. The best export is returned. It reads raw activations, and needs nothing from maialens.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE

from maialens.hooks.torch_settings import own_settings
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.devices import default_device
from maialens.plumbing.files import PathLike
from maialens.plumbing.progress import progress_bar
from maialens.sae.activations import Activations
from maialens.sae.config import SAETraining
from maialens.sae.training_run import TrainingData, TrainingRun, Validation

Device = str | torch.device | None
Job = tuple[SAETraining, Path | None]


def train_sae(
    activations: Activations,
    cfg: SAETraining | None = None,
    *,
    target: Activations | None = None,
    validation: Validation | None = None,
    checkpoints: PathLike | None = None,
    device: Device = None,
    progress: bool = True,
) -> SAE[Any]:
    """Train a sparse autoencoder on the activations of one hook point, or a transcoder.

    Args:
        activations: The training data, from `collect` or `open_store`.
        cfg: The architecture and the training settings. By default, the paper's SAE.
        target: For a transcoder, the activations to predict, such as an MLP's output. They must be
            from the same `collect` or store, and the architecture must be `"topk"` or `"jumprelu"`.
            Its `validation` is then a pair of input and target.
        validation: Activations of other games at the same hook point. Training then stops early
            once the loss on them no longer falls. Given as a pair with their labels from
            `label_concepts`, it goes by CC-AUC instead: the mean over concepts of the best AUC.
        checkpoints: A folder for checkpoints, from which the same call resumes after an
            interruption and gives the same SAE.
        device: Where to train. By default CUDA if there is one, else the CPU.
        progress: Whether to show a progress bar.

    Returns:
        A frozen SAE-Lens SAE that reads raw activations: the best one if there is
        `validation`, else the last. Its `cfg.metadata` names its hook point and model, and holds
        the training `history`.

    >>> activations = ml.collect(model, positions, "hook_pooled")["hook_pooled"]
    >>> trained = train_sae(activations, SAETraining("topk", width=16, k=3, steps=2, batch_size=8))
    >>> trained.encode(activations.load()).count_nonzero(1).max().item()
    3
    """
    job = (cfg or SAETraining(), None if checkpoints is None else Path(checkpoints))
    return _train(TrainingData.of(activations, target, validation), [job], device, progress)[0]


def train_saes(
    activations: Activations,
    cfgs: Sequence[SAETraining],
    *,
    target: Activations | None = None,
    validation: Validation | None = None,
    checkpoints: PathLike | None = None,
    device: Device = None,
    cluster: Cluster | None = None,
    progress: bool = True,
) -> list[SAE[Any]]:
    """Train several SAEs on the same activations. Each is the one that `train_sae` would give.

    Those with the same `batch_size` and `seed` share one pass over the activations.

    Args:
        activations: The training data, from `collect` or `open_store`.
        cfgs: The settings of each SAE.
        target: For transcoders, the activations to predict, as for `train_sae`.
        validation: Activations of other games, alone or with concept labels, for early stopping.
        checkpoints: A folder for checkpoints, with a subfolder for each SAE, numbered from 0.
        device: Where the SAEs are returned, and without a cluster where they train. By default
            CUDA if there is one, else the CPU.
        cluster: A cluster from `ray_cluster`, on which each SAE is a task. Its workers must reach
            a store and `checkpoints` at the same paths as this process.
        progress: Whether to show a progress bar.

    Returns:
        The SAEs, in the order of `cfgs`.

    >>> activations = ml.collect(model, positions, "hook_pooled")["hook_pooled"]
    >>> cfgs = [SAETraining(width=width, steps=2, batch_size=8) for width in (8, 16)]
    >>> train_saes(activations, cfgs)[1].W_dec.equal(train_sae(activations, cfgs[1]).W_dec)
    True
    """
    data = TrainingData.of(activations, target, validation)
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


def _on_a_worker(data: TrainingData, job: Job) -> SAE[Any]:
    return _train(data, [job], None, progress=False)[0].to("cpu")


@own_settings()
def _train(data: TrainingData, jobs: list[Job], device: Device, progress: bool) -> list[SAE[Any]]:
    device = default_device(device)
    runs = [TrainingRun(data, cfg, device) for cfg, _ in jobs]
    with ExitStack() as stack:
        for run, (_, folder) in zip(runs, jobs, strict=True):
            if folder is not None:
                stack.enter_context(run.checkpointed_in(folder))
        _step_together(data, runs, device, progress)
    return [run.best for run in runs]


def _step_together(
    data: TrainingData, runs: list[TrainingRun], device: torch.device, progress: bool
) -> None:
    passes = defaultdict(list)
    for run in runs:
        if not run.finished:
            passes[run.cfg.batch_size, run.cfg.seed].append(run)
    title = f"Training on {data.activations.site.hook_name}"
    for (batch_size, seed), group in passes.items():
        steps = range(min(t.n_steps for t in group), max(t.cfg.steps for t in group))
        batches = islice(data.activations.batches(batch_size, seed, device), steps.start, None)
        with progress_bar(title, len(steps), "step", show=progress) as bar:
            for step, batch in zip(steps, batches, strict=False):
                scaled = data.scaled(batch)
                for run in group:
                    # One that resumed further on waits for the others.
                    if run.n_steps == step and not run.finished:
                        run.step(scaled)
                bar.update()
                if all(run.finished for run in group):
                    break
