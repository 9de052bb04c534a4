"""Trends over the networks' ratings, tested against shuffled orders of the networks.

Each network was trained once, so its training noise cannot be told from its rating. More positions
do not help with that. What shows a trend is that the true order fits a line better than others do.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from maialens.reports import Numbers

N_ORDERS = 20_000
NOTABLE = 0.01
"""The p-value below which a measure is counted in `n_notable`."""


def trends(values: Float[np.ndarray, "network measure"], elos: Sequence[int]) -> Numbers:
    """Fit a line to each measure, and test it.

    Args:
        values: Each network's mean of each measure.
        elos: The networks' ratings.

    Returns:
        For each measure: the line's `change` from the lowest rating to the highest; the correlation
        `r`; `p`, the share of orders in which it is as far from 0; and `p_corrected`, the share in
        which that of any measure is. `n_notable` counts the measures whose `p` is below 0.01,
        `n_by_chance` is that count's mean over the orders, and `p_of_count` is its own p-value.

    >>> found = trends(np.array([[1, 2, 3, 4, 5, 6, 7.0], [1, 2, 1, 2, 1, 2, 1]]).T, range(7))
    >>> found["change"].round(2).tolist(), (found["p"] < 0.01).tolist()
    ([6.0, 0.0], [True, False])
    """
    ratings, centred = np.subtract(elos, np.mean(elos)), values - values.mean(0)
    lengths = np.linalg.norm(centred, axis=0) * np.linalg.norm(ratings)
    # The first order is the true one, so that no p-value is 0.
    shuffled = np.random.default_rng(0).permuted(np.tile(ratings, (N_ORDERS, 1)), axis=1)
    r = np.vstack([ratings, shuffled]) @ centred / np.where(lengths > 0, lengths, np.inf)
    strength = np.abs(r).round(12)
    counts = (strength > np.quantile(strength, 1 - NOTABLE, axis=0)).sum(1)
    return {
        "change": ratings @ centred / (ratings @ ratings) * np.ptp(elos),
        "r": r[0],
        "p": (strength >= strength[0]).mean(0),
        "p_corrected": (strength.max(1, keepdims=True) >= strength[0]).mean(0),
        "n_notable": counts[0],
        "n_by_chance": counts.mean(),
        "p_of_count": (counts >= counts[0]).mean(),
    }


def one_of(found: Numbers, index: int) -> Numbers:
    """Take one measure's entries.

    Args:
        found: What `trends` gave.
        index: The measure.

    Returns:
        Its `change`, `r`, `p` and `p_corrected`.
    """
    return {key: found[key][index] for key in ("change", "r", "p", "p_corrected")}
