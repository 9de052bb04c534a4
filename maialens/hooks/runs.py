"""Many edited runs of the same positions, for little more than the cost of what edits change.

An analysis takes its positions a chunk at a time, and makes all of its runs on one chunk before it
goes on to the next, so its memory does not grow with their number. Within a chunk:

1. The unedited run is made once, and keeps the activation that arrives at each cut.
2. An edited run resumes from the last cut before its first edit.
3. If the chunk is small, several edited runs are stacked into one forward pass.

Whatever is shared comes from the unedited run, so no edited run depends on another.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby, islice, pairwise
from typing import Any, Generic, Self

import torch
from jaxtyping import Int
from torch import Tensor

from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Joinable, Joiner, join
from maialens.hooks.edits import Edit, Edits, as_list
from maialens.hooks.forward_pass import CleanProducts
from maialens.hooks.gradients import Watcher
from maialens.hooks.point import Point
from maialens.hooks.saes import SAE
from maialens.hooks.staged import BatchT
from maialens.hooks.torch_settings import own_settings, with_gradients
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.progress import progress_bar

PASSES_FOR_GRADIENTS = 1.25
"""A backward pass holds most of the activations, and the gradients at some of them."""
_TASKS_PER_WORKER = 4


class Runs(Generic[BatchT]):
    """The runs of one chunk. They are valid for as long as the weights stay as they are."""

    def __init__(
        self, call: Call, batch: BatchT, rows: slice = slice(None), n_rows: int | None = None
    ) -> None:
        self.call, self.model, self.batch = call, call.model, batch
        self.rows, self.n_rows = rows, n_rows or len(batch)
        """Which rows these are, of a whole batch of how many."""
        self._cuts = call.cuts(batch)
        self._arrived: dict[Point, Tensor] = {}
        self._unrated: CleanProducts | None = None

    def of(self, whole: BatchT) -> Self:
        """Runs of the same rows of another batch."""
        return type(self)(self.call, whole[self.rows], self.rows, self.n_rows)

    @property
    def copies_per_pass(self) -> int:
        """How many copies of this chunk may be stacked into one pass."""
        if not self._may_share:
            return 1
        return max(self.call.chunk_size(self.batch.n_tokens) // len(self.batch), 1)

    def rerated(self, batch: BatchT) -> Self:
        """Runs of this chunk, or of copies of it, at other ratings. They share the work that no
        rating reaches."""
        other = type(self)(self.call, batch, self.rows, self.n_rows)
        if not self.model.fast_paths:
            return other
        last = [cut for cut in self._cuts if not cut.may_see_ratings][-1]
        arriving, n_copies = self._arriving_at(last), len(batch) // len(self.batch)
        if n_copies > 1:
            other._arrived = {last: torch.cat([arriving] * n_copies)}
        else:
            other._arrived = {cut: x for cut, x in self._arrived.items() if not cut.may_see_ratings}
        if self._may_share and not self.call.splices:
            self._unrated = other._unrated = self._unrated or CleanProducts(
                len(self.batch), self.model.unrated_layers
            )
        return other

    @cached_property
    def clean(self) -> Any:
        """The unedited output."""
        self.batch.check_scorable()
        with torch.no_grad():
            # A chunk keeps every cut on the way. A larger batch keeps only the latest that it used.
            last = self._cut_before(self.call, [])
            return self._resume(
                self.call, last if self._keeps_every_cut else self._latest_known(last)
            )

    def release_clean(self) -> None:
        """Let go of the unedited output of a batch that is larger than a chunk."""
        if len(self.batch) > self.model.batch_size:
            vars(self).pop("clean", None)

    def run(self, edits: Edits) -> Any:
        """The output under some edits."""
        call, edited = self._with(edits)
        return self._resume(call, self._cut_before(call, edited))

    def run_rows(self, rows: Int[Tensor, " row"], edits: Edits) -> Any:
        """The output under some edits for some of the chunk's rows, which may repeat."""
        call, edited = self._with(edits)
        cut = self._cut_before(call, edited)
        return call.run(
            self.batch[rows], slice(self._cuts[cut], None), self._arriving_at(cut)[rows]
        )

    def run_each(self, edit_sets: Iterable[Edits]) -> Iterator[Any]:
        """The output under each set of edits, in order."""
        if not self._may_share:
            yield from map(self.run, edit_sets)
            return

        @lru_cache(1)
        def attached(saes: frozenset[SAE]) -> Call:
            call = self.call
            for sae in saes:
                call, _ = call.with_features_of(sae, allow_other_model=True)
            return call

        def start(edits: list[Edit]) -> tuple[Call, Point]:
            call = attached(frozenset(edit.sae for edit in edits if edit.sae is not None))
            return call, self._cut_before(
                call, [point for point, _ in call.with_hooks(edits).hooks]
            )

        for (call, cut), alike in groupby(map(as_list, edit_sets), start):
            clean = CleanProducts(len(self.batch))
            n_copies = call.chunk_size(self.batch.n_tokens) // len(self.batch)
            while stack := list(islice(alike, max(n_copies, 1))):
                if n_copies:
                    yield from self._stacked(call, cut, stack, clean)
                else:
                    yield from map(self.run, stack)

    @torch.no_grad()
    def activations(
        self,
        points: Sequence[Point],
        edits: Edits = (),
        read: Callable[[Tensor, Point], Tensor] = lambda activation, _: activation,
        before_saes: bool = False,
    ) -> dict[Point, Tensor]:
        """What `read` makes of the activations that leave some hook points, running no further.
        With `before_saes` they are as an edit there meets them, before that point's own SAE."""
        call, edited = self._with(edits)
        found = {point: Joiner(len(self.batch)) for point in points}

        def save(activation: Tensor, point: Point) -> Tensor:
            found[point].add(read(activation, point))
            return activation

        last = max(map(call.order, points))
        stop = next((i for cut, i in self._cuts.items() if call.order(cut) > last), None)
        cut = self._cut_before(call, [*edited, *points])
        read_after = () if before_saes else call.splices
        self._resume(call, cut, stop, readers=dict.fromkeys(points, save), read_after=read_after)
        return {point: joiner.whole() for point, joiner in found.items()}

    def activation(self, point: Point) -> Tensor:
        return self.activations([point])[point]

    def to_patch(self, point: Point) -> Tensor:
        """The activation that an edit at a hook point must put there to repeat this run."""
        return self.activations([point], before_saes=True)[point]

    def gradients(
        self, points: Sequence[Point], score: Callable[[Any], Tensor], edits: Edits = ()
    ) -> dict[Point, Tensor]:
        """The gradient of each row's score at some hook points."""
        call, edited = self._with(edits)
        cut, watcher = self._cut_before(call, [*edited, *points]), Watcher()
        self._arriving_at(cut)
        with with_gradients():
            output = self._resume(call, cut, readers=dict.fromkeys(points, watcher))
            return watcher.gradients(score, output)

    def start_for(self, points: Sequence[Point]) -> tuple[int, Tensor]:
        """The last stage from which a run reaches some hook points, and what arrives there."""
        cut = self._cut_before(self.call, points)
        return self._cuts[cut], self._arriving_at(cut)

    def _stacked(
        self, call: Call, cut: Point, stack: list[list[Edit]], clean: CleanProducts
    ) -> Iterator[Any]:
        """Several sets of edits in one pass, each on a copy of the rows."""
        n_rows = len(self.batch)
        slices = [slice(i * n_rows, (i + 1) * n_rows) for i in range(len(stack))]
        changed = torch.zeros(len(stack) * n_rows, dtype=torch.bool, device=self.model.device)
        planned: dict[Point, list[tuple[slice, Edit]]] = defaultdict(list)
        for rows, edits in zip(slices, stack, strict=True):
            for edit in edits:
                planned[call.point(edit.hook_name)].append((rows, edit))

        def apply(activation: Tensor, hook: Point) -> None:
            for rows, edit in planned[hook]:
                edited = edit(activation[rows].clone(), hook, self.batch)
                changed[rows] |= (edited != activation[rows]).flatten(1).any(1).to(changed.device)
                activation[rows] = edited

        batch, arriving = self.batch, self._arriving_at(cut)
        if len(stack) > 1:
            copies = torch.arange(n_rows).repeat(len(stack))
            batch, arriving = batch[copies], arriving[copies]
        call = replace(call, hooks=tuple((point, apply) for point in planned))
        output = call.run(batch, slice(self._cuts[cut], None), arriving, clean=clean)
        # A larger pass rounds differently, which must not pass for the effect of an idle edit.
        return (_where(changed[rows], output[rows], self.clean) for rows in slices)

    def _with(self, edits: Edits) -> tuple[Call, list[Point]]:
        """The call with some edits, and the hook points at which they act."""
        call = self.call.with_hooks(as_list(edits))
        return call, [point for point, _ in call.hooks_since(self.call)]

    def _cut_before(self, call: Call, points: Sequence[Point]) -> Point:
        """The last cut from which a run reaches all these points, and all that their SAEs read."""
        needed = [*points, *(s.reads for s in call.splices if s not in self.call.splices)]
        needed += call.watch[:1] if call.watch else []
        first = min(map(call.order, needed), default=len(call.points))
        cuts = [cut for cut in self._cuts if call.order(cut) <= first] or [*self._cuts][:1]
        return cuts[-1 if self.model.fast_paths else 0]

    def _resume(self, call: Call, cut: Point, stop: int | None = None, **options: Any) -> Any:
        stages = slice(self._cuts[cut], stop)
        return call.run(self.batch, stages, self._arriving_at(cut), **options)

    @torch.no_grad()
    def _arriving_at(self, cut: Point) -> Tensor:
        """The unedited activation that arrives at a cut, before the hooks there."""
        if (known := self._latest_known(cut)) not in self._arrived:
            known = known if self._keeps_every_cut else cut
            self._arrived[known] = self.call.run(self.batch, slice(self._cuts[known]))
        if cut not in self._arrived:
            between = [c for c, i in self._cuts.items() if self._cuts[known] < i < self._cuts[cut]]
            for start, stop in pairwise([known, *between * self._keeps_every_cut, cut]):
                stages = slice(self._cuts[start], self._cuts[stop])
                self._arrived[stop] = self.call.run(
                    self.batch, stages, self._arrived[start], clean=self._unrated
                )
        if not self._keeps_every_cut:
            self._arrived = {cut: self._arrived[cut]}
        return self._arrived[cut]

    def _latest_known(self, before: Point) -> Point:
        known = [c for c, i in self._cuts.items() if c in self._arrived and i <= self._cuts[before]]
        return known[-1] if known else next(iter(self._cuts))

    @property
    def _may_share(self) -> bool:
        """Whether runs may share a pass or its products. A hook on the model would notice that."""
        return self.model.fast_paths and not (self.call.hooks or self.call.needs_whole_batch)

    @property
    def _keeps_every_cut(self) -> bool:
        return self.model.fast_paths and len(self.batch) <= self.model.batch_size


def each_chunk(call: Call, batch: BatchT, whole: bool = False) -> Iterator[Runs[BatchT]]:
    """The runs of each chunk of a batch in turn. With `whole`, the batch is one chunk."""
    with progress_bar("Running", len(batch), "position") as bar:
        for narrowed, rows in call.chunks(batch, whole):
            yield Runs(narrowed, batch[rows], rows, len(batch))
            bar.update(len(range(len(batch))[rows]))


@own_settings()
@torch.no_grad()
def by_chunk(
    call: Call, batch: BatchT, work: Callable[[Runs[BatchT]], Joinable], whole: bool = False
) -> Joinable:
    """What `work` makes of each chunk of a batch, joined."""

    def piece(runs: Runs) -> Joinable:
        try:
            return work(runs)
        except ValueError as error:
            if runs.rows.start:
                error.add_note(f"Positions in this message count from position {runs.rows.start}.")
            raise

    if call.cluster is None:
        return join(map(piece, each_chunk(call, batch, whole)), len(batch))
    if whole or call.needs_whole_batch:
        raise ValueError(
            "A plain function, as a metric or as a hook, is given all the positions at once, so "
            "they cannot be spread over a cluster. Use metrics.per_position, and edits."
        )
    return join(_on_cluster(call.cluster, call, batch, piece), len(batch))


def _on_cluster(
    cluster: Cluster, call: Call, batch: Batch, work: Callable[[Runs], Joinable]
) -> Iterator[Joinable]:
    """A task has several chunks, since each task unpacks the model and all the positions."""
    chunks = [rows for _, rows in call.chunks(batch)]
    size = -(-len(chunks) // (_TASKS_PER_WORKER * cluster.n_workers))

    def task(_: None, own: list[slice]) -> list[Joinable]:
        n_rows = len(batch)
        each = (Runs(call.for_rows(rows, n_rows), batch[rows], rows, n_rows) for rows in own)
        # Not as a decorator, which would hold a generator and so could not be sent to a worker.
        with own_settings(), torch.no_grad():
            return list(map(work, each))

    tasks = (chunks[start : start + size] for start in range(0, len(chunks), size))
    with progress_bar("Running", len(chunks), "chunk") as bar:
        for pieces in cluster.map(task, None, tasks):
            yield from pieces
            bar.update(len(pieces))


def _where(changed: Tensor, output: Any, clean: Any) -> Any:
    """The output, with the unedited one in the rows that no edit changed."""
    if changed.all():
        return output
    mixed = {
        name: value.where(changed.view(-1, *[1] * (value.ndim - 1)), getattr(clean, name))
        for name, value in vars(output).items()
        if isinstance(value, Tensor)
    }
    return replace(output, **mixed)
