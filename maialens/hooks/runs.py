"""Many edited runs of one batch, for little more than the cost of what the edits change.

1. The model is cut at the last point before a set of edits, and the part before it runs once.
2. The rest runs for each set, in pieces of bounded size. A small batch is repeated, so that
   several sets share one pass.

Hooks and SAEs that are already on the model take effect in both parts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, Generic

import torch
from torch import Tensor

from maialens.hooks.edits import Edit, Edits, as_list
from maialens.hooks.model import HookedModel, HookFn, gradients_of
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.staged import BatchT, OutputT


class Runs(Generic[BatchT, OutputT]):
    """Valid for as long as the model's weights, hooks and SAEs stay as they are."""

    def __init__(
        self,
        model: HookedModel[BatchT, OutputT],
        inputs: Any,
        known: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`known` holds activations that arrive at cuts, if the caller has some already."""
        self.model = model
        self.batch = model.to_tokens(inputs)
        self._cuts = list(model.cuts(self.batch))
        self._given = dict(known or {})
        self._latest: dict[str, Tensor] = {}
        self._fingerprints: set[str | None] = set()

    @cached_property
    def clean(self) -> OutputT:
        return self.run([])

    def run(self, edits: Edits) -> OutputT:
        return next(self.run_each([edits]))

    def run_each(self, edit_sets: Iterable[Edits]) -> Iterator[OutputT]:
        """The output under each set of edits, in order."""
        n_together = (
            1 if self.model.is_observed else max(1, self.model.batch_size // len(self.batch))
        )
        for cut, sets in groupby(map(self._checked, edit_sets), self._cut_for):
            while group := list(islice(sets, n_together)):
                if len(group) > 1:
                    yield from self._run_together(cut, group)
                else:
                    parts = [self._run_rows(cut, group[0], rows) for rows in self._row_slices()]
                    yield parts[0] if len(parts) == 1 else type(parts[0]).concat(parts)

    def activations(
        self,
        hook_names: Sequence[HookName],
        edits: Edits = (),
        read: Callable[[Tensor, Point], Tensor] = lambda activation, _: activation,
    ) -> dict[str, Tensor]:
        """What `read` makes of the activations at some hook points, running no further."""
        edits, wanted = self._checked(edits), self.model.hook_names(list(hook_names))
        start, stop = self._cut_for(edits, *wanted), self._cut_after(wanted)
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
            field.name: value.detach().requires_grad_()
            for field in fields(output)
            if isinstance(value := getattr(output, field.name), Tensor)
            and value.is_floating_point()
        }
        with torch.enable_grad():
            if not (scores := score(replace(output, **leaves))).requires_grad:
                raise ValueError("This metric has no gradient. Use a smooth one, such as log_odds.")
            slopes = gradients_of(scores, leaves)

        def piece(rows: slice) -> dict[str, Tensor]:
            held: dict[str, Tensor] = {}
            hold = [
                (name, lambda x, hook: held.setdefault(hook.name, x.requires_grad_()))
                for name in wanted
            ]
            with torch.enable_grad():
                part = self._run_rows(self._cut_for(edits, *wanted), edits, rows, hold)
                weighted = [
                    (getattr(part, name) * slope[rows]).sum() for name, slope in slopes.items()
                ]
                return gradients_of(torch.stack(weighted), held)

        pieces = [piece(rows) for rows in self._row_slices()]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in wanted}

    def arriving_at(self, cut: str) -> Tensor:
        """The unedited activation that arrives at a cut. The latest is kept for the next call."""
        known = self._given | self._latest
        if cut not in known:
            earlier = [name for name in self._cuts[: self._cuts.index(cut)] if name in known]
            start = {"start_at": earlier[-1], "activation": known[earlier[-1]]} if earlier else {}
            known = self._latest = {cut: self.model(self.batch, stop_at=cut, **start).detach()}
        return known[cut]

    def _run_rows(
        self,
        cut: str,
        edits: list[Edit],
        rows: slice,
        extra: Sequence[tuple[str, HookFn]] = (),
        stop: str | None = None,
    ) -> Any:
        arriving = self.arriving_at(cut)[rows]
        with self.model.hooks([*(edit.for_rows(rows) for edit in edits), *extra]):
            return self.model(self.batch[rows], start_at=cut, activation=arriving, stop_at=stop)

    def _run_together(self, cut: str, group: list[list[Edit]]) -> Iterator[OutputT]:
        n_rows = len(self.batch)
        repeated = torch.arange(n_rows).repeat(len(group))
        slices = [slice(i * n_rows, (i + 1) * n_rows) for i in range(len(group))]

        def apply(activation: Tensor, hook: Point) -> None:
            for rows, edits in zip(slices, group, strict=True):
                for edit in edits:
                    if edit.hook_name == hook.name:
                        activation[rows] = edit(activation[rows], hook)

        arriving = self.arriving_at(cut)[repeated]
        with self.model.hooks(
            [(name, apply) for name in {e.hook_name for edits in group for e in edits}]
        ):
            output = self.model(self.batch[repeated], start_at=cut, activation=arriving)
        return (output[rows] for rows in slices)

    def _checked(self, edits: Edits) -> list[Edit]:
        checked = []
        for edit in as_list(edits):
            edit.check_rows(len(self.batch))
            if edit.fingerprint not in self._fingerprints:
                self.model.check_fingerprint(edit.fingerprint, "This edit")
                self._fingerprints.add(edit.fingerprint)
            checked.append(
                replace(edit, hook_name=self.model.point(edit.hook_name).name, fingerprint=None)
            )
        return checked

    def _cut_for(self, edits: list[Edit], *also: str) -> str:
        """The last cut that is not after any of these hook points."""
        touched = {str(edit.hook_name) for edit in edits} | set(also)
        if not touched:
            return next(iter(self._latest | self._given), self._cuts[0])
        order = list(self.model.hook_dict)
        first = min(map(order.index, touched))
        return [cut for cut in self._cuts if order.index(cut) <= first][-1]

    def _cut_after(self, hook_names: list[str]) -> str | None:
        order = list(self.model.hook_dict)
        last = max(map(order.index, hook_names))
        return next((cut for cut in self._cuts if order.index(cut) > last), None)

    def _row_slices(self) -> list[slice]:
        return self.model.row_slices(len(self.batch))
