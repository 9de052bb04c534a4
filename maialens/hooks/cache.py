"""TransformerLens's cache, and a way to fill it that goes by each hook point's own axes."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, SliceInput

from maialens.hooks.contract import Batch
from maialens.hooks.names import HookName, resolve
from maialens.hooks.point import Point


class Cache(ActivationCache):
    """Also takes short names such as `cache["q_skill", 0]`, and suggests a name for a wrong one."""

    model: Any

    def __init__(
        self, cache_dict: dict[str, Tensor], model: Any, batch: Batch, has_batch_dim: bool = True
    ) -> None:
        super().__init__(cache_dict, model, has_batch_dim)
        self.batch = batch
        """The inputs of the run."""

    def __getitem__(self, key: HookName) -> Tensor:
        return self.cache_dict[resolve(key, self.cache_dict, self.model.cfg.n_layers)]

    def apply_slice_to_batch_dim(self, batch_slice: Slice | SliceInput) -> Self:
        # TransformerLens would return its own class, whose attributions are wrong here.
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        rows = as_slice(batch_slice).apply(torch.arange(len(self.batch)))
        return type(self)(sliced.cache_dict, self.model, self.batch[rows], sliced.has_batch_dim)


def as_slice(given: Slice | SliceInput) -> Slice:
    return given if isinstance(given, Slice) else Slice(given)


def keeper(
    device: str | torch.device | None, remove_batch_dim: bool, pos_slice: Slice | SliceInput
) -> Callable[[Tensor, Point], Tensor]:
    """What goes into a cache of an activation, or of its gradient."""
    tokens = Slice.unwrap(pos_slice)

    def keep(activation: Tensor, point: Point) -> Tensor:
        kept = activation.detach()
        for axis in point.sizes.keys() & {"token", "query"}:
            kept = tokens.apply(kept, dim=point.axis(axis))
        if remove_batch_dim:
            if len(kept) != 1:
                raise ValueError(f"remove_batch_dim needs a batch of 1, not of {len(kept)}.")
            kept = kept[0]
        # A hook's copy is its own, unless other hooks share it or it is a gradient.
        shared = len(point._forward_hooks) != 1 or bool(point._backward_hooks)
        return kept.to(device, copy=shared or tokens.mode != "identity")

    return keep
