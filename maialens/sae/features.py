"""An SAE's features for positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens.hooks.contract import Inputs, join
from maialens.hooks.edits import Each, Edit, Index
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.saes import FEATURES_AT_ONCE, SAE, check_supported, writes_at
from maialens.hooks.splice import Splice
from maialens.measure.arrays import as_array


@torch.no_grad()
def position_features(
    sae: SAE, vectors: Float[Tensor, "position *place width"]
) -> Float[Tensor, "position feature"]:
    """Encode activations that you hold, to one value for each position and feature.

    Args:
        sae: The SAE or transcoder.
        vectors: The activations, as `Activations.load` gives them.

    Returns:
        Each feature's activation. For an SAE on single tokens or squares, its largest there.

    >>> tuple(position_features(sae, torch.zeros(3, 400)).shape)
    (3, 800)
    """
    check_supported(sae)
    if vectors.ndim > 2 and sae.cfg.metadata.pooled:
        raise ValueError(
            "This SAE reads the mean over tokens or squares, and these vectors are of single ones. "
            "Collect them with pooled=True."
        )
    size = max(1, FEATURES_AT_ONCE // (vectors.shape[1:-1].numel() * sae.cfg.d_sae))
    encoded = (sae.encode(part.to(sae.W_dec)) for part in vectors.split(min(size, 256)))
    return join(map(_largest, encoded), len(vectors))


def feature_activations(
    model: HookedModel[Any, Any],
    sae: SAE,
    positions: Inputs,
    features: Sequence[int] | Tensor | None = None,
    *,
    allow_other_model: bool = False,
) -> Float[Tensor, "position feature"]:
    """Run the model, and encode its activations with an SAE, without splicing it in.

    Args:
        model: The model.
        sae: The SAE or transcoder.
        positions: The positions to run.
        features: The indices of the features to keep. By default all.
        allow_other_model: Whether to accept an SAE that was trained on other weights.

    Returns:
        Each feature's activation. For an SAE on single tokens or squares, its largest there.

    >>> tuple(feature_activations(model, sae, positions).shape)
    (20, 800)
    """
    call, kept = (
        model.new_call(),
        slice(None) if features is None else feature_indices(sae, features),
    )
    splice = call.splice_of(sae, True, allow_other_model)
    return by_chunk(
        call, model.to_tokens(positions), lambda runs: features_in(runs, splice)[:, kept]
    )


def features_in(runs: Runs, splice: Splice) -> Float[Tensor, "position feature"]:
    runs.batch.check_readable(splice.reads, splice.pooled)
    # An SAE that is attached has features of its own, which hooks may have edited.
    is_attached = splice.features in runs.call.points.values()
    point = splice.features if is_attached else splice.reads
    vectors, present = point.to_vectors(runs.activation(point), splice.pooled), runs.batch.present
    if present is not None:
        # Padding repeats the first token, which changes no maximum.
        vectors = vectors.where(present[..., None], vectors[:, :1])
    return _largest(vectors) if is_attached else position_features(splice.sae, vectors)


def feature_indices(sae: SAE, features: Index) -> Int[Tensor, " n"]:
    """One feature, several, or each position's, as checked indices."""
    given = features.values if isinstance(features, Each) else features
    array = as_array(given).ravel()
    if array.size and array.dtype.kind not in "iu":
        raise ValueError("Name features by their indices, as whole numbers.")
    if (outside := (array < 0) | (array >= sae.cfg.d_sae)).any():
        last = sae.cfg.d_sae - 1
        raise IndexError(f"There is no feature {array[outside][0]}: the SAE has 0 to {last}.")
    return torch.from_numpy(array.astype(np.int64))


def edit_within(sae: SAE, kind: str, edit: Edit, allow_other_model: bool) -> Edit:
    """The edit, moved to one of an SAE's own hook points."""
    name, fingerprint = (
        f"{writes_at(sae)}.hook_sae_{kind}",
        fingerprint_needed(sae, allow_other_model),
    )
    return replace(edit, hook_name=name, sae=sae, fingerprint=fingerprint)


def fingerprint_needed(sae: SAE, allow_other_model: bool) -> str | None:
    return None if allow_other_model else sae.cfg.metadata.model_fingerprint


def _largest(features: Float[Tensor, "position *place feature"]) -> Tensor:
    return features.reshape(len(features), -1, features.shape[-1]).amax(1)
