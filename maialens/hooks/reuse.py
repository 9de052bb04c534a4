"""Within a sweep, a layer redoes only the part of its work that an edit changed.

Patching one head leaves the input of its layer's Q, K and V as it was, and all but 64 columns of
the input of its output layer. A layer that is told to remember keeps its first input and output,
and from then on multiplies only the columns that differ. It goes by the values that arrive, so it
is right whatever hooks have done.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks import kernels


class Memory:
    """For runs of the same rows, alone or repeated, while the weights stay as they are."""

    def __init__(self, layers: Iterable[nn.Module] = ()) -> None:
        self.firsts: dict[nn.Module, dict[range, tuple[Tensor, Tensor]]] = {m: {} for m in layers}

    def of(self, rows: range) -> AbstractContextManager[None]:
        return _using((*_in_use.get(), (self, rows)))


_in_use: ContextVar[tuple[tuple[Memory, range], ...]] = ContextVar("memories", default=())


def forgetting() -> AbstractContextManager[None]:
    """For hooks and edits, which may run the model on other inputs."""
    return _using(())


@contextmanager
def _using(memories: tuple[tuple[Memory, range], ...]) -> Iterator[None]:
    token = _in_use.set(memories)
    try:
        yield
    finally:
        _in_use.reset(token)


def reusing(
    layer: nn.Module, x: Tensor, compute: Callable[[Tensor], Tensor], weight: Tensor | None = None
) -> Tensor:
    """`compute(x)`. With the `weight` of a linear layer, a few columns of `x` may be new."""
    found = [(memory, rows) for memory, rows in _in_use.get() if layer in memory.firsts]
    if not found:
        return compute(x)
    memory, rows = found[0]
    copies = x.unflatten(0, (-1, len(rows)))
    if rows not in memory.firsts[layer]:
        memory.firsts[layer][rows] = copies[0].clone(), compute(copies[0])
    first_x, first_y = memory.firsts[layer][rows]
    changes = copies - first_x
    changed = changes.abs().flatten(1, -2).amax(1) != 0
    if changed.sum(1).max() > (0 if weight is None else x.shape[-1] // 4):
        del memory.firsts[layer]
        return compute(x)
    y = first_y.expand(len(copies), *first_y.shape).clone()
    for result, change, columns in zip(y, changes, changed, strict=True):
        if weight is not None and columns.any():
            result += change[..., columns] @ weight[:, columns].T
    return y.flatten(0, 1)


class Linear(nn.Linear):
    def forward(self, input: Float[Tensor, "*batch n_in"]) -> Float[Tensor, "*batch n_out"]:
        if torch.compiler.is_compiling() or not kernels.is_plain_inference(input, self):
            return super().forward(input)
        return reusing(self, input, lambda x: kernels.linear(x, self), self.weight)
