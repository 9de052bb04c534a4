"""Scoring and patching edges over many pairs of positions, a chunk at a time.

`edge_runs.py` does the work on one chunk. This file joins the chunks into:

- `EdgeStudy.mean_scores`: each edge's mean score, with an interval by game.
- `EdgeStudy.curve`: what circuits of several sizes restore, beside random ones.
- `EdgeStudy.real_effects`: what single edges really carry, against which scores are checked.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens.analysis.patching import Pair
from maialens.analysis.sweeps import Model, Scores, tabulate
from maialens.circuits.edge_runs import PairOfRuns
from maialens.circuits.faithfulness import Faithfulness
from maialens.circuits.places import Places, Roles
from maialens.circuits.wiring import Wiring
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.runs import PASSES_FOR_GRADIENTS, Runs
from maialens.measure.labels import by_name
from maialens.measure.metrics import Metric, MetricLike, Score, as_metric, for_rows
from maialens.measure.result import Axes, Result
from maialens.model.chess_model import positions_of
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.progress import progress_bar

Ranking = Int[np.ndarray, " _some"]
"""The numbers of some edges, the most important first."""

# A score for each edge in each position, or even in each game, would outgrow the memory. So the
# positions are scored in rounds, and their games are pooled into a fixed number of groups.
_SCORES_AT_ONCE, _N_GROUPS_OF_GAMES = 2**22, 64
_POSITIONS_RECORDED, _PAIRS_RECORDED = 256, 16
_PASSES_HELD = 1 + PASSES_FOR_GRADIENTS


@dataclass(frozen=True, eq=False, repr=False)
class Curve(Faithfulness):
    """The metric under circuits of several sizes. `normalized()` gives shares of the gap."""

    def fewest_edges(self, share: float = 0.8) -> int:
        """Find the smallest of the tested circuits that restores enough of the gap.

        Args:
            share: How much of the gap between the corrupt and the clean run it must restore.

        Returns:
            Its number of edges. A larger circuit may restore less, so look at the curve too.
        """
        restored = self.sel(circuit="found").normalized().mean().to_series()
        # All the edges restore the whole gap only up to rounding.
        if (enough := restored.index[restored >= share - 1e-4]).empty:
            raise ValueError(
                f"None of these circuits restores {share:.0%} of the gap: the best restores "
                f"{restored.max():.0%}. Test larger ones with sizes=."
            )
        return int(enough.min())


class EdgeStudy:
    """A model's edges, and the pairs of positions and the metric that they are studied with."""

    def __init__(
        self,
        model: Model,
        clean: Inputs,
        corrupt: Inputs,
        metric: MetricLike,
        roles: Roles | None,
        cluster: Cluster | None,
    ) -> None:
        self.wiring, self.metric = Wiring(model), as_metric(metric)
        if self.metric.prepare:
            raise ValueError(
                "A circuit ends at the model's output, so its metric cannot be an activation "
                "inside the network. Use path_patch or attribution_patch for that."
            )
        self.pair = Pair(model.to_tokens(clean), model.to_tokens(corrupt), "denoise")
        batch = self.pair.clean
        if roles is not None:
            roles = {name: self.pair.role(role) for name, role in by_name(roles)}
        self.places = Places.along(self.wiring.start, batch, roles)
        self.labels = self.wiring.labels(self.places.names)
        """The edges, in the order of their numbers."""
        self._call = self.wiring.sized(batch.n_tokens, _PASSES_HELD, len(self.places.names))
        self._call = self._call.on(cluster)

    def mean_scores(self, steps: int | None) -> tuple[pd.DataFrame, float, dict[str, Any]]:
        """Each edge's mean score with its 95% interval, the mean gap between the two runs, and a
        record of which moves were scored."""
        groups = np.unique(self.pair.clean.game, return_inverse=True)[1] % _N_GROUPS_OF_GAMES
        sums, counts = np.zeros((groups.max() + 1, len(self.labels))), np.zeros(groups.max() + 1)
        total_gap, moves = 0.0, dict[str, list[str]]()

        def work(runs: PairOfRuns, score: Score) -> Tensor:
            return runs.scores(score, steps).flatten(1)

        axes = {"edge": range(len(self.labels))}
        for rows in self._rounds():
            result = self._tabulate(axes, work, rows)
            found, moves = result.data, moves or scored_in(result, _POSITIONS_RECORDED)
            gaps = (found["source"] - found["unedited"]).to_numpy()
            is_defined = ~np.isnan(gaps)
            in_group = np.eye(len(counts))[:, groups[rows][is_defined]]
            sums += in_group @ found.to_numpy()[is_defined]
            counts += in_group.sum(1)
            total_gap += gaps[is_defined].sum()
        if not counts.any():
            raise ValueError(
                f"The metric, {self.metric.name}, is undefined in all these positions."
            )
        # A result's mean is the sum of its numbers over the sum of their gaps.
        sums[counts == 0] = np.nan
        summary = Result.of("weight", sums, range(len(sums)), axes, gap=counts).summary()
        table = summary[["mean", "low", "high"]].set_axis(["weight", "low", "high"], axis=1)
        scored = {
            "top_move": is_about_top_move(self.metric),
            "moves": moves,
            "pairs": self.pair_ids(),
        }
        return table.set_axis(self.labels), float(total_gap / counts.sum()), scored

    def is_reverse_of(self, pairs: Collection[str]) -> bool:
        """Whether some of these pairs are among another study's `pair_ids`, but turned round."""
        own = self.pair_ids()
        return any(">".join(one.split(">")[::-1]) in pairs and one not in pairs for one in own)

    def pair_ids(self) -> list[str]:
        """A hash of what each of the first few pairs' clean and corrupt runs are given."""
        n_pairs = min(len(self.pair.clean), _PAIRS_RECORDED)
        return [
            ">".join(_id_of(batch[row : row + 1]) for batch in (self.pair.clean, self.pair.corrupt))
            for row in range(n_pairs)
        ]

    def numbers_of(self, edges: pd.DataFrame) -> Ranking:
        """The number of each edge in a graph's table."""
        labels = pd.MultiIndex.from_frame(edges[list(self.labels.names)])
        if ((numbers := self.labels.get_indexer(labels)) < 0).any():
            raise ValueError(
                f"The graph has the edge {labels[numbers.argmin()]}, which this model with these "
                "roles does not. Pass the roles that it was found with."
            )
        return numbers

    def curve(
        self, ranking: Ranking, idle: Ranking, sizes: Iterable[int] | None, n_random: int, seed: int
    ) -> Curve:
        """The metric with only the first so many of some edges, or with as many random ones. Random
        circuits take the `idle` edges last, since those would only weaken them."""
        sizes = _usual_sizes(len(ranking)) if sizes is None else sorted(set(sizes))
        if not sizes or any(size not in range(len(ranking) + 1) for size in sizes):
            raise ValueError(
                f"sizes must be whole numbers from 0 to {len(ranking):,}, the graph's edges."
            )
        random, others = np.random.default_rng(seed), np.setdiff1d(range(len(self.labels)), idle)
        rankings = [ranking, *(np.r_[random.permutation(others), idle] for _ in range(n_random))]
        circuits = [one[: int(size)] for size in sizes for one in rankings]

        def work(runs: PairOfRuns, score: Score) -> Tensor:
            values = _scores_of(runs, circuits, score)
            of_found, of_random = values.unflatten(1, (len(sizes), -1)).split([1, n_random], -1)
            return torch.cat([of_found, of_random.mean(-1, keepdim=True), of_random], dim=-1)

        named, numbered = ["found", "random"], list(range(n_random))
        found = self._tabulate({"edges": list(map(int, sizes)), "circuit": named + numbered}, work)
        return Curve._split(found, named, n_random)

    def real_effects(self, edges: Ranking) -> Result:
        """The mean of what the corrupt run gains if one edge alone carries its clean value, and
        what the clean run loses if it alone carries its corrupt value."""

        def work(runs: PairOfRuns, score: Score) -> Tensor:
            noised, denoised = (
                _scores_of(one, list(edges[:, None]), score, all_but=True)
                for one in (runs, runs.swapped())
            )
            gap = score(runs.swapped().output()) - score(runs.output())
            return (gap[:, None] + denoised - noised) / 2

        return self._tabulate({"edge": edges.tolist()}, work).without_baseline()

    def _rounds(self) -> Iterator[slice]:
        n_rows, cluster = len(self.pair.clean), self._call.cluster
        step = self._call.chunk_size(self.pair.clean.n_tokens) * (
            cluster.n_workers if cluster else 1
        )
        size = step * max(1, _SCORES_AT_ONCE // (step * len(self.labels)))
        # A plain function is given all the positions at once.
        size = n_rows if self.metric.narrow is None else size
        return (slice(start, start + size) for start in range(0, n_rows, size))

    def _tabulate(
        self,
        axes: Axes,
        work: Callable[[PairOfRuns, Score], Tensor],
        rows: slice = slice(None),
    ) -> Result:
        """The result of some work on each chunk of some rows. The base run is the corrupt one."""
        wiring, members, pair = self.wiring, self.places.members[rows], self.pair[rows]

        # Not `Pair.tabulate`, which would make the clean run a second time.
        def on_chunk(base: Runs, metric: Metric) -> Scores:
            runs = PairOfRuns(wiring, base, pair.source_of(base), members[base.rows])
            corrupt, clean = runs.output(), runs.swapped().output()
            score = pair[base.rows].scorer(metric, clean)
            return {"values": work(runs, score), "unedited": score(corrupt), "source": score(clean)}

        metric = for_rows(self.metric, rows, len(self.pair.clean))
        try:
            return tabulate(self._call, pair.corrupt, metric, axes, on_chunk)
        except ValueError as error:
            if rows.start:
                error.add_note(f"To every position in this message, add a further {rows.start}.")
            raise


def is_about_top_move(metric: Metric) -> bool | None:
    """Whether a metric leaves its moves to the clean run. `None` if it is not about moves."""
    return any(moves is None for moves in metric.moves) if metric.moves else None


def scored_in(result: Result, n_positions: int | None = None) -> dict[str, list[str]]:
    """Ids of the moves that a result scored in its first positions, by their games and boards."""
    data, found = result.data[:n_positions], dict[str, list[str]]()
    if {"identity", "scored"} <= {*data.coords}:
        columns = (data[name].to_numpy().tolist() for name in ("game", "identity", "scored"))
        for game, board, moves in zip(*columns, strict=True):
            found.setdefault(f"{game}:{board}", []).append(str(moves))
    return found


def _id_of(batch: Batch) -> str:
    positions = positions_of(batch)
    return str(batch.identity[0]) if positions is None else positions.digest


def _scores_of(
    pair: PairOfRuns, circuits: Sequence[Ranking], score: Score, all_but: bool = False
) -> Float[Tensor, "position circuit"]:
    values, is_only_chunk = [], len(pair.runs.batch) == pair.runs.n_rows
    with progress_bar("Patching", len(circuits), "circuit", show=is_only_chunk) as bar:
        for edges in circuits:
            values.append(score(pair.patched(torch.from_numpy(edges), all_but=all_but)))
            bar.update()
    return torch.stack(values, dim=1)


def _usual_sizes(n_edges: int) -> list[int]:
    """None, 1, 2, 5, 10, 20 and so on, and all."""
    rising = (step * 10**power for power in count() for step in (1, 2, 5))
    return [0, *takewhile(lambda size: size < n_edges, rising), n_edges]
