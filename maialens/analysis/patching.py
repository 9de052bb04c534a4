"""Activation patching: give one run an activation from another, a site at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Self

from torch import Tensor

from maialens.analysis.levels import runs_by_rating
from maialens.analysis.sites import Groups, Over, Sites, Where, sites_in
from maialens.analysis.sweeps import Model, sweep_runs
from maialens.board.ratings import Ratings
from maialens.hooks import edits
from maialens.hooks.edits import Each, Edit, Edits
from maialens.hooks.runs import Runs
from maialens.measure.metrics import MetricLike
from maialens.measure.result import Axes, Result

PatchDirection = Literal["denoise", "noise"]
"""`"denoise"` puts clean activations into the corrupt run: what suffices to restore the behaviour.
`"noise"` puts corrupt ones into the clean run: what it needs."""


@dataclass(frozen=True)
class Pair:
    """A clean and a corrupt run, as the one that is edited and the one that is taken from."""

    base: Runs[Any, Any]
    source: Runs[Any, Any]
    clean: Runs[Any, Any]

    @classmethod
    def of(cls, clean: Runs[Any, Any], corrupt: Runs[Any, Any], direction: PatchDirection) -> Self:
        if direction not in ("denoise", "noise"):
            raise ValueError(f"direction={direction!r} is neither 'denoise' nor 'noise'.")
        if len(clean.batch) != len(corrupt.batch):
            raise ValueError(
                f"There are {len(clean.batch)} clean and {len(corrupt.batch)} corrupt positions. "
                "They are patched in pairs: give as many of each."
            )
        clean.batch.check_comparable(corrupt.batch)
        return cls(corrupt, clean, clean) if direction == "denoise" else cls(clean, corrupt, clean)

    def sweep(self, edit: Callable[..., Edits], over: Axes, metric: MetricLike) -> Result:
        return sweep_runs(
            self.base, edit, over, metric, reference=self.clean.clean, source=self.source.clean
        )

    def patch(self, sites: Sites, metric: MetricLike, groups: Groups) -> Result:
        @lru_cache(2)
        def source_at(name: str) -> Tensor:
            return self.source.activations([name])[name]

        def edit(**cell: Any) -> Edit:
            name, index = sites.locate(self.base.batch, cell)
            return edits.replace(name, Each(source_at(name)), **index)

        # First, so that the source's whole run resumes from this prefix.
        source_at(sites.names[0])
        return self.sweep(*sites.plan(edit, groups), metric)


def patch(
    model: Model,
    clean: Any,
    corrupt: Any,
    hook: Where = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    direction: PatchDirection = "denoise",
    groups: Groups = None,
) -> Result:
    """Patch each site between pairs of positions. `.normalized()` gives shares of the gap.

    Args:
        hook: Which activations; see `maialens.analysis.sites`. By default every head's `z`, or
            for a model without heads, the CNN's blocks.
        over: Their axes that get a cell each. By default the heads, neurons, features, squares or
            tokens, whichever they have first.
        metric: By default, the log-odds of the clean run's top move.
        groups: Patch these sets of cells instead, each all at once: `{"top": result.top(3)}`.
    """
    pair = Pair.of(Runs(model, clean), Runs(model, corrupt), direction)
    with sites_in(model, hook, over, pair.base.batch) as sites:
        return pair.patch(sites, metric, groups)


def patch_ratings(
    model: Model,
    positions: Any,
    hook: Where = "q_skill",
    over: Over = None,
    metric: MetricLike = None,
    *,
    clean_elo: Ratings = 2000,
    corrupt_elo: Ratings = 1000,
    direction: PatchDirection = "denoise",
    groups: Groups = None,
) -> Result:
    """`patch`, between the same boards at two ratings: which heads carry the difference?

    By default the weak player's run gets the strong player's rating in one head at a time.

    >>> patch_ratings(model, positions).normalized().axes
    ('layer', 'head')
    """
    clean, corrupt = runs_by_rating(model, positions, [(clean_elo,) * 2, (corrupt_elo,) * 2])
    with sites_in(model, hook, over, clean.batch) as sites:
        return Pair.of(clean, corrupt, direction).patch(sites, metric, groups)
