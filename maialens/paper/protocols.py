"""Four ways to steer by a feature. Each makes the activation `base + length x direction`.

| protocol | site | base | length, at strength s |
|---|---|---|---|
| `default` | `hook_resid_post` | the activation | s x its spread |
| `squares` | `hook_resid_post` | the activation | s x its spread, on one square |
| `paper` | `hook_resid_post` | the reconstruction as the tokens' mean | s x its spread |
| `authors` | `hook_mlp_out` | the reconstruction in every token | to (feature + 0.005) x s |

With the feature's decoder row as the direction, `paper` is equations 10 to 12, and `default` is
those with the SAE's error added back. A control takes the feature's length in another direction.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor

import maialens as ml
from maialens.paper.settings import ProtocolName

KEEP_THE_ERROR = ("default", "squares")
"""The protocols that only add a vector, in which the SAE itself need not run."""
AUTHORS_OFFSET = 0.005
"""In units of the activation, as their decoder rows start with about unit length."""

Where = Mapping[str, ml.Each]
"""The part of the activation that a protocol steers, as keyword arguments for an edit."""


def for_model(model: ml.ChessModel, protocol: ProtocolName | None) -> ProtocolName:
    """Choose the protocol that suits a model, or check the one that was given.

    Args:
        model: The model.
        protocol: The user's choice, if any.

    Returns:
        That choice, or else `squares` if the model's tokens are squares, and `default` if not.
    """
    has_squares = model.point(model.residual_streams[-1]).has_squares
    if protocol == "squares" and not has_squares:
        raise ValueError(
            f"The protocol 'squares' needs a model whose tokens are squares, and those of "
            f"{model.name} are not. Leave out --protocol, or use a Maia-3."
        )
    return protocol or ("squares" if has_squares else "default")


def sites(protocol: ProtocolName, n_layers: int) -> list[str]:
    """Name the hook points that get an SAE on the mean over tokens.

    Args:
        protocol: The protocol.
        n_layers: The model's number of blocks.

    Returns:
        A hook name for each block.
    """
    kind = "mlp_out" if protocol == "authors" else "resid_post"
    return [f"blocks.{layer}.hook_{kind}" for layer in range(n_layers)]


def steered_site(protocol: ProtocolName, n_layers: int) -> str:
    """Name the hook point that is steered.

    Args:
        protocol: The protocol.
        n_layers: The model's number of blocks.

    Returns:
        The last block's site, as in the paper. For `squares` it is the one before, so that
        attention can still carry the change from the threatened square to the others.
    """
    return sites(protocol, n_layers)[-min(2 if protocol == "squares" else 1, n_layers)]


def where(
    protocol: ProtocolName, positions: ml.Positions, squares: Int[np.ndarray, " position"]
) -> Where:
    """Find the part of the activation that is steered.

    Args:
        protocol: The protocol.
        positions: The positions.
        squares: The square that each is steered for, from the mover's side.

    Returns:
        That square under `squares`. The other protocols steer all tokens.
    """
    flags = np.eye(64, dtype=bool)[positions.real_squares(squares)]
    return {"square": ml.Each(flags)} if protocol == "squares" else {}


def reconstructed(sae: SAE, protocol: ProtocolName) -> list[ml.Edit]:
    """Put the SAE's reconstruction in the activation's place, and steer nothing.

    Args:
        sae: The SAE.
        protocol: The protocol. Those that have no reconstruction take that of `paper`.

    Returns:
        The edits.
    """
    if protocol != "authors":
        return [ml.reconstruction(sae)]
    # The reconstruction replaces the tokens' mean, so equal tokens all become the reconstruction.
    equal_tokens = ml.Edit(sae.cfg.metadata.hook_name, _mean_in_every_token, row_wise=True)
    return [equal_tokens, ml.reconstruction(sae)]


def raised(
    sae: SAE,
    protocol: ProtocolName,
    features: Int[np.ndarray, " position"],
    strength: float,
    **part: ml.Each,
) -> list[ml.Edit]:
    """Raise one feature in each position.

    Args:
        sae: The SAE.
        protocol: The protocol.
        features: Each position's feature.
        strength: How far to raise it. A negative strength lowers it.
        **part: What `where` gave.

    Returns:
        The edits.
    """

    def add(length: float) -> ml.Edit:
        return ml.add_feature(sae, ml.Each(features), ml.Each(length / _row_lengths(sae, features)))

    if protocol in KEEP_THE_ERROR:
        # This is `add_feature`, without running the SAE for a result that does not depend on it.
        return [_along(sae, sae.W_dec.detach()[features], strength, part)]
    if protocol == "authors":
        scale = ml.scale_feature(sae, ml.Each(features), strength)
        return [*reconstructed(sae, protocol), scale, add(AUTHORS_OFFSET * strength)]
    return [*reconstructed(sae, protocol), add(strength * sae.cfg.metadata.spread)]


def control(
    model: ml.ChessModel,
    sae: SAE,
    protocol: ProtocolName,
    positions: ml.Positions,
    features: Int[np.ndarray, " position"],
    **part: ml.Each,
) -> Callable[[Float[Tensor, "position width"], float], list[ml.Edit]]:
    """Move the activation as far as `raised` would, but in another direction.

    Args:
        model: The model.
        sae: Its SAE.
        protocol: The protocol. Under `authors` the length depends on the feature's activation, so
            the edits hold only at the ratings that `positions` have.
        positions: The positions that will be steered.
        features: Each position's feature.
        **part: What `where` gave.

    Returns:
        A function from each position's direction, of any length, and a strength to the edits.
    """
    present = torch.zeros(len(positions), device=model.device)
    if protocol == "authors":
        distinct, column = np.unique(features, return_inverse=True)
        activations = ml.feature_activations(model, sae, positions, distinct.tolist())
        present = activations[np.arange(len(positions)), column] * _row_lengths(sae, features)

    def edits(directions: Float[Tensor, "position width"], strength: float) -> list[ml.Edit]:
        if protocol in KEEP_THE_ERROR:
            return [_along(sae, directions, strength, part)]
        hook, units = sae.cfg.metadata.hook_name, ml.Each(torch.nn.functional.normalize(directions))
        length = strength * sae.cfg.metadata.spread
        if protocol == "authors":
            length = ml.Each((present + AUTHORS_OFFSET) * strength - present)
        # At the hook point itself, the SAE would read the addition and then overwrite it.
        after_sae = ml.edits.add(f"{hook}.hook_sae_output", units, length)
        return [*reconstructed(sae, protocol), after_sae]

    return edits


def _along(
    sae: SAE, directions: Float[Tensor, "position width"], strength: float, part: Where
) -> ml.Edit:
    units, about = ml.Each(torch.nn.functional.normalize(directions)), sae.cfg.metadata
    return ml.edits.add(about.hook_name, units, strength * about.spread, **part)


def _row_lengths(sae: SAE, features: Int[np.ndarray, " position"]) -> Float[Tensor, " position"]:
    distinct, row = np.unique(features, return_inverse=True)
    return torch.stack([ml.feature_direction(sae, f).vector.norm() for f in distinct])[row]


def _mean_in_every_token(x: Tensor, _: object) -> Tensor:
    return x.mean(1, keepdim=True).expand_as(x)
