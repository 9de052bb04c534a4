"""How sure a mean over positions is, given that the positions of one game are not independent.

Each game gives a sum and a weight (usually its number of positions), and the mean is the ratio of
their totals. There are two ways from those to an interval:

- For one cell, games are resampled (`Bootstrap`).
- For a cell picked from many, the tail that matters is too far out for resampling to reach, so
  `Spread` gives it by formula, with an allowance for skewness.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Literal, Self, get_args

import numpy as np
from jaxtyping import Float, Int

Cells = Float[np.ndarray, " cell"]
Bounds = Float[np.ndarray, "2 cell"]
Correction = Literal["holm", "fdr", None]

_RESAMPLES_AT_ONCE, _MOST_DRAWS_KEPT = 100, 2**25
_quietly = np.errstate(invalid="ignore", divide="ignore")


@dataclass(frozen=True)
class ByGame:
    """Each game's totals in some cells."""

    games: Int[np.ndarray, " game"]
    """Which of the result's games these are."""
    sums: Float[np.ndarray, "game cell"]
    weights: Float[np.ndarray, "game cell"]
    counts: Float[np.ndarray, "sample game cell"]
    """The number of positions. An unpaired comparison has two samples, and all else has one."""

    @cached_property
    @_quietly
    def mean(self) -> Cells:
        total = self.weights.sum(0)
        return np.where(total != 0, self.sums.sum(0) / total, np.nan)

    @cached_property
    def is_present(self) -> np.ndarray:
        return (self.weights != 0) | (self.sums != 0)

    @cached_property
    @_quietly
    def residuals(self) -> Float[np.ndarray, "game cell"]:
        return self.sums - self.mean * self.weights

    @_quietly
    def error(self) -> Cells:
        """The standard error of the mean, from leaving out each game in turn."""
        n_games = self.is_present.sum(0)
        shifts = np.where(self.is_present, self.residuals / (self.weights.sum(0) - self.weights), 0)
        deviations = (shifts - shifts.sum(0) / n_games) * self.is_present
        return np.sqrt((n_games - 1) / n_games * np.square(deviations).sum(0))

    @_quietly
    def worth(self) -> Cells:
        """How many games the degrees of freedom come from. Where a few hold most of the variance,
        as with rare events, they count for less. Of two samples, the smaller decides."""
        squares, n_games = np.square(self.residuals), self.is_present.sum(0)
        unevenness = np.square(squares).sum(0) - squares.sum(0) ** 2 / n_games
        by_spread = 1 + 2 * squares.sum(0) ** 2 / unevenness.clip(min=0)
        samples = self.counts if len(self.counts) > 1 else [self.weights]
        return np.fmin.reduce([by_spread, *map(_equal_games, samples)])

    @_quietly
    def lean(self) -> Cells:
        """How much the mean's variance would grow for each unit by which the true mean is higher.
        That is the skewness of the mean times its standard error."""
        third, second = ((self.residuals**power).sum(0) for power in (3, 2))
        return np.nan_to_num(third / second / self.weights.sum(0))

    def where_nonzero(self) -> Self:
        """Without the games in which the number is exactly 0, as where a feature never fires."""
        return replace(self, weights=self.weights * (self.sums != 0))

    @_quietly
    def n_agreeing(self) -> Cells:
        """The number of games in a sample whose games all give one value, and else infinity."""
        is_usual = abs(self.residuals) <= 1e-12 * abs(self.weights)
        samples = self.counts > 0 if len(self.counts) > 1 else self.is_present[None]
        return np.where((is_usual | ~samples).all(1), samples.sum(1), np.inf).min(0)


def _equal_games(weights: Float[np.ndarray, "game cell"]) -> Cells:
    """How many games of equal length would say as much (Kish, 1965), and at least two."""
    return (abs(weights).sum(0) ** 2 / np.square(weights).sum(0)).clip(min=2)


class Bootstrap:
    """Resamples of a result's games, which are the same for all of its cells."""

    def __init__(self, n_games: int, n_resamples: int, seed: int) -> None:
        if n_resamples < 2:
            raise ValueError(f"n_resamples={n_resamples} is too few. Use 1,000 or more.")
        is_small = n_games * n_resamples <= _MOST_DRAWS_KEPT
        self._draws = partial(_kept_draws if is_small else _draws, n_games, n_resamples, seed)

    @_quietly
    def interval(self, block: ByGame, confidence: float) -> Bounds:
        """Percentiles over the resamples, widened as Student's interval is wider than the normal
        one. Plain percentiles are far too narrow for few games. NaN for fewer than two."""
        from scipy import special

        enough = (block.weights != 0).sum(0) > 1
        bounds, upper = np.full((2, len(enough)), np.nan), (1 + confidence) / 2
        if not enough.any():
            return bounds
        sums, weights = block.sums[:, enough], block.weights[:, enough]
        draws = (some.take(block.games, axis=1).astype(float) for some in self._draws())
        means = np.concatenate([((some @ sums) / (some @ weights)).T for some in draws], axis=1)
        bounds[:, enough] = _quantiles(means, np.array([1 - upper, upper]))
        n = block.worth()
        widening = special.stdtrit(n - 1, upper) / special.ndtri(upper)
        # A sample spreads a little less than its population. `Means.pulls` has allowed for that.
        widening *= np.sqrt(n / (n - 1)) if len(block.counts) == 1 else 1
        return block.mean + widening * (bounds - block.mean)


def _draws(n_games: int, n_resamples: int, seed: int) -> Iterator[Int[np.ndarray, "resample game"]]:
    """How often each game is drawn. That 256 times has no chance worth the memory."""
    random = np.random.default_rng(seed)
    for size in np.diff([*range(0, n_resamples, _RESAMPLES_AT_ONCE), n_resamples]):
        yield random.multinomial(n_games, np.ones(n_games) / n_games, size).astype(np.uint8)


@lru_cache(4)
def _kept_draws(n_games: int, n_resamples: int, seed: int) -> tuple[np.ndarray, ...]:
    """Drawing takes most of an interval's time, and a study asks for hundreds on the same games."""
    return tuple(_draws(n_games, n_resamples, seed))


def _quantiles(values: Float[np.ndarray, "cell resample"], shares: np.ndarray) -> Bounds:
    """`np.nanquantile` along the rows, without its loop over them in Python."""
    values.sort(axis=1)
    places = shares[:, None] * ((~np.isnan(values)).sum(1) - 1)
    below, above = (values[range(len(values)), f(places).astype(int)] for f in (np.floor, np.ceil))
    return below + (above - below) * (places % 1)


@_quietly
def allowing_for_unseen(
    bounds: Bounds, mean: Cells, n_agreeing: Cells, limits: tuple[float, float], confidence: float
) -> Bounds:
    """Where all games agree, their spread shows nothing. The interval of a bounded measure then
    allows for the largest share of other games that could have gone unseen (Clopper and Pearson,
    1934), each of them at a limit."""
    if not np.isfinite(limits).all():
        return bounds
    unseen = 1 - ((1 - confidence) / 2) ** (1 / n_agreeing)
    margins = np.hypot(bounds - mean, unseen * (np.array(limits)[:, None] - mean))
    return mean + np.array([[-1], [1]]) * margins


@dataclass(frozen=True)
class Spread:
    """What a t-test needs to know of each cell. `of` gives one block's, as rows of these fields."""

    mean: Cells
    error: Cells
    worth: Cells
    n_games: Cells
    n_agreeing: Cells
    lean: Cells
    nonzero_lean: Cells
    n_nonzero: Cells

    @staticmethod
    def of(block: ByGame) -> Float[np.ndarray, "field cell"]:
        nonzero = block.where_nonzero()
        n_games, n_nonzero = block.is_present.sum(0), nonzero.is_present.sum(0)
        share = nonzero.weights.sum(0) / np.where(n_games, block.weights.sum(0), 1)
        sizes = block.mean, block.error(), block.worth(), n_games, block.n_agreeing()
        return np.stack([*sizes, block.lean(), nonzero.lean() * share, n_nonzero])

    @_quietly
    def p_values(
        self, chance: float, limits: tuple[float, float], *, far_tail: bool = False
    ) -> Cells:
        """Two-sided t-tests that the means are `chance`. See `_leans` for `far_tail`."""
        from scipy import special

        distance, variance = abs(self.mean - chance), self.error**2
        if np.isfinite(limits).all():
            # A sample of a rate whose games all agree would still vary, if its true mean were off.
            variance = variance + distance * (limits[1] - limits[0]) / 2 / self.n_agreeing
        if far_tail:
            variance = variance + distance * np.where(self.mean > chance, *self._leans())
        p = 2 * special.stdtr(self.worth - 1, -distance / np.sqrt(variance))
        # Games that all agree exactly show no more than so many tosses of a coin would.
        p = np.where(self.error <= 1e-9 * distance, 2.0 ** (1 - self.n_games), p)
        p = np.maximum(p, 2.0 ** (1 - self.n_agreeing))
        return np.where(self.n_games < 2, np.nan, np.where(distance > 0, p, 1.0))

    @_quietly
    def interval(self, confidence: float) -> Bounds:
        """The means that the test of the far tail would not reject."""
        from scipy import special

        t = special.stdtrit(self.worth - 1, (1 + confidence) / 2)
        shifts = t**2 * self._leans() / 2
        margins = np.array([[-1], [1]]) * (shifts + np.hypot(shifts, t * self.error))
        return np.where(self.n_games < 2, np.nan, self.mean + margins)

    @_quietly
    def _leans(self) -> Bounds:
        """The `lean` towards lower true means and towards higher ones, never below 0.

        A skewed cell that happens to lack its rare large values has both a wrong mean and too small
        a variance, so a t-test of many cells finds one of them "significant" far too often. The
        cure is to test each mean with the variance that it would bring, as Wilson's interval does
        for a rate. Such a cell also looks less skewed than it is, so a share of the grid's
        typical skewness is added to its own. That share was set by the simulations in
        docs/results.md: all of it with 10 games, and half with many.
        """
        per_skewness = self.error / np.sqrt(self.n_nonzero)
        skewness = abs(self.nonzero_lean / per_skewness)[(self.n_nonzero > 2) & (self.error > 0)]
        typical = min(np.median(skewness), 2) if len(skewness) > 1 else 0
        own = np.stack([self.lean, self.nonzero_lean])
        borrowed = np.nan_to_num(typical * (0.5 + 5 / self.n_nonzero) * per_skewness)
        return (np.stack([-own.min(0), own.max(0)]) + borrowed).clip(min=0)


def corrected(p: Cells, how: Correction) -> Cells:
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
