"""ROC AUC for every feature and concept at once.

The AUC is a linear function of the sum of the positives' ranks (Mann and Whitney's U), so one sort
for each feature and one matrix product give them all. Ties share their mean rank.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from maialens.measure.result import Result, as_floats

MIN_EXAMPLES = 10
"""With fewer positives or negatives than this, the best of many features is mostly luck."""

_VALUES_AT_ONCE = 2**20


def as_flags(labels: Any, name: str) -> Bool[np.ndarray, "row concept"]:
    """Labels as booleans. As integers, they would pick rows 0 and 1 instead of masking."""
    flags = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name} must be True or False (or 1 or 0) for each position.")
    return flags.astype(bool, copy=False).reshape(len(flags), -1)


def has_enough(
    labels: Bool[np.ndarray, "row concept"], min_examples: int = MIN_EXAMPLES
) -> Bool[np.ndarray, " concept"]:
    """Whether each concept has enough positives and negatives to be scored."""
    return np.minimum(labels.sum(0), (~labels).sum(0)) >= max(min_examples, 1)


def roc_auc(
    features: Real[np.ndarray | Tensor, "row *feature"],
    labels: Any,
    min_examples: int = MIN_EXAMPLES,
) -> Float[np.ndarray, "n_features concept"]:
    """Equal to scikit-learn's `roc_auc_score`; NaN for a concept with too few examples."""
    if isinstance(features, Tensor):
        features = features.detach().float().cpu().numpy()
    features, labels = features.reshape(len(features), -1), as_flags(labels, "labels")
    if len(features) != len(labels):
        raise ValueError(f"There are {len(features)} rows of features and {len(labels)} of labels.")
    if np.isnan(features).any():
        raise ValueError("The features hold NaN, which has no rank.")
    n_positive, scorable = labels.sum(0), has_enough(labels, min_examples)
    n_negative = len(labels) - n_positive
    auc = np.full((features.shape[1], labels.shape[1]), np.nan)
    if scorable.any():
        positives, n_pairs = labels[:, scorable].astype(float), (n_positive * n_negative)[scorable]
        width = max(1, _VALUES_AT_ONCE // len(labels))
        blocks = [slice(start, start + width) for start in range(0, len(auc), width)]

        def score(block: slice) -> None:
            ranks = torch.from_numpy(centred_ranks(features[:, block].T))
            auc[block, scorable] = 0.5 + (ranks @ torch.from_numpy(positives)).numpy() / n_pairs

        # NumPy sorts on one thread, and lets go of the interpreter's lock meanwhile.
        with ThreadPoolExecutor(min(torch.get_num_threads(), len(blocks))) as pool:
            list(pool.map(score, blocks))
    return auc


def cc_auc(
    features: Real[np.ndarray | Tensor, "row feature"],
    labels: Bool[np.ndarray, "row concept"],
    min_examples: int = MIN_EXAMPLES,
) -> float:
    """The paper's CC-AUC: each concept's best AUC, averaged over concepts with enough examples."""
    best = roc_auc(features, labels, min_examples).max(0)
    if np.isnan(best).all():
        raise ValueError(
            f"No concept has {min_examples} positives and negatives. Use more positions."
        )
    return float(np.nanmean(best))


def best_features(
    features: Real[np.ndarray | Tensor, "row feature"], labels: Bool[np.ndarray, "row concept"]
) -> Int[np.ndarray, " concept"]:
    """Each concept's feature with the highest AUC; -1 for one with too few examples."""
    return np.where(has_enough(labels), roc_auc(features, labels).argmax(0), -1)


def auc_result(
    scores: Real[np.ndarray | Tensor, "row #concept"],
    labels: Bool[np.ndarray, "row concept"],
    game: Int[np.ndarray, " row"],
    concepts: Sequence[str],
    among: Bool[np.ndarray, "..."] | None = None,
) -> Result:
    """The AUC of one score for each `concept`, with intervals; undefined with too few examples.

    Args:
        among: Which rows count for each concept: anything that broadcasts against `labels`.
    """
    scores = np.broadcast_to(as_floats(scores), labels.shape)
    counted = np.broadcast_to(True if among is None else among, labels.shape)
    values = np.full(labels.shape, np.nan)
    for concept, rows in enumerate(counted.T):
        if has_enough(flags := labels[rows, concept, None]):
            own = auc_contributions(scores[rows, concept], flags[:, 0])
            # Rows that do not count hold the AUC itself, so that concepts weigh alike in a mean.
            values[:, concept] = own.mean()
            values[rows, concept] += (own - own.mean()) / rows.mean()
    return Result.of("AUC", values, game, {"concept": concepts})


def centred_ranks(values: Real[np.ndarray, "series row"]) -> Float[np.ndarray, "series row"]:
    """Each value's rank within its series, less the mean rank."""
    values = np.ascontiguousarray(values)
    order = values.argsort()
    ordered = np.take_along_axis(values, order, axis=1)
    starts_tie = np.ones(values.shape, dtype=bool)
    starts_tie[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(starts_tie)
    lengths = np.diff(starts, append=values.size)
    n_rows = values.shape[1]
    ranks = np.empty(values.shape)
    shared = starts % n_rows + (lengths - n_rows) / 2
    np.put_along_axis(ranks, order, shared.repeat(lengths).reshape(values.shape), axis=1)
    return ranks


def auc_contributions(
    scores: Real[np.ndarray, " row"], labels: Bool[np.ndarray, " row"]
) -> Float[np.ndarray, " row"]:
    """A number for each row whose mean is the AUC, and whose spread gives DeLong's standard error.

    They let an AUC be resampled by game like any other mean.
    """
    auc = roc_auc(scores[:, None], labels[:, None], min_examples=1).item()
    if np.isnan(auc):
        return np.full(len(scores), auc)
    overall = centred_ranks(scores[None])[0]
    contributions = np.full(len(scores), auc)
    for sign, own in ((1, labels), (-1, ~labels)):
        # The share of the other class that each row is on the right side of.
        won = 0.5 + sign * (overall[own] - centred_ranks(scores[own][None])[0]) / (~own).sum()
        contributions[own] += (won - auc) / own.mean()
    return contributions
