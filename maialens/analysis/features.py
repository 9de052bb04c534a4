"""What an SAE feature means: where it fires, what it does, and which concepts it matches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.steering import scale_feature
from maialens.analysis.sweeps import Model
from maialens.board.concepts import PAPER_CONCEPTS, THREATENED_CONCEPTS, label_concepts
from maialens.board.positions import Positions
from maialens.board.vocabulary import MOVES
from maialens.hooks.contract import Inputs, Sample
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.saes import SAE
from maialens.measure.auc import auc_result
from maialens.measure.result import Result
from maialens.progress import progress_bar
from maialens.sae.features import feature_activations, feature_indices

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class TopPositions:
    """The positions that activate one feature most."""

    positions: Positions
    """The positions, strongest first. The feature is active in all of them."""
    activations: Float[np.ndarray, " position"]
    """The feature's activation in each."""


def top_positions(
    model: Model,
    sae: SAE,
    positions: Positions | Iterable[Positions],
    features: Sequence[int] | None = None,
    *,
    k: int = 10,
) -> dict[int, TopPositions]:
    """Find the positions that activate each feature most.

    Args:
        model: The model.
        sae: The SAE or transcoder.
        positions: The positions to search, or a stream of them. Memory stays flat either way.
        features: The features' indices. By default all.
        k: The most positions to keep for each feature.

    Returns:
        For each feature, its `positions` and its `activations` in them.

    >>> len(top_positions(model, sae, positions, [434], k=3)[434].positions) <= 3
    True
    """
    chosen = feature_indices(sae, range(sae.cfg.d_sae) if features is None else features)
    best, kept = torch.empty(0, len(chosen)), None
    rows = torch.empty(0, len(chosen), dtype=torch.long)
    chunks, total = (
        ([positions], len(positions)) if isinstance(positions, Positions) else (positions, None)
    )
    if isinstance(positions, Sample) and not isinstance(positions, Positions):
        raise TypeError("top_positions takes chess Positions. Rank feature_activations instead.")
    with progress_bar("Finding top positions", total, "position") as bar:
        for part in (part for chunk in chunks for part in chunk.batches(_ROWS_AT_ONCE)):
            pool = Positions.concat([part] if kept is None else [kept, part])
            new_rows = torch.arange(len(pool) - len(part), len(pool))[:, None].expand(
                -1, len(chosen)
            )
            values = torch.cat([best, feature_activations(model, sae, part, chosen).float().cpu()])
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


def promoted_moves(model: Model, sae: SAE, feature: int, positions: Inputs) -> Result:
    """Measure how much probability each move owes to a feature: with it, less without it.

    Args:
        model: The model.
        sae: The SAE or transcoder.
        feature: The feature's index.
        positions: The positions to run, such as those from `top_positions`.

    Returns:
        The probability by `move`, defined where the feature is active and the move is legal. To
        compare across positions, moves are named **from the mover's side**, like concepts:
        Black's e7e5 is `e2e4`.

    >>> strongest = feature_activations(model, sae, positions)[0].argmax().item()
    >>> promoted_moves(model, sae, strongest, positions).axes
    ('move',)
    """
    call, _ = model.new_call().with_features_of(sae)
    batch, ablation = model.to_tokens(positions), scale_feature(sae, _one(sae, feature), 0)
    is_active = feature_activations(model, sae, batch, [feature]).to(model.device) > 0
    if not is_active.any():
        raise ValueError(
            f"Feature {feature} is active in none of these positions. Try top_positions."
        )
    seen = (is_active & batch.legal).any(0)

    def work(runs: Runs) -> Tensor:
        owed = runs.clean.probs - runs.run(ablation).probs
        return owed.where(is_active[runs.rows] & runs.batch.legal, torch.nan)[:, seen]

    names = [MOVES[index].uci() for index in seen.nonzero()[:, 0].tolist()]
    return Result.of("probability owed", by_chunk(call, batch, work), batch, {"move": names})


def matching_concepts(
    model: Model,
    sae: SAE,
    feature: int,
    positions: Positions,
    concepts: Sequence[str] = PAPER_CONCEPTS + THREATENED_CONCEPTS,
) -> Result:
    """Score how well one feature tells each of some concepts.

    Args:
        model: The model.
        sae: The SAE or transcoder.
        feature: The feature's index.
        positions: The positions to score on.
        concepts: Names for `label_concepts`. By default the paper's, and a threat on each square.

    Returns:
        The AUC by `concept`. It is undefined for a concept with too few examples.

    >>> matching_concepts(model, sae, 434, positions).axes
    ('concept',)
    """
    values = feature_activations(model, sae, positions, [_one(sae, feature)])
    return auc_result(values, label_concepts(positions, concepts), positions, concepts)


def _one(sae: SAE, feature: int) -> int:
    if len(indices := feature_indices(sae, feature)) != 1:
        raise ValueError(f"This takes one feature, not {len(indices)}.")
    return int(indices)
