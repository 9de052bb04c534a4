"""Muon: momentum, with each matrix's update made orthogonal.

`torch.optim.Muon` takes no convolutions, and computes in bfloat16, which many CPUs emulate slowly.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor


def orthogonal(matrix: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """The matrix with its singular values brought near 1, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonal(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonal(update.flatten(1)).view(weight.shape), alpha=group["lr"])
