"""Training steps that do only the work of the features that matter, for wide SAEs on a CPU.

A plain step makes six products of the size batch x features x inputs. Here only the first is made:

1. The encoder runs in full, without gradients.
2. The *entries* are picked: the pairs of a sample and a feature that have a value or a gradient.
3. The loss is computed on those alone, so the decoder and the backward pass are sparse.

Each class goes before one of SAE-Lens's, and has the same loss and gradients. That class's own step
is taken for a narrow SAE, on a GPU, and while there are too many entries to gain anything.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from sae_lens.saes.jumprelu_sae import JumpReLU, Step
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor

from maialens.hooks import kernels

MOST_ENTRIES = {2**21: 0.1, 2**18: 0.03}
"""From so many weights in the encoder up: the share of all pairs beyond which dense products are
faster."""
_N_TO_ESTIMATE, _BLOCK = 16, 32

Values = Float[Tensor, " entry"]
Dense = Float[Tensor, "batch feature"]


class Entries(NamedTuple):
    """The places in a sparse matrix that hold values, in the order of their rows."""

    rows: Int[Tensor, " entry"]
    columns: Int[Tensor, " entry"]

    def times(
        self, values: Values, matrix: Float[Tensor, "column width"], n_rows: int
    ) -> Float[Tensor, "row width"]:
        starts = torch.searchsorted(self.rows, torch.arange(n_rows))
        return F.embedding_bag(self.columns, matrix, starts, mode="sum", per_sample_weights=values)


class _Encoded(torch.autograd.Function):
    """The entries of `(x + shift) @ W_enc + b_enc`, which is known already, with a gradient."""

    @staticmethod
    def forward(
        ctx: Any, W_enc: Tensor, b_enc: Tensor, shift: Tensor, x: Tensor, known: Dense, at: Entries
    ) -> Values:
        ctx.save_for_backward(W_enc, x + shift, *at)
        return known[at]

    @staticmethod
    def backward(ctx: Any, gradient: Values) -> tuple[Tensor | None, ...]:
        W_enc, shifted, samples, features = ctx.saved_tensors
        order, n_features = features.argsort(stable=True), W_enc.shape[1]
        transposed = Entries(features[order], samples[order])
        # NumPy's large arrays get huge pages on Linux, and so are faster to fill than torch's.
        of_weights, by_feature = torch.from_numpy(np.empty_like(W_enc.numpy())), gradient[order]
        # A few inputs at a time, so that what must be transposed stays in the processor's cache.
        for rows, inputs in zip(of_weights.split(_BLOCK), shifted.split(_BLOCK, 1), strict=True):
            rows.copy_(transposed.times(by_feature, inputs.contiguous(), n_features).T)
        of_bias = gradient.new_zeros(n_features).index_add_(0, features, gradient)
        return of_weights, of_bias, W_enc @ of_bias, None, None, None


class _SparseStep:
    """A row of a batch begins with the input and ends with the target. In an SAE they are one."""

    cfg: Any
    W_dec: Any

    def entries(self, before: Dense, step_input: TrainStepInput) -> Entries:
        """Those that matter. Rows past the batch's own make a second reconstruction of it."""
        raise NotImplementedError

    def activated(self, before: Values, at: Entries, batch_size: int) -> Values:
        """The features' values, as the decoder's rows are multiplied by them."""
        raise NotImplementedError

    def penalty(self, before: Values, at: Entries, step_input: TrainStepInput, miss: Tensor) -> Any:
        """The rest of the loss, summed over the batch. `miss` is how far the second reconstruction
        is from the first one's error."""
        raise NotImplementedError

    def training_forward_pass(self: Any, step_input: TrainStepInput) -> TrainStepOutput:
        x = step_input.sae_in[:, : self.cfg.d_in]
        if x.is_cpu and self.is_sparse(lambda some: self.encoded(x[some]), step_input):
            return self.sparse_step(self.encoded(x), step_input)
        return super().training_forward_pass(step_input)  # type: ignore[misc]

    @torch.no_grad()
    def encoded(self: Any, x: Float[Tensor, "batch d_in"]) -> Dense:
        """The features before their activation function."""
        return kernels.linear(self.process_sae_in(x), self.W_enc.T, self.b_enc)

    @torch.no_grad()
    def is_sparse(self: Any, encoded: Callable[[slice], Dense], step_input: TrainStepInput) -> bool:
        """Whether a sparse step would be the faster, to judge by the batch's first rows."""
        shares = [share for size, share in MOST_ENTRIES.items() if self.W_enc.numel() >= size]
        if not shares:
            return False
        before = encoded(slice(_N_TO_ESTIMATE))
        return len(self.entries(before, step_input).rows) <= max(shares) * before.numel()

    def sparse_step(self: Any, known: Dense, step_input: TrainStepInput) -> TrainStepOutput:
        x, target = step_input.sae_in[:, : self.cfg.d_in], step_input.sae_in[:, -len(self.b_dec) :]
        shift = self.process_sae_in(torch.zeros_like(x[0]))
        with torch.no_grad():
            at = self.entries(known, step_input)
        sources = at._replace(rows=at.rows % len(x))
        before = _Encoded.apply(self.W_enc, self.b_enc, shift, x, known, sources)
        values = self.activated(before, at, len(x))
        out, second = at.times(values, self.W_dec, 2 * len(x)).chunk(2)
        W_skip = getattr(self, "W_skip", None)
        out = out + self.b_dec + (0 if W_skip is None else x @ W_skip.T)
        penalty = self.penalty(before, at, step_input, second - (target - out).detach())
        loss = ((out - target).square().sum() + penalty) / len(x)
        # The trainer asks of these only which are active.
        active = torch.stack(at)[:, (at.rows < len(x)) & (values != 0)]
        features = torch.sparse_coo_tensor(
            active, x.new_ones(active.shape[1]), known.shape, check_invariants=False
        )
        return TrainStepOutput(target, out, features.coalesce(), known, loss, {})


class SparseReLU(_SparseStep):
    penalises_decoder_norm = True

    def entries(self, before: Dense, step_input: TrainStepInput) -> Entries:
        return Entries(*(before > 0).nonzero(as_tuple=True))

    def activated(self, before: Values, at: Entries, batch_size: int) -> Values:
        return before

    def penalty(self, before: Values, at: Entries, step_input: TrainStepInput, miss: Tensor) -> Any:
        if self.penalises_decoder_norm:
            before = before * self.W_dec.norm(dim=1).index_select(0, at.columns)
        return step_input.coefficients["l1"] * before.sum()


class SparseJumpReLU(_SparseStep):
    threshold: Tensor
    bandwidth: float

    def entries(self, before: Dense, step_input: TrainStepInput) -> Entries:
        # An inactive feature has a gradient too, if it is within the band around its threshold.
        return Entries(*(before > self.threshold - self.bandwidth / 2).nonzero(as_tuple=True))

    def activated(self, before: Values, at: Entries, batch_size: int) -> Values:
        return JumpReLU.apply(before, *self._jump(at))

    def penalty(self, before: Values, at: Entries, step_input: TrainStepInput, miss: Tensor) -> Any:
        return step_input.coefficients["l0"] * Step.apply(before, *self._jump(at)).sum()

    def _jump(self, at: Entries) -> tuple[Values, float, bool]:
        thresholds = self.threshold.index_select(0, at.columns)
        return thresholds, self.bandwidth, self.cfg.jumprelu_ste_to_input


class SparseTopK(_SparseStep):
    """The second reconstruction is by the strongest dead features, which learn the error."""

    def entries(self, before: Dense, step_input: TrainStepInput) -> Entries:
        # The decoder divides by these lengths again, so they decide only which features are taken.
        if self.cfg.rescale_acts_by_decoder_norm:
            before = before * self.W_dec.norm(dim=1)
        dead, n_revived = self._dead(step_input)
        strongest = before.topk(self.cfg.k, sorted=False).indices
        revived = dead[before[:, dead].topk(n_revived, sorted=False).indices]
        counts = torch.tensor([self.cfg.k, n_revived]).repeat_interleave(len(before))
        columns = torch.cat([strongest.flatten(), revived.flatten()])
        return Entries(torch.repeat_interleave(counts), columns)

    def activated(self, before: Values, at: Entries, batch_size: int) -> Values:
        return before.relu().where(at.rows < batch_size, before)

    def penalty(self, before: Values, at: Entries, step_input: TrainStepInput, miss: Tensor) -> Any:
        share = self._dead(step_input)[1] / max(len(self.W_dec.T) // 2, 1)
        return self.cfg.aux_loss_coefficient * share * miss.square().sum()

    def _dead(self, step_input: TrainStepInput) -> tuple[Int[Tensor, " dead"], int]:
        """The dead features, and how many of them each sample takes."""
        mask = step_input.dead_neuron_mask
        dead = (torch.zeros(0) if mask is None else mask).nonzero()[:, 0]
        return dead, min(len(dead), len(self.W_dec.T) // 2)
