"""How to train an SAE."""

from dataclasses import dataclass
from typing import Literal, get_args

Architecture = Literal["paper", "standard", "gated", "jumprelu", "topk", "batchtopk", "matryoshka"]


@dataclass(frozen=True)
class SAETraining:
    architecture: Architecture = "paper"
    """`"paper"` is a ReLU SAE with a plain L1 penalty and decoder rows of unit length."""
    width: int | None = None
    """The number of features. By default twice the activations' width, as in the paper."""
    alpha: float = 1.0
    """The sparsity penalty per sample, against a squared error summed over dimensions, on
    activations centred and scaled to unit spread. Not used by the TopK family."""
    k: int = 32
    """Active features per sample, for the TopK family."""
    steps: int = 10_000
    """At most."""
    batch_size: int = 512
    lr: float = 2e-3
    """Adam's learning rate, which falls to 0 over the last fifth of the steps."""
    check_every: int = 500
    """Steps between checks of CC-AUC, and between checkpoints."""
    patience: int = 10
    """Checks without a better CC-AUC after which training stops."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.architecture not in get_args(Architecture):
            raise ValueError(
                f"architecture={self.architecture!r} is not one of {get_args(Architecture)}."
            )
        for name in ("width", "k", "steps", "batch_size", "lr", "check_every", "patience"):
            if (number := getattr(self, name)) is not None and not number > 0:
                raise ValueError(f"{name}={number} must be positive.")
        if not self.alpha >= 0:
            raise ValueError(f"alpha={self.alpha} must be 0 or more.")
