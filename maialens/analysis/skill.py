"""How the answer changes with the rating."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from maialens.analysis.ratings import (
    ALL_LEVELS,
    Rated,
    at_elo,
    elo_of,
    network_at,
    outputs_at,
    outputs_of,
    rated_batch,
    rating_axis,
    ratings_of,
)
from maialens.analysis.sweeps import Model, Scores, score_cells, tabulate
from maialens.board.ratings import LEVEL_ELOS
from maialens.hooks import edits
from maialens.hooks.contract import Inputs
from maialens.hooks.edits import Each, Edit
from maialens.hooks.runs import Runs, by_chunk
from maialens.measure import metrics
from maialens.measure.metrics import Metric, MetricLike, MoveSets, as_metric, scored_by
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.model.chess_model import ChessOutput
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.display import Figure, figure_of, html_of
from maialens.plumbing.files import PathLike
from maialens.plumbing.memory import require_memory

_BYTES_PER_OUTPUT = 18_000


@dataclass(frozen=True, eq=False, repr=False)
class SkillSweep:
    """The outputs for the same boards at several ratings. `sweep[3]` is the output at level 3."""

    outputs: Mapping[int, ChessOutput]
    """The outputs, by level or by rating."""
    axis: str = "level"
    """Whether the keys are a `"level"` or an `"elo"`. Results call their axis by this name."""

    def __getitem__(self, level: int) -> ChessOutput:
        if level not in self.outputs:
            raise KeyError(f"The sweep has the {self.axis}s {list(self.outputs)}, not {level!r}.")
        return self.outputs[level]

    @property
    def probs(self) -> Float[Tensor, "position level move"]:
        """The probability of every move of the policy."""
        return torch.stack([output.probs for output in self.outputs.values()], dim=1)

    @property
    def top_index(self) -> Int[Tensor, "position level"]:
        """The policy index of the likeliest legal move."""
        return torch.stack([output.top_index for output in self.outputs.values()], dim=1)

    @property
    def top_move(self) -> xr.DataArray:
        """The likeliest legal move as UCI, by position and level."""
        moves = np.array([output.top_move for output in self.outputs.values()]).T
        return xr.DataArray(moves, {self.axis: list(self.outputs)}, dims=("position", self.axis))

    @property
    def value(self) -> Result:
        """The value head's output for the mover, by `level`."""
        return self.measure(metrics.value())

    def prob(self, moves: MoveSets = None) -> Result:
        """Follow a move's probability over the levels.

        Args:
            moves: The move or moves. By default, the highest level's top move.

        Returns:
            The probability by `level`.
        """
        return self.measure(metrics.move_prob(moves))

    def measure(self, metric: MetricLike = None) -> Result:
        """Score each level's output.

        Args:
            metric: What to measure. Its reference run is the highest level's.

        Returns:
            The metric by `level`.
        """
        metric, reference = as_metric(metric), self.outputs[max(self.outputs)]
        values = torch.stack(list(map(metric.bind(reference), self.outputs.values())), dim=1)
        axes = {self.axis: self.outputs}
        positions, scored = reference.positions, scored_by(metric, reference)
        return Result.of(metric.name, values, positions, axes, limits=metric.limits, scored=scored)

    def transition_points(self, moves: MoveSets) -> Result:
        """Find the level from which the top move is always a right one.

        Args:
            moves: The right move or moves in each position.

        Returns:
            That level, or one more than the highest where the move there is wrong. In a sweep
            over `elos`, the ratings count as levels 0, 1, 2 and so on, from the lowest.
        """
        return transition_points(self.measure(metrics.best_move_rate(moves)))

    def is_transitional(self, moves: MoveSets) -> Result:
        """Find the positions whose top move is wrong below some level, and right from there up.

        Args:
            moves: The right move or moves in each position.

        Returns:
            1 for those positions, and 0 for the others.
        """

        def has_one_step_up(right: xr.DataArray) -> xr.DataArray:
            steps = right.sortby(self.axis).diff(self.axis)
            return (steps >= 0).all(self.axis) & (steps > 0).any(self.axis)

        return self.measure(metrics.best_move_rate(moves)).map(has_one_step_up, "transitional")

    def is_monotonic(self, moves: MoveSets) -> Result:
        """Find the positions in which the right move never gets less likely as the level rises.

        Args:
            moves: The right move or moves in each position.

        Returns:
            1 for those positions, and 0 for the others.
        """

        def never_falls(probs: xr.DataArray) -> xr.DataArray:
            return (probs.sortby(self.axis).diff(self.axis) >= 0).all(self.axis)

        return self.prob(moves).map(never_falls, "monotonic")

    def plot(self, path: PathLike | None = None, *, position: int = 0, n_moves: int = 5) -> Figure:
        """Draw one position's likeliest moves against the rating.

        Args:
            path: A `.png`, `.svg` or `.pdf` file to save the figure to.
            position: Which of the positions to draw.
            n_moves: How many moves to draw.

        Returns:
            A matplotlib figure.
        """
        return figure_of(self, path, position, n_moves)

    def _repr_html_(self) -> str:
        return html_of(self)

    def __repr__(self) -> str:
        first_few = SkillSweep({key: output[:5] for key, output in self.outputs.items()}, self.axis)
        n_positions = len(next(iter(self.outputs.values())))
        table = first_few.top_move.to_pandas().to_string()
        return f"SkillSweep: top moves of {n_positions:,} positions\n{table}"


def skill_sweep(
    model: Rated,
    positions: Inputs,
    levels: Iterable[int] | None = None,
    *,
    elos: Iterable[int] | None = None,
    cluster: Cluster | None = None,
) -> SkillSweep:
    """Run boards with both players at each rating level. What no rating reaches runs only once.

    Args:
        model: The model, or a mapping from ratings to networks, such as Maia-1's nine.
        positions: The boards. Their own ratings are not used.
        levels: Levels from 0 (below 1100) to 10 (2000 and up). By default all 11, or for a mapping
            its own ratings.
        elos: Ratings to use instead, for a model such as Maia-3 that tells them all apart.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The outputs, by level or by rating.

    >>> skill_sweep(model, positions)[10].top_move == model(positions, elo=2000).top_move
    True
    """
    axis, ratings = ratings_of(model, levels, elos)
    first, *_ = networks = [network_at(model, elo) for elo in ratings.values()]
    batch = first.to_tokens(positions, elo=1500)
    n_bytes = len(batch) * len(ratings) * _BYTES_PER_OUTPUT
    require_memory(n_bytes, "This sweep", "Sweep positions.batches(n) one by one.", first.device)

    def work(runs: Runs) -> dict[int, ChessOutput]:
        return dict(zip(ratings, outputs_of(runs, model, ratings.values()), strict=True))

    whole = any(one.new_call().needs_whole_batch for one in {*networks} - {first})
    return SkillSweep(by_chunk(first.new_call().on(cluster), batch, work, whole), axis)


def transition_points(right: Result) -> Result:
    """Find the level from which every answer is right: T in the paper's equation 14.

    Args:
        right: A best-move rate with an axis `level`, such as a steered one. An axis `elo` also
            serves, whose ratings count as levels 0, 1, 2 and so on.

    Returns:
        That level along the other axes, or one more than the highest where the answer there is
        wrong. Points over different sets of levels are not comparable.

    >>> right = skill_sweep(model, positions).measure(metrics.best_move_rate())
    >>> transition_points(right).values.max().item() <= 10
    True
    """
    axis = "level" if "level" in right.axes else "elo"
    labels = right.data[axis].to_numpy() if axis in right.axes else np.array([])
    if not len(labels) or labels.dtype.kind not in "iuf":
        raise ValueError("A transition point needs an axis `level` or `elo`, of numbers.")
    levels = np.sort(labels) if axis == "level" else np.arange(len(labels))
    following = np.append(levels[1:], levels[-1] + 1)[np.argsort(np.argsort(labels))]
    above_lowest = xr.DataArray(following - levels[0], dims=axis)
    if not right.data.fillna(0).isin([0, 1]).all():
        raise ValueError(f"A transition point needs right and wrong answers, not {right.name}.")

    def point(is_right: xr.DataArray) -> xr.DataArray:
        return levels[0] + ((1 - is_right) * above_lowest).max(axis, skipna=False)

    return right.map(point, "transition point")


@recorded
def rating_grid(
    model: Model,
    positions: Inputs,
    metric: MetricLike = None,
    *,
    levels: Iterable[int] | None = None,
    elos: Iterable[int] | None = None,
    cluster: Cluster | None = None,
) -> Result:
    """Score the model for all 11 x 11 pairs of the mover's level and the opponent's.

    Args:
        model: The model.
        positions: The boards. Their own ratings are not used.
        metric: What to measure. By default, the log-odds of the top move with both players at the
            highest rating.
        levels: Levels from 0 (below 1100) to 10 (2000 and up). By default all 11.
        elos: Ratings to pair instead of the levels.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The metric by `level` and `opponent_level`, or by `elo` and `opponent_elo`.

    >>> grid = rating_grid(model, positions, metrics.value(), elos=[1200, 1800])
    >>> underdog = model(positions, elo=1200, opponent_elo=1800)
    >>> np.allclose(grid.sel(elo=1200, opponent_elo=1800).values, underdog.value, atol=1e-5)
    True
    """
    axis, ratings = rating_axis(levels, elos)

    def work(runs: Runs, metric: Metric) -> Scores:
        score, pairs = metric.bind(runs.clean), product(ratings.values(), ratings.values())
        return {"values": torch.stack(list(map(score, outputs_at(runs, pairs))), dim=1)}

    batch = rated_batch(model, positions, max(ratings.values()))
    return tabulate(
        model.new_call().on(cluster),
        batch,
        metric,
        {axis: ratings, f"opponent_{axis}": ratings},
        work,
    )


@recorded
def interpolate_skill(
    model: Model,
    positions: Inputs,
    metric: MetricLike = None,
    levels: Iterable[float] | None = None,
    *,
    cluster: Cluster | None = None,
) -> Result:
    """Score the model between levels, by mixing the two nearest levels' embeddings.

    Args:
        model: The model.
        positions: The boards. Their own ratings are not used.
        metric: What to measure. By default, the log-odds of the top move at level 10.
        levels: Numbers from 0 to 10, each for both players. By default every quarter of a level.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The metric by `level`.

    >>> values = interpolate_skill(model, positions, metrics.value(), levels=[0, 0.5, 1])
    >>> np.allclose(values.sel(level=1).values, model(positions, elo=1100).value, atol=1e-5)
    True
    """
    wanted = np.arange(0, 10.1, 0.25) if levels is None else np.array(list(levels), dtype=float)
    if not ((wanted >= 0) & (wanted <= ALL_LEVELS[-1])).all():
        raise ValueError("Levels run from 0 to 10.")
    call, batch = model.new_call().on(cluster), rated_batch(model, positions, LEVEL_ELOS[-1])
    points = [point for point in call.points.values() if point.ratings_only]

    def work(runs: Runs, metric: Metric) -> Scores:
        embedded = lru_cache(2)(
            lambda level: at_elo(runs, elo_of(level)).activations(points, before_saes=True)
        )

        def between(level: float) -> list[Edit]:
            below = min(int(level), ALL_LEVELS[-2])
            low, high = embedded(below), embedded(below + 1)
            return [
                edits.replace(p.name, Each(low[p].lerp(high[p], level - below))) for p in points
            ]

        cells = map(between, wanted.tolist())
        return {"values": score_cells(runs, cells, len(wanted), metric.bind(runs.clean))["values"]}

    return tabulate(call, batch, metric, {"level": wanted}, work)
