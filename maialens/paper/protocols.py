"""Three ways to steer by a feature. Each makes the activation `base + length x direction`.

| protocol | site | base | length, at strength s |
|---|---|---|---|
| `default` | `hook_resid_post` | the activation | s x its spread |
| `paper` | `hook_resid_post` | the reconstruction as the tokens' mean | s x its spread |
| `authors` | `hook_mlp_out` | the reconstruction in every token | to (feature + 0.005) x s |

With the feature's decoder row as the direction, `paper` is equations 10 to 12, and `default` is
those with the SAE's error added back. A control takes the feature's length in another direction.
"""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor

import maialens as ml
from maialens.paper.settings import ProtocolName

AUTHORS_OFFSET = 0.005
"""In units of the activation, as their decoder rows start with about unit length."""


def sites(protocol: ProtocolName, n_layers: int) -> list[str]:
    """Name the hook points that get an SAE.

    Args:
        protocol: The protocol.
        n_layers: The model's number of blocks.

    Returns:
        A hook name for each block. The last is the one that is steered.
    """
    kind = "mlp_out" if protocol == "authors" else "resid_post"
    return [f"blocks.{layer}.hook_{kind}" for layer in range(n_layers)]


def reconstructed(sae: SAE, protocol: ProtocolName) -> list[ml.Edit]:
    """Put the SAE's reconstruction in the activation's place, and steer nothing.

    Args:
        sae: The SAE.
        protocol: The protocol. `default` has no reconstruction, and takes that of `paper`.

    Returns:
        The edits.
    """
    if protocol != "authors":
        return [ml.reconstruction(sae)]
    # The reconstruction replaces the tokens' mean, so equal tokens all become the reconstruction.
    equal_tokens = ml.Edit(sae.cfg.metadata.hook_name, _mean_in_every_token, row_wise=True)
    return [equal_tokens, ml.reconstruction(sae)]


def raised(
    sae: SAE, protocol: ProtocolName, features: Int[np.ndarray, " position"], strength: float
) -> list[ml.Edit]:
    """Raise one feature in each position.

    Args:
        sae: The SAE.
        protocol: The protocol.
        features: Each position's feature.
        strength: How far to raise it. A negative strength lowers it.

    Returns:
        The edits.
    """

    def add(length: float) -> ml.Edit:
        return ml.add_feature(sae, ml.Each(features), ml.Each(length / _row_lengths(sae, features)))

    if protocol == "authors":
        scale = ml.scale_feature(sae, ml.Each(features), strength)
        return [*reconstructed(sae, protocol), scale, add(AUTHORS_OFFSET * strength)]
    base = reconstructed(sae, protocol) if protocol == "paper" else []
    return [*base, add(strength * sae.cfg.metadata.spread)]


def control(
    model: ml.ChessModel,
    sae: SAE,
    protocol: ProtocolName,
    positions: ml.Positions,
    features: Int[np.ndarray, " position"],
) -> Callable[[Float[Tensor, "position width"], float], list[ml.Edit]]:
    """Move the activation as far as `raised` would, but in another direction.

    Args:
        model: The model.
        sae: Its SAE.
        protocol: The protocol. Under `authors` the length depends on the feature's activation, so
            the edits hold only at the ratings that `positions` have.
        positions: The positions that will be steered.
        features: Each position's feature.

    Returns:
        A function from each position's direction, of any length, and a strength to the edits.
    """
    present = torch.zeros(len(positions), device=model.device)
    if protocol == "authors":
        distinct, column = np.unique(features, return_inverse=True)
        activations = ml.feature_activations(model, sae, positions, distinct.tolist())
        present = activations[np.arange(len(positions)), column] * _row_lengths(sae, features)

    def edits(directions: Float[Tensor, "position width"], strength: float) -> list[ml.Edit]:
        hook, units = sae.cfg.metadata.hook_name, ml.Each(torch.nn.functional.normalize(directions))
        length = strength * sae.cfg.metadata.spread
        if protocol == "default":
            return [ml.edits.add(hook, units, length)]
        if protocol == "authors":
            length = ml.Each((present + AUTHORS_OFFSET) * strength - present)
        # At the hook point itself, the SAE would read the addition and then overwrite it.
        after_sae = ml.edits.add(f"{hook}.hook_sae_output", units, length)
        return [*reconstructed(sae, protocol), after_sae]

    return edits


def _row_lengths(sae: SAE, features: Int[np.ndarray, " position"]) -> Float[Tensor, " position"]:
    distinct, row = np.unique(features, return_inverse=True)
    return torch.stack([ml.feature_direction(sae, f).vector.norm() for f in distinct])[row]


def _mean_in_every_token(x: Tensor, _: object) -> Tensor:
    return x.mean(1, keepdim=True).expand_as(x)
