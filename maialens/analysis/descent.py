"""Gradient descent on a model's policy, for `fine_tune` and for the map of a stitch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs, Output
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.torch_settings import with_gradients
from maialens.measure.metrics import kl
from maialens.plumbing.memory import require_memory
from maialens.plumbing.progress import progress_bar

RowIndices = Int[Tensor, " batch"]
Loss = Callable[[Any, RowIndices], Float[Tensor, " batch"]]
"""From the output for some rows of the training positions, and those rows, to each one's loss."""
Teacher = HookedModel[Any, Any] | Output
"""A model, or its output for the training positions."""

_ROUNDING = 1e-4
"""Probabilities that differ by less than this count as the same."""


@dataclass(frozen=True)
class Descent:
    """Adam on random batches, with a learning rate that falls in a line to 0."""

    steps: int
    batch_size: int
    lr: float
    seed: int

    def __post_init__(self) -> None:
        if min(self.steps, self.batch_size) < 1 or not self.lr > 0:
            raise ValueError("steps, batch_size and lr must all be positive.")

    @with_gradients()
    def run(
        self,
        weights: Sequence[Tensor],
        output: Callable[[RowIndices], Any],
        loss: Loss,
        n_rows: int,
    ) -> None:
        """Train the weights in place, and leave them frozen."""
        optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights], self.lr)
        random = torch.Generator().manual_seed(self.seed)
        with progress_bar("Fine-tuning", self.steps, "step") as bar:
            for step in range(self.steps):
                rows = torch.randperm(n_rows, generator=random)[: self.batch_size]
                mean = loss(output(rows), rows).mean()
                if not (mean.requires_grad and mean.isfinite()):
                    cure = (
                        "Lower lr." if mean.requires_grad else "Name parts that reach the policy."
                    )
                    raise ValueError(f"The loss cannot be lowered at step {step}. {cure}")
                optimizer.param_groups[0]["lr"] = self.lr * (1 - step / self.steps)
                mean.backward(inputs=list(weights))
                optimizer.step()
                optimizer.zero_grad()
                bar.update()
        for weight in weights:
            weight.requires_grad_(False)


def towards(teacher: Teacher, positions: Inputs, batch: Batch) -> Loss:
    """The KL divergence from a teacher's policy. `batch` is the student's view of the positions."""
    if not isinstance(teacher, HookedModel | Output):
        raise TypeError(
            f"The teacher must be a model or a model's output, not a {type(teacher).__name__}."
        )
    with torch.no_grad():
        taught = teacher if isinstance(teacher, Output) else teacher(positions)
    target = Output(batch.legal, taught.policy_logits.detach().to(batch.legal.device))
    if not torch.equal(taught.legal.to(batch.legal.device), batch.legal):
        raise ValueError(
            f"The teacher's output for {len(taught):,} positions is not for these {len(batch):,}: "
            "their legal moves differ. Run it on the same positions, in the same order."
        )

    def loss(output: Output, rows: RowIndices) -> Tensor:
        own = target[rows]
        # Adam scales any gradient up to a full step, even one that is nothing but rounding.
        is_same = (output.probs.detach() - own.probs).abs().amax(-1) < _ROUNDING
        return kl(own)(output).where(~is_same, 0)

    return loss


def kept_if_room(
    call: Call, batch: Batch, compute: Callable[[Runs], Tensor]
) -> Callable[[RowIndices], Tensor]:
    """Look up what `compute` gives for some rows. It runs once for each position if all of its
    results fit in memory, and else every time."""

    def afresh(rows: RowIndices) -> Tensor:
        return by_chunk(call, batch[rows], compute)

    n_bytes = len(batch) * afresh(torch.arange(1)).nbytes
    try:
        # Twice as much, to leave room for the training itself.
        require_memory(2 * n_bytes, "The activations", "", call.model.device)
    except MemoryError:
        return afresh
    return by_chunk(call, batch, compute).__getitem__ if call.model.fast_paths else afresh
