"""One SAE in training: its steps, its checks on held-out data, and its checkpoints."""

import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from sae_lens import SAE, TrainingSAE
from sae_lens.config import SAETrainerConfig
from sae_lens.constants import TRAINER_STATE_FILENAME
from sae_lens.saes.sae import TrainStepInput
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import save_file
from torch import Tensor

from maialens.measure.auc import cc_auc
from maialens.plumbing.checksums import (
    read_tensors,
    verify_checksums,
    verify_torch_file,
    write_checksums,
)
from maialens.plumbing.files import atomic, format_stamp
from maialens.plumbing.folders import job_folder
from maialens.sae.activations import Activations
from maialens.sae.architectures import untrained_sae
from maialens.sae.config import TOPK_FAMILY, SAETraining, canonical
from maialens.sae.dense_steps import DenseReLU
from maialens.sae.features import position_features
from maialens.sae.products import FastProducts
from maialens.sae.saved import load_sae, save_sae
from maialens.sae.sparsity import Controller, set_l0
from maialens.sae.transcoders import finished

_CHECKPOINTS = "step-" + "[0-9]" * 9

_N_TO_SET_L0 = 4096

Validation = Activations | tuple[Activations, Activations | Bool[np.ndarray, "position concept"]]


@dataclass(frozen=True)
class TrainingData:
    """The activations that the SAEs of one call train on, with their statistics."""

    activations: Activations
    """For transcoders, each vector is followed by its target, here and in `validation`."""
    validation: Activations | None
    labels: Bool[np.ndarray, "position concept"] | None
    mean: Float[Tensor, " width"]
    spreads: tuple[float, ...]
    """That of the input, and for transcoders that of the target."""
    d_in: int
    made_by: dict[str, Any]

    @classmethod
    def of(
        cls, given: Activations, target: Activations | None, validation: Validation | None
    ) -> Self:
        held_out, second = validation if isinstance(validation, tuple) else (validation, None)
        held_target, labels = (second, None) if isinstance(second, Activations) else (None, second)
        sites = [
            [one and one.site for one in pair]
            for pair in ((held_out, held_target), (given, target))
        ]
        if held_out and sites[0] != sites[1]:
            raise ValueError(
                f"Validation is from {sites[0]}, training from {sites[1]}. A transcoder's "
                "validation is a pair of its input and its target."
            )
        if labels is not None and np.ndim(labels) > 2:
            raise ValueError("Validation takes concepts of whole positions, or no labels at all.")
        parts = [given, target] if target else [given]
        means, spreads, digests = zip(*(part._varying_summary() for part in parts), strict=True)
        made_by = {"data": "".join(digests), "spread": spreads[-1]}
        if target:
            given, held_out = given._beside(target), held_out and held_out._beside(held_target)  # type: ignore[arg-type]
            made_by["hook_name_out"] = target.site.hook_name
        return cls(given, held_out, labels, torch.cat(means), spreads, len(means[0]), made_by)

    def scaled(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        """Centred, and with the input and any target each at unit spread."""
        centred = rows - self.mean.to(rows.device)
        for part, spread in zip(centred.tensor_split([self.d_in], 1), self.spreads, strict=False):
            part /= spread
        return centred

    @cached_property
    def sample(self) -> Float[Tensor, "row d_in"]:
        """Some of the training inputs, drawn at random."""
        return next(self.activations.batches(_N_TO_SET_L0, seed=0))[:, : self.d_in]


class TrainingRun:
    """The training of one SAE, a step at a time, so that several can share their batches."""

    best: Any = None
    """The export with the best validation score so far, or without validation the latest."""

    def __init__(self, data: TrainingData, cfg: SAETraining, device: torch.device) -> None:
        self.cfg, self._data = cfg, data
        made_by = {"training": canonical(asdict(cfg))} | data.made_by
        self._made_by = asdict(data.activations.site) | made_by
        sae = untrained_sae(
            cfg, data.d_in, self._made_by | format_stamp(), len(data.mean) - data.d_in
        )
        self._trainer = trainer_for(sae.to(device), cfg)
        is_steered = cfg.target_l0 and cfg.architecture not in TOPK_FAMILY
        self._controller = Controller(cfg.target_l0 or 0, cfg.steps) if is_steered else None
        self._folder: Path | None = None
        self._losses: list[Tensor] = []
        self._history: list[dict[str, float]] = []

    @contextmanager
    def checkpointed_in(self, folder: Path) -> Iterator[None]:
        """Lock a folder for a `with` block, resume from it, and write checkpoints there."""
        given, labels = self._data.validation, self._data.labels
        held_out = given and [
            given.digest(),
            None if labels is None else zlib.crc32(labels.tobytes()),
        ]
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
        if self._controller:
            (scheduler,) = self._trainer.coefficient_schedulers.values()
            scheduler.current_value = self._controller.penalty
        is_relu = isinstance(self._trainer.sae, DenseReLU)
        with torch.enable_grad(), nullcontext() if is_relu else FastProducts():
            self._trainer.maybe_reset_sparsity()
            done = self._trainer.step(scaled)
        self._losses.append(done.loss.detach())
        if self._controller:
            features = done.hidden_pre > 0 if is_relu else done.feature_acts
            n_active = (features.values() if features.is_sparse else features).count_nonzero()
            self._controller.observe(n_active.item() / len(scaled))
        self._trainer.n_training_steps += 1
        if self.n_steps % self.cfg.check_every == 0 or self.n_steps == self.cfg.steps:
            self._check()

    def _check(self) -> None:
        loss, self._losses = torch.stack(self._losses).mean(), []
        if not loss.isfinite():
            raise ValueError(f"The loss was not finite by step {self.n_steps}. Lower lr.")
        check: dict[str, Any] = {"step": self.n_steps, "loss": loss.item()}
        sae, mean, spreads = self._trainer.sae, self._data.mean, self._data.spreads
        exported = (
            export(sae, mean, *spreads) if len(spreads) == 1 else finished(sae, mean, spreads)
        )
        if self._controller:
            check |= {"alpha": self._controller.alpha, "l0": self._controller.l0}
        if self._controller or self.cfg.architecture in ("batchtopk", "matryoshka"):
            set_l0(exported, self._data.sample, self.cfg.target_l0 or self.cfg.sparsity)
        given, labels = self._data.validation, self._data.labels
        if given and labels is not None:
            check["cc_auc"] = cc_auc(position_features(exported, given.load()), labels)
        elif given:
            check["validation_loss"] = self._loss_on(given, exported)
        self._history.append(check)
        if self._checks_since_best() == 0:
            self.best = exported
            self.best.cfg.metadata.step = self.n_steps
        self.best.cfg.metadata.history = self._history
        if self._folder:
            self._checkpoint(self._folder)

    @torch.no_grad()
    def _loss_on(self, held_out: Activations, exported: SAE[Any]) -> float:
        """At a set L0 this is the squared error alone. With `alpha`, it has the whole penalty, even
        during the warm-up, or else the first and least sparse SAE would always be the best."""
        data, sae, total, n_rows = self._data, self._trainer.sae, 0.0, 0
        penalties = dict.fromkeys(self._trainer.coefficient_schedulers, self.cfg.sparsity)
        for rows in (rows.to(sae.device) for rows in held_out.pieces()):
            if self._controller or not penalties:
                x, y = rows.tensor_split([data.d_in], dim=1)
                loss = (
                    ((exported(x) - (y if y.numel() else x)) / data.spreads[-1])
                    .square()
                    .sum(-1)
                    .mean()
                )
            else:
                given = TrainStepInput(data.scaled(rows), penalties, None, self.n_steps, False)
                loss = sae.training_forward_pass(given).loss
            total, n_rows = total + loss.item() * len(rows), n_rows + len(rows)
        return total / n_rows

    def _checks_since_best(self) -> int:
        scores = [check["cc_auc"] for check in self._history if "cc_auc" in check]
        scores += [
            -check["validation_loss"] for check in self._history if "validation_loss" in check
        ]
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
            verify_torch_file(latest / TRAINER_STATE_FILENAME, cure)
            self._trainer.sae.load_state_dict(read_tensors(latest / "weights.safetensors", cure)[0])
            self._trainer.load_trainer_state(latest)
            self.best = load_sae(latest / "best", self._trainer.sae.device)
            self._history = self.best.cfg.metadata.history
            if self._controller:
                self._controller.alpha, self._controller.l0 = (
                    self._history[-1][k] for k in ("alpha", "l0")
                )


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
