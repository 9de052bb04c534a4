"""Many edited runs of one batch, for little more than the cost of what the edits change.

1. The model is cut at the last point before a set of edits, and the part before it runs once.
2. The rest runs for each set, in pieces of bounded size. A small batch is repeated, so that
   several sets share one pass.
3. Layers between the cut and an edit remember their first product (`hooks/reuse.py`).

Hooks and SAEs that are already on the model take effect in both parts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, Generic, Self

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from maialens.hooks.edits import Edit, Edits, as_list
from maialens.hooks.model import HookedModel, HookFn, gradients_of
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.reuse import Memory
from maialens.hooks.staged import BatchT, OutputT
from maialens.memory import require_memory

_MOST_ROWS_REMEMBERED = 1024


class Runs(Generic[BatchT, OutputT]):
    """Valid for as long as the model's weights, hooks and SAEs stay as they are."""

    def __init__(
        self,
        model: HookedModel[BatchT, OutputT],
        inputs: Any,
        given: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`given` holds activations that arrive at cuts, if the caller has some already."""
        self.model = model
        self.batch = model.to_tokens(inputs)
        self._cuts = list(model.cuts(self.batch))
        self._given = dict(given or {})
        # Besides those, only the latest prefix is kept, so memory does not grow with the grid.
        self._known = self._given
        self._fingerprints: set[str | None] = set()
        self._memory = Memory()

    @cached_property
    def clean(self) -> OutputT:
        return self.run([])

    def run(self, edits: Edits) -> OutputT:
        return next(self.run_each([edits]))

    def run_each(self, edit_sets: Iterable[Edits]) -> Iterator[OutputT]:
        """The output under each set of edits, in order."""
        self.batch.check_scorable()
        room = 0 if self.model.is_observed else self.model.batch_size // len(self.batch)

        def shareable(edits: list[Edit]) -> tuple[str, set[int]]:
            return self._cut_for(edits), {id(edit.sae) for edit in edits}

        for (cut, _), sets in groupby(map(self._checked, edit_sets), shareable):
            memory = None
            while group := list(islice(sets, max(1, room))):
                memory = memory or self._memory_for(cut, group[0])
                if len(group) > 1:
                    yield from self._run_together(cut, group, memory)
                else:
                    slices = self._row_slices()
                    parts = [self._run_rows(cut, group[0], rows, memory=memory) for rows in slices]
                    yield parts[0] if len(parts) == 1 else type(parts[0]).concat(parts)

    def alike(self, inputs: Any) -> Self:
        """Runs of inputs that are the same as these up to the `given` cuts."""
        other = type(self)(self.model, inputs, self._given)
        other._fingerprints, other._memory = self._fingerprints, self._memory
        return other

    def remember(self, layers: Iterable[nn.Module]) -> None:
        """Let these layers reuse their work, here and in runs that are `alike`."""
        # A hook may run the model itself, or change its weights.
        if len(self.batch) <= _MOST_ROWS_REMEMBERED and not self.model.is_observed:
            self._memory = Memory(layers)

    def top_index(self) -> Int[Tensor, " batch"]:
        """The unedited top moves, without holding on to whole outputs."""
        cut = self._cut_for([])
        return torch.cat([self._run_rows(cut, [], rows).top_index for rows in self._row_slices()])

    def subset(self, rows: Int[np.ndarray, " n"], edit: Edit) -> Self:
        """Runs of some rows, which take whatever comes before an edit from these."""
        cut = self._cut_for(self._checked(edit))
        return type(self)(self.model, self.batch[rows], {cut: self._arriving_at(cut)[rows]})

    def activations(
        self,
        hook_names: Sequence[HookName],
        edits: Edits = (),
        read: Callable[[Tensor, Point], Tensor] = lambda activation, _: activation,
    ) -> dict[str, Tensor]:
        """What `read` makes of the activations at some hook points, running no further."""
        edits, wanted = self._checked(edits), self.model.hook_names(list(hook_names))
        start, last = self._cut_for(edits, *wanted), max(map(self.model.place_of, wanted))
        stop = next((cut for cut in self._cuts if self.model.place_of(cut) > last), None)
        parts: dict[str, list[Tensor]] = {name: [] for name in wanted}

        def save(activation: Tensor, hook: Point) -> None:
            parts[hook.name].append(read(activation, hook).detach())

        for rows in self._row_slices():
            self._run_rows(start, edits, rows, [(name, save) for name in wanted], stop)
        return {name: torch.cat(pieces) for name, pieces in parts.items()}

    def gradients(
        self, hook_names: Sequence[HookName], score: Callable[[OutputT], Tensor], edits: Edits = ()
    ) -> dict[str, Tensor]:
        """The gradient of each row's score at some hook points."""
        edits, wanted = self._checked(edits), self.model.hook_names(list(hook_names))
        # The score sees the whole batch, as everywhere; only the backward passes go piece by piece.
        output = self.run(edits) if edits else self.clean
        leaves = {
            name: value.detach().requires_grad_()
            for name, value in vars(output).items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        with torch.enable_grad():
            scores = score(replace(output, **leaves))
            slopes = gradients_of(scores, leaves)
        if not edits and all((x.abs() < 1e-6).all() for x in (scores, *slopes.values())):
            raise ValueError(
                "The metric is flat at this run, as KL is at its own reference, so its gradient "
                "is only rounding error. Use log_odds, or integrated gradients (steps=)."
            )

        def piece(rows: slice) -> dict[str, Tensor]:
            held: dict[str, Tensor] = {}

            def hold(activation: Tensor, hook: Point) -> None:
                held[hook.name] = activation.requires_grad_()

            with torch.enable_grad():
                cut = self._cut_for(edits, *wanted)
                part = self._run_rows(cut, edits, rows, [(name, hold) for name in wanted])
                terms = [(getattr(part, key) * slope[rows]).sum() for key, slope in slopes.items()]
                return gradients_of(torch.stack(terms), held)

        pieces = [piece(rows) for rows in self._row_slices()]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in wanted}

    def _arriving_at(self, cut: str) -> Tensor:
        """The unedited activation that arrives at a cut, from the nearest that is known."""
        if cut not in self._known:
            size = len(self.batch) * self.model.point(cut).numel(self.batch.n_tokens)
            what, way_out = f"The activations at {cut}", "Use fewer positions at a time."
            require_memory(2 * size * self.model.dtype.itemsize, what, way_out, self.model.device)
            earlier = [name for name in self._cuts[: self._cuts.index(cut)] if name in self._known]
            start = (
                {"start_at": earlier[-1], "activation": self._known[earlier[-1]]} if earlier else {}
            )
            self._known = self._given | {cut: self.model(self.batch, stop_at=cut, **start).detach()}
        return self._known[cut]

    def _run_rows(
        self,
        cut: str,
        edits: list[Edit],
        rows: slice,
        extra: Sequence[tuple[str, HookFn]] = (),
        stop: str | None = None,
        memory: Memory | None = None,
    ) -> Any:
        arriving, numbers = self._arriving_at(cut)[rows], range(len(self.batch))[rows]
        with (
            self.model.hooks([*(edit.for_rows(rows) for edit in edits), *extra]),
            self._memory.of(numbers),
            (memory or Memory()).of(numbers),
        ):
            return self.model(self.batch[rows], start_at=cut, activation=arriving, stop_at=stop)

    def _run_together(self, cut: str, group: list[list[Edit]], memory: Memory) -> Iterator[OutputT]:
        n_rows = len(self.batch)
        repeated = torch.arange(n_rows).repeat(len(group))
        slices = [slice(i * n_rows, (i + 1) * n_rows) for i in range(len(group))]

        def apply(activation: Tensor, hook: Point) -> None:
            for rows, edits in zip(slices, group, strict=True):
                for edit in edits:
                    if edit.hook_name == hook.name:
                        activation[rows] = edit(activation[rows], hook)

        arriving = self._arriving_at(cut)[repeated]
        hooks = [(name, apply) for name in {edit.hook_name for edits in group for edit in edits}]
        with self.model.saes_of(group[0]), self.model.hooks(hooks), memory.of(range(n_rows)):
            output = self.model(self.batch[repeated], start_at=cut, activation=arriving)
        return (output[rows] for rows in slices)

    def _memory_for(self, cut: str, edits: list[Edit]) -> Memory:
        """For the layers that stand between the cut and the first edit, or beside it."""
        if not edits or len(self.batch) > _MOST_ROWS_REMEMBERED or self.model.is_observed:
            return Memory()
        first = min(edits, key=lambda edit: self.model.place_of(str(edit.hook_name)))
        if first.sae is not None:
            return Memory([first.sae])
        owner = str(first.hook_name).split(".hook_sae_")[0].rpartition(".")[0]
        at_cut = self.model.place_of(str(first.hook_name)) == self.model.place_of(cut)
        return Memory(self.model.get_submodule(owner).modules() if owner and not at_cut else ())

    def _checked(self, edits: Edits) -> list[Edit]:
        """The edits under their full hook names. The weights are slow to hash, so only once."""
        checked = []
        for edit in as_list(edits):
            edit.check_rows(len(self.batch))
            if edit.fingerprint not in self._fingerprints:
                self.model.check_fingerprint(edit.fingerprint, "This edit")
                self._fingerprints.add(edit.fingerprint)
            name = self.model.point(edit.hook_name).name if edit.sae is None else edit.hook_name
            checked.append(replace(edit, hook_name=name, fingerprint=None))
        return checked

    def _cut_for(self, edits: list[Edit], *also: str) -> str:
        """The last cut that is not after any of these hook points; without any, the last known."""
        touched = [*(str(edit.hook_name) for edit in edits), *also]
        if not touched:
            return max(self._known, key=self._cuts.index, default=self._cuts[0])
        first = min(map(self.model.place_of, touched))
        return [cut for cut in self._cuts if self.model.place_of(cut) <= first][-1]

    def _row_slices(self) -> list[slice]:
        return self.model.row_slices(len(self.batch))
