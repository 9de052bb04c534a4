"""How sure a mean over positions is, given that the positions of one game are not independent.

Each game gives a sum and a weight (usually its number of positions), and the mean is the ratio of
their totals. The interval and the test are about that same mean.
"""

import numpy as np
from jaxtyping import Float

ByGame = Float[np.ndarray, "game cell"]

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
        # Where a few games hold most of the variance, as with rare events, they count for less.
        squares = np.square(sums - mean * weights)
        by_spread = 2 * squares.sum(0) ** 2 / (n_games * squares.var(0))
    n = np.fmin(_effective(weights), 1 + by_spread)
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


def p_value(sums: Float[np.ndarray, " game"], weights: Float[np.ndarray, " game"]) -> float:
    """A two-sided t-test that the mean is 0, with the standard error from leaving out each game."""
    from scipy import special

    counted = (weights != 0) | (sums != 0)
    sums, weights = sums[counted], weights[counted]
    if (n_games := len(sums)) < 2:
        return np.nan
    if not sums.any():
        return 1.0
    without_each = (sums.sum() - sums) / (weights.sum() - weights)
    error, mean = np.sqrt((n_games - 1) * without_each.var()), sums.sum() / weights.sum()
    if error <= 1e-9 * abs(mean):
        # Games that all agree exactly show no more than so many tosses of a coin would.
        return 2.0 ** (1 - n_games)
    return float(2 * special.stdtr(_effective(weights[:, None])[0] - 1, -abs(mean) / error))


def _effective(weights: ByGame) -> Float[np.ndarray, " cell"]:
    """How many games of equal length would say as much (Kish, 1965), and at least two."""
    return (abs(weights).sum(0) ** 2 / np.square(weights).sum(0)).clip(min=2)
