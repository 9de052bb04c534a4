"""Which subspace carries a difference between two runs, and how far can a search be believed?

`subspace_search.py` learns the subspaces. Here they are tested on held-out games, by the same edits
that `patch` makes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from maialens.analysis.grid import Grid
from maialens.analysis.patching import Pair, PatchDirection
from maialens.analysis.roles import Role
from maialens.analysis.subspace_search import (
    Goal,
    Search,
    for_chunk,
    metric_of_rows,
    places_of,
    reversed_from,
)
from maialens.analysis.sweeps import Model, Scores
from maialens.hooks import edits
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Each, Index
from maialens.hooks.indexing import flags_along
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.measure.arrays import as_array
from maialens.measure.metrics import MetricLike, Score, as_metric, for_rows
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.files import PathLike
from maialens.plumbing.records import packed, unpacked, write_record

_KINDS = ("found", "whole", "random", "placebo")


@dataclass(frozen=True, eq=False, repr=False)
class Subspaces(Mapping[Any, Direction]):
    """The directions from a search at several hook points or ranks, by their labels in the report:
    `found[4]` for a rank, or `found[0, 4]` for a layer and a rank."""

    report: Result
    """The directions' reports together, by `layer`, `block` or `hook`, by `rank`, or by both."""
    _directions: Mapping[Any, Direction]

    def save(self, path: PathLike) -> Path:
        """Write all the directions and their report as one file, which `Direction.load` reads.

        Args:
            path: The file. Earlier directions there are replaced, and any other file is refused.

        Returns:
            The file's path.
        """
        tensors = {str(i): packed(one.save) for i, one in enumerate(self._directions.values())}
        tensors["report"] = packed(self.report.save)
        return write_record(path, "direction", tensors, {"labels": [*self]})

    @classmethod
    def _restored(cls, tensors: Mapping[str, Tensor], labels: list[Any]) -> Self:
        keys = (tuple(label) if isinstance(label, list) else label for label in labels)
        directions = {key: unpacked(tensors[str(i)], Direction.load) for i, key in enumerate(keys)}
        return cls(unpacked(tensors["report"], Result.load), directions)

    def __getitem__(self, key: Any) -> Direction:
        axes = self.report.axes[:-1]
        if key not in self._directions:
            raise KeyError(f"There is no {key!r}. By {' and '.join(axes)}, there are {[*self]}.")
        labels = dict(zip(axes, key if len(axes) > 1 else [key], strict=True))
        return replace(self._directions[key], report=self.report.sel(**labels))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._directions)

    def __len__(self) -> int:
        return len(self._directions)

    def __repr__(self) -> str:
        return f"Subspaces({[*self]}, by {' and '.join(self.report.axes[:-1])})"


@recorded
def find_subspace(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    hook: HookName | list[HookName],
    rank: int | np.integer | Iterable[int] = 1,
    metric: MetricLike = None,
    *,
    square: Index | Callable[..., Any] | None = None,
    token: Index | None = None,
    direction: PatchDirection = "denoise",
    n_random: int = 8,
    placebo: bool = True,
    test_share: float = 0.2,
    steps: int = 100,
    batch_size: int = 32,
    lr: float = 0.3,
    seed: int = 0,
    cluster: Cluster | None = None,
) -> Any:
    """Learn the subspace whose patch best restores a metric, and test it on held-out games.

    This is distributed alignment search. One subspace serves at every square or token that is
    patched. Training brings each pair's metric near to that of the run that is patched from, so
    going beyond that counts as an error.

    Args:
        model: The model.
        clean: The positions in which the behaviour appears. The pairs are split by their games.
        corrupt: For each of them, a position in which it does not, or the same at another rating.
        hook: A hook point, a list of them, or a kind such as `"resid_post"` for every layer.
        rank: The number of dimensions, or several numbers to try.
        metric: What to restore. It must have a gradient. By default, the log-odds of the clean
            run's top move. `metrics.kl()` asks for the whole policy.
        square: The squares to patch, as an edit takes them, such as `Each(squares)`; a concept of
            a square; or its flags from `label_concepts`. By default all. A pair without such a
            square is left out.
        token: The tokens to patch, as an edit takes them.
        direction: `"denoise"` patches from clean into corrupt, and `"noise"` the other way.
        n_random: How many random subspaces to average over in the report. With 0 it has none.
        placebo: Whether to search for the placebo too, which doubles the training.
        test_share: The share of the games that is held out for the report.
        steps: The number of steps of Adam.
        batch_size: The most pairs in each step.
        lr: The first learning rate, for a basis whose entries start at a size of about 1.
        seed: The seed for the split, the batches and the placebo's first basis.
        cluster: A cluster from `ray_cluster`, over whose workers the held-out pairs are spread.
            Training stays in this process.

    Returns:
        A `Direction` with orthonormal vectors, which point from corrupt to clean, in order of how
        much the runs differ along them. Its `report` is the share of the gap that a patch restores
        on held-out games, by `subspace`: the one that was `"found"`; the `"whole"` vector; the mean
        of `"random"` ones; and the `"placebo"`, which is how much of the *opposite* effect the same
        search can make. For several hook points or ranks it returns `Subspaces`, which maps their
        labels to directions, and has a `report` with those axes too.

    >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=2000)[::10]
    >>> strong, weak, kl = games.with_elo(2000), games.with_elo(1000), ml.metrics.kl()
    >>> found = find_subspace(model, strong, weak, "hook_pooled", 8, kl, steps=30)
    >>> shares = found.report.mean().to_series()
    >>> round(shares["whole"].item(), 2), bool(shares["found"] > 5 * shares["random"])
    (1.0, True)
    """
    if min(steps, batch_size) < 1 or n_random < 0 or not lr > 0:
        raise ValueError("steps, batch_size and lr must be positive, and n_random 0 or more.")
    if not all(isinstance(x, str | tuple) for x in (hook if isinstance(hook, list) else [hook])):
        raise TypeError('hook must name hook points, such as ("resid_post", 0) or "resid_post".')
    pair, metric = (
        Pair(model.to_tokens(clean), model.to_tokens(corrupt), direction),
        as_metric(metric),
    )
    grid = pair.grid(model.new_call(), hook, ())
    ranks, index = _ranks(rank, grid.points), _index(grid, pair, square=square, token=token)
    held_out, is_patched = _split(pair.clean, grid.points[0], index, test_share, seed)
    tested = np.flatnonzero(held_out)
    own_metric = metric_of_rows(for_rows(metric, slice(None), len(held_out)), tested)

    goals = [Goal(*goal) for goal in product(grid.points, ranks, {False, placebo})]
    search = Search(grid.call, pair, metric, grid.points, index)
    bases = search.run(goals, is_patched & ~held_out, steps, batch_size, lr, seed)
    found = {
        goal: Direction(
            goal.point.name,
            basis,
            grid.call.fingerprint(),
            "each",
            rank=goal.rank,
            held_out=held_out,
        )
        for goal, basis in bases.items()
    }

    tested_index = {axis: Each(np.asarray(x.values)[tested]) for axis, x in index.items()}

    def work(base: Runs, source: Runs, score: Score) -> Scores:
        own = for_chunk(tested_index, base.rows)
        cells = (_scores(base, source, score, found, p, own, n_random) for p in grid.points)
        return {"values": torch.stack(list(cells), 1), "unedited": score(base.clean)}

    axes = grid.axes | ({"rank": ranks} if isinstance(rank, Iterable) else {})
    kinds = [kind for kind, has in zip(_KINDS, (1, 1, n_random, placebo), strict=True) if has]
    patched = pair[tested].tabulate(
        grid.call.on(cluster), own_metric, axes | {"subspace": kinds}, work
    )
    report = patched.where(is_patched[tested]).normalized()
    directions = [one for goal, one in found.items() if not goal.is_placebo]
    if not axes:
        return replace(directions[0], report=report)
    keys = (labels if len(axes) > 1 else labels[0] for labels in product(*axes.values()))
    return Subspaces(report, dict(zip(keys, directions, strict=True)))


def _scores(
    base: Runs,
    source: Runs,
    score: Score,
    found: Mapping[Goal, Direction],
    point: Point,
    index: Mapping[str, Index],
    n_random: int,
) -> Tensor:
    """One chunk's metric under each kind of patch at a hook point, as [position, rank, kind]."""
    taken = Each(source.to_patch(point))

    def outputs(directions: Iterable[Direction]) -> Iterator[Any]:
        return base.run_each(one.remove(taken, **index) for one in directions)

    whole, by_rank = score(base.run(edits.replace(point.name, taken, **index))), []
    for goal in (goal for goal in found if goal.point is point and not goal.is_placebo):
        own, *random = map(score, outputs([found[goal], *map(found[goal].random, range(n_random))]))
        kinds = [own, whole, *([torch.stack(random).mean(0)] if random else [])]
        if placebo := found.get(goal._replace(is_placebo=True)):
            kinds += [score(reversed_from(base.clean, output)) for output in outputs([placebo])]
        by_rank.append(torch.stack(kinds, 1))
    return torch.stack(by_rank, 1)


def _ranks(rank: Any, points: list[Point]) -> list[int]:
    ranks = np.array(list(rank) if isinstance(rank, Iterable) else [rank])
    for point in points:
        if len(point.sizes) - len(point.places) > 2:
            raise ValueError(
                f"{point.name} holds a number for each pair of tokens, and no vector to search in. "
                "For the heads' outputs, use hook_z."
            )
        if ranks.dtype.kind not in "iu" or not 1 <= ranks.min() <= ranks.max() <= point.width:
            raise ValueError(
                f"rank={rank!r} must be one or more whole numbers from 1 to {point.width}, the "
                f"width of {point.name}."
            )
    return list(dict.fromkeys(ranks.tolist()))


def _index(grid: Grid, pair: Pair, **given: Any) -> dict[str, Each]:
    """The squares or tokens to patch, as a mask for each pair."""
    index, batch = {}, pair.clean
    for name, wanted in ((name, x) for name, x in given.items() if x is not None):
        for point in (point for point in grid.points if name not in point.place_axes):
            raise ValueError(f"{point.name} has no vector for each {name}. Leave {name}= out.")
        axis, wanted = grid.points[0].axes[name], pair.role(wanted)
        has_row_for_each = getattr(wanted, "shape", ())[1:2] == (axis.length(batch.n_tokens),)
        is_mask_for_each = has_row_for_each and as_array(wanted).dtype == bool
        if callable(wanted) or isinstance(wanted, str) or is_mask_for_each:
            wanted = Role(name, wanted, axis, batch).each
        # An edit refuses an index of the wrong length, and a list that was meant as an `Each`.
        edits.zero(grid.points[0].name, **{name: wanted}).for_rows(slice(None), len(batch))
        index[name] = Each(flags_along(axis, wanted, batch).expand(len(batch), -1).numpy())
    return index


def _split(
    batch: Batch, point: Point, index: Mapping[str, Index], test_share: float, seed: int
) -> tuple[Bool[np.ndarray, " pair"], Bool[np.ndarray, " pair"]]:
    """Which pairs are held out, and which have a place to patch."""
    if not 0 < test_share < 1:
        raise ValueError(f"test_share={test_share} must lie between 0 and 1, as 0.2 does.")
    # An exact count, since a draw for each game would often hold out none of a dozen.
    games = np.random.default_rng(seed).permutation(np.unique(batch.game))
    held_out = np.isin(batch.game, games[: max(1, round(test_share * len(games)))])
    is_patched = places_of(point, index, batch).any(1).numpy()
    if len(set(held_out[is_patched])) < 2:
        raise ValueError(
            f"The pairs with a place to patch are from {len(set(batch.game[is_patched]))} games, "
            "which are too few to hold some out. Use more."
        )
    return held_out, is_patched
