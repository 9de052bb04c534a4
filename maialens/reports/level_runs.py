"""Many sweeps over the same positions at several levels, whose edits all act late in the network.

`ml.sweep` shares the unedited part of a pass between the cells of one grid. A study makes dozens of
sweeps over the same few hundred positions, so here that part is also kept from one to the next.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from maialens.board.positions import Positions
from maialens.board.ratings import LEVEL_ELOS
from maialens.hooks.edits import Edit, Edits, as_list
from maialens.measure.metrics import Metric, Score, for_rows
from maialens.measure.result import Axes, Result
from maialens.model.chess_model import ChessBatch, ChessModel
from maialens.plumbing.progress import progress_bar

MOST_BYTES_KEPT = 2**30
"""Activations beyond so many bytes are computed again in each sweep."""


@dataclass(frozen=True)
class _Chunk:
    rows: slice
    batch: ChessBatch
    arriving: Tensor
    """The unedited activation at the hook point where the runs resume."""


class LevelRuns:
    """Some positions at several levels, run once as far as a hook point and then edited many times.

    Args:
        levels: For each level, the model that plays it, and the positions at its ratings. All
            levels have the same boards.
        hook: The full name of the first hook point at which any edit acts.
    """

    def __init__(self, levels: Mapping[int, tuple[ChessModel, Positions]], hook: str) -> None:
        self.levels = dict(levels)
        model, self.positions = next(iter(levels.values()))
        names = list(model.hook_dict)
        up_to_hook = names[: names.index(hook) + 1]
        self._start = [name for name in up_to_hook if name in model.residual_streams][-1]
        self._kept: dict[tuple[int, int], _Chunk] = {}
        self._n_bytes = 0

    @classmethod
    def of(cls, model: ChessModel, positions: Positions, hook: str) -> Self:
        """Prepare the runs of one model, with both players at each of the 11 rating levels.

        Args:
            model: A model that takes ratings.
            positions: The boards. Their own ratings are not used.
            hook: The full name of the first hook point at which any edit acts.

        Returns:
            The runs, of which none is made yet.
        """
        return cls({i: (model, positions.with_elo(elo)) for i, elo in enumerate(LEVEL_ELOS)}, hook)

    def sweep(self, edit: Callable[..., Edits], over: Axes, metric: Metric) -> Result:
        """Score an edit for every cell of a grid, at every level.

        Args:
            edit: A function that takes `level` and one label of each axis, by name, and returns an
                edit or several.
            over: The grid: the name of each axis, and its labels.
            metric: What to measure. Its reference run is the unedited one at the same level.

        Returns:
            The metric by `level` and the axes of `over`, with the unedited run as its baseline.
        """
        return self.sweep_each(edit, over, {"": metric})[""]

    def sweep_each(
        self, edit: Callable[..., Edits], over: Axes, metrics: Mapping[str, Metric]
    ) -> dict[str, Result]:
        """Make one sweep, and score it by several metrics.

        Args:
            edit: The function that makes a cell's edits, as for `sweep`.
            over: The grid.
            metrics: The metrics, by any names.

        Returns:
            What `sweep` would give for each metric, by its name.
        """
        axes = {axis: list(labels) for axis, labels in over.items()}
        cells = [dict(zip(axes, labels, strict=True)) for labels in product(*axes.values())]
        by_level = []
        with progress_bar("Sweeping", len(self.levels), "level") as bar:
            for level in self.levels:
                edits = (as_list(edit(level=level, **cell)) for cell in cells)
                by_level.append(self._score(level, edits, [*metrics.values()]))
                bar.update()
        scores, grid = torch.stack(by_level, dim=1), {"level": list(self.levels)} | axes
        shape = (len(self.positions), *map(len, grid.values()))
        return {
            name: Result.of(
                metric.name,
                own[..., 1:].reshape(shape),
                self.positions,
                grid,
                limits=metric.limits,
                unedited=own[..., 0],
            )
            for (name, metric), own in zip(metrics.items(), scores.unbind(-1), strict=True)
        }

    @torch.no_grad()
    def _score(
        self, level: int, cells: Iterable[list[Edit]], metrics: list[Metric]
    ) -> Float[Tensor, "position run metric"]:
        """One level's scores: first those of the unedited run, and then each cell's."""
        model, n_rows = self.levels[level][0], len(self.positions)
        chunks, scorers, scores = list(self._chunks(level)), dict[int, list[Score]](), []
        call = replace(model.new_call(), policy_only=all(m.policy_only for m in metrics))
        start = call.point(self._start)
        stages = slice(call.stage_of(start, chunks[0].batch), None)
        for cell in chain([[]], cells):
            edited = call.with_hooks(cell)
            for point, _ in edited.hooks_since(call):
                if edited.order(point) < edited.order(start):
                    raise ValueError(f"These runs resume at {start.name}, after {point.name}.")
            for index, chunk in enumerate(chunks):
                output = edited.for_rows(chunk.rows, n_rows).run(
                    chunk.batch, stages, chunk.arriving
                )
                if index not in scorers:
                    scorers[index] = [for_rows(m, chunk.rows, n_rows).bind(output) for m in metrics]
                scores.append(torch.stack([score(output).cpu() for score in scorers[index]], 1))
        return torch.cat(scores).view(-1, n_rows, len(metrics)).transpose(0, 1)

    def _chunks(self, level: int) -> Iterator[_Chunk]:
        model, positions = self.levels[level]
        for start in range(0, len(positions), model.batch_size):
            if (chunk := self._kept.get((level, start))) is None:
                rows = slice(start, start + model.batch_size)
                batch = model.to_tokens(positions[rows])
                chunk = _Chunk(rows, batch, model(batch, stop_at=self._start))
                if self._n_bytes + chunk.arriving.nbytes <= MOST_BYTES_KEPT:
                    self._kept[level, start] = chunk
                    self._n_bytes += chunk.arriving.nbytes
            yield chunk
