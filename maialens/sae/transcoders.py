"""Transcoders in training. SAE-Lens has the finished classes, and trains only SAEs.

A row of a batch holds the input and then the target. The encoder, the sparsity and its loss are
those of SAE-Lens's SAE of that architecture; the decoder writes the target, and starts at zero.
"""

import copy
from dataclasses import replace
from typing import Any

import sae_lens
import torch
from jaxtyping import Float
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor, nn

from maialens.sae.sparse_steps import SparseJumpReLU, SparseTopK


class _Transcoding:
    """Put before one of SAE-Lens's training classes, it makes that class predict a target."""

    cfg: Any

    def write_to(self, d_out: int, skip: bool) -> None:
        self.W_dec = nn.Parameter(torch.zeros(self.cfg.d_sae, d_out))
        self.b_dec = nn.Parameter(torch.zeros(d_out))
        self.W_skip = nn.Parameter(torch.zeros(d_out, self.cfg.d_in)) if skip else None

    def process_sae_in(self, sae_in: Tensor) -> Tensor:
        return sae_in

    def training_forward_pass(self: Any, step_input: TrainStepInput) -> TrainStepOutput:
        x, target = step_input.sae_in.tensor_split([self.cfg.d_in], dim=-1)
        features, before = self.encode_with_hidden_pre(x)
        out = self.decode(features) + (0 if self.W_skip is None else x @ self.W_skip.T)
        losses = {"mse_loss": (out - target).square().sum(-1).mean()}
        losses |= self.calculate_aux_loss(replace(step_input, sae_in=target), features, before, out)
        return TrainStepOutput(target, out, features, before, sum(losses.values()), losses)


class TopKTranscoding(SparseTopK, _Transcoding, sae_lens.TopKTrainingSAE):
    finished_as = "TopK"


class JumpReLUTranscoding(SparseJumpReLU, _Transcoding, sae_lens.JumpReLUTrainingSAE):
    finished_as = "JumpReLU"


IN_TRAINING: dict[str, Any] = {"topk": TopKTranscoding, "jumprelu": JumpReLUTranscoding}


@torch.no_grad()
def finished(trained: Any, mean: Float[Tensor, " both"], spreads: tuple[float, ...]) -> Any:
    """A stock transcoder that reads and writes raw activations: the scaling is in its weights."""
    name = f"{trained.finished_as}{'' if trained.W_skip is None else 'Skip'}Transcoder"
    cfg, (spread_in, spread_out) = trained.cfg, spreads
    mean_in, mean_out = mean.to(trained.device).tensor_split([cfg.d_in])
    options = {"d_in": cfg.d_in, "d_sae": cfg.d_sae, "d_out": len(mean_out)}
    options |= {"k": cfg.k} if hasattr(cfg, "k") else {}
    options |= {"apply_b_dec_to_input": False, "metadata": copy.deepcopy(cfg.metadata)}
    with torch.random.fork_rng(devices=[]):
        transcoder = getattr(sae_lens, name)(getattr(sae_lens, f"{name}Config")(**options))
    weights = trained.state_dict() | {"W_enc": trained.W_enc / spread_in}
    weights["b_enc"] = trained.b_enc - mean_in @ weights["W_enc"]
    weights["W_dec"] = trained.W_dec * spread_out
    weights["b_dec"] = trained.b_dec * spread_out + mean_out
    if trained.W_skip is not None:
        weights["W_skip"] = trained.W_skip * spread_out / spread_in
        weights["b_dec"] -= weights["W_skip"] @ mean_in
    transcoder.load_state_dict(weights)
    return transcoder.to(trained.device).requires_grad_(False).eval()
