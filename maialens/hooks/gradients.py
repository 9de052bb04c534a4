"""The gradient of a score with respect to the activations at hook points."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from maialens.hooks.contract import Output, join
from maialens.hooks.point import Point

_NOT_SMOOTH = "This metric has no gradient. Use a smooth one, such as log_odds."


class Watcher:
    """A reader that keeps hook points in the graph, to take gradients with respect to them."""

    def __init__(self) -> None:
        self._watched: dict[Point, list[Tensor]] = defaultdict(list)

    def __call__(self, activation: Tensor, point: Point) -> Tensor:
        # A copy, so that paths which go around this point are not counted.
        self._watched[point].append(activation.clone().requires_grad_())
        return self._watched[point][-1]

    def gradients(self, score: Callable[[Any], Tensor], output: Any) -> dict[Point, Tensor]:
        """The gradients of the scores' sum, which leave no `.grad` on anything. They are 0 at hook
        points that come after what is scored, or that lead to another head."""
        tensors = [tensor for chunks in self._watched.values() for tensor in chunks]
        if (scores := score(output)).requires_grad:
            found = iter(torch.autograd.grad(scores.sum(), tensors, materialize_grads=True))
        elif not isinstance(output, Output):
            raise ValueError(_NOT_SMOOTH)
        else:
            slopes_at_output(score, output)
            if not any(x.requires_grad for x in _numbers_of(output).values()):
                raise ValueError(
                    "This call needs gradients, and none passes through the network. A hook has "
                    "probably returned a detached tensor, or one that it made from an array."
                )
            found = map(torch.zeros_like, tensors)
        return {
            point: join(islice(found, len(chunks)), sum(map(len, chunks)))
            for point, chunks in self._watched.items()
        }


def slopes_at_output(
    score: Callable[[Any], Tensor], output: Output
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The scores, and their gradients by the output's own tensors. Refuses a score without any."""
    leaves = {name: x.detach().requires_grad_() for name, x in _numbers_of(output).items()}
    if not (scores := score(replace(output, **leaves))).requires_grad:
        raise ValueError(_NOT_SMOOTH)
    return scores, torch.autograd.grad(scores.sum(), [*leaves.values()], materialize_grads=True)


def _numbers_of(output: Output) -> dict[str, Tensor]:
    fields = vars(output).items()
    return {name: x for name, x in fields if isinstance(x, Tensor) and x.is_floating_point()}
