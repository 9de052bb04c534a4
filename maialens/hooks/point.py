"""A hook point that knows its axes, and that a careless hook cannot use to corrupt a run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint, LensHandle

from maialens.hooks.reuse import forgetting

PLACE_AXES = ("token", "rank", "file")
"""Axes that say where an activation is. The others make up the vector at that place."""

SEQUENCE_AXES = ("token", "query", "key")
"""Axes that are as long as the input, in a model whose inputs differ in length."""


def has_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks, added through TransformerLens or through torch itself."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


class Point(HookPoint):
    """Hooks here get a private copy of the activation, and must give back the same shape.

    The copy is why an in-place hook cannot reach the inputs, the weights or a cache.
    """

    name: str

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.sizes = sizes
        """The length of each axis after the batch, by name; for tokens, the greatest."""
        self.splice: Callable[[Tensor], Tensor] | None = None
        """An attached SAE. It acts after the hooks, so that both take effect."""

    @property
    def hooked(self) -> bool:
        return self.splice is not None or has_hooks(self)

    def __call__(self, activation: Float[Tensor, "batch *axes"]) -> Float[Tensor, "batch *axes"]:
        if has_hooks(self):
            # Weights are frozen, so nothing upstream need have asked for a gradient.
            if self._backward_hooks and not activation.requires_grad:
                activation = activation.detach().requires_grad_()
            with forgetting():
                result = super().__call__(activation.clone(memory_format=torch.contiguous_format))
            activation = self._checked(result, activation).to(activation)
        return activation if self.splice is None else self.splice(activation)

    def remove(self, handle: LensHandle) -> None:
        """Remove one hook, and no other."""
        handle.hook.remove()
        self.fwd_hooks = [other for other in self.fwd_hooks if other is not handle]
        self.bwd_hooks = [other for other in self.bwd_hooks if other is not handle]

    def axis(self, name: str) -> int:
        if name not in self.sizes:
            raise ValueError(f"{self.name} has no axis {name!r}. It has: {', '.join(self.sizes)}.")
        return 1 + list(self.sizes).index(name)

    def sizes_for(self, n_tokens: int) -> dict[str, int]:
        """`sizes`, in a run on so many tokens."""
        return self.sizes | {axis: n_tokens for axis in SEQUENCE_AXES if axis in self.sizes}

    def numel(self, n_tokens: int) -> int:
        """How many numbers one row has here."""
        return math.prod(self.sizes_for(n_tokens).values())

    @property
    def places(self) -> dict[str, int]:
        return {axis: size for axis, size in self.sizes.items() if axis in PLACE_AXES}

    @property
    def _within_a_place(self) -> dict[str, int]:
        return {axis: size for axis, size in self.sizes.items() if axis not in PLACE_AXES}

    @property
    def width(self) -> int:
        """The length of the vector at one place."""
        return math.prod(self._within_a_place.values())

    def to_vectors(
        self, activation: Float[Tensor, "batch ..."], pooled: bool
    ) -> Float[Tensor, "batch *place width"]:
        """The vector at each token or square, or if `pooled` their mean."""
        vectors = rearrange(activation, " -> ".join(self._layouts))
        return vectors.flatten(1, -2).mean(1) if pooled and self.places else vectors

    def from_vectors(
        self, vectors: Float[Tensor, "batch *place width"]
    ) -> Float[Tensor, "batch ..."]:
        """Vectors in the activation's layout. One for each row broadcasts to all of its places."""
        if vectors.ndim == 2:
            vectors = vectors.reshape(len(vectors), *[1] * len(self.places), -1)
        return rearrange(vectors, " -> ".join(reversed(self._layouts)), **self._within_a_place)

    @property
    def _layouts(self) -> tuple[str, str]:
        inner = " ".join(self._within_a_place)
        return f"batch {' '.join(self.sizes)}", f"batch {' '.join(self.places)} ({inner})"

    def _checked(self, result: Any, activation: Tensor) -> Tensor:
        if isinstance(result, Tensor) and result.shape == activation.shape:
            return result
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
        axes = dict(zip(("batch", *self.sizes), activation.shape, strict=True))
        raise ValueError(f"A hook at {self.name} returned {got}. Return None, or a tensor {axes}.")
