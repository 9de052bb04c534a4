"""The forward pass that is under way, which is how a layer learns what its caller wants.

It is held in a context variable, in a context that is made for the pass and dropped with it. So
there is nothing to undo afterwards: no interrupt can leave a hook behind, and no other thread or
nested call can see one.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Action = Callable[[Tensor, Any], Tensor]
"""From an activation and its hook point to the activation that goes on. It does not write to it."""


@dataclass(frozen=True)
class CleanProducts:
    """What layers computed before any edit, for other runs of the same rows to share."""

    n_rows: int
    layers: Collection[Hashable] | None = None
    """The layers that share, if not all."""
    by_use: dict[tuple[Hashable, int], Tensor] = field(default_factory=dict)
    """By the layer, and by how often the pass had used it before."""


@dataclass
class ForwardPass:
    actions: Mapping[str, Sequence[Action]]
    """What happens at each hook point, in order."""
    n_rows: int
    fast_paths: bool
    clean: CleanProducts | None = None
    """Set to `None` as soon as a hook has had the chance to change anything."""
    policy_only: bool = False
    """Whether nothing of the output will be read but its policy."""
    n_uses: Counter[Hashable] = field(default_factory=Counter)


_current: ContextVar[ForwardPass | None] = ContextVar("maialens_forward_pass", default=None)


def current_pass() -> ForwardPass | None:
    # The compiler cannot trace a context variable.
    return None if torch.compiler.is_compiling() else _current.get()


def within(forward_pass: ForwardPass | None, work: Callable[[], T]) -> T:
    """Do some work as part of a pass or, with `None`, outside of any."""
    if torch.compiler.is_compiling() and not (forward_pass and forward_pass.actions):
        return work()
    context = copy_context()
    context.run(_current.set, forward_pass)
    return context.run(work)


def fast_paths_are_on() -> bool:
    forward_pass = current_pass()
    return forward_pass is not None and forward_pass.fast_paths


def wants_only_the_policy() -> bool:
    forward_pass = current_pass()
    return forward_pass is not None and forward_pass.fast_paths and forward_pass.policy_only


def shared_while_clean(layer: Hashable, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`compute(x)`, where `x` may hold the same rows several times over.

    Until the first hook of a pass has acted, `x` is what the unedited run has there. The product is
    then computed only once for all the runs that share their `CleanProducts`.
    """
    forward_pass = current_pass()
    if (
        forward_pass is None
        or (clean := forward_pass.clean) is None
        or len(x) != forward_pass.n_rows
        or (clean.layers is not None and layer not in clean.layers)
    ):
        return compute(x)
    use = layer, forward_pass.n_uses[layer]
    forward_pass.n_uses[layer] += 1
    if use not in clean.by_use:
        clean.by_use[use] = compute(x[: clean.n_rows])
    return torch.cat([clean.by_use[use]] * (len(x) // clean.n_rows))
