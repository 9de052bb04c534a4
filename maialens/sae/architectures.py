"""SAE-Lens's training classes, set up for standardised activations. Importing this is slow."""

from typing import Any

import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata, TrainStepInput
from torch import Tensor

from maialens.sae.config import SAETraining
from maialens.sae.dense_steps import DenseReLU
from maialens.sae.sparse_steps import SparseJumpReLU, SparseTopK
from maialens.sae.transcoders import IN_TRAINING


class StandardSAE(DenseReLU, sae_lens.StandardTrainingSAE): ...


class TopKSAE(SparseTopK, sae_lens.TopKTrainingSAE): ...


class JumpReLUSAE(SparseJumpReLU, sae_lens.JumpReLUTrainingSAE): ...


class PaperSAE(StandardSAE):
    """The paper's equations 6 to 8. It is saved, and loads, as a stock `StandardSAE`."""

    penalises_decoder_norm = False

    def process_sae_in(self, sae_in: Tensor) -> Tensor:
        # SAE-Lens would subtract 0 times the bias, whose gradient costs a sixth of a step.
        return sae_in

    def calculate_aux_loss(
        self, step_input: TrainStepInput, feature_acts: Tensor, hidden_pre: Tensor, sae_out: Tensor
    ) -> dict[str, Tensor]:
        return {"l1_loss": step_input.coefficients["l1"] * feature_acts.sum(-1).mean()}

    @torch.no_grad()
    def post_optimizer_step(self) -> None:
        # Otherwise the penalty is evaded by small features and a large decoder.
        self.W_dec /= self.W_dec.norm(dim=-1, keepdim=True)


def untrained_sae(
    cfg: SAETraining, d_in: int, metadata: dict[str, Any], d_out: int = 0
) -> sae_lens.TrainingSAE[Any]:
    """An SAE with its initial weights, for inputs of width `d_in`; with `d_out`, a transcoder."""
    if d_out and cfg.architecture not in IN_TRAINING:
        raise ValueError(f"A transcoder is 'topk' or 'jumprelu', not {cfg.architecture!r}.")
    if cfg.skip and not d_out:
        raise ValueError("A skip is for transcoders. Pass target=, or leave it out.")
    cfg.check_width(d_sae := cfg.width or 2 * d_in)
    warm_up = cfg.steps // 20
    l1 = {"l1_coefficient": cfg.sparsity, "l1_warm_up_steps": warm_up}
    widths = sorted({max(1, d_sae // 16), max(1, d_sae // 4), d_sae})
    options: dict[str, tuple[Any, dict[str, Any]]] = {
        "paper": (PaperSAE, l1 | {"apply_b_dec_to_input": False, "decoder_init_norm": 1.0}),
        "standard": (StandardSAE, l1),
        "gated": (sae_lens.GatedTrainingSAE, l1),
        "topk": (TopKSAE, {"k": cfg.sparsity}),
        "batchtopk": (sae_lens.BatchTopKTrainingSAE, {"k": cfg.sparsity}),
        "matryoshka": (
            sae_lens.MatryoshkaBatchTopKTrainingSAE,
            {"k": cfg.sparsity, "matryoshka_widths": widths},
        ),
        # Inputs have unit spread, so thresholds are of order 1 and SAE-Lens's defaults too small.
        "jumprelu": (
            JumpReLUSAE,
            {"l0_coefficient": cfg.sparsity, "l0_warm_up_steps": warm_up, "decoder_init_norm": 1.0}
            | {
                "jumprelu_init_threshold": 1.0,
                "jumprelu_bandwidth": 1.0,
                "jumprelu_ste_to_input": True,
            },
        ),
    }
    kind, extra = options[cfg.architecture]
    stock = next(base for base in kind.__mro__ if base.__module__.startswith("sae_lens"))
    config_type = getattr(sae_lens, f"{stock.__name__}Config")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed)
        extra |= {"d_in": d_in, "d_sae": d_sae, "metadata": SAEMetadata(**metadata)}
        if not d_out:
            return kind(config_type(**extra))
        # The decoder starts at zero, so its rows have no lengths to scale by.
        extra |= (
            {"rescale_acts_by_decoder_norm": False, "decoder_init_norm": 1.0}
            if "k" in extra
            else {}
        )
        transcoder = IN_TRAINING[cfg.architecture](config_type(**extra))
        transcoder.write_to(d_out, cfg.skip)
        return transcoder
