"""What an SAE feature means: where it fires, what it does, and which concepts it matches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from maialens.analysis.steering import scale_feature
from maialens.analysis.sweeps import Model
from maialens.board.concepts import PAPER_CONCEPTS, THREATENED_CONCEPTS, label_concepts
from maialens.board.positions import Positions
from maialens.board.vocabulary import MOVES
from maialens.hooks.runs import Runs
from maialens.hooks.splice import SAE
from maialens.measure.auc import auc_result
from maialens.measure.result import Result
from maialens.progress import progress_bar
from maialens.sae.features import feature_activations, feature_indices

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class TopPositions:
    positions: Positions
    """Strongest first. Only those in which the feature is active."""
    activations: Float[np.ndarray, " position"]


def top_positions(
    model: Model,
    sae: SAE,
    positions: Positions | Iterable[Positions],
    features: Sequence[int] | None = None,
    *,
    k: int = 10,
) -> dict[int, TopPositions]:
    """The `k` positions that activate each feature most. Memory stays flat over a stream."""
    chosen = feature_indices(sae, range(sae.cfg.d_sae) if features is None else features)
    best, kept = torch.empty(0, len(chosen)), None
    rows = torch.empty(0, len(chosen), dtype=torch.long)
    chunks, total = (
        ([positions], len(positions)) if isinstance(positions, Positions) else (positions, None)
    )
    with progress_bar("Finding top positions", total, "position") as bar:
        for part in (part for chunk in chunks for part in chunk.batches(_ROWS_AT_ONCE)):
            pool = Positions.concat([part] if kept is None else [kept, part])
            new_rows = torch.arange(len(pool) - len(part), len(pool))[:, None].expand(
                -1, len(chosen)
            )
            values = torch.cat([best, feature_activations(model, sae, part).cpu()[:, chosen]])
            best, order = values.topk(min(k, len(values)), dim=0)
            needed, rows = torch.cat([rows, new_rows]).gather(0, order).unique(return_inverse=True)
            kept = pool[needed]
            bar.update(len(part))
    if kept is None:
        raise ValueError("There are no positions to search.")
    return {
        feature: TopPositions(kept[where[values > 0]], values[values > 0].numpy())
        for feature, where, values in zip(chosen.tolist(), rows.T, best.T, strict=True)
    }


@torch.no_grad()
def promoted_moves(model: Model, sae: SAE, feature: int, positions: Any) -> Result:
    """How much probability each `move` owes to a feature: with it, less without it.

    Defined where the feature is active and the move is legal. To compare across positions, moves
    are named **from the mover's side**, like concepts: Black's e7e5 is `e2e4`.
    """
    runs = Runs(model, positions)
    active = feature_activations(model, sae, runs.batch)[:, feature_indices(sae, feature)] > 0
    if not active.any():
        raise ValueError(
            f"Feature {feature} is active in none of these positions. Try top_positions."
        )
    without = runs.run(scale_feature(sae, feature, 0))
    owed = runs.clean.probs - without.probs
    defined = active.to(owed.device) & runs.clean.legal
    seen = defined.any(0)
    names = [MOVES[index].uci() for index in seen.nonzero()[:, 0]]
    return Result.of(
        "probability owed",
        owed.where(defined, torch.nan)[:, seen],
        runs.batch.game,
        {"move": names},
    )


def matching_concepts(
    model: Model,
    sae: SAE,
    feature: int,
    positions: Positions,
    concepts: Sequence[str] = PAPER_CONCEPTS + THREATENED_CONCEPTS,
) -> Result:
    """A feature's AUC for each `concept`; undefined for one with too few examples."""
    values = feature_activations(model, sae, positions)[:, feature_indices(sae, feature)[:1]]
    return auc_result(values, label_concepts(positions, concepts), positions.game, concepts)
