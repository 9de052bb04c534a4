"""Steering in rating points: which level does an edited model play like?"""

import torch

from maialens.analysis.ratings import ALL_LEVELS, at_level, elo_of, rated_batch
from maialens.analysis.sweeps import Model, Scores, tabulate
from maialens.board.notation import BoardLike
from maialens.display import Figure
from maialens.files import PathLike
from maialens.hooks.contract import Inputs
from maialens.hooks.edits import Edits, as_list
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
        """How far the edited policy is from that level's, in nats."""
        return float(self.mean().min())

    @property
    def unedited_kl(self) -> float:
        """How far from that level the model was before the edit. If `kl` is not lower, the edit
        has made the model different, not more like those players."""
        return float(self.baseline().mean().sel(level=self.level))

    def plot(self, path: PathLike | None = None, *, board: BoardLike | None = None) -> Figure:
        """Draw the distance to each level, with the edit and without.

        Args:
            path: A `.png`, `.svg` or `.pdf` file to save the figure to.
            board: Not used, since there are no squares to draw.

        Returns:
            A matplotlib figure.
        """
        runs = {"edited": self.without_baseline(), "unedited": self.baseline()}
        return Result.stack("run", runs).plot(path)

    def __repr__(self) -> str:
        verdict = "plays like" if self.kl <= self.unedited_kl else "is no nearer than before to"
        return (
            f"This edit {verdict} {self.elo} (level {self.level}): {self.kl:.3g} nats from that "
            f"level's policy, against {self.unedited_kl:.3g} without the edit."
        )


def plays_like(model: Model, positions: Inputs, edit: Edits) -> RatingMatch:
    """Find the rating level whose unedited policy is nearest to the edited one.

    Args:
        model: The model.
        positions: The positions, which the edited model plays at their own ratings.
        edit: The edit, or a list of edits that act together.

    Returns:
        The distance to each `level`. Its `.elo` is the nearest level's rating.

    >>> plays_like(model, positions.with_elo(1500), []).elo
    1500
    """
    batch = model.to_tokens(positions)
    rated_batch(model, batch)

    def work(runs: Runs, metric: metrics.Metric) -> Scores:
        edited = runs.run([one.for_rows(runs.rows, runs.n_rows) for one in as_list(edit)])
        distances = [metric.bind(at_level(runs, level).clean) for level in ALL_LEVELS]
        return {
            key: torch.stack([distance(output) for distance in distances], dim=1)
            for key, output in (("values", edited), ("unedited", runs.clean))
        }

    found = tabulate(model.new_call(), batch, metrics.kl(), {"level": ALL_LEVELS}, work)
    return RatingMatch(found.data.rename("KL from the level"))
