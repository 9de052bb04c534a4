"""A model's activations on the choosing games, and its SAEs (section 4), kept in a folder."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import maialens as ml
from maialens.cluster import Cluster
from maialens.paper.samples import Samples

POOLED = "hook_pooled"


class Autoencoders:
    """One model's SAEs. Each is trained when first asked for, unless the folder has it.

    Args:
        model: The model whose activations they read.
        hooks: The hook points, each of which gets an SAE.
        samples: The positions and the settings.
        folder: Where the activations, the checkpoints and the SAEs are kept.
        cluster: The Ray cluster that does the work, if any.
    """

    def __init__(
        self,
        model: ml.HookedMaia,
        hooks: list[str],
        samples: Samples,
        folder: Path,
        cluster: Cluster | None,
    ) -> None:
        self.model, self.hooks, self.folder = model, hooks, folder
        self._samples, self._cluster = samples, cluster

    @cached_property
    def training(self) -> dict[str, ml.Activations]:
        return self._collect(self._samples.for_saes[0], "training")

    @cached_property
    def validation(self) -> dict[str, ml.Activations]:
        return self._collect(self._samples.for_saes[1], "validation")

    @cached_property
    def validation_labels(self) -> np.ndarray:
        return ml.label_concepts(self._samples.for_saes[1])

    @cached_property
    def saes(self) -> dict[str, Any]:
        """All the SAEs, by hook name."""
        return {hook: self._trained(hook) for hook in self.hooks}

    @cached_property
    def last(self) -> Any:
        """The SAE of the last hook point, which is the one that steers."""
        return self._trained(self.hooks[-1])

    def _collect(self, positions: ml.Positions, name: str) -> dict[str, ml.Activations]:
        store, hooks = self.folder / "activations" / name, [*self.hooks, POOLED]
        return ml.collect(
            self.model, positions, hooks, store=store, dtype=torch.float16, cluster=self._cluster
        )

    def _trained(self, hook: str) -> Any:
        folder, checkpoints = self.folder / "saes" / hook, self.folder / "checkpoints" / hook
        if not folder.exists():
            (sae,) = ml.train_saes(
                self.training[hook],
                [self._samples.settings.sae],
                validation=(self.validation[hook], self.validation_labels),
                checkpoints=checkpoints,
                device=self.model.device,
                cluster=self._cluster,
            )
            sae.cfg.metadata.positions = self._samples.choosing.digest
            ml.save_sae(sae, folder)
        shutil.rmtree(checkpoints, ignore_errors=True)
        sae = ml.load_sae(folder, self.model.device)
        if sae.cfg.metadata.positions != self._samples.choosing.digest:
            raise FileExistsError(f"{folder} was trained on another split. Use another folder.")
        return sae
