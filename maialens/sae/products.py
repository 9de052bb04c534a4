"""Faster dense training steps on a CPU.

Five products are most of such a step. Rerouting them from outside, to the library that is fastest
on this processor, serves every architecture. The default one also has its gradients written out.
"""

from typing import Any

import torch
import torch.nn.functional as F
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maialens.hooks import kernels

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class FastProducts(TorchFunctionMode):
    """A block in which `a @ b` goes through `kernels.linear`, if `b` is a matrix."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs and args[1].ndim == 2:
            return kernels.linear(args[0], args[1].T)
        return func(*args, **(kwargs or {}))


class DenseReLU:
    """Goes before SAE-Lens's ReLU SAE. Its step on a CPU has the same loss and gradients, with half
    as many passes over the features."""

    def training_forward_pass(self: Any, step_input: TrainStepInput) -> TrainStepOutput:
        if not (x := step_input.sae_in).is_cpu:
            return super().training_forward_pass(step_input)  # type: ignore[misc]
        weights = self.W_enc, self.b_enc, self.W_dec, self.b_dec
        out, totals, features = _Reconstruction.apply(self.process_sae_in(x), *weights)
        if self.penalises_decoder_norm:
            totals = totals * self.W_dec.norm(dim=1)
        penalty = step_input.coefficients["l1"] * totals.sum()
        loss = (F.mse_loss(out, x, reduction="sum") + penalty) / len(x)
        return TrainStepOutput(x, out, features, features, loss, {})


class _Reconstruction(torch.autograd.Function):
    """Gives the reconstruction, each feature's sum over the batch, and the features themselves."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, W_enc: Tensor, b_enc: Tensor, W_dec: Tensor, b_dec: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        features = kernels.linear(x, W_enc.T, b_enc).relu_()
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
        )
