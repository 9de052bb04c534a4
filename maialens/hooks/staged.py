"""What a network must give to be a hooked model: a forward pass that is a chain of stages."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformer_lens import HookedRootModule

from maialens.hooks.contract import Batch, Inputs, Output
from maialens.hooks.point import Point
from maialens.plumbing.memory import reuse_freed_memory

BatchT = TypeVar("BatchT", bound=Batch)
OutputT = TypeVar("OutputT", bound=Output)

Stage = Callable[[Tensor], Any]
"""A `Point`, or the work between two of them. The last stage gives the model's output.

A point that is a stage of its own is a *cut*: everything flows through it, so a run can stop there
and resume from there.
"""

Precision = Literal["fp32", "bf16"]
Device = str | torch.device | None
_FINGERPRINTS: dict[str, str] = {}


def fingerprint_of(module: torch.nn.Module) -> str:
    """The start of the weights' SHA-256. They are read in every call, so an edit is never missed,
    but by a hash that is ten times as fast, under which the SHA-256 is remembered."""
    weights = [x for _, x in sorted(module.state_dict().items()) if x.is_floating_point()]

    def bytes_of(tensor: Tensor) -> memoryview:
        # Inside a `torch.func` transform, even a constant comes back wrapped, and on torch 2.8 so
        # does the view that `from_dlpack` takes.
        with torch._C._DisableFuncTorch():
            values = torch.func.debug_unwrap(tensor).to("cpu", torch.float32).contiguous()
            return np.from_dlpack(values).data

    quick = xxhash.xxh3_128()
    for tensor in weights:
        # In the order of their memory, since convolutions' weights would otherwise be copied.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        quick.update(f"{tensor.shape}{order}".encode())
        quick.update(bytes_of(tensor.permute(order)))
    if (key := quick.hexdigest()) not in _FINGERPRINTS:
        slow = hashlib.sha256()
        for tensor in weights:
            slow.update(bytes_of(tensor))
        _FINGERPRINTS[key] = slow.hexdigest()[:16]
    return _FINGERPRINTS[key]


class StagedModel(HookedRootModule, Generic[BatchT, OutputT]):
    """A subclass defines its hook points in the order in which they fire, has a `cfg` with
    `n_layers`, and gives `to_tokens`, `first_activation`, `stages` and `residual_streams`."""

    cfg: Any
    hook_dict: dict[str, Point]  # type: ignore[assignment]
    name: str = "unnamed"
    """What messages and reports call the model."""
    batch_size: int = 256
    """The most positions that run at once, wherever the library is free to split a batch."""
    precision: Precision = "fp32"
    """The precision of matrix products and convolutions. The weights stay in fp32."""
    fast_paths: bool = True
    """Set this to `False` to run only plain torch operations, and each edit in a whole forward
    pass of its own. The results are the same up to rounding."""
    same_up_to: Mapping[tuple[str, str], str] = {}
    """For a tuned copy, by its fingerprint and its original's: the last hook point that they
    share."""
    rating_carriers: ClassVar[str] = "z"
    """The kind of hook point that `patch_ratings` goes over by default."""
    policy_layers: ClassVar[tuple[str, ...]] = ("policy_head",)
    """The layers that `fine_tune` trains as the policy head."""

    def to_tokens(self, inputs: Inputs, *args: Any, **options: Any) -> BatchT:
        """The inputs, encoded and on the model's device. A batch passes through."""
        raise NotImplementedError

    def first_activation(self, batch: BatchT) -> Tensor:
        """What enters the first stage."""
        raise NotImplementedError

    def stages(self, batch: BatchT) -> Sequence[Stage]:
        """The forward pass for this batch."""
        raise NotImplementedError

    @property
    def residual_streams(self) -> list[str]:
        """The names of the hook points that could stand in for the last of them, in order."""
        raise NotImplementedError

    @property
    def input_point(self) -> Point:
        """The hook point that holds the network's input. By default it is the first."""
        return next(iter(self.hook_dict.values()))

    @property
    def usual_hook(self) -> str:
        """What `patch` and `ablate` go over by default: the heads, or else the last stream."""
        return "z" if self.cfg.n_layers else self.residual_streams[-1]

    @property
    def unrated_layers(self) -> list[torch.nn.Module]:
        """Any layers that come after the ratings enter the network, but whose input does not depend
        on them. A sweep over ratings runs each of those once."""
        return []

    def example_inputs(self, n_positions: int) -> Inputs:
        """Some ordinary positions, always the same, on which `maialens.verify` tries the model."""
        raise NotImplementedError

    def setup(self) -> None:
        super().setup()
        reuse_freed_memory()
        self.float()  # Whatever torch's default dtype is.
        has_entered = False
        for point in self.hook_dict.values():
            point.may_see_ratings = has_entered = has_entered or point.ratings_only
        self._activation_sizes: dict[int, tuple[int, int]] = {}

    def activation_sizes(self, n_tokens: int) -> tuple[int, int]:
        """How many numbers one position takes: in a run without gradients, which keeps the residual
        streams and a few copies of the largest activation; and in all of a pass's activations."""
        if n_tokens not in self._activation_sizes:
            sizes = {
                point.name: math.prod(point.shape(n_tokens))
                for point in self.mod_dict.values()
                if isinstance(point, Point) and not point.only_if_hooked
            }
            streams = sum(sizes[name] for name in self.residual_streams)
            self._activation_sizes[n_tokens] = (
                2 * streams + 6 * max(sizes.values()),
                sum(sizes.values()),
            )
        return self._activation_sizes[n_tokens]

    def train(self, mode: bool = True) -> Self:
        """BatchNorm stays frozen, so that no answer depends on the rest of its batch."""
        super().train(False)
        self.training = mode
        return self

    @property
    def takes_ratings(self) -> bool:
        """Whether the players' ratings are among the model's inputs."""
        return any(point.ratings_only for point in self.hook_dict.values())

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the weights."""
        return next(self.parameters()).dtype

    @property
    def fingerprint(self) -> str:
        """A hash of the weights as they are now, by which SAEs and directions know their model."""
        return fingerprint_of(self)

    def arithmetic(self, precision: Precision) -> AbstractContextManager[Any]:
        """A block that runs at this precision, if the model's own is not fp32."""
        if self.precision == "fp32":
            return nullcontext()
        if self.precision != "bf16":
            raise ValueError(f"precision={self.precision!r} is neither 'fp32' nor 'bf16'.")
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bf16")
