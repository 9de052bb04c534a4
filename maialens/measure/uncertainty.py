"""How sure a mean over positions is, given that the positions of one game are not independent.

Each game gives a sum and a weight (usually its number of positions), and the mean is the ratio of
their totals. The interval and the test are about that same mean.
"""

from typing import Literal, get_args

import numpy as np
from jaxtyping import Float

ByGame = Float[np.ndarray, "game cell"]
Correction = Literal["holm", "fdr", None]

_RESAMPLES_AT_ONCE = 100


def bootstrap_interval(
    sums: ByGame,
    weights: ByGame,
    limits: tuple[float, float],
    confidence: float,
    n_resamples: int,
    seed: int,
) -> Float[np.ndarray, "2 cell"]:
    """Percentiles over resampled games, widened as Student's interval is wider than the normal
    one. Plain percentiles are far too narrow for few games. NaN for fewer than two."""
    from scipy import special

    bounds, enough = np.full((2, sums.shape[1]), np.nan), (weights != 0).sum(0) > 1
    sums, weights = sums[:, enough], weights[:, enough]
    random, n_games, means = np.random.default_rng(seed), len(sums), []
    with np.errstate(invalid="ignore", divide="ignore"):
        for size in np.diff([*range(0, n_resamples, _RESAMPLES_AT_ONCE), n_resamples]):
            draws = random.multinomial(n_games, np.full(n_games, 1 / n_games), size)
            means.append((draws @ sums) / (draws @ weights))
        upper, mean = (1 + confidence) / 2, sums.sum(0) / weights.sum(0)
        percentiles = np.nanquantile(np.concatenate(means), [1 - upper, upper], axis=0)
    n = _worth(sums, weights)
    widening = special.stdtrit(n - 1, upper) / special.ndtri(upper) * np.sqrt(n / (n - 1))
    found = mean + widening * (percentiles.reshape(2, -1) - mean)
    if np.isfinite(limits).all():
        # Where all games agree, resampling shows nothing. This is the largest share of other games
        # that could have gone unseen (Clopper and Pearson, 1934).
        unseen = 1 - (1 - upper) ** (1 / (weights != 0).sum(0))
        all_agree = found[1] - found[0] < 1e-12
        found = np.where(all_agree, mean + unseen * (np.array(limits)[:, None] - mean), found)
    bounds[:, enough] = found
    return bounds.clip(*limits)


def p_values(sums: ByGame, weights: ByGame) -> Float[np.ndarray, " cell"]:
    """Two-sided t-tests that the means are 0, with standard errors from leaving out each game."""
    from scipy import special

    counted = (weights != 0) | (sums != 0)
    n_games = counted.sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = sums.sum(0) / weights.sum(0)
        without_each = np.where(counted, (sums.sum(0) - sums) / (weights.sum(0) - weights), 0)
        deviations = (without_each - without_each.sum(0) / n_games) * counted
        error = np.sqrt((n_games - 1) / n_games * np.square(deviations).sum(0))
        p = 2 * special.stdtr(_worth(sums, weights) - 1, -abs(mean) / error)
    # Games that all agree exactly show no more than so many tosses of a coin would.
    p = np.where(error <= 1e-9 * abs(mean), 2.0 ** (1 - n_games), p)
    return np.where(n_games < 2, np.nan, np.where(sums.any(0), p, 1.0))


def corrected(p: Float[np.ndarray, " cell"], how: Correction) -> Float[np.ndarray, " cell"]:
    """P-values that allow for how many there are. An undefined one does not count."""
    from scipy import stats

    if how not in get_args(Correction):
        raise ValueError(f"correction={how!r} is not 'holm', 'fdr' or None.")
    found, order = p.copy(), p.argsort()[: np.isfinite(p).sum()]
    if how == "holm":
        found[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    elif how == "fdr":
        found[order] = stats.false_discovery_control(p[order])
    return found


def _worth(sums: ByGame, weights: ByGame) -> Float[np.ndarray, " cell"]:
    """How many games the degrees of freedom come from. Where a few hold most of the variance, as
    with rare events, they count for less."""
    with np.errstate(invalid="ignore", divide="ignore"):
        squares = np.square(sums - sums.sum(0) / weights.sum(0) * weights)
        by_spread = 2 * squares.sum(0) ** 2 / (len(sums) * squares.var(0))
        return np.fmin(_effective(weights), 1 + by_spread)


def _effective(weights: ByGame) -> Float[np.ndarray, " cell"]:
    """How many games of equal length would say as much (Kish, 1965), and at least two."""
    return (abs(weights).sum(0) ** 2 / np.square(weights).sum(0)).clip(min=2)
