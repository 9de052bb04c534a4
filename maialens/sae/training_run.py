"""One SAE in training: its steps, its checks of CC-AUC, and its checkpoints."""

import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from sae_lens import SAE, TrainingSAE
from sae_lens.config import SAETrainerConfig
from sae_lens.constants import TRAINER_STATE_FILENAME
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import save_file
from torch import Tensor

from maialens.checksums import read_tensors, verify_checksums, verify_torch_file, write_checksums
from maialens.files import atomic, format_stamp
from maialens.folders import job_folder
from maialens.measure.auc import cc_auc
from maialens.sae.activations import Activations
from maialens.sae.architectures import untrained_sae
from maialens.sae.config import SAETraining, canonical
from maialens.sae.features import position_features
from maialens.sae.saved import load_sae, save_sae

_CHECKPOINTS = "step-" + "[0-9]" * 9

Validation = tuple[Activations, Bool[np.ndarray, "position concept"]]


@dataclass(frozen=True)
class TrainingData:
    """The activations that the SAEs of one call train on, with their statistics."""

    activations: Activations
    validation: Validation | None
    mean: Float[Tensor, " width"]
    spread: float
    digest: str

    @classmethod
    def of(cls, activations: Activations, validation: Validation | None) -> Self:
        if validation and validation[0].site != activations.site:
            raise ValueError(
                f"Validation is from {validation[0].site}, training from {activations.site}."
            )
        mean, spread, digest = activations.summary()
        if not spread > 1e-6 * mean.norm():
            raise ValueError(f"The activations at {activations.site.hook_name} do not vary.")
        return cls(activations, validation, mean, spread, digest)


class TrainingRun:
    """The training of one SAE, a step at a time, so that several can share their batches."""

    best: Any = None
    """The export with the highest CC-AUC so far, or without validation the latest."""

    def __init__(self, data: TrainingData, cfg: SAETraining, device: torch.device) -> None:
        self.cfg, self._data = cfg, data
        made_by = {"training": canonical(asdict(cfg)), "data": data.digest, "spread": data.spread}
        self._made_by = asdict(data.activations.site) | made_by
        sae = untrained_sae(cfg, len(data.mean), self._made_by | format_stamp())
        self._trainer = trainer_for(sae.to(device), cfg)
        self._folder: Path | None = None
        self._losses: list[Tensor] = []
        self._history: list[dict[str, float]] = []

    @contextmanager
    def checkpointed_in(self, folder: Path) -> Iterator[None]:
        """Lock a folder for a `with` block, resume from it, and write checkpoints there."""
        given = self._data.validation
        held_out = given and [given[0].digest(), zlib.crc32(given[1].tobytes())]
        settings = self._made_by | {"validation": held_out}
        with job_folder(folder, settings, [_CHECKPOINTS], canonical) as self._folder:
            self._resume(self._folder)
            yield

    @property
    def n_steps(self) -> int:
        return self._trainer.n_training_steps

    @property
    def finished(self) -> bool:
        return self.n_steps >= self.cfg.steps or self._checks_since_best() >= self.cfg.patience

    def step(self, scaled: Float[Tensor, "batch width"]) -> None:
        # `fit` cannot stop early, and calls an evaluator only for wandb. This is its loop's body.
        with torch.enable_grad():
            self._trainer.maybe_reset_sparsity()
            self._losses.append(self._trainer.step(scaled).loss.detach())
        self._trainer.n_training_steps += 1
        if self.n_steps % self.cfg.check_every == 0 or self.n_steps == self.cfg.steps:
            self._check()

    def _check(self) -> None:
        loss, self._losses = torch.stack(self._losses).mean(), []
        if not loss.isfinite():
            raise ValueError(f"The loss was not finite by step {self.n_steps}. Lower lr.")
        check = {"step": self.n_steps, "loss": loss.item()}
        exported = export(self._trainer.sae, self._data.mean, self._data.spread)
        if given := self._data.validation:
            check["cc_auc"] = cc_auc(position_features(exported, given[0].load()), given[1])
        self._history.append(check)
        if self._checks_since_best() == 0:
            self.best = exported
            self.best.cfg.metadata.step = self.n_steps
        self.best.cfg.metadata.history = self._history
        if self._folder:
            self._checkpoint(self._folder)

    def _checks_since_best(self) -> int:
        scores = [check["cc_auc"] for check in self._history if "cc_auc" in check]
        return len(scores) - 1 - int(np.argmax(scores)) if scores else 0

    def _checkpoint(self, folder: Path) -> None:
        earlier = list(folder.glob(_CHECKPOINTS))
        with atomic(folder / f"step-{self.n_steps:09}") as partial:
            self._trainer.save_trainer_state(partial)
            save_file(self._trainer.sae.state_dict(), partial / "weights.safetensors")
            save_sae(self.best, partial / "best")
            write_checksums(partial)
        for path in earlier:
            shutil.rmtree(path)

    def _resume(self, folder: Path) -> None:
        if latest := max(folder.glob(_CHECKPOINTS), default=None):
            cure = f"Remove {latest} to train this SAE from the start."
            verify_checksums(latest, cure)
            # Format 1 has no checksums but torch's own.
            verify_torch_file(latest / TRAINER_STATE_FILENAME, cure)
            self._trainer.sae.load_state_dict(read_tensors(latest / "weights.safetensors", cure)[0])
            self._trainer.load_trainer_state(latest)
            self.best = load_sae(latest / "best", self._trainer.sae.device)
            self._history = self.best.cfg.metadata.history


def trainer_for(sae: TrainingSAE[Any], cfg: SAETraining) -> SAETrainer[Any, Any]:
    """SAE-Lens's trainer with our schedule, and no data of its own."""
    settings = SAETrainerConfig(
        total_training_samples=cfg.steps * cfg.batch_size,
        train_batch_size_samples=cfg.batch_size,
        lr=cfg.lr,
        lr_end=cfg.lr,
        lr_decay_steps=cfg.steps // 5,
        dead_feature_window=200,
        device=str(sae.device),
    )
    trainer = SAETrainer(settings, sae, iter(()))
    # On a CPU, plain Adam takes as long as the products of a small batch.
    trainer.optimizer.param_groups[0]["fused"] = sae.device.type in ("cpu", "cuda")
    return trainer


def export(sae: TrainingSAE[Any], mean: Float[Tensor, " width"], spread: float) -> SAE[Any]:
    """A copy for inference that reads raw activations: the scaling is folded into its weights."""
    with tempfile.TemporaryDirectory() as scratch:
        with atomic(folder := Path(scratch, "sae")) as partial:
            sae.save_inference_model(partial)
        exported = load_sae(folder, sae.device)
    identity = torch.eye(len(mean), device=sae.device)
    exported.fold_activation_whitening(mean.to(sae.device), identity / spread, identity * spread)
    return exported
