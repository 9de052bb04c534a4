"""The base of every hooked model: TransformerLens's entry points, made unable to mislead.

A name that is misspelt, a filter that matches nothing and a hook that never fires are errors.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from maialens.hooks import names
from maialens.hooks.attaching import ModelWithSAEs, SAEs
from maialens.hooks.cache import Cache, keeper
from maialens.hooks.edits import Edit
from maialens.hooks.names import HookName, NamesFilter
from maialens.hooks.point import Point
from maialens.hooks.staged import BatchT, OutputT
from maialens.memory import require_memory

HookFn = Callable[..., Any]
Hook = Edit | tuple[HookName | Callable[[str], bool], HookFn]
Device = str | torch.device | None

_RUN_OPTIONS = ("start_at", "activation", "stop_at")


class HookedModel(ModelWithSAEs[BatchT, OutputT]):
    cache_type: ClassVar[type[Cache]] = Cache

    def hook_names(self, names_filter: NamesFilter = None) -> list[str]:
        """The full names that a name, a list of names or a predicate picks: at least one."""
        return names.select(names_filter, self.hook_dict, self.cfg.n_layers)

    def add_hook(
        self, name: Any, hook: HookFn, dir: Literal["fwd", "bwd"] = "fwd", *args: Any, **kwargs: Any
    ) -> None:
        for full_name, fn in self._resolved([(name, hook)]):
            super().add_hook(full_name, fn, dir, *args, **kwargs)

    @contextmanager
    def hooks(
        self,
        fwd_hooks: Sequence[Hook] = (),
        bwd_hooks: Sequence[Hook] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Add hooks for a `with` block: edits, or pairs of a name (or predicate) and a function."""
        with self.saes_of(_edits_among(fwd_hooks), reset_hooks_end):
            forward, backward = (
                [(self.hook_dict[name], fn) for name, fn in self._resolved(hooks)]
                for hooks in (fwd_hooks, bwd_hooks)
            )
            handles = [(point, point.add_hook(fn, "fwd")) for point, fn in forward]
            handles += [(point, point.add_hook(fn, "bwd")) for point, fn in backward]
            try:
                yield self
                handles = handles if reset_hooks_end else []
            finally:
                # By handle: TransformerLens goes by depth, and takes hooks left on purpose.
                for point, handle in handles:
                    point.remove(handle)
                if clear_contexts:
                    self.clear_contexts()

    def run_with_hooks(  # type: ignore[override]
        self,
        inputs: Any,
        fwd_hooks: Sequence[Hook] = (),
        bwd_hooks: Sequence[Hook] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **kwargs: Any,
    ) -> OutputT:
        """One run with these hooks. `kwargs` go to `forward`."""
        if bwd_hooks and reset_hooks_end:
            raise ValueError(
                "Backward hooks would be gone before any backward pass. Use "
                "`with model.hooks(bwd_hooks=...)`, or run_with_cache(incl_bwd=True, metric=...)."
            )
        with (
            self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts),
            self._all_firing(fwd_hooks),
        ):
            return self(inputs, **kwargs)

    def run_with_cache(  # type: ignore[override]
        self,
        inputs: Any,
        names_filter: NamesFilter = None,
        *,
        fwd_hooks: Sequence[Hook] = (),
        device: Device = None,
        remove_batch_dim: bool = False,
        pos_slice: Slice | SliceInput = None,
        incl_bwd: bool = False,
        metric: Callable[[OutputT], Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[OutputT, Cache]:
        """One run, and its activations as they are after any hooks.

        Args:
            names_filter: A name, a list of names or a predicate; everything by default.
            pos_slice: Which tokens to keep, at the hook points that have tokens.
            incl_bwd: Also keep the gradients of the sum of `metric(output)`, as `<name>_grad`.
            kwargs: Go to `forward`.
        """
        if incl_bwd != (metric is not None):
            raise ValueError("incl_bwd=True and metric= go together: a gradient is of a number.")
        wanted = self.hook_names(names_filter)
        run_options = {key: kwargs.pop(key) for key in _RUN_OPTIONS if key in kwargs}
        batch = self.to_tokens(inputs, **kwargs)
        self._require_room(wanted, len(batch) * (1 + incl_bwd), batch.n_tokens, device)
        keep = keeper(device, remove_batch_dim, pos_slice)
        cache: dict[str, Tensor] = {}
        in_graph: dict[str, Tensor] = {}

        def save(activation: Tensor, hook: Point) -> None:
            cache[hook.name] = keep(activation, hook)
            if incl_bwd:
                in_graph[hook.name] = activation.requires_grad_()

        with (
            self.hooks([*fwd_hooks, *((name, save) for name in wanted)]),
            self._all_firing(fwd_hooks),
            torch.set_grad_enabled(incl_bwd or torch.is_grad_enabled()),
        ):
            output = self(batch, **run_options)
            # Only names that were spelt out must all be reached by a partial run.
            spelt_out = names_filter is not None and not callable(names_filter)
            _require_fired(wanted if spelt_out or not cache else [], cache)
            if metric is not None:
                gradients = gradients_of(metric(output), in_graph)
                cache |= {
                    f"{name}_grad": keep(g, self.hook_dict[name]) for name, g in gradients.items()
                }
                output = output.detach()
        return output, self.cache_type(cache, self, batch, not remove_batch_dim)

    def get_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: Device = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Slice | SliceInput = None,
    ) -> tuple[dict[str, Tensor], list[tuple[str, HookFn]], list[tuple[str, HookFn]]]:
        """A dict, and the forward and backward hooks that fill it."""
        store = {} if cache is None else cache
        keep = keeper(device, remove_batch_dim, pos_slice)

        def savers(suffix: str) -> list[tuple[str, HookFn]]:
            def save(tensor: Tensor, hook: Point) -> None:
                store[hook.name + suffix] = keep(tensor, hook)

            return [(name, save) for name in self.hook_names(names_filter)]

        return store, savers(""), savers("_grad") if incl_bwd else []

    def add_caching_hooks(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Cache every later run into the returned dict, until `reset_hooks`."""
        cache, forward, backward = self.get_caching_hooks(*args, **kwargs)
        with self.hooks(forward, backward, reset_hooks_end=False):
            return cache

    def run_with_saes(self, inputs: Any, saes: SAEs, **kwargs: Any) -> OutputT:
        """One run with SAEs attached. Takes the options of `saes` and of `forward`."""
        with self.saes(saes, **_sae_options(kwargs)):
            return self(inputs, **kwargs)

    def run_with_hooks_with_saes(self, inputs: Any, saes: SAEs, **kwargs: Any) -> OutputT:
        with self.saes(saes, **_sae_options(kwargs)):
            return self.run_with_hooks(inputs, **kwargs)

    def run_with_cache_with_saes(
        self, inputs: Any, saes: SAEs, **kwargs: Any
    ) -> tuple[OutputT, Cache]:
        with self.saes(saes, **_sae_options(kwargs)):
            return self.run_with_cache(inputs, **kwargs)

    @contextmanager
    def _all_firing(self, hooks: Sequence[Hook]) -> Iterator[None]:
        places = [hook.hook_name if isinstance(hook, Edit) else hook[0] for hook in hooks]
        fired: set[str] = set()
        witnesses = self._resolved([(at, lambda _, hook: fired.add(hook.name)) for at in places])
        with self.hooks(witnesses):
            yield
        _require_fired([name for name, _ in witnesses], fired)

    def _resolved(self, hooks: Sequence[Hook]) -> list[tuple[str, HookFn]]:
        pairs = [(hook.hook_name, hook) if isinstance(hook, Edit) else hook for hook in hooks]
        for fingerprint in {edit.fingerprint for edit in _edits_among(hooks)}:
            self.check_fingerprint(fingerprint, "This edit")
        return [
            (name, fn)
            for where, fn in pairs
            for name in self.hook_names(where if callable(where) else [where])
        ]

    def _require_room(
        self, hook_names: list[str], n_rows: int, n_tokens: int, device: Device
    ) -> None:
        per_row = sum(self.hook_dict[name].numel(n_tokens) for name in hook_names)
        require_memory(
            n_rows * per_row * self.dtype.itemsize,
            f"A cache of {len(hook_names)} hook points for {n_rows:,} rows",
            "Name fewer with names_filter=, or run the positions in batches.",
            torch.device(device or self.device),
        )


def gradients_of(scores: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gradients of the sum of some scores, which leave no `.grad` on anything."""
    if not scores.requires_grad:
        raise ValueError("This metric has no gradient. Use a smooth one, such as log_odds.")
    gradients = torch.autograd.grad(scores.sum(), list(tensors.values()), materialize_grads=True)
    return dict(zip(tensors, gradients, strict=True))


def _edits_among(hooks: Sequence[Hook]) -> list[Edit]:
    functions = (hook if isinstance(hook, Edit) else hook[1] for hook in hooks)
    return [fn for fn in functions if isinstance(fn, Edit)]


def _sae_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = ("reset_saes_end", "use_error_term", "allow_other_model")
    return {key: kwargs.pop(key) for key in options if key in kwargs}


def _require_fired(hook_names: list[str], fired: set[str] | dict[str, Tensor]) -> None:
    if missed := [name for name in hook_names if name not in fired]:
        raise ValueError(
            f"The run never reached {', '.join(missed)}. start_at skips everything before its hook "
            "point, and stop_at ends the run just before its own."
        )
