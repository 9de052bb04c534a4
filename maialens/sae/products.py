"""SAE-Lens's matrix products, by the library that is fastest on this processor.

Five products are three quarters of a dense training step. Rerouting them from outside serves every
architecture, and leaves the loss and the optimiser to SAE-Lens.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maialens.hooks import kernels

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class FastProducts(TorchFunctionMode):
    """A block in which `a @ b` and its gradients go through `kernels.linear`, for matrices in fp32
    on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs and all(map(_is_plain_matrix, args)):
            return _Product.apply(*args)
        return func(*args, **(kwargs or {}))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Float[Tensor, "row inner"], b: Float[Tensor, "inner column"]
    ) -> Float[Tensor, "row column"]:
        ctx.save_for_backward(a, b)
        return kernels.linear(a, b.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), gradient = ctx.saved_tensors, gradient.contiguous()
        return (
            kernels.linear(gradient, b) if ctx.needs_input_grad[0] else None,
            kernels.linear(a.T, gradient.T) if ctx.needs_input_grad[1] else None,
        )


def _is_plain_matrix(x: Tensor) -> bool:
    if not (x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided and x.ndim == 2):
        return False
    # oneDNN has no fast kernel for a slice of columns.
    return x.numel() > 0 and (x.is_contiguous() or x.T.is_contiguous())
