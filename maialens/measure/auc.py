"""ROC AUC for every feature and concept at once.

The AUC is a linear function of the sum of the positives' ranks (Mann and Whitney's U), so one sort
for each feature and one matrix product give them all. Ties share their mean rank.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real

from maialens.measure.arrays import (
    ArrayLike,
    as_columns,
    as_flags,
    as_floats,
    on_the_board,
    require_aligned,
)
from maialens.measure.result import Games, Result
from maialens.plumbing.columns import require_row_order

MIN_EXAMPLES = 10
"""With fewer positives or negatives than this, the best of many features is mostly luck."""

_VALUES_AT_ONCE = 2**20


def has_enough(
    labels: Bool[np.ndarray, "row concept"], min_examples: int = MIN_EXAMPLES
) -> Bool[np.ndarray, " concept"]:
    """Whether each concept has enough positives and negatives to be scored."""
    return np.minimum(labels.sum(0), (~labels).sum(0)) >= max(min_examples, 1)


def roc_auc(
    features: ArrayLike, labels: ArrayLike, min_examples: int = MIN_EXAMPLES
) -> Float[np.ndarray, "n_features concept"]:
    """Score how well each feature detects each concept, as scikit-learn's `roc_auc_score` does.

    Args:
        features: The features' activations, as [position, feature].
        labels: Flags, or 1 and 0, as [position, concept]. To score each token or square, give these
            and the features with that axis in the middle, both on the real board.
        min_examples: The fewest positives, and negatives, with which a concept is scored.

    Returns:
        The AUCs, as [feature, concept]. They are NaN for a concept with too few examples.

    >>> roc_auc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1], min_examples=1).tolist()
    [[0.75]]
    """
    from scipy.sparse import csc_array

    require_aligned(features, labels)
    features, labels = as_floats(on_the_board(features)), as_flags(on_the_board(labels), "labels")
    if labels.ndim == 3 or features.ndim == 3:
        if labels.shape[:2] != features.shape[:2] or labels.ndim != 3:
            raise ValueError(
                f"The features have shape {features.shape} and the labels {labels.shape}. To score "
                "each square, both must be [position, square, ...]: see by_place=."
            )
        features, labels = (x.reshape(labels[..., 0].size, -1) for x in (features, labels))
    features, labels = as_columns(features), as_columns(labels)
    if len(features) != len(labels):
        raise ValueError(f"There are {len(features)} rows of features and {len(labels)} of labels.")
    if np.isnan(features).any():
        raise ValueError("The features hold NaN, which has no rank.")
    n_positive, scorable = labels.sum(0), has_enough(labels, min_examples)
    n_negative = len(labels) - n_positive
    auc = np.full((features.shape[1], labels.shape[1]), np.nan)
    if scorable.any():
        positives = csc_array(labels[:, scorable].T).astype(float)
        n_pairs = (n_positive * n_negative)[scorable]
        width = max(1, _VALUES_AT_ONCE // len(labels))
        blocks = [slice(start, start + width) for start in range(0, len(auc), width)]

        def score(block: slice) -> None:
            ranks = centred_ranks(features[:, block].T)
            auc[block, scorable] = 0.5 + (positives @ ranks.T).T / n_pairs

        # NumPy sorts on one thread, and lets go of the interpreter's lock meanwhile.
        with ThreadPoolExecutor(min(torch.get_num_threads(), len(blocks))) as pool:
            list(pool.map(score, blocks))
    return auc


def cc_auc(features: ArrayLike, labels: ArrayLike, min_examples: int = MIN_EXAMPLES) -> float:
    """Compute the paper's CC-AUC: each concept's best AUC, averaged over the concepts.

    Args:
        features: The features' activations, as [position, feature].
        labels: Flags, or 1 and 0, as [position, concept].
        min_examples: The fewest positives, and negatives, with which a concept counts.

    Returns:
        The mean. Features are chosen on the positions that score them, so it is a little high;
        `best_features` and `auc_result` give a held-out score.

    >>> cc_auc([[0, 1], [1, 0]], [True, False], min_examples=1)
    1.0
    """
    best = roc_auc(features, labels, min_examples).max(0)
    if np.isnan(best).all():
        raise ValueError(
            f"No concept has {min_examples} positives and negatives. Use more positions."
        )
    return float(np.nanmean(best))


def best_features(features: ArrayLike, labels: ArrayLike) -> Int[np.ndarray, " concept"]:
    """Pick the feature with the highest AUC for each concept.

    Args:
        features: The features' activations, as [position, feature].
        labels: Flags, or 1 and 0, as [position, concept].

    Returns:
        Each concept's feature, or -1 for one with fewer than 10 positives or negatives.

    >>> best_features([[0, 1], [1, 0]] * 10, [1, 0] * 10).tolist()
    [1]
    """
    aucs = roc_auc(features, labels)
    return np.where(np.isnan(aucs[0]), -1, aucs.argmax(0))


def auc_result(
    scores: ArrayLike,
    labels: ArrayLike,
    game: Games,
    concepts: Sequence[str],
    among: ArrayLike | None = None,
) -> Result:
    """Score one number for each concept by its AUC, with intervals by game.

    Args:
        scores: The numbers, as [position, concept], or a single column for all concepts.
        labels: Flags, or 1 and 0, as [position, concept]. To score each token or square, give these
            and the numbers as [position, place, concept].
        game: The positions themselves, or an id for each one's game.
        concepts: The concepts' names.
        among: Flags for what counts: for each position, for each concept, or for each pair.

    Returns:
        The AUCs, by `concept`. One with fewer than 10 positives or negatives is undefined.

    >>> auc_result(range(20), [0] * 10 + [1] * 10, range(20), ["late"]).mean().item()
    1.0
    """
    require_aligned(scores, labels)
    require_row_order(among, "among")
    names, flags = (
        [concepts] if isinstance(concepts, str) else concepts,
        as_flags(on_the_board(labels), "labels"),
    )
    # As [position, place, concept], where most often there is one place.
    flags = flags if flags.ndim == 3 else as_columns(flags)[:, None]
    if len(numbers := as_floats(on_the_board(scores))) != len(flags):
        raise ValueError(f"There are {len(numbers)} rows of scores and {len(flags)} of labels.")
    numbers = numbers.reshape(*flags.shape[:2], -1)
    counted = np.array(True) if among is None else as_flags(among, "among")
    if counted.shape == flags.shape[:1] != flags.shape[2:]:
        counted = counted[:, None]
    counted = counted[:, None] if counted.ndim == 2 else counted
    shaped = [np.broadcast_to(x, flags.shape) for x in (numbers, flags, counted)]
    values = _contributions(*(x.reshape(-1, flags.shape[2]) for x in shaped))
    values, in_any = values.reshape(flags.shape).mean(1), np.asarray(shaped[2].any(1))
    return Result.of(
        "AUC", values, game, {"concept": names}, limits=(0, 1), chance=0.5, counted=in_any
    )


def _contributions(
    numbers: Float[np.ndarray, "row concept"],
    flags: Bool[np.ndarray, "row concept"],
    counted: Bool[np.ndarray, "row concept"],
) -> Float[np.ndarray, "row concept"]:
    values = np.full(flags.shape, np.nan)
    for concept, rows in enumerate(counted.T):
        if has_enough(flags[rows, concept, None]):
            own = auc_contributions(numbers[rows, concept], flags[rows, concept])
            # Rows that do not count hold the AUC itself, so that concepts weigh alike in a mean.
            values[:, concept] = own.mean()
            values[rows, concept] += (own - own.mean()) / rows.mean()
    return values


def centred_ranks(values: Real[np.ndarray, "series row"]) -> Float[np.ndarray, "series row"]:
    """Each value's rank within its series, less the mean rank."""
    (n_series, n_rows), flat = values.shape, values.ravel()
    ranks, first_of_series = np.empty(values.shape), n_rows * np.arange(n_series)
    if 2 * np.count_nonzero(is_active := flat != 0) < flat.size and flat.min() >= 0:
        # An SAE's features are mostly 0. Those share the lowest ranks, so only the rest are sorted.
        places = np.flatnonzero(is_active)
        ends = places.searchsorted(first_of_series + n_rows)
        n_sorted = np.diff(ends, prepend=0)
        parts = np.split(flat[places], ends[:-1])
        within = np.concatenate([part.argsort() for part in parts])
        places = places[within + (ends - n_sorted).repeat(n_sorted)]
        ranks[:] = -n_sorted[:, None] / 2
    else:
        places = (flat.reshape(values.shape).argsort() + first_of_series[:, None]).ravel()
        ends = first_of_series + n_rows
    ordered, series = flat[places], places // max(n_rows, 1)
    starts_tie = np.ones(len(places), dtype=bool)
    starts_tie[1:] = (ordered[1:] != ordered[:-1]) | (series[1:] != series[:-1])
    starts = np.flatnonzero(starts_tie)
    lengths = np.diff(starts, append=len(places))
    # A tie's mean rank is counted down from the top of its series.
    ranks.ravel()[places] = (starts - ends[series[starts]] + (lengths + n_rows) / 2).repeat(lengths)
    return ranks


def auc_contributions(
    scores: Real[np.ndarray, " row"], labels: Bool[np.ndarray, " row"]
) -> Float[np.ndarray, " row"]:
    """A number for each row whose mean is the AUC, and whose spread gives DeLong's standard error.

    They let an AUC be resampled by game like any other mean. Both classes must be present.
    """
    if np.isnan(scores).any():
        raise ValueError("The scores hold NaN, which has no rank.")
    overall = centred_ranks(scores[None])[0]
    auc = 0.5 + overall[labels].mean() / (~labels).sum()
    contributions = np.full(len(scores), auc)
    for sign, own in ((1, labels), (-1, ~labels)):
        # The share of the other class that each row is on the right side of.
        won = 0.5 + sign * (overall[own] - centred_ranks(scores[own][None])[0]) / (~own).sum()
        contributions[own] += (won - auc) / own.mean()
    return contributions
