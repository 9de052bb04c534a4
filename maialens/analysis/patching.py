"""Activation patching: give one run an activation from another, a cell at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, Literal, Self

import numpy as np
import pandas as pd
from torch import Tensor

from maialens.analysis.grid import Grid, Groups, Over, Where
from maialens.analysis.ratings import RatingPair, rated_pair
from maialens.analysis.sweeps import Model, Scores, tabulate
from maialens.board.move_concepts import ALTERED, altered_in_pairs
from maialens.hooks.call import Call
from maialens.hooks.contract import Inputs, Output
from maialens.hooks.edits import Each
from maialens.hooks.runs import Runs
from maialens.hooks.staged import BatchT
from maialens.measure.metrics import Metric, MetricLike, Score, moves_needed
from maialens.measure.recording import recorded
from maialens.measure.result import Axes, Result
from maialens.model.chess_model import positions_of
from maialens.plumbing.cluster import Cluster

PatchDirection = Literal["denoise", "noise"]
"""`"denoise"` puts clean activations into the corrupt run, to find what suffices to restore the
behaviour. `"noise"` puts corrupt ones into the clean run, to find what it needs."""


@dataclass(frozen=True)
class Pair(Generic[BatchT]):
    """Clean and corrupt positions, of which one is edited and the other is the source."""

    clean: BatchT
    corrupt: BatchT
    direction: PatchDirection
    differ_in_ratings_only: bool = False

    def __post_init__(self) -> None:
        if self.direction not in ("denoise", "noise"):
            raise ValueError(f"direction={self.direction!r} is neither 'denoise' nor 'noise'.")
        if len(self.clean) != len(self.corrupt):
            raise ValueError(
                f"There are {len(self.clean)} clean and {len(self.corrupt)} corrupt positions. "
                "They are patched in pairs: give as many of each."
            )
        self.clean.check_comparable(self.corrupt)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(self, clean=self.clean[rows], corrupt=self.corrupt[rows])

    @property
    def edited(self) -> BatchT:
        """The positions that are patched into."""
        return self.clean if self.direction == "noise" else self.corrupt

    def source_of(self, edited: Runs) -> Runs:
        """The runs to patch from, for one chunk of the positions that are edited."""
        source = self.corrupt if self.direction == "noise" else self.clean
        if self.differ_in_ratings_only:
            return edited.rerated(source[edited.rows])
        return edited.of(source)

    def scorer(self, metric: Metric, clean: Output) -> Score:
        """What scores any run of these pairs, given the clean run's output."""
        return _over_shared_moves(metric, clean, self.clean.legal_beside(self.corrupt))

    def tabulate(
        self,
        call: Call,
        metric: MetricLike,
        axes: Axes,
        work: Callable[[Runs, Runs, Score], Scores],
    ) -> Result:
        """The result of `work(edited, source, score)` on each chunk. The reference run is clean."""
        is_noising = self.direction == "noise"

        def on_chunk(base: Runs, metric: Metric) -> Scores:
            source = self.source_of(base)
            score = self[base.rows].scorer(metric, (base if is_noising else source).clean)
            return work(base, source, score) | {"source": score(source.clean)}

        return tabulate(call, self.edited, metric, axes, on_chunk)

    def role(self, given: Any) -> Any:
        """A role, or a mapping of them, as the clean positions alone can give it. Only
        `"altered"` needs both sides, so it becomes flags."""
        if isinstance(given, Mapping):
            return {name: self.role(one) for name, one in given.items()}
        clean, corrupt = positions_of(self.clean), positions_of(self.corrupt)
        if not isinstance(given, str) or given != ALTERED or clean is None or corrupt is None:
            return given
        return altered_in_pairs(clean, corrupt)

    def grid(self, call: Call, hook: Where, over: Over, groups: Groups = None) -> Grid:
        """The cells to patch."""
        if isinstance(over, Mapping):
            over = {axis: self.role(x) if isinstance(x, Mapping) else x for axis, x in over.items()}
        grid = Grid(call, self.clean, hook, over, groups)
        if call.model.input_point in grid.points:
            self.clean.check_inputs_patchable(self.corrupt)
        return grid

    def patch(self, grid: Grid, metric: MetricLike) -> Result:
        def work(base: Runs, source: Runs, score: Score) -> Scores:
            taken = lru_cache(2)(source.to_patch)
            return grid.score(base, lambda target: Each(taken(target.point)), score)

        return self.tabulate(grid.call, metric, grid.axes, work)


def side_by_side(top: pd.DataFrame, real: Result, names: tuple[str, str]) -> pd.DataFrame:
    """The table that `verify` gives: the largest estimates, from `top`, each beside its real effect
    and that effect's interval. `real` has a cell for each row, and `names` head the two columns."""
    measured = (
        real.summary()
        .drop(columns="side", errors="ignore")
        .set_axis(top.index)
        .rename(columns={"mean": names[1]})
    )
    return pd.concat([top["mean"].rename(names[0]), measured, top.filter(["side"])], axis=1)


def _over_shared_moves(metric: Metric, reference: Output, shared: Tensor | None) -> Score:
    if shared is None:
        return metric.bind(reference)
    if (lost := (moves_needed(metric, reference) & ~shared).any(1)).any():
        raise ValueError(
            f"The metric's move is not legal on both boards of pair {lost.nonzero()[0, 0]}. A "
            "metric without moves is about the clean run's top move: name the one that the "
            "alteration kept, as in metrics.log_odds(corrupt.moves)."
        )
    score = metric.bind(replace(reference, legal=shared))
    return lambda output: score(replace(output, legal=shared))


@recorded
def patch(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    hook: Where = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    direction: PatchDirection = "denoise",
    groups: Groups = None,
    cluster: Cluster | None = None,
) -> Result:
    """Patch activations between pairs of positions, one head, square or other unit at a time.

    Args:
        model: The model.
        clean: The positions in which the behaviour appears.
        corrupt: For each of them, a position in which it does not.
        hook: Which activations: a kind such as `"z"` or `"cnn"`, a hook point, an SAE, a
            list of hook points or SAEs, or a `Direction`, for the component along it or in its
            subspace. By default every head's `z`, or in a model without heads the CNN's blocks.
        over: The axes that get a cell for each label, or a mapping to the labels wanted. By
            default the heads, neurons or features, and else the squares or tokens. For an SAE,
            `{"feature": [..., "error"]}` adds a cell for its error term. With
            `{"square": {"king": squares}}`, a cell is a role: other squares in each position.
        metric: What to measure. By default, the log-odds of the clean run's top move. In every run
            it is taken over the moves that are legal on both boards, or in Othello
            over the clean game's.
        direction: `"denoise"` patches from clean into corrupt, and `"noise"` the other way.
        groups: Patch these sets of cells instead, each all at once: `{"top": result.top(3)}`.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The metric by `layer`, `block` or `hook` where there are several, and by the axes of
        `over`; or by `group`. Its `.normalized()` gives shares of the gap between the two runs.

    >>> clean = ml.Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> corrupt, metric = ml.remove_piece(clean, "d5"), ml.metrics.log_odds("Nc3")
    >>> found = patch(model, clean, corrupt, "hook_board", "square", metric).normalized()
    >>> found.top(1)["mean"].round(2).to_dict()  # The pawn's square restores all of the gap.
    {'d5': 1.0}
    """
    pair = Pair(model.to_tokens(clean), model.to_tokens(corrupt), direction)
    return pair.patch(pair.grid(model.new_call().on(cluster), hook, over, groups), metric)


@recorded
def patch_ratings(
    model: Model,
    positions: Inputs,
    hook: Where = None,
    over: Over = None,
    metric: MetricLike = None,
    *,
    elos: RatingPair = (1000, 2000),
    direction: PatchDirection = "denoise",
    groups: Groups = None,
    cluster: Cluster | None = None,
) -> Result:
    """Patch between the same boards at two ratings, to find what carries the difference.

    By default, the weak player's run gets the strong player's rating in one head at a time.

    Args:
        model: The model.
        positions: The boards. Their own ratings are not used.
        hook: Which activations, as for `patch`. By default each head's `q_skill` in Maia-2, and
            its `z` in a model whose ratings enter before the heads, such as Maia-3.
        over: The axes that get a cell for each label, as for `patch`.
        metric: What to measure. By default, the log-odds of the top move at the second rating.
        elos: Both players' rating before the change and after it. The run at the first rating is
            the corrupt one, and that at the second the clean one.
        direction: `"denoise"` patches from clean into corrupt, and `"noise"` the other way.
        groups: Patch these sets of cells instead, each all at once.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The metric, with the same axes as from `patch`.

    >>> every_head = {"all": [(..., ...)]}  # In Maia-2, a rating acts only through the heads.
    >>> round(patch_ratings(model, positions, groups=every_head).normalized().mean().item(), 2)
    1.0
    """
    corrupt, clean = rated_pair(model, positions, elos)
    pair = Pair(clean, corrupt, direction, differ_in_ratings_only=True)
    hook = model.rating_carriers if hook is None else hook
    return pair.patch(pair.grid(model.new_call().on(cluster), hook, over, groups), metric)
