"""Reaching a given number of active features (L0).

1. While an SAE with a penalty trains, a controller raises the penalty when too many features are
   active, and lowers it when too few are.
2. Each export then has its features' thresholds moved, all by one amount, so that just so many are
   active on a sample of the training data. That also gives BatchTopK its threshold, which SAE-Lens
   estimates by an average that takes hundreds of steps to settle.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_AT_ONCE, _OVER_THE_RUN, _MOST_IN_A_STEP = 1.0, 20.0, 0.05


@dataclass
class Controller:
    """Proportional and integral control of the penalty, on the logarithm of L0."""

    target: float
    n_steps: int
    alpha: float = 1.0
    """The penalty at which L0 is thought to settle at the target."""
    l0: float | None = None
    """That of the latest batch."""

    @property
    def penalty(self) -> float:
        return self.alpha * math.exp(_AT_ONCE * self._excess)

    def observe(self, l0: float) -> None:
        self.l0 = l0
        self.alpha *= math.exp(min(_OVER_THE_RUN / self.n_steps, _MOST_IN_A_STEP) * self._excess)

    @property
    def _excess(self) -> float:
        # L0 starts far too high and falls slowly, which would drive up the penalty too far.
        ratio = 1.0 if self.l0 is None else max(self.l0, 1e-3) / self.target
        return max(-1.0, min(math.log(ratio), 0.5))


@torch.no_grad()
def set_l0(sae: Any, sample: Float[Tensor, "row d_in"], l0: float) -> None:
    """Move a finished SAE's thresholds, so that it has this L0 on the sample."""
    products = sae.process_sae_in(sample.to(sae.W_enc)) @ sae.W_enc
    if hasattr(sae, "b_gate"):
        margins, sizes = products + sae.b_gate, products * sae.r_mag.exp() + sae.b_mag
        margins, moved, sign = margins.where(sizes > 0, -torch.inf), sae.b_gate, -1
    elif hasattr(sae, "threshold"):
        sizes = products + sae.b_enc
        margins, moved, sign = (
            (sizes - sae.threshold).where(sizes > 0, -torch.inf),
            sae.threshold,
            1,
        )
    else:
        margins, moved, sign = products + sae.b_enc, sae.b_enc, -1
    moved += sign * _cut(margins[margins.isfinite()], round(l0 * len(sample)))


def _cut(values: Float[Tensor, " n"], n_above: int) -> float:
    """A number with about so many of the values above it.

    It lies in the widest gap nearby. Boards repeat, and a value that sat on the threshold would be
    active or not by rounding alone.
    """
    if n_above >= len(values) - 1:
        return values.min().item() - 1e-3 if len(values) else 0.0
    leeway = n_above // 50
    largest = values.topk(min(n_above + leeway + 1, len(values))).values
    nearby = largest[max(n_above - leeway - 1, 0) :]
    widest = (nearby[:-1] - nearby[1:]).argmax() if len(nearby) > 1 else 0
    return nearby[widest : widest + 2].mean().item()
