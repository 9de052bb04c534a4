"""Fitting a probe to activations that are at hand."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor, nn


@dataclass(frozen=True)
class ProbeTraining:
    hidden: int | None = None
    """The width of an MLP probe's hidden layer. By default the probe is linear."""
    C: float = 0.1
    """The inverse of the L2 penalty, as in scikit-learn, on activations scaled to unit spread."""
    pooled: bool | None = None
    """Average over tokens or squares. By default tokens are, and squares are not."""
    test_share: float = 0.25
    """Of the games."""
    max_iterations: int = 200
    seed: int = 0
    batch_size: int | None = None
    """Take `max_iterations` steps of Adam on such batches, instead of L-BFGS on all rows."""
    lr: float = 0.02
    """Adam's rate at first. It falls to 0."""


def fit_probe(
    vectors: Float[Tensor, "row width"],
    labels: Shaped[np.ndarray, "row concept"],
    cfg: ProbeTraining | None = None,
    *,
    n_classes: int | None = None,
) -> nn.Sequential:
    """A frozen network from raw activations to logits: [row, concept] for flags, or with
    `n_classes` [row, class, concept] for labels that are class numbers."""
    cfg, x, y = cfg or ProbeTraining(), vectors.float(), torch.tensor(labels, device=vectors.device)
    mean, spread = x.mean(0), x.var(0).mean().sqrt().clamp(min=1e-12)
    n_logits = y.shape[1] * (n_classes or 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed)
        first = nn.Linear(x.shape[1], cfg.hidden or n_logits)
        rest: list[nn.Module] = [nn.ReLU(), nn.Linear(cfg.hidden, n_logits)] if cfg.hidden else []
    by_class = [nn.Unflatten(-1, (n_classes, y.shape[1]))] if n_classes else []
    network, scaled = nn.Sequential(first, *rest, *by_class).to(x.device), (x - mean) / spread
    matrices = [weight for weight in network.parameters() if weight.ndim == 2]

    def loss(rows: Tensor | slice) -> Tensor:
        network.zero_grad()
        with torch.enable_grad():
            logits = network(scaled[rows])
            if n_classes:
                misfit = F.cross_entropy(logits, y[rows].long(), reduction="sum")
            else:
                misfit = F.binary_cross_entropy_with_logits(
                    logits, y[rows].float(), reduction="sum"
                )
            penalty = sum(matrix.square().sum() for matrix in matrices) / (2 * cfg.C)
            total = misfit / len(logits) + penalty / len(x)
            total.backward()
        return total.detach()

    if cfg.batch_size:
        _descend(network, loss, len(x), cfg.batch_size, cfg)
    else:
        torch.optim.LBFGS(
            network.parameters(),
            max_iter=cfg.max_iterations,
            history_size=10,
            line_search_fn="strong_wolfe",
        ).step(lambda: loss(slice(None)))
    network.zero_grad()
    network.requires_grad_(False)
    first.bias.sub_(first.weight.div_(spread) @ mean)
    return network


def _descend(
    network: nn.Module, loss: Callable[[Tensor], Tensor], n_rows: int, size: int, cfg: ProbeTraining
) -> None:
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    random = torch.Generator().manual_seed(cfg.seed)
    for step in range(cfg.max_iterations):
        optimizer.param_groups[0]["lr"] = cfg.lr * (1 - step / cfg.max_iterations)
        loss(torch.randint(n_rows, (size,), generator=random))
        optimizer.step()
