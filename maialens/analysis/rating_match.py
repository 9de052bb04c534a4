"""Steering in rating points: which level does an edited model play like?"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from maialens.analysis.ratings import Rated, elo_of, network_at, outputs_of, ratings_of
from maialens.analysis.sweeps import Scores, tabulate
from maialens.board.notation import BoardLike
from maialens.board.ratings import elo_to_level
from maialens.hooks.contract import Inputs, Output
from maialens.hooks.edits import Edits, as_list
from maialens.hooks.runs import Runs
from maialens.measure import metrics
from maialens.measure.recording import recorded
from maialens.measure.result import Panel, Result
from maialens.model.chess_model import positions_of
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.display import Figure
from maialens.plumbing.files import PathLike


class RatingMatch(Result):
    """How far an edited model's policy is from that at each rating.

    It holds KL(rated || edited) by `level` or `elo`, with KL(rated || unedited) as its baseline.
    """

    @property
    def elo(self) -> int:
        """The rating whose policy is nearest on average. Among levels, 1000 stands for all below
        1100, and 2000 for all above."""
        nearest = int(self.mean().to_series().idxmin())
        return elo_of(nearest) if self.axes == ("level",) else nearest

    @property
    def level(self) -> int:
        """The level of that rating."""
        return int(elo_to_level(self.elo))

    @property
    def kl(self) -> float:
        """How far the edited policy is from that rating's, in nats."""
        return float(self.mean().min())

    @property
    def unedited_kl(self) -> float:
        """How far from that rating the model was before the edit. If `kl` is not lower, the edit
        has made the model different, not more like those players."""
        return float(self.baseline().mean()[np.argmin(self.mean().to_numpy())])

    def plot(
        self,
        path: PathLike | None = None,
        *,
        board: BoardLike | None = None,
        ax: Panel | Sequence[Panel] | None = None,
    ) -> Figure:
        """Draw the distance to each level, with the edit and without.

        Args:
            path: A `.png`, `.svg` or `.pdf` file to save the figure to.
            board: Not used, since there are no squares to draw.
            ax: Matplotlib axes to draw on. By default a new figure is made.

        Returns:
            A matplotlib figure.
        """
        runs = {"edited": self.without_baseline(), "unedited": self.baseline()}
        return Result.stack("run", runs).plot(path, ax=ax)

    def __repr__(self) -> str:
        verdict = "plays like" if self.kl <= self.unedited_kl else "is no nearer than before to"
        return (
            f"This edit {verdict} {self.elo} (level {self.level}): {self.kl:.3g} nats from that "
            f"level's policy, against {self.unedited_kl:.3g} without the edit."
        )


@recorded
def plays_like(
    model: Rated,
    positions: Inputs,
    edit: Edits | Output,
    *,
    levels: Iterable[int] | None = None,
    elos: Iterable[int] | None = None,
    cluster: Cluster | None = None,
) -> RatingMatch:
    """Find the rating level whose unedited policy is nearest to the edited one.

    Args:
        model: The model, or a mapping from ratings to networks, such as Maia-1's nine.
        positions: The positions, which the edited model plays at their own ratings. With a
            mapping they must all have one rating, whose network is the one that is edited.
        edit: The edit, or a list of edits that act together. Or an output for these positions,
            such as that of a tuned copy or of a stitched network.
        levels: Levels from 0 (below 1100) to 10 (2000 and up). By default all 11, or for a mapping
            its own ratings.
        elos: Ratings to compare with instead.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        The distance to each `level` or `elo`. Its `.elo` is the nearest rating.

    >>> plays_like(model, positions.with_elo(1500), []).elo
    1500
    """
    axis, ratings = ratings_of(model, levels, elos)
    player = network_at(model, _one_rating(positions)) if isinstance(model, Mapping) else model
    batch = player.to_tokens(positions)
    if isinstance(edit, Output) and not torch.equal(edit.legal, batch.legal):
        raise ValueError("This output is not for these positions: their legal moves differ.")

    def work(runs: Runs, metric: metrics.Metric) -> Scores:
        if isinstance(edit, Output):
            edited = edit[runs.rows]
        else:
            edited = runs.run([one.for_rows(runs.rows, runs.n_rows) for one in as_list(edit)])
        distances = list(map(metric.bind, outputs_of(runs, model, ratings.values())))
        return {
            key: torch.stack([distance(output) for distance in distances], dim=1)
            for key, output in (("values", edited), ("unedited", runs.clean))
        }

    found = tabulate(player.new_call().on(cluster), batch, metrics.kl(), {axis: ratings}, work)
    return RatingMatch(found.data.rename(f"KL from the {axis}"))


def _one_rating(positions: Inputs) -> int:
    if (rated := positions_of(positions)) is None or len(set(rated.elo)) != 1:
        raise ValueError(
            "The positions' rating says which of the networks is edited, so they must all have "
            "one. Pass Positions such as positions.with_elo(1100)."
        )
    return int(rated.elo[0])
