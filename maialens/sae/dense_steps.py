"""A training step of a ReLU SAE on a CPU, with its gradients written out.

It serves while too many features are active for a sparse step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor

from maialens.hooks import kernels
from maialens.sae.sparse_steps import SparseReLU


class DenseReLU(SparseReLU):
    """Goes before SAE-Lens's ReLU SAE. Its step on a CPU has the same loss and gradients, with half
    as many passes over the features."""

    def training_forward_pass(self: Any, step_input: TrainStepInput) -> TrainStepOutput:
        if not (x := step_input.sae_in).is_cpu:
            return super().training_forward_pass(step_input)
        if self.is_sparse((known := self.encoded(x)).__getitem__, step_input):
            return self.sparse_step(known, step_input)
        weights = self.W_enc, self.b_enc, self.W_dec, self.b_dec
        out, totals, features = _Reconstruction.apply(self.process_sae_in(x), *weights, known)
        penalised = totals * self.W_dec.norm(dim=1) if self.penalises_decoder_norm else totals
        penalty = step_input.coefficients["l1"] * penalised.sum()
        loss = (F.mse_loss(out, x, reduction="sum") + penalty) / len(x)
        # The trainer asks of the features only which have fired at all, and their sums say that.
        return TrainStepOutput(x, out, totals[None], features, loss, {})


class _Reconstruction(torch.autograd.Function):
    """Gives the reconstruction, each feature's sum over the batch, and the features themselves.

    `known` is `x @ W_enc + b_enc`, and is overwritten.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        W_enc: Tensor,
        b_enc: Tensor,
        W_dec: Tensor,
        b_dec: Tensor,
        known: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        features = known.detach().relu_()
        ctx.save_for_backward(x, W_enc, W_dec, features)
        ctx.mark_non_differentiable(features)
        ctx.set_materialize_grads(False)
        return kernels.linear(features, W_dec.T, b_dec), features.sum(0), features

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, W_enc, W_dec, features), (of_out, of_totals, _) = ctx.saved_tensors, gradients
        of_features = kernels.linear(of_out, W_dec, of_totals)
        before = torch.ops.aten.threshold_backward(of_features, features, 0, grad_input=of_features)
        return (
            kernels.linear(before, W_enc) if ctx.needs_input_grad[0] else None,
            kernels.linear(x.T, before.T),
            before.sum(0),
            kernels.linear(features.T, of_out.T),
            of_out.sum(0),
            None,
        )
