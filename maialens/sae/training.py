"""Training an SAE with SAE-Lens's trainer, stopping early on CC-AUC.

1. Activations are centred and scaled to unit spread, so that settings carry between hook points.
2. At each check the SAE is exported as it would be saved, with that scaling folded into its
   weights, and the export is what is scored.
3. The best export is returned. It reads raw activations, and needs nothing from maialens.
"""

import shutil
import tempfile
import zlib
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from sae_lens import SAE, TrainingSAE
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import load_file, save_file
from torch import Tensor

from maialens.files import PathLike, atomic, format_stamp
from maialens.folders import claim_folder
from maialens.hooks.staged import default_device
from maialens.measure.auc import cc_auc
from maialens.progress import progress_bar
from maialens.sae.activations import Activations
from maialens.sae.architectures import untrained_sae
from maialens.sae.config import SAETraining
from maialens.sae.features import position_features
from maialens.sae.saved import load_sae, save_sae

_CHECKPOINTS = "step-" + "[0-9]" * 9

Validation = tuple[Activations, Bool[np.ndarray, "position concept"]]


def train_sae(
    activations: Activations,
    cfg: SAETraining | None = None,
    *,
    validation: Validation | None = None,
    checkpoints: PathLike | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> SAE[Any]:
    """Train an SAE. Its `cfg.metadata` says where it belongs, and holds its training `history`.

    Args:
        validation: Activations of other games, and their concept labels. With them, training
            stops when CC-AUC no longer improves, and the best SAE is returned; else the last.
        checkpoints: A folder from which an interrupted call resumes, to the same result.
    """
    cfg = cfg or SAETraining()
    if validation and validation[0].site != activations.site:
        raise ValueError(
            f"Validation is from {validation[0].site}, training from {activations.site}."
        )
    mean, spread = activations.moments()
    if not spread > 1e-6 * mean.norm():
        raise ValueError(f"The activations at {activations.site.hook_name} do not vary.")
    made_by = {"training": asdict(cfg), "data": activations.digest()}
    metadata = asdict(activations.site) | made_by | {"spread": spread} | format_stamp()
    trainer = _trainer(untrained_sae(cfg, len(mean), metadata).to(default_device(device)), cfg)

    best, folder = None, None
    if checkpoints is not None:
        held_out = validation and [validation[0].digest(), zlib.crc32(validation[1].tobytes())]
        folder = claim_folder(checkpoints, metadata | {"validation": held_out}, [_CHECKPOINTS])
        best = _resume(trainer, folder)
    history = best.cfg.metadata.history if best is not None else []
    batches = islice(activations.batches(cfg.batch_size, cfg.seed), trainer.n_training_steps, None)
    trainer.data_provider = ((batch - mean) / spread for batch in batches)

    title = f"Training on {activations.site.hook_name}"
    with progress_bar(title, cfg.steps - trainer.n_training_steps, "step", show=progress) as bar:
        while trainer.n_training_steps < cfg.steps and _checks_since_best(history) < cfg.patience:
            check = _train(trainer, min(cfg.check_every, cfg.steps - trainer.n_training_steps), bar)
            exported = _export(trainer.sae, mean, spread)
            if validation:
                check["cc_auc"] = cc_auc(
                    position_features(exported, validation[0].load()), validation[1]
                )
            history.append(check)
            if best is None or _checks_since_best(history) == 0:
                best = exported
                best.cfg.metadata.step = check["step"]
            best.cfg.metadata.history = history
            if folder:
                _checkpoint(trainer, best, folder)
    return best


def _trainer(sae: TrainingSAE[Any], cfg: SAETraining) -> SAETrainer[Any, Any]:
    settings = SAETrainerConfig(
        total_training_samples=cfg.steps * cfg.batch_size,
        train_batch_size_samples=cfg.batch_size,
        lr=cfg.lr,
        lr_end=cfg.lr,
        lr_decay_steps=cfg.steps // 5,
        dead_feature_window=200,
        device=str(sae.device),
    )
    return SAETrainer(settings, sae, iter(()))


def _train(trainer: SAETrainer[Any, Any], n_steps: int, bar: Any) -> dict[str, float]:
    # `fit` cannot stop early, and calls an evaluator only for wandb. This is its loop.
    total = torch.tensor(0.0)
    with torch.enable_grad():
        for batch in islice(trainer.data_provider, n_steps):
            trainer.maybe_reset_sparsity()
            total = total + trainer.step(batch).loss.detach()
            trainer.n_training_steps += 1
            bar.update()
    if not total.isfinite():
        raise ValueError(f"The loss was not finite by step {trainer.n_training_steps}. Lower lr.")
    return {"step": trainer.n_training_steps, "loss": total.item() / n_steps}


def _checks_since_best(history: list[dict[str, float]]) -> int:
    scores = [check["cc_auc"] for check in history if "cc_auc" in check]
    return len(scores) - 1 - int(np.argmax(scores)) if scores else 0


def _export(sae: TrainingSAE[Any], mean: Float[Tensor, " width"], spread: float) -> SAE[Any]:
    with tempfile.TemporaryDirectory() as folder:
        sae.save_inference_model(folder)
        exported = load_sae(folder, sae.device)
    identity = torch.eye(len(mean))
    exported.fold_activation_whitening(mean, identity / spread, identity * spread)
    return exported


def _checkpoint(trainer: SAETrainer[Any, Any], best: SAE[Any], folder: Path) -> None:
    earlier = list(folder.glob(_CHECKPOINTS))
    with atomic(folder / f"step-{trainer.n_training_steps:09}") as partial:
        trainer.save_trainer_state(partial)
        save_file(trainer.sae.state_dict(), partial / "weights.safetensors")
        save_sae(best, partial / "best")
    for path in earlier:
        shutil.rmtree(path)


def _resume(trainer: SAETrainer[Any, Any], folder: Path) -> SAE[Any] | None:
    if (latest := max(folder.glob(_CHECKPOINTS), default=None)) is None:
        return None
    trainer.sae.load_state_dict(load_file(latest / "weights.safetensors"))
    trainer.load_trainer_state(latest)
    return load_sae(latest / "best", trainer.sae.device)
