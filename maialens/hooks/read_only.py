"""Tensors that refuse to be written to, for copies that a user could take for the real weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def read_only(tensor: Tensor, cure: str) -> Tensor:
    """The tensor, such that a write to it or to a view of it is an error that gives `cure`."""
    if type(tensor) is not Tensor:  # It cannot be of two subclasses.
        return tensor
    guarded = tensor.as_subclass(_ReadOnly)
    guarded.cure = cure
    return guarded


class _ReadOnly(Tensor):
    cure: str

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        first: Any = args[0] if args else None
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        is_guarded = isinstance(first, cls)
        if is_guarded and (in_place or name in ("__setitem__", "__set__")):
            raise ValueError(f"Writing to this tensor would not change the model. {first.cure}")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if is_guarded and isinstance(result, Tensor) and _share_memory(result, first):
                return read_only(result, first.cure)
        return result


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
