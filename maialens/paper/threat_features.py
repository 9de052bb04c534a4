"""The SAEs (section 4), and each square's feature for "square no longer attacked" (section 5.2)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from maialens import (
    Activations,
    HookedMaia,
    Positions,
    collect,
    concepts,
    label_concepts,
    load_sae,
    position_features,
    roc_auc,
    save_sae,
    train_sae,
)
from maialens.paper.settings import Settings

NO_FEATURE = -1
VALIDATION_SHARE = 0.12


@dataclass(frozen=True)
class ThreatFeatures:
    saes: dict[str, Any]
    """By hook name. The last is the one that steers."""
    quality: dict[str, dict[str, float]]
    """Of each SAE, on the games by which its training was stopped."""
    by_square: Int[np.ndarray, " 64"]
    """From the mover's side; `NO_FEATURE` where there were too few examples to choose one."""
    auc: Float[np.ndarray, " 64"]
    """On the positions on which the feature was chosen, so somewhat too high."""
    alive: Int[np.ndarray, " feature"]

    @property
    def sae(self) -> Any:
        return list(self.saes.values())[-1]


def find_threat_features(
    model: HookedMaia, positions: Positions, settings: Settings, out: Path
) -> ThreatFeatures:
    hooks = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    parts = positions.split(1 - VALIDATION_SHARE, VALIDATION_SHARE, seed=settings.seed + 1)
    training, validation = (collect(model, part, [*hooks, "hook_pooled"]) for part in parts)
    labels = label_concepts(parts[1])

    saes, digest = {}, positions.digest
    for hook in hooks:
        folder = out / "saes" / hook
        if not folder.exists():
            held_out = (validation[hook], labels)
            sae = train_sae(training[hook], settings.sae, validation=held_out, device=model.device)
            sae.cfg.metadata.positions = digest
            save_sae(sae, folder)
        saes[hook] = load_sae(folder, model.device)
        if saes[hook].cfg.metadata.positions != digest:
            raise FileExistsError(f"{folder} was trained on another split. Use another folder.")

    def both(hook: str) -> torch.Tensor:
        return torch.cat([training[hook].load(), validation[hook].load()])

    # As in the paper, the concept is about the model's own move, at the players' real ratings.
    positions, pooled = Positions.concat(parts), both("hook_pooled").split(4096)
    moves = [
        model(part, start_at="hook_pooled", activation=activation).top_index.cpu()
        for part, activation in zip(positions.batches(4096), pooled, strict=True)
    ]
    resolved = label_concepts(
        positions, concepts.NO_LONGER_ATTACKED_CONCEPTS, moves=torch.cat(moves).numpy()
    )
    features = position_features(saes[hooks[-1]], both(hooks[-1])).cpu()
    auc = roc_auc(features, resolved)
    return ThreatFeatures(
        saes,
        quality={hook: _quality(sae, validation[hook]) for hook, sae in saes.items()},
        by_square=np.where(np.isnan(auc[0]), NO_FEATURE, auc.argmax(0)),
        auc=auc.max(0),
        alive=np.flatnonzero(features.amax(0) > 0),
    )


def _quality(sae: Any, validation: Activations) -> dict[str, float]:
    x = validation.load().to(sae.W_dec)
    features, metadata = sae.encode(x), sae.cfg.metadata
    return {
        "width": sae.cfg.d_sae,
        "steps_kept": metadata.step,
        "steps_trained": metadata.history[-1]["step"],
        "cc_auc": max(check["cc_auc"] for check in metadata.history),
        "l0": (features > 0).sum().item() / len(x),
        "variance_explained": 1
        - ((x - sae.decode(features)).square().sum() / (x - x.mean(0)).square().sum()).item(),
    }
