"""The activations of an SAE's features, or of other units, in positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from maialens.hooks.contract import Inputs, join
from maialens.hooks.edits import Edit
from maialens.hooks.model import HookedModel
from maialens.hooks.real_board import marked
from maialens.hooks.runs import by_chunk
from maialens.hooks.saes import (
    FEATURES_AT_ONCE,
    SAE,
    check_supported,
    writes_at,
)
from maialens.hooks.torch_settings import own_settings
from maialens.hooks.units import Source, Units, unit_indices
from maialens.plumbing.cluster import Cluster
from maialens.sae.products import FastProducts


@torch.no_grad()
@own_settings()
def position_features(
    sae: SAE, vectors: Float[Tensor, "position *place width"]
) -> Float[Tensor, "position feature"]:
    """Encode activations that you hold, to one value for each position and feature.

    Args:
        sae: The SAE or transcoder.
        vectors: The activations, as `Activations.load` gives them.

    Returns:
        Each feature's activation. For an SAE on single tokens or squares, its largest there.

    >>> (activations,) = ml.collect(model, positions, "blocks.1.hook_resid_post").values()
    >>> features = position_features(sae, activations.load())
    >>> features.allclose(feature_activations(model, sae, positions), atol=1e-4)
    True
    """
    check_supported(sae)
    for field, found in getattr(vectors, "site", {}).items():
        if field != "model_name" and (own := getattr(sae.cfg.metadata, field)) not in (None, found):
            raise ValueError(
                f"This SAE was trained with {field}={own!r}, and these activations were collected "
                f"with {field}={found!r}. Collect them as it was trained, or use "
                "feature_activations."
            )
    if vectors.ndim > 2 and sae.cfg.metadata.pooled:
        raise ValueError(
            "This SAE reads the mean over tokens or squares, and these vectors are of single ones. "
            "Collect them with pooled=True."
        )
    size = max(1, FEATURES_AT_ONCE // (vectors.shape[1:-1].numel() * sae.cfg.d_sae))
    encoded = (sae.encode(part.to(sae.W_dec)) for part in vectors.split(min(size, 256)))
    with FastProducts():
        return join(map(_largest, encoded), len(vectors))


def feature_activations(
    model: HookedModel[Any, Any],
    sae: Source,
    positions: Inputs,
    features: Sequence[int | str] | Tensor | None = None,
    *,
    by_place: bool = False,
    allow_other_model: bool = False,
    cluster: Cluster | None = None,
) -> Float[Tensor, "position *place feature"]:
    """Run the model, and read an SAE's features or any other units. The run is left as it is.

    Args:
        model: The model.
        sae: An SAE or a transcoder; a hook point, for its neurons, channels or dimensions, or the
            length of each head's vector; or a `Direction`, for the component along it.
        positions: The positions to run.
        features: The indices of the units to keep. By default all.
        by_place: Give the value on each token, or on each square of the real board from a1 to h8,
            rather than the largest of them. Padding is NaN.
        allow_other_model: Whether to accept an SAE or a direction from other weights.
        cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

    Returns:
        Each unit's activation.

    >>> hanging = ml.Positions.from_fens("4k3/8/8/3q4/4P3/8/8/4K3 w - - 0 40", elo=1500)
    >>> my_pawns = feature_activations(model, "hook_board", hanging, [0], by_place=True)
    >>> my_pawns.argmax(1).item()  # e4
    28
    """
    call = model.new_call().on(cluster)
    units = Units.of(call, sae, allow_other_model)
    kept = slice(None) if features is None else unit_indices(sae, features, units.size)
    if by_place and not units.places:
        raise ValueError(f"These units at {units.point.name} have one value in each position.")

    def keep(values: Tensor) -> Tensor:
        values = values[..., kept]
        return values.where(~values.isneginf(), torch.nan) if by_place else values.amax(1)

    found = by_chunk(call, model.to_tokens(positions), lambda runs: units.read(runs, keep))
    return marked(found) if by_place and units.squares else found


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
