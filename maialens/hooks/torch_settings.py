"""Our calls give the same numbers however the user has set up torch, and leave it as it was.

TF32 products and `torch.autocast` round to 10 bits or fewer, and so drown small effects. Another
default dtype would mix types. And `torch.inference_mode()` forbids the gradients that several
analyses need.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _OlderSwitches:
    """The two switches of torch 2.8, which the official maia2 package requires, as one newer."""

    @property
    def fp32_precision(self) -> Any:
        both = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return "ieee" if both == ("highest", False) else both

    @fp32_precision.setter
    def fp32_precision(self, value: Any) -> None:
        matmul, torch.backends.cudnn.allow_tf32 = ("highest", False) if value == "ieee" else value
        torch.set_float32_matmul_precision(matmul)


class _DefaultDtype:
    """The type of new tensors, as one more switch."""

    @property
    def fp32_precision(self) -> Any:
        return "ieee" if (dtype := torch.get_default_dtype()) == torch.float32 else dtype

    @fp32_precision.setter
    def fp32_precision(self, value: Any) -> None:
        torch.set_default_dtype(torch.float32 if value == "ieee" else value)


def _switches() -> list[Any]:
    """Everything with an `fp32_precision` that affects our products, the most general first."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return [_OlderSwitches()]
    on_gpu = (backends.cuda.matmul, backends.cudnn.conv)
    return [backends, backends.cudnn, *on_gpu, backends.mkldnn.matmul, backends.mkldnn.conv]


class _FullPrecision:
    """The switches belong to the process, so the first block to begin in any thread sets them, and
    the last to end puts them back."""

    def __init__(self) -> None:
        # The garbage collector may end a block that an interrupt left, while this lock is held.
        self._lock = threading.RLock()
        self._blocks: set[object] = set()
        self._changed: list[tuple[Any, str]] = []

    def begin(self, block: object) -> None:
        with self._lock:
            self._blocks.add(block)
            # A switch that was never set follows the one above it, and reads as that one does.
            # Going from the top down, we touch only those that have a value of their own.
            for switch in (*_switches(), _DefaultDtype()):
                if switch.fp32_precision != "ieee":
                    self._changed.append((switch, switch.fp32_precision))
                    switch.fp32_precision = "ieee"

    def end(self, block: object) -> None:
        with self._lock:
            self._blocks.discard(block)
            while self._changed and not self._blocks:
                switch, before = self._changed[-1]
                switch.fp32_precision = before
                del self._changed[-1:]


_FULL_PRECISION = _FullPrecision()


@contextmanager
def full_precision() -> Iterator[None]:
    """A block in which products and convolutions of fp32 tensors are computed in fp32."""
    block = object()
    try:
        _FULL_PRECISION.begin(block)
        with ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        _FULL_PRECISION.end(block)


@contextmanager
def own_settings() -> Iterator[None]:
    """A block, or a decorated function, at full precision and outside of inference mode."""
    # Leaving inference mode would also switch gradients on.
    had_gradients = torch.is_grad_enabled()
    with full_precision(), torch.inference_mode(False), torch.set_grad_enabled(had_gradients):
        yield


@contextmanager
def with_gradients() -> Iterator[None]:
    """As `own_settings`, with gradients on. Weights and inputs may be from inference mode."""
    with own_settings(), torch.enable_grad(), _CopyingInferenceTensors():
        yield


class _CopyingInferenceTensors(TorchFunctionMode):
    """Autograd cannot keep a tensor that was made in inference mode, but it can keep a copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, Tensor) and x.requires_grad for x in (*args, *kwargs.values())):
            # A write to a copy would be lost, so what is written to stays as it is.
            n_written = int(_is_in_place(func.__name__))
            args = (*args[:n_written], *map(_normal, args[n_written:]))
            kwargs = {name: _normal(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _is_in_place(name: str) -> bool:
    return name.startswith("__set") or (name.endswith("_") and not name.endswith("__"))


def _normal(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_normal, value))
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value
