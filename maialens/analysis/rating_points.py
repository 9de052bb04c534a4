"""Steering in rating points: which level does an edited model play like?"""

from typing import Any

import torch

from maialens.analysis.levels import elo_of, runs_by_level
from maialens.analysis.sweeps import Model
from maialens.hooks.edits import Edits
from maialens.hooks.runs import Runs
from maialens.measure import metrics
from maialens.measure.result import Result


class RatingMatch(Result):
    """KL(level || edited) for each level, with KL(level || unedited) as its baseline."""

    @property
    def level(self) -> int:
        """The level whose policy is nearest on average."""
        return int(self.mean().idxmin("level"))

    @property
    def elo(self) -> int:
        """A rating of that level: 1000 stands for all below 1100, and 2000 for all above."""
        return elo_of(self.level)

    @property
    def kl(self) -> float:
        """How near it is, in nats."""
        return float(self.mean().min())

    @property
    def unedited_kl(self) -> float:
        """How near to that level the model was before the edit. If `kl` is not lower, the edit
        has made the model different, not more like those players."""
        return float(self.data["unedited"].sel(level=self.level).mean())

    def plot(self, *args: Any, **options: Any) -> Any:
        """The distance to each level, with the edit and without."""
        edited = self.data.drop_vars("unedited")
        runs = {
            "edited": edited,
            "unedited": edited.copy(data=self.data["unedited"].transpose(*edited.dims)),
        }
        return Result.stack("run", {name: Result(data) for name, data in runs.items()}).plot(
            *args, **options
        )

    def __repr__(self) -> str:
        return (
            f"This edit plays like {self.elo} (level {self.level}): {self.kl:.3g} nats from that "
            f"level's policy, against {self.unedited_kl:.3g} without the edit."
        )


@torch.no_grad()
def plays_like(model: Model, positions: Any, edit: Edits) -> RatingMatch:
    """Compare the edited policy, at the positions' own ratings, with each level's unedited one."""
    runs = Runs(model, positions)
    edited, by_level = runs.run(edit), {}
    for level, at_level in runs_by_level(model, runs.batch):
        distance = metrics.kl().bind(at_level.clean)
        by_level[level] = Result.of(
            "KL from the level", distance(edited), runs.batch.game, unedited=distance(runs.clean)
        )
    return RatingMatch(Result.stack("level", by_level).data)
