"""Fitting a probe to activations that are at hand.

The probe is fitted to activations that are centred and scaled to unit spread. That scaling is
applied to its first layer's weights and never to the activations, so they are not copied.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks import kernels
from maialens.hooks.real_board import unmarked
from maialens.hooks.torch_settings import own_settings, with_gradients
from maialens.measure.arrays import (
    ArrayLike,
    as_array,
    as_columns,
    as_flags,
    as_floats,
    require_aligned,
)

_ADAM_STEPS, _MOST_ITERATIONS, _ITERATIONS_IN_A_ROUND = 200, 5000, 20
_WIDEST_TO_WHITEN, _ROWS_AT_ONCE = 2048, 4096


class ConvergenceWarning(UserWarning):
    """A probe was stopped while it was still learning, so it understates what can be read."""


@dataclass(frozen=True)
class ProbeTraining:
    """How to train a probe. By default it is L2-regularised logistic regression, run to the end.

    >>> ProbeTraining(hidden=32, C=1.0).test_share
    0.25
    """

    hidden: int | None = None
    """The width of an MLP probe's hidden layer. By default the probe is linear. For a probe with
    an anchor square it is the rank, which is 32 by default."""
    C: float = 0.1
    """The inverse of the L2 penalty, as in scikit-learn, on activations scaled to unit spread."""
    pooled: bool | None = None
    """Whether the probe reads the mean over tokens or squares, rather than all of them at once. By
    default tokens are averaged, and squares are not."""
    test_share: float = 0.25
    """The share of the games that is held out, on which the probe is scored."""
    max_iterations: int | None = None
    """The most iterations to take. By default L-BFGS runs until it has converged, and Adam takes
    200 steps. A probe that is still learning when it is stopped gives a warning."""
    seed: int = 0
    """The seed for the split by game, the first weights, the batches and the shuffled control."""
    batch_size: int | None = None
    """Train by Adam on batches of this size, which suits many rows, instead of by L-BFGS on all."""
    lr: float = 0.02
    """Adam's first learning rate, which falls in a straight line to 0. It needs a `batch_size`."""

    def __post_init__(self) -> None:
        for name in ("hidden", "C", "max_iterations", "batch_size", "lr", "test_share"):
            number = getattr(self, name)
            if number is not None and (isinstance(number, bool) or not number > 0):
                raise ValueError(f"{name}={number} must be a positive number.")
        if self.batch_size is None and self.lr != ProbeTraining.lr:
            raise ValueError("lr is Adam's learning rate, and Adam needs a batch_size. Give both.")
        if self.batch_size and self.max_iterations is None:
            object.__setattr__(self, "max_iterations", _ADAM_STEPS)


@own_settings()
def fit_probe(
    vectors: ArrayLike,
    labels: ArrayLike,
    cfg: ProbeTraining | None = None,
    *,
    n_classes: int | None = None,
) -> nn.Sequential:
    """Fit a probe to activations that you hold. Nothing is held out.

    Args:
        vectors: The activations, as [row, width].
        labels: Flags as [row, concept], or with `n_classes` the numbers of classes.
        cfg: How to train. Its `pooled` and `test_share` play no part here.
        n_classes: How many classes each concept has, if the labels are not flags.

    Returns:
        A frozen network from raw activations to logits: [row, concept] for flags, and
        [row, class, concept] for classes.

    >>> probe = fit_probe([[0.0], [1.0], [2.0], [3.0]], [0, 0, 1, 1])
    >>> (probe(torch.tensor([[0.0], [3.0]])) > 0).tolist()
    [[False], [True]]
    """
    cfg = cfg or ProbeTraining()
    require_aligned(vectors, labels)
    x = (
        (unmarked(vectors) if isinstance(vectors, Tensor) else torch.tensor(as_floats(vectors)))
        .detach()
        .float()
    )
    y = torch.tensor(_checked_labels(labels, n_classes, len(x)), device=x.device)
    mean, spread = x.mean(0), spread_of(x)
    network = untrained_probe(x.shape[1], y.shape[1], n_classes, cfg.hidden, cfg.seed).to(x.device)
    first, rest = network[0], network[1:]
    variables = None
    if not (cfg.hidden or cfg.batch_size):
        variables = _Preconditioner(first, x, mean, spread, cfg.C)
        nn.init.zeros_(first.weight)
        first.bias.detach().copy_(_base_rate_logits(y, n_classes))

    def raw_layer() -> tuple[Tensor, Tensor]:
        """The first layer's weight and bias, for raw activations."""
        weight, bias = variables.layer() if variables else (first.weight, first.bias)
        return weight / spread, bias - (weight / spread) @ mean

    @torch.no_grad()
    def rescaled() -> bool:
        if variables:
            logits = rest(kernels.linear(x, *raw_layer()))
            p = (logits.softmax(1) if n_classes else logits.sigmoid()).flatten(1)
            variables.fit((p * (1 - p)).mean(0) + 1 / len(x))
        return variables is not None

    @with_gradients()
    def loss(rows: Tensor | slice = slice(None)) -> Tensor:
        network.zero_grad()
        weight, bias = raw_layer()
        logits = rest(kernels.linear(x[rows], weight, bias))
        if n_classes:
            misfit = F.cross_entropy(logits, y[rows].long(), reduction="sum")
        else:
            misfit = F.binary_cross_entropy_with_logits(logits, y[rows].float(), reduction="sum")
        matrices = [weight * spread, *(w for w in rest.parameters() if w.ndim == 2)]
        penalty = sum(matrix.square().sum() for matrix in matrices) / (2 * cfg.C)
        (total := misfit / len(logits) + penalty / len(x)).backward()
        return total.detach()

    minimise(network, loss, len(x), cfg, is_convex=not cfg.hidden, rescaled=rescaled)
    weight, bias = raw_layer()
    first.load_state_dict({"weight": weight, "bias": bias})
    return network


def spread_of(vectors: Float[Tensor, "row width"]) -> Float[Tensor, ""]:
    """The root of the mean variance, by which activations are scaled."""
    if not (spread := vectors.var(0).mean().sqrt().clamp(min=1e-12)).isfinite():
        raise ValueError("The activations hold NaN or infinity. Check hooks and weights.")
    return spread


def minimise(
    network: nn.Module,
    loss: Callable[..., Tensor],
    n_rows: int,
    cfg: ProbeTraining,
    is_convex: bool,
    rescaled: Callable[[], bool] = bool,
) -> None:
    """Train a network, and freeze it. `loss` takes some rows or none, and leaves its gradients."""
    if cfg.batch_size:
        has_converged = _by_adam(network, loss, n_rows, cfg)
    else:
        has_converged = _by_lbfgs(network, loss, rescaled, cfg, 1e-5 if is_convex else 1e-3)
    if not has_converged:
        warnings.warn(
            "The probe was still learning when it was stopped, so it understates what can be "
            "read. Raise ProbeTraining's max_iterations.",
            ConvergenceWarning,
            stacklevel=3,
        )
    network.zero_grad()
    network.requires_grad_(False)


def _checked_labels(labels: ArrayLike, n_classes: int | None, n_rows: int) -> np.ndarray:
    given = as_columns(as_array(labels) if n_classes else as_flags(labels, "labels"))
    if len(given) != n_rows:
        raise ValueError(f"There are {n_rows} rows of activations and {len(given)} of labels.")
    if n_classes and not (given.min() >= 0 and given.max() < n_classes and not (given % 1).any()):
        raise ValueError(f"Labels must be numbers of the classes, 0 to {n_classes - 1}.")
    return given


def untrained_probe(
    width: int, n_concepts: int, n_classes: int | None, hidden: int | None, seed: int = 0
) -> Any:
    n_logits = n_concepts * (n_classes or 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        first = nn.Linear(width, hidden or n_logits)
        rest: list[nn.Module] = [nn.ReLU(), nn.Linear(hidden, n_logits)] if hidden else []
    by_class = [nn.Unflatten(-1, (n_classes, n_concepts))] if n_classes else []
    return nn.Sequential(first, *rest, *by_class)


def _base_rate_logits(y: Tensor, n_classes: int | None) -> Float[Tensor, " logit"]:
    if not n_classes:
        return ((y.sum(0) + 0.5) / (len(y) + 1)).logit()
    return (torch.cat([(y == label).sum(0) for label in range(n_classes)]) + 0.5).log()


class _Preconditioner:
    """A change of a linear probe's variables, under which the loss curves about equally in all
    directions. It leaves the best probe as it is, and L-BFGS reaches it many times sooner."""

    def __init__(self, layer: nn.Linear, x: Tensor, mean: Tensor, spread: Tensor, C: float) -> None:
        self._layer, self._penalty, self._axes = layer, 1 / (C * len(x)), None
        self._of_weight = self._of_bias = x.new_ones(())
        if x.shape[1] > _WIDEST_TO_WHITEN:
            self._variances = x.var(0) / spread**2
        else:
            scaled = ((part - mean) / spread for part in x.split(_ROWS_AT_ONCE))
            covariance = sum((part.T @ part).cpu().double() for part in scaled) / len(x)
            variances, axes = (t.float().to(x.device) for t in torch.linalg.eigh(covariance))
            self._variances, self._axes = variances.clamp(min=0), axes

    def layer(self) -> tuple[Float[Tensor, "logit width"], Float[Tensor, " logit"]]:
        """The weight and bias that the variables stand for."""
        weight = self._layer.weight * self._of_weight
        weight = weight if self._axes is None else weight @ self._axes.T
        return weight, self._layer.bias * self._of_bias

    def fit(self, curvatures: Float[Tensor, " logit"]) -> None:
        """Change the variables to suit how much the loss now curves in each logit, which for a rare
        or an easy concept is very little."""
        of_weight = (curvatures[:, None] * self._variances + self._penalty).rsqrt()
        self._layer.weight.mul_(self._of_weight / of_weight)
        self._layer.bias.mul_(self._of_bias / curvatures.rsqrt())
        self._of_weight, self._of_bias = of_weight, curvatures.rsqrt()


def _by_lbfgs(
    network: nn.Module,
    loss: Callable[[], Tensor],
    rescaled: Callable[[], bool],
    cfg: ProbeTraining,
    tolerance: float,
) -> bool:
    """Whether it converged, which is when a whole round has all but stopped lowering the loss."""
    left = cfg.max_iterations or _MOST_ITERATIONS
    optimizer = torch.optim.LBFGS(
        network.parameters(), history_size=10, line_search_fn="strong_wolfe"
    )
    while left > 0:
        if rescaled():
            optimizer.state.clear()
        size = min(left, _ITERATIONS_IN_A_ROUND)
        optimizer.param_groups[0].update(max_iter=size, max_eval=25 * size)
        before, left = optimizer.step(loss), left - size
        if before - loss() <= tolerance * before * size / _ITERATIONS_IN_A_ROUND:
            return True
    return False


def _by_adam(
    network: nn.Module, loss: Callable[[Tensor], Tensor], n_rows: int, cfg: ProbeTraining
) -> bool:
    """Whether it converged, as far as the mean loss in each quarter of the steps shows."""
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    random, n_steps = torch.Generator().manual_seed(cfg.seed), cfg.max_iterations or _ADAM_STEPS
    losses = []
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = cfg.lr * (1 - step / n_steps)
        losses.append(loss(torch.randint(n_rows, (cfg.batch_size or n_rows,), generator=random)))
        optimizer.step()
    quarters = torch.stack([part.mean() for part in torch.stack(losses).tensor_split(4)]).cpu()
    early, middle, late = (-quarters.diff()).tolist()
    # The learning rate is by then a third of what it was, and so is the progress of a probe that
    # has only begun.
    has_only_begun = early > middle > late > early / 6 > 0
    return n_steps >= 4 and not has_only_begun and late < 0.1 * quarters[2].item()
