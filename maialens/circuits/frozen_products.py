"""The fast products of `hooks/kernels.py`, for a backward pass that wants no weight's gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maialens.hooks import kernels


class FrozenProducts(TorchFunctionMode):
    """A block in which linear layers pass gradients on to their inputs alone, and only once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and args[0].requires_grad:
            x, *weights = (None if tensor is None else tensor.detach() for tensor in args)
            # Autograd cannot keep weights from inference mode, so those take the plain way.
            if x is not None and kernels.apply_to(x, *weights) and not args[1].is_inference():
                return _Product.apply(args[0], *weights)
        return func(*args, **kwargs or {})


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.weight = weight
        return kernels.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return kernels.linear(gradients[0], ctx.weight.T.contiguous()), None, None
