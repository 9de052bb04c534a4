"""SAE-Lens's matrix products, by the library that is fastest on this processor.

Five products are most of a dense training step. Rerouting them from outside serves every
architecture, and leaves the loss and the optimiser to SAE-Lens.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maialens.hooks import kernels

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class FastProducts(TorchFunctionMode):
    """A block in which `a @ b` goes through `kernels.linear`, if `b` is a matrix."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs and args[1].ndim == 2:
            return kernels.linear(args[0], args[1].T)
        return func(*args, **(kwargs or {}))
