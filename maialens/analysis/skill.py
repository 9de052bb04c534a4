"""How the answer changes with the rating."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from maialens.analysis.levels import ALL_LEVELS, runs_by_level, runs_by_rating
from maialens.analysis.sweeps import Model, sweep_runs
from maialens.board.ratings import LEVEL_ELOS, N_LEVELS
from maialens.files import PathLike
from maialens.hooks import edits
from maialens.measure import metrics
from maialens.measure.metrics import MetricLike, MoveSets, as_metric
from maialens.measure.result import Result
from maialens.memory import require_memory
from maialens.model.chess_model import ChessOutput

_BYTES_PER_OUTPUT = 18_000


@dataclass(frozen=True, eq=False, repr=False)
class SkillSweep:
    """The outputs for the same boards at several levels. `sweep[3]` is the output at level 3."""

    outputs: Mapping[int, ChessOutput]

    def __getitem__(self, level: int) -> ChessOutput:
        if level not in self.outputs:
            raise KeyError(f"The sweep has the levels {list(self.outputs)}, not {level!r}.")
        return self.outputs[level]

    @property
    def probs(self) -> Float[Tensor, "position level move"]:
        return torch.stack([output.probs for output in self.outputs.values()], dim=1)

    @property
    def top_index(self) -> Int[Tensor, "position level"]:
        return torch.stack([output.top_index for output in self.outputs.values()], dim=1)

    @property
    def top_move(self) -> xr.DataArray:
        """UCI strings, by position and level."""
        moves = np.array([output.top_move for output in self.outputs.values()]).T
        return xr.DataArray(moves, {"level": list(self.outputs)}, dims=("position", "level"))

    @property
    def value(self) -> Result:
        return self.measure(metrics.value())

    def prob(self, moves: MoveSets = None) -> Result:
        """A move's probability by level; by default, that of the highest level's top move."""
        return self.measure(metrics.move_prob(moves))

    def measure(self, metric: MetricLike = None) -> Result:
        """Any metric by level. Its reference run is the highest level's."""
        metric, reference = as_metric(metric), self.outputs[max(self.outputs)]
        score = metric.bind(reference)
        values = torch.stack([score(output) for output in self.outputs.values()], dim=1)
        return Result.of(
            metric.name, values, reference.positions.game, {"level": list(self.outputs)}
        )

    def transition_points(self, best_moves: MoveSets) -> Result:
        """The level from which the top move is always among these; 11 if not at level 10."""
        return transition_points(self.measure(metrics.best_move_rate(best_moves)))

    def is_transitional(self, best_moves: MoveSets) -> Result:
        """1 where the top move is wrong below some level, and right from there up."""
        right = self.measure(metrics.best_move_rate(best_moves)).data.sortby("level")
        steps = right.diff("level")
        one_step_up = (steps >= 0).all("level") & (steps > 0).any("level")
        return Result(one_step_up.astype(float).rename("transitional"))

    def is_monotonic(self, best_moves: MoveSets) -> Result:
        """1 where the probability of these moves never falls as the level rises."""
        steps = self.prob(best_moves).data.sortby("level").diff("level")
        return Result((steps >= 0).all("level").astype(float).rename("monotonic"))

    def plot(self, path: PathLike | None = None, *, position: int = 0, n_moves: int = 5) -> Any:
        """One position's likeliest moves against the rating, saved if there is a `path`."""
        from maialens.viz.results import plot_skill_sweep

        return plot_skill_sweep(self, path, position, n_moves)

    def _repr_html_(self) -> str:
        from maialens.viz.notebook import rating_slider

        return rating_slider(self).body

    def __repr__(self) -> str:
        first_few = SkillSweep({level: output[:5] for level, output in self.outputs.items()})
        n_positions = len(next(iter(self.outputs.values())))
        table = first_few.top_move.to_pandas().to_string()
        return f"SkillSweep: top moves of {n_positions:,} positions\n{table}"


@torch.no_grad()
def skill_sweep(model: Model, positions: Any, levels: Iterable[int] = ALL_LEVELS) -> SkillSweep:
    """Run the boards with both players at each level. The CNN runs once.

    >>> skill_sweep(model, positions).prob().axes
    ('level',)
    """
    levels = list(levels)
    outputs: dict[int, ChessOutput] = {}
    for level, runs in runs_by_level(model, positions, levels):
        n_bytes = len(runs.batch) * (len(levels) - len(outputs)) * _BYTES_PER_OUTPUT
        require_memory(
            n_bytes, "This sweep", "Sweep positions.batches(n) one by one.", model.device
        )
        outputs[level] = runs.clean
    return SkillSweep(outputs)


def transition_points(right: Result) -> Result:
    """From a best-move rate over all levels: the level from which every answer is right (T in the
    paper's equation 14). It is 11 where the answer at level 10 is wrong."""
    if "level" not in right.axes or sorted(right.data["level"].to_numpy()) != list(ALL_LEVELS):
        raise ValueError("A transition point needs an axis `level` with all 11 levels.")

    def point(is_right: xr.DataArray) -> xr.DataArray:
        return ((is_right["level"] + 1) * (1 - is_right)).max("level")

    points = point(right.data).transpose("position", ...).rename("transition point")
    if "unedited" in right.data.coords:
        points = points.assign_coords(
            unedited=point(right.data["unedited"].reset_coords(drop=True))
        )
    return Result(points)


@torch.no_grad()
def rating_grid(model: Model, positions: Any, metric: MetricLike = None) -> Result:
    """A metric for all 11 x 11 pairs of `level` and `opponent_level`.

    Its reference run has both players at level 10.
    """
    metric, top = as_metric(metric), LEVEL_ELOS[-1]
    pairs = [(top, top), *product(LEVEL_ELOS, LEVEL_ELOS)]
    all_runs = runs_by_rating(model, positions, pairs)
    reference = next(all_runs)
    score = metric.bind(reference.clean)
    values = torch.stack([score(runs.clean) for runs in all_runs], dim=1).view(
        -1, N_LEVELS, N_LEVELS
    )
    axes = {"level": ALL_LEVELS, "opponent_level": ALL_LEVELS}
    return Result.of(metric.name, values, reference.batch.game, axes)


def interpolate_skill(
    model: Model, positions: Any, metric: MetricLike = None, levels: Iterable[float] | None = None
) -> Result:
    """A metric at fractional levels, mixing the embeddings of the two nearest for both players.

    By default at every quarter of a level. The metric's reference run is level 10.
    """
    levels = np.arange(0, 10.1, 0.25) if levels is None else np.array(list(levels), dtype=float)
    if not ((levels >= 0) & (levels <= ALL_LEVELS[-1])).all():
        raise ValueError("Levels run from 0 to 10.")
    ((_, runs),) = runs_by_level(model, positions, ALL_LEVELS[-1:])
    table = model.get_parameter("skill_embed.weight")

    def at_level(level: float) -> list[edits.Edit]:
        below = min(int(level), N_LEVELS - 2)
        # As a shift, so that hooks already at these points keep their effect.
        shift = table[below].lerp(table[below + 1], level - below) - table[-1]
        return [edits.add(hook, shift) for hook in ("hook_skill_self", "hook_skill_opponent")]

    result = sweep_runs(runs, at_level, {"level": levels.tolist()}, metric)
    return Result(result.data.drop_vars("unedited"))
