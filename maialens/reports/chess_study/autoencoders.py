"""A model's SAEs, and the activations that train them, kept in a folder."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from sae_lens import SAE

import maialens as ml
from maialens.reports.chess_study.samples import Samples

POOLED = "hook_pooled"
"""The hook point of the tokens' mean. In Maia-2, the move follows from that one vector."""
ONE_POSITION_IN = 8
"""An SAE on squares takes only so few of the positions, since each gives it 64 vectors."""
_SEEDS_APART = 1000
"""So that runs with neighbouring seeds share no SAE's seed."""


def with_pooled(model: ml.ChessModel, hooks: list[str]) -> list[str]:
    """Add `POOLED` to some hook names if a run can start there, which saves a second pass."""
    # Maia-3 has that hook point too, but its policy goes around it.
    stages = model.stages(model.to_tokens(model.example_inputs(1)))
    return [*hooks, POOLED] if model.hook_dict.get(POOLED) in stages else hooks


@dataclass(frozen=True)
class Autoencoders:
    """One model's SAEs. Whatever is asked for is made, unless the folder has it already."""

    model: ml.ChessModel
    """The model whose activations they read."""
    hooks: list[str]
    """The hook points, each of which gets an SAE."""
    samples: Samples
    """The positions and the settings."""
    folder: Path
    """Where the activations, the checkpoints and the SAEs are kept."""
    cluster: ml.Cluster | None
    """The Ray cluster that does the work, if any."""
    repeat: int = 0
    """Which of the repeats, each with a seed of its own, these SAEs belong to."""
    pooled: bool = True
    """Whether they read the mean over tokens or squares, rather than each of them."""

    def positions(self, part: Literal["training", "validation"]) -> ml.Positions:
        """Take the positions that train the SAEs, or that validate them.

        Args:
            part: Which of the two.

        Returns:
            That sample, or for SAEs on squares the first of its positions.
        """
        positions = self.samples.for_saes[part]
        return positions if self.pooled else positions[: -(-len(positions) // ONE_POSITION_IN)]

    def activations(self, part: Literal["training", "validation"]) -> dict[str, ml.Activations]:
        """Collect the activations of the positions that train the SAEs, or that validate them.

        Args:
            part: Which of the two.

        Returns:
            The activations by hook name: at `hooks`, and at `POOLED` if a run can start there.
        """
        return ml.collect(
            self.model,
            self.positions(part),
            with_pooled(self.model, self.hooks) if self.pooled else self.hooks,
            pooled=self.pooled,
            store=self.folder / "activations" / part,
            dtype=torch.float16,
            cluster=self.cluster,
        )

    def name_of(self, hook: str) -> str:
        """Name the folder of an SAE.

        Args:
            hook: One of `hooks`.

        Returns:
            The hook name, which after the first repeat is inside a folder for the repeat.
        """
        return f"repeat-{self.repeat}/{hook}" if self.repeat else hook

    def sae(self, hook: str) -> SAE:
        """Train an SAE, stopping early on the validation positions' CC-AUC, or on squares its loss.

        Args:
            hook: One of `hooks`.

        Returns:
            The SAE, as it was saved.
        """
        settings, name = self.samples.settings, self.name_of(hook)
        folder, checkpoints = self.folder / "saes" / name, self.folder / "checkpoints" / name
        if not folder.exists():
            validation = self.activations("validation")[hook]
            labels = ml.label_concepts(self.positions("validation"))
            (sae,) = ml.train_saes(
                self.activations("training")[hook],
                [replace(settings.sae, seed=settings.seed + _SEEDS_APART * self.repeat)],
                validation=(validation, labels) if self.pooled else validation,
                checkpoints=checkpoints,
                device=self.model.device,
                cluster=self.cluster,
            )
            sae.cfg.metadata.positions = self.samples.training.digest
            ml.save_sae(sae, folder)
        shutil.rmtree(checkpoints, ignore_errors=True)
        sae = ml.load_sae(folder, self.model.device)
        if sae.cfg.metadata.positions != self.samples.training.digest:
            raise FileExistsError(f"{folder} was trained on another split. Use another folder.")
        return sae
