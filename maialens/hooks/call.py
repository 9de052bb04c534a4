"""A call owns its hooks.

A `Call` is a model together with the hooks and SAEs that act in one use of it. It starts as a
snapshot of what the user has put on the model. Adding to it gives a new `Call`, and never touches
the model.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, product
from typing import Any, Self

import torch
from torch import Tensor

from maialens.hooks import names
from maialens.hooks.contract import Batch, join
from maialens.hooks.edits import Edit
from maialens.hooks.forward_pass import Action, CleanProducts, ForwardPass, current_pass, within
from maialens.hooks.names import HookName, NamesFilter
from maialens.hooks.point import HookFn, Point, has_torch_hooks
from maialens.hooks.saes import FEATURES_AT_ONCE, SAE, check_supported, reads_at, writes_at
from maialens.hooks.splice import Splice, Step
from maialens.hooks.staged import StagedModel
from maialens.hooks.torch_settings import full_precision
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.memory import chunk_budget, require_memory

Hook = Edit | tuple[HookName | Callable[[str], bool], HookFn]
"""An edit, or a hook name (or a function that picks names) with a function to call there."""


@dataclass(frozen=True, eq=False)
class Call:
    model: StagedModel[Any, Any]
    points: Mapping[str, Point]
    """The model's hook points and those of the SAEs, in the order in which they fire."""
    splices: tuple[Splice, ...]
    hooks: tuple[tuple[Point, HookFn], ...]
    fingerprint: Callable[[], str] = field(repr=False)
    """The model's. Hashing the weights is slow, so it is done once, and only if need be."""
    watch: tuple[Point, Callable[[Tensor, Batch], Tensor]] | None = None
    """A hook point, and what to make of its activation for the output's `watched`."""
    policy_only: bool = False
    """Whether only the policy of its outputs will be read, so that other heads may be left out."""
    cluster: Cluster | None = None
    """Where an analysis runs its chunks of positions, if not in this process."""
    n_passes_held: float = 0
    """How many forward passes' worth of activations an analysis keeps for each position."""
    n_more_held: int = 0
    """How many further numbers it keeps for each position."""

    @classmethod
    def of(cls, model: StagedModel[Any, Any], splices: Sequence[Splice]) -> Self:
        points = _with_points_of(model, splices)
        hooks = tuple((point, fn) for point in points.values() for fn in point.own_hooks)
        return cls(model, points, tuple(splices), hooks, _Fingerprint(model))

    def on(self, cluster: Cluster | None) -> Self:
        return replace(self, cluster=cluster)

    def holding(self, n_passes: float, n_more: int = 0) -> Self:
        """With chunks so small that all activations of so many passes fit in memory, beside so many
        further numbers for each position."""
        return replace(self, n_passes_held=n_passes, n_more_held=n_more)

    def point(self, name: HookName) -> Point:
        if isinstance(name, str) and name in self.points:
            return self.points[name]
        return self.points[names.resolve(name, self.points, self.model.cfg.n_layers)]

    def select(self, names_filter: NamesFilter) -> list[Point]:
        if names_filter is None:
            return [point for point in self.points.values() if not point.on_request]
        chosen = names.select(names_filter, self.points, self.model.cfg.n_layers)
        return [self.points[name] for name in chosen]

    def order(self, point: Point) -> int:
        """Where a hook point comes in a forward pass."""
        return self._order[point.name]

    def with_hooks(self, hooks: Iterable[Hook]) -> Self:
        """With these hooks after the present ones, and with the SAEs that edits among them need."""
        call = self
        pairs = [(hook.hook_name, hook) if isinstance(hook, Edit) else hook for hook in hooks]
        for edit in (fn for _, fn in pairs if isinstance(fn, Edit)):
            self.check_fingerprint(
                edit.fingerprint,
                "This edit",
                edit.hook_name if edit.sae is None else writes_at(edit.sae),
            )
            if edit.sae is not None:
                call, _ = call.with_features_of(edit.sae, allow_other_model=True)
        call._check_order([fn for _, fn in pairs if isinstance(fn, Edit)])
        added = [
            (point, fn)
            for where, fn in pairs
            for point in (call.select(where) if callable(where) else [call.point(where)])
        ]
        return replace(call, hooks=(*call.hooks, *added)) if added else call

    def _check_order(self, edits: Sequence[Edit]) -> None:
        """Refuse edits that would not act in the order in which they are listed."""
        of_features = {index: edit.sae for index, edit in enumerate(edits) if edit.sae is not None}
        for (index, sae), (other, edit) in product(of_features.items(), enumerate(edits)):
            if edit.sae is None and self.point(edit.hook_name).name == writes_at(sae):
                comes_first = reads_at(sae) == writes_at(sae)
                if comes_first != (other < index):
                    raise ValueError(
                        f"An edit of {writes_at(sae)} always acts "
                        f"{'before' if comes_first else 'after'} edits of the features that write "
                        "there, so list it in that order. To have it the other way round, move it "
                        "to a neighbouring hook point."
                    )

    def hooks_since(self, earlier: "Call") -> Sequence[tuple[Point, HookFn]]:
        return self.hooks[len(earlier.hooks) :]

    def without_anything_at(self, point: Point) -> Self:
        """Without the hooks at a point, and without an SAE that writes there."""
        call = self.with_splices([s for s in self.splices if s.writes is not point])
        return replace(call, hooks=tuple(hook for hook in call.hooks if hook[0] is not point))

    def splice_of(self, sae: SAE, use_error_term: bool | None, allow_other_model: bool) -> Splice:
        """An SAE's splice. One that is attached keeps its hook points, and so its hooks."""
        check_supported(sae)
        if not (allow_other_model or any(splice.sae is sae for splice in self.splices)):
            self.check_fingerprint(sae.cfg.metadata.model_fingerprint, "This SAE", writes_at(sae))
        use_error_term = sae.use_error_term if use_error_term is None else use_error_term
        for splice in (copy.copy(splice) for splice in self.splices if splice.sae is sae):
            splice.use_error_term = use_error_term
            return splice
        splice = Splice(sae, self.point(reads_at(sae)), self.point(writes_at(sae)), use_error_term)
        if self.order(splice.writes) < self.order(splice.reads):
            raise ValueError(
                f"The transcoder would write at {splice.writes.name}, which comes before it reads "
                f"{splice.reads.name}."
            )
        return splice

    def with_sae(self, sae: SAE, use_error_term: bool | None, allow_other_model: bool) -> Self:
        """With an SAE, in place of any other that writes at its hook point."""
        splice = self.splice_of(sae, use_error_term, allow_other_model)
        others = [other for other in self.splices if other.writes is not splice.writes]
        call = self.with_splices([*others, splice])
        if len(call.hooks) < len(self.hooks):
            raise ValueError(
                f"The SAE at {splice.writes.name} has hooks or edits, which would stop acting if "
                "another took its place. Remove them first, or call model.reset_saes()."
            )
        return call

    def with_features_of(self, sae: SAE, allow_other_model: bool = False) -> tuple[Self, Splice]:
        """With an SAE and its error term, unless it is there already, and its splice."""
        for splice in self.splices:
            if splice.sae is sae:
                return self, splice
        call = self.with_sae(sae, True, allow_other_model)
        if len(call.splices) == len(self.splices):
            raise ValueError(
                f"{writes_at(sae)} can hold one SAE at a time. See model.reset_saes()."
            )
        return call, call.splices[-1]

    def with_splices(self, splices: Sequence[Splice]) -> Self:
        points = _with_points_of(self.model, splices)
        hooks = tuple((point, fn) for point, fn in self.hooks if points.get(point.name) is point)
        return replace(self, points=points, splices=tuple(splices), hooks=hooks)

    def check_fingerprint(self, fingerprint: str | None, what: str, hook_name: HookName) -> None:
        """Refuse what was learned on other weights, unless all is the same up to its hook point."""
        if fingerprint is None or fingerprint == self.fingerprint():
            return
        last_same = self.model.same_up_to.get((self.fingerprint(), fingerprint))
        if last_same and self.order(self.point(hook_name)) <= self._order[last_same]:
            return
        raise ValueError(
            f"{what} was made on a model with other weights ({fingerprint}) than "
            f"{self.model.name} ({self.fingerprint()}), so its directions mean nothing here. If "
            "that is intended, pass allow_other_model=True where a call takes it. Or set an SAE's "
            "cfg.metadata.model_fingerprint to None, or take dataclasses.replace(it, "
            "fingerprint=None) of a probe or a direction."
        )

    @property
    def needs_whole_batch(self) -> bool:
        """Whether there is a hook other than an edit, which may hold a value for each position."""
        return any(not isinstance(fn, Edit) for _, fn in self.hooks) or any(
            map(has_torch_hooks, self.model.mod_dict.values())
        )

    def chunk_size(self, n_tokens: int) -> int:
        """How many positions may run at once. Gradients, a large network or a wide SAE on every
        square make it fewer."""
        widths = (splice.n_features(n_tokens) for splice in self.splices)
        fitting = chunk_budget(self.model.device) // self._bytes_per_position(n_tokens)
        limits = self.model.batch_size, fitting, *(FEATURES_AT_ONCE // n for n in widths)
        return max(1, min(limits))

    def chunks(self, batch: Batch, whole: bool = False) -> Iterator[tuple[Self, slice]]:
        """The batch's chunks, each with this call narrowed to it."""
        n_rows, size = len(batch), self.chunk_size(batch.n_tokens)
        if whole or (n_rows > size and self.needs_whole_batch):
            size = n_rows
        n_bytes = min(size, n_rows) * self._bytes_per_position(batch.n_tokens)
        if n_bytes > chunk_budget(self.model.device):
            require_memory(
                n_bytes,
                f"Running {min(size, n_rows):,} positions at once",
                "A plain function, as a metric or as a hook, is given all the positions at once. "
                "Use metrics.per_position and edits, which take a chunk at a time.",
                self.model.device,
            )
        for rows in (slice(start, start + size) for start in range(0, n_rows, size)):
            yield self.for_rows(rows, n_rows), rows

    def for_rows(self, rows: slice, n_rows: int) -> Self:
        """The call with its edits narrowed to one chunk of a batch."""
        hooks = tuple(
            (point, fn.for_rows(rows, n_rows) if isinstance(fn, Edit) else fn)
            for point, fn in self.hooks
        )
        return replace(self, hooks=hooks) if hooks else self

    def cuts(self, batch: Batch) -> dict[Point, int]:
        """The hook points at which a run can stop and resume, and their places among the stages."""
        bypassed = [range(self.order(s.reads) + 1, self.order(s.writes) + 1) for s in self.splices]
        return {
            stage: index
            for index, stage in enumerate(self.model.stages(batch))
            if isinstance(stage, Point) and not any(self.order(stage) in span for span in bypassed)
        }

    def stage_of(self, point: Point, batch: Batch) -> int:
        if point not in (cuts := self.cuts(batch)):
            raise ValueError(
                f"A run cannot be cut at {point.name}, since other paths go around it. "
                f"It can at: {', '.join(cut.name for cut in cuts)}."
            )
        return cuts[point]

    def run(
        self,
        batch: Batch,
        stages: slice = slice(None),
        activation: Tensor | None = None,
        readers: Mapping[Point, Action] | None = None,
        clean: CleanProducts | None = None,
        read_after: Collection[Splice] = (),
    ) -> Any:
        """Run some or all of the stages, a chunk at a time.

        Args:
            activation: What enters the first of the stages, unless that is the model's first.
            readers: Called for each chunk after the hooks at their points, with no private copy.
            clean: For runs of the same rows that share what comes before their edits.
            read_after: The SAEs whose output the readers get, rather than their input.
        """

        def run_chunk(call: Call, rows: slice) -> Any:
            is_whole = rows.stop >= len(batch) and not rows.start
            part = batch if is_whole else batch[rows]
            x = self.model.first_activation(part) if activation is None else activation[rows]
            actions = call._actions(part, readers or {}, read_after)
            seen: list[Tensor] = []
            if self.watch and stages.stop is None:
                actions.setdefault(self.watch[0].name, []).append(partial(_note, seen))
            shared = clean if is_whole else None
            forward_pass = ForwardPass(
                actions, len(part), self.model.fast_paths, shared, self.policy_only
            )
            out = within(forward_pass, lambda: self._through(self.model.stages(part)[stages], x))
            return (
                replace(out, watched=self.watch[1](seen[0], part)) if self.watch and seen else out
            )

        return join((run_chunk(call, rows) for call, rows in self.chunks(batch)), len(batch))

    def _bytes_per_position(self, n_tokens: int) -> int:
        in_passing, whole_pass = self.model.activation_sizes(n_tokens)
        held = self.n_passes_held * whole_pass + self.n_more_held
        return int(self.model.dtype.itemsize * (in_passing + held))

    def _through(self, stages: Sequence[Any], x: Any) -> Any:
        # The compiler cannot trace torch's switches, so a compiled model follows the user's.
        precision = nullcontext() if torch.compiler.is_compiling() else full_precision()
        with precision, self.model.arithmetic(self.model.precision):
            for stage in stages:
                x = stage(x)
        return x

    def _actions(
        self, batch: Batch, readers: Mapping[Point, Action], read_after: Collection[Splice]
    ) -> dict[str, list[Action]]:
        """What happens at each hook point. A transcoder stands in for the layers before its point,
        so it writes first. Then come the hooks, then an SAE, and last what a transcoder reads."""
        first, before_readers, after_readers, last = (list[Step]() for _ in range(4))
        for splice in self.splices:
            splice.reading.check(batch)
            reading, writing = splice.actions()
            if splice.reads is splice.writes:
                (before_readers if splice in read_after else after_readers).extend(
                    [reading, writing]
                )
            else:
                first.append(writing)
                last.append(reading)
        hooks: list[Step] = [
            (point, partial(_apply, partial(fn, batch=batch) if isinstance(fn, Edit) else fn))
            for point, fn in self.hooks
        ]
        actions: dict[str, list[Action]] = defaultdict(list)
        for point, action in chain(
            first, hooks, before_readers, readers.items(), after_readers, last
        ):
            actions[point.name].append(action)
        return dict(actions)

    @cached_property
    def _order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.points)}


@dataclass
class _Fingerprint:
    """Hashes at most once. Unlike a `functools.cache`, it can be sent to a cluster."""

    model: StagedModel[Any, Any]
    known: str = ""

    def __call__(self) -> str:
        self.known = self.known or self.model.fingerprint
        return self.known


def _note(seen: list[Tensor], activation: Tensor, _: Point) -> Tensor:
    seen.append(activation)
    return activation


def _apply(fn: HookFn, activation: Tensor, point: Point) -> Tensor:
    if forward_pass := current_pass():
        forward_pass.clean = None
    return point.apply_hook(fn, activation)


def _with_points_of(model: StagedModel[Any, Any], splices: Sequence[Splice]) -> dict[str, Point]:
    following = {splice.writes: splice.points for splice in splices}
    own = (module for module in model.mod_dict.values() if isinstance(module, Point))
    return {p.name: p for point in own for p in (point, *following.get(point, ()))}
