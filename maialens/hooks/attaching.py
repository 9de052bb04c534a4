"""What the user puts on a model: hooks and SAEs that act in every later call, in any thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Literal, Self, TypeAlias

from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from maialens.hooks.cache import CacheOptions
from maialens.hooks.call import Call, Hook
from maialens.hooks.names import HookName, NamesFilter
from maialens.hooks.point import HookFn, Point
from maialens.hooks.saes import SAE
from maialens.hooks.splice import Splice
from maialens.hooks.staged import BatchT, Device, OutputT, StagedModel

SAEs: TypeAlias = SAE | Sequence[SAE]
"""One SAE, or several for different hook points."""

_block_numbers = count(1)


def each_sae(saes: SAEs) -> list[SAE]:
    return list(saes) if isinstance(saes, list | tuple) else [saes]


class ModelWithAttachments(StagedModel[BatchT, OutputT]):
    _splices: tuple[Splice, ...] = ()

    def new_call(self) -> Call:
        """Returns a snapshot of what is on the model now, to which one call can add its own."""
        return Call.of(self, self._splices)

    def point(self, name: HookName) -> Point:
        """Look up a hook point.

        Args:
            name: Its full name, or a short one such as `("z", 0)`.

        Returns:
            The hook point, whose `axes` and `sizes` describe its activation.
        """
        return self.new_call().point(name)

    def hook_names(self, names_filter: NamesFilter = None) -> list[str]:
        """List the hook points that a filter picks, which must be at least one.

        Args:
            names_filter: As for `run_with_cache`.

        Returns:
            Their full names.
        """
        return [point.name for point in self.new_call().select(names_filter)]

    def add_hook(
        self,
        name: HookName | Callable[[str], bool],
        hook: HookFn,
        dir: Literal["fwd", "bwd"] = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Put a hook on the model, until `reset_hooks`.

        Args:
            name: A hook name, or a function that picks names.
            hook: A function `hook(activation, hook)` that returns a new activation, or `None`.
            dir: `"bwd"` hooks the gradient instead.
            is_permanent: Whether the hook survives a plain `reset_hooks()`.
            level: A number by which `reset_hooks(level=...)` can pick it.
            prepend: Whether it acts before the hooks that are there already.
        """
        before = self.new_call()
        self._attach(after := before.with_hooks([(name, hook)]))
        for point, fn in after.hooks_since(before):
            point.add_hook(fn, dir, is_permanent, level, prepend)

    @contextmanager
    def hooks(
        self,
        fwd_hooks: Sequence[Hook] = (),
        bwd_hooks: Sequence[Hook] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Put hooks on the model for a `with` block.

        Args:
            fwd_hooks: Edits, or pairs of a hook name and a function `fn(activation, hook)`.
            bwd_hooks: Such pairs for gradients.
            reset_hooks_end: Pass `False` to leave the hooks there if the block ends normally.
            clear_contexts: Whether to empty every hook point's `ctx` afterwards.

        Returns:
            A context manager, which gives the model.
        """
        # Negative, so that it is no level of the user's own.
        block, before, remove = -next(_block_numbers), self.new_call(), True
        forward = before.with_hooks(fwd_hooks)
        both = forward.with_hooks(bwd_hooks)
        try:
            self._attach(both)
            for point, fn in forward.hooks_since(before):
                point.add_hook(fn, "fwd", level=block)
            for point, fn in both.hooks_since(forward):
                point.add_hook(fn, "bwd", level=block)
            yield self
            remove = reset_hooks_end
        finally:
            if remove:
                self.remove_all_hook_fns(level=block)
                for_edits = set(both.splices) - set(before.splices)
                self._attach(both.with_splices([s for s in self._splices if s not in for_edits]))
            if clear_contexts:
                self.clear_contexts()

    def get_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: Device = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Slice | SliceInput = None,
    ) -> tuple[dict[str, Tensor], list[tuple[str, HookFn]], list[tuple[str, HookFn]]]:
        """Make hooks that fill a dict with activations, as TransformerLens does.

        Args:
            names_filter: As for `run_with_cache`.
            incl_bwd: Whether to make hooks for gradients too.
            device: Where to keep the activations.
            remove_batch_dim: For a single position, whether to drop the batch's axis.
            cache: The dict to fill. By default a new one.
            pos_slice: Which tokens to keep.

        Returns:
            The dict, the forward hooks and the backward hooks.
        """
        store, keeping = {} if cache is None else cache, CacheOptions(device, pos_slice)

        def savers(suffix: str) -> list[tuple[str, HookFn]]:
            def save(tensor: Tensor, hook: Point) -> None:
                if remove_batch_dim and len(tensor) != 1:
                    raise ValueError(f"remove_batch_dim needs a batch of 1, not of {len(tensor)}.")
                store[hook.name + suffix] = keeping.copy(tensor, hook)[
                    0 if remove_batch_dim else ...
                ]

            return [(name, save) for name in self.hook_names(names_filter)]

        return store, savers(""), savers("_grad") if incl_bwd else []

    def add_caching_hooks(self, *args: object, **options: object) -> dict[str, Tensor]:
        """Cache every later run, until `reset_hooks`.

        Args:
            *args: Those of `get_caching_hooks`.
            **options: Those of `get_caching_hooks`.

        Returns:
            A dict that always holds the latest run's activations.
        """
        cache, forward, backward = self.get_caching_hooks(*args, **options)  # type: ignore[arg-type]
        with self.hooks(forward, backward, reset_hooks_end=False):
            return cache

    @property
    def acts_to_saes(self) -> dict[str, SAE]:
        """The SAEs that are on the model, by the name of the hook point that each reads."""
        return {splice.reads.name: splice.sae for splice in self._splices}

    def add_sae(
        self, sae: SAE, use_error_term: bool | None = None, *, allow_other_model: bool = False
    ) -> None:
        """Put an SAE on the model until `reset_saes`, in place of any other at its hook point.

        Its features are at `<hook name>.hook_sae_acts_post`. A transcoder's are under the name
        of the hook point at which it writes.

        Args:
            sae: An SAE-Lens SAE or transcoder.
            use_error_term: With `True`, the model stays as it is until a feature is edited. With
                `False`, the reconstruction replaces the activation, or for a pooled SAE the
                tokens' mean. By default it is `sae.use_error_term`.
            allow_other_model: Whether to accept an SAE that was trained on other weights.
        """
        self._attach(self.new_call().with_sae(sae, use_error_term, allow_other_model))

    def reset_saes(self, act_names: str | Sequence[HookName] | None = None) -> None:
        """Take SAEs off the model, and the hooks at their own hook points with them.

        Args:
            act_names: The hook points at which they read or write. By default all go.
        """
        call = self.new_call()
        gone = [s.reads for s in self._splices] if act_names is None else call.select(act_names)
        kept = [s for s in self._splices if s.reads not in gone and s.writes not in gone]
        self._attach(call.with_splices(kept))

    @contextmanager
    def saes(
        self,
        saes: SAEs,
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        *,
        allow_other_model: bool = False,
    ) -> Iterator[Self]:
        """Put SAEs on the model for a `with` block. Those that were there before come back.

        Args:
            saes: An SAE or a transcoder, or several.
            reset_saes_end: Pass `False` to leave the SAEs there if the block ends normally.
            use_error_term: As for `add_sae`.
            allow_other_model: Whether to accept an SAE that was trained on other weights.

        Returns:
            A context manager, which gives the model.
        """
        before, restore = self.new_call(), True
        try:
            for sae in each_sae(saes):
                self.add_sae(sae, use_error_term, allow_other_model=allow_other_model)
            yield self
            restore = reset_saes_end
        finally:
            if restore:
                self._attach(before)

    def _attach(self, call: Call) -> None:
        """Make a call's SAEs the model's own."""
        # In one step, which no interrupt can split. Not as submodules: an SAE's weights are not
        # the model's to save, move or fingerprint.
        vars(self).update(_splices=call.splices, hook_dict=dict(call.points))
