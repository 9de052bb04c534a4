"""TransformerLens's cache, and a way to fill it that goes by each hook point's own axes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, SliceInput

from maialens.hooks.contract import Batch
from maialens.hooks.names import HookName, UnknownHookError, resolve
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.staged import Device


class Cache(ActivationCache):
    """The activations of one run. It also takes short names, such as `cache["q_skill", 0]`."""

    model: Any
    is_edited: bool = False
    """Whether hooks or SAEs acted in the run."""

    def __init__(
        self, cache_dict: dict[str, Tensor], model: Any, batch: Batch, has_batch_dim: bool = True
    ) -> None:
        super().__init__(cache_dict, model, has_batch_dim)
        self.batch = batch
        """The inputs of the run."""

    def __getitem__(self, key: HookName) -> Tensor:
        try:
            return self.cache_dict[resolve(key, self.cache_dict, self.model.cfg.n_layers)]
        except UnknownHookError as error:
            hint = "The cache holds only the hook points that its names_filter asked for."
            raise UnknownHookError(f"{error} {hint}") from None

    def remove_batch_dim(self) -> Self:  # type: ignore[override]
        """Returns this cache of a single position, with the batch's axis dropped in place."""
        if len(self.batch) != 1:
            raise ValueError(f"remove_batch_dim needs a batch of 1, not of {len(self.batch)}.")
        super().remove_batch_dim()
        return self

    def apply_slice_to_batch_dim(self, batch_slice: Slice | SliceInput) -> Self:
        """Take some of the positions.

        Args:
            batch_slice: Their rows, as TransformerLens's slices give them.

        Returns:
            A cache of those positions.
        """
        # TransformerLens would return its own class, whose attributions are wrong here.
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        rows = as_slice(batch_slice).apply(torch.arange(len(self.batch)))
        part = type(self)(sliced.cache_dict, self.model, self.batch[rows], sliced.has_batch_dim)
        part.is_edited = self.is_edited
        return part

    def logit_lens(self) -> dict[str, Any]:  # type: ignore[override]
        """Read each cached residual stream as if it were the last.

        Returns:
            The model's whole output for each of those streams, by hook name.
        """
        names = [name for name in self.model.residual_streams if name in self.cache_dict]
        if not names:
            raise KeyError(f"The cache has none of {', '.join(self.model.residual_streams)}.")
        return {name: self.model.read_out(self.batch, self._batched(name), name) for name in names}

    def checked(self, point: Point) -> Tensor:
        """The whole activation at a hook point, unless the model would no longer give it."""
        found = self._batched(point.name)
        if found.shape[1:] != point.shape(self.batch.n_tokens):
            raise ValueError(
                f"This cache holds only some tokens of {point.name}, and what is learned from them "
                "would later be applied to all. Make the cache without pos_slice=."
            )
        if not self.is_edited:
            call = self.model.new_call().with_splices([])
            again = Runs(replace(call, hooks=()), self.batch[:1]).activation(point)
            tolerance = 1e-3 if self.model.precision == "fp32" else 0.1
            if not torch.allclose(found[:1].to(again), again, tolerance, tolerance):
                raise ValueError(
                    f"The model no longer gives what this cache holds at {point.name}. Its weights "
                    "have changed since, or the cache was altered or made with pos_slice=."
                )
        return found

    @classmethod
    def needed_for_logits(cls, model: Any) -> list[str]:
        """The hook points that `logit_direction` and `final_stream` read."""
        raise ValueError(
            f"{model.name} has no additive stream to attribute. Use logit_lens or ablate."
        )

    def logit_direction(
        self,
        moves: Int[Tensor, " batch"],
        against: Tensor | None = None,
        at: HookName | None = None,
    ) -> tuple[Float[Tensor, "batch ..."], Float[Tensor, " batch"]]:
        """A move's logit as a linear function of the last stream, or of what writes to it."""
        raise NotImplementedError("Use cache.logit_attrs for this model.")

    @property
    def final_stream(self) -> Tensor:
        """The last residual stream as the head got it: after any hook or SAE."""
        raise NotImplementedError

    def _batched(self, name: str) -> Tensor:
        return self[name] if self.has_batch_dim else self[name][None]


def as_slice(given: Slice | SliceInput) -> Slice:
    return given if isinstance(given, Slice) else Slice(given)


@dataclass(frozen=True)
class CacheOptions:
    """What a cache keeps of each activation, and where."""

    device: Device
    pos_slice: Slice | SliceInput

    def copy(self, activation: Tensor, point: Point) -> Tensor:
        for name, axis in point.axes.items():
            if axis.takes_pos_slice:
                activation = Slice.unwrap(self.pos_slice).apply(activation, point.axis(name))
        return activation.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
