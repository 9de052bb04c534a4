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
    return features_in(Runs(model, inputs), sae, allow_other_model)


def features_in(
    runs: Runs[Any, Any], sae: SAE, allow_other_model: bool = False
) -> Float[Tensor, "position feature"]:
    name, present = runs.model.sae_point(sae, allow_other_model).name, runs.batch.present
    if present is not None:
        runs.batch.check_readable(runs.model.point(name), is_pooled(sae))
        found = runs.activations([name], read=lambda x, point: point.to_vectors(x, False))[name]
        # Padding repeats the first token, which changes no maximum.
        return position_features(sae, found.where(present[..., None], found[:, :1]))

    def read(activation: Tensor, point: Point) -> Tensor:
        return position_features(sae, point.to_vectors(activation, is_pooled(sae)))

    return runs.activations([name], read=read)[name]


def feature_indices(sae: SAE, features: Any) -> Int[Tensor, " n"]:
    """One feature, several, or each position's, as checked indices."""
    given = features.values if isinstance(features, Each) else features
    indices = (
        given.cpu() if isinstance(given, Tensor) else torch.tensor(np.array(given))
    ).flatten()
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise ValueError("Name features by their indices, as whole numbers.")
    if (outside := (indices < 0) | (indices >= sae.cfg.d_sae)).any():
        last = sae.cfg.d_sae - 1
        raise IndexError(f"There is no feature {indices[outside][0]}: the SAE has 0 to {last}.")
    return indices.long()
