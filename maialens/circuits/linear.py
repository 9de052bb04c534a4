"""A network made linear, by putting a linear map in the place of each operation that is not.

1. A real forward pass runs under a `Recording`, which notes the input `x0` and the output `y0` of
   every nonlinear operation.
2. The same pass, hooks and all, runs again under `Linear`, which answers each of those operations
   with `y0 + J (x - x0)`.

The slope J depends on how many runs were recorded.

- **Between two runs,** J is an exact finite difference, so the first run's input gives the first
  run's activations and the second's the second's. An activation's change times the gradient there
  is then its share of the change in the output, and those of any activations that every path
  crosses exactly once sum to the whole. For an activation function J is the secant; a product has
  `d(ab) = mean(a) db + mean(b) da`; and a softmax has `dp = L (ds - sum(L ds) / sum(L))`, where L
  is the logarithmic mean of the two patterns. A log-sum-exp changes by `sum(L ds) / sum(L)`.
- **Frozen at one run,** attention patterns and the norms' scales keep their values, each neuron
  keeps its ratio of output to input, and a product of two activations gives half to each.

Both classes intercept torch's own functions, so no model needs code of its own. A model might use
a nonlinear function that is not listed below. So the callers check that their shares reach the real
change, or that the frozen pass is affine.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maialens.hooks.torch_settings import with_gradients

_TINY = 1e-4
_ELEMENTWISE = {
    *(F.relu, F.gelu, F.silu, F.mish, F.selu, torch.relu, torch.sigmoid, torch.tanh, torch.square),
    *(F.leaky_relu, F.elu, Tensor.relu, Tensor.sigmoid, Tensor.tanh, Tensor.square),
}
_PRODUCTS = {Tensor.matmul, Tensor.__matmul__, Tensor.mul, Tensor.__mul__}
_NOT_LINEAR = {*_ELEMENTWISE, *_PRODUCTS, torch.addcmul, Tensor.softmax, Tensor.sqrt}
_NOT_LINEAR |= {F.layer_norm, F.rms_norm, Tensor.logsumexp}


class Operation(NamedTuple):
    """One operation of a real run."""

    function: Callable[..., Tensor]
    args: Sequence[Any]
    result: Tensor


class Recording(TorchFunctionMode):
    """Within `with`, notes each operation that may not be linear."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _NOT_LINEAR:
            given = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
            self.operations.append(Operation(func, given, result.detach()))
        return result

    def repeated(self, n: int) -> "Recording":
        """The recording of a batch that holds n copies of this one's positions."""

        def copies(value: Any, operation: Operation) -> Any:
            is_by_row = isinstance(value, Tensor) and value.ndim == operation.result.ndim
            # A single position broadcasts.
            return torch.cat([value] * n) if is_by_row and len(value) > 1 else value

        found = Recording()
        found.operations = [
            Operation(
                operation.function,
                [copies(arg, operation) for arg in operation.args],
                copies(operation.result, operation),
            )
            for operation in self.operations
        ]
        return found


class Linear(TorchFunctionMode):
    """Within `with`, the recorded pass is linear in whatever requires a gradient. With one
    recording it is frozen at that run, and with two it leads from the first run to the second."""

    def __init__(self, first: Recording, second: Recording | None = None) -> None:
        super().__init__()
        others = second.operations if second else [None] * len(first.operations)
        self._operations = zip(first.operations, others, strict=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _NOT_LINEAR:
            return func(*args, **kwargs or {})
        first, second = next(self._operations)
        assert func is first.function, "The pass differs from the one that was recorded."
        varies = [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
        is_product = func in _PRODUCTS or func is torch.addcmul
        if not (all(varies[-2:]) if is_product else varies[0]):
            return func(*args, **kwargs or {})
        if is_product:
            return _product(first, second, args)
        if func is Tensor.softmax:
            return _softmax(first, second, args[0])
        if func is Tensor.logsumexp:
            return _log_sum_exp(first, second or first, args[0])
        if func in (F.layer_norm, F.rms_norm):
            return _norm(first, second, args[0], kwargs)
        if func is Tensor.sqrt and second is None:
            # A norm that has hooks computes its scale with sqrt, so this is what freezes it.
            return first.result
        slope = _slope(first, second, partial(func, **kwargs or {}))
        return first.result + slope * (args[0] - first.args[0])


def _slope(
    first: Operation, second: Operation | None, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """The secant from the first run to the second or, when frozen, to an input of zero. Where
    the two inputs are too close to divide by their distance, it is the derivative between them."""
    x = first.args[0]
    other = torch.zeros_like(x) if second is None else second.args[0]
    rise, run = (function(other) if second is None else second.result) - first.result, other - x
    if (close := run.abs() < _TINY).any():
        with with_gradients():
            middle = (x[close] + run[close] / 2).requires_grad_()
            (derivative,) = torch.autograd.grad(function(middle).sum(), middle)
        rise[close], run[close] = derivative, 1.0
    return rise / run


def _product(first: Operation, second: Operation | None, args: Sequence[Tensor]) -> Tensor:
    """`a * b`, `a @ b` or `c + a * b`: each factor's change times the other's midpoint."""
    times = Tensor.mul if first.function is torch.addcmul else first.function
    a, b = first.args[-2:]
    # Halfway to the other run or, when frozen, to zero.
    other_a, other_b = (0, 0) if second is None else second.args[-2:]
    change = times(args[-2] - a, (b + other_b) / 2) + times((a + other_a) / 2, args[-1] - b)
    return first.result + change + (args[0] - first.args[0] if len(args) == 3 else 0)


def _softmax(first: Operation, second: Operation | None, scores: Tensor) -> Tensor:
    if second is None:
        return first.result.expand_as(scores)
    dim, mean = first.args[1], _logarithmic_mean(first, second, first.result, second.result)
    weighted = mean * (scores - first.args[0]).nan_to_num()
    return first.result + weighted - mean * weighted.sum(dim, True) / mean.sum(dim, True)


def _log_sum_exp(first: Operation, second: Operation, scores: Tensor) -> Tensor:
    dim = first.args[1]
    mean = _logarithmic_mean(first, second, first.args[0].softmax(dim), second.args[0].softmax(dim))
    return first.result + (mean * (scores - first.args[0]).nan_to_num()).sum(dim) / mean.sum(dim)


def _logarithmic_mean(first: Operation, second: Operation, before: Tensor, after: Tensor) -> Tensor:
    """Of `before` and `after`, which are the softmax of each operation's scores."""
    dim = first.args[1]
    log_ratio = second.args[0].log_softmax(dim) - first.args[0].log_softmax(dim)
    # The logarithmic mean of two close numbers is their plain mean. That also serves for a score
    # that is masked in both runs, whose ratio is NaN.
    return ((after - before) / log_ratio).where(log_ratio.abs() > 100 * _TINY, (before + after) / 2)


def _norm(first: Operation, second: Operation | None, x: Tensor, options: dict[str, Any]) -> Tensor:
    """A LayerNorm or an RMSNorm: the product of the input and one over its scale."""

    def centred(x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if first.function is F.layer_norm else x

    def scale(x: Tensor) -> Tensor:
        return (x.square().mean(-1, keepdim=True) + options["eps"]).sqrt()

    a, change, gain = centred(first.args[0]), centred(x - first.args[0]), options["weight"]
    if second is None:
        return first.result + change / scale(a) * gain
    b = centred(second.args[0])
    scale_a, scale_b = scale(a), scale(b)
    # The product rule, for the input times one over its scale.
    scale_change = ((a + b) * change).mean(-1, keepdim=True) / (scale_a + scale_b)
    normalised = change * (scale_a + scale_b) - (a + b) * scale_change
    return first.result + normalised / (2 * scale_a * scale_b) * gain


def leaf(x: Tensor) -> Tensor:
    """The same values, as a tensor at which gradients can be read and beyond which none flow."""
    return x.detach().requires_grad_()


def held_at(value: Tensor, x: Tensor) -> Tensor:
    """A tensor that equals `value` in the forward pass, and passes its gradient on to `x`."""
    return x + (value - x).detach()
