"""An SAE's features for positions."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens.hooks.edits import Each
from maialens.hooks.model import HookedModel
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.splice import SAE, is_pooled

Feature = int | np.integer | Tensor | Each


@torch.no_grad()
def position_features(
    sae: SAE, vectors: Float[Tensor, "position *place width"]
) -> Float[Tensor, "position feature"]:
    """Each feature's activation: for an SAE on single tokens or squares, its largest there."""
    parts = []
    for part in vectors.split(256):
        features = sae.encode(part.to(sae.W_dec))
        parts.append(features.view(len(part), -1, sae.cfg.d_sae).amax(1))
    return torch.cat(parts)


def feature_activations(
    model: HookedModel[Any, Any], sae: SAE, inputs: Any, *, allow_other_model: bool = False
) -> Float[Tensor, "position feature"]:
    """`position_features` of the model's activations. The SAE is not spliced in."""
    point = model.sae_point(sae, allow_other_model)

    def read(activation: Tensor, point: Point) -> Tensor:
        return position_features(sae, point.to_vectors(activation, is_pooled(sae)))

    return Runs(model, inputs).activations([point.name], read=read)[point.name]


def feature_indices(sae: SAE, feature: Feature) -> Int[Tensor, " n"]:
    """One feature, or each position's, as checked indices."""
    indices = (
        torch.as_tensor(feature.values)
        if isinstance(feature, Each)
        else torch.as_tensor(feature)[None]
    )
    if indices.ndim != 1 or indices.is_floating_point():
        raise ValueError(
            "Give one feature's index, or Each(indices). For several at once, use several edits."
        )
    if (outside := (indices < 0) | (indices >= sae.cfg.d_sae)).any():
        raise IndexError(
            f"There is no feature {indices[outside][0]}: the SAE has 0 to {sae.cfg.d_sae - 1}."
        )
    return indices.long()


@torch.no_grad()
def decoder_rows(sae: SAE, indices: Int[Tensor, " n"]) -> Float[Tensor, "n width"]:
    """What one unit of each of these features adds to the reconstruction."""
    rows = sae.W_dec[indices]
    # A TopK SAE may be set to decode along unit rows.
    unit = getattr(sae.cfg, "rescale_acts_by_decoder_norm", False)
    return torch.nn.functional.normalize(rows, dim=-1) if unit else rows
