"""What maialens needs to know of an SAE-Lens SAE or transcoder, and which ones it refuses."""

import operator
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.hooks.point import has_torch_hooks

if TYPE_CHECKING:
    from sae_lens import SAE
else:
    # Importing SAE-Lens takes seconds, so it is not done for the sake of a type.
    SAE = nn.Module

# Their features are never negative, depend on one vector alone, and are decoded linearly.
_ARCHITECTURES = (
    *("standard", "gated", "topk", "jumprelu"),
    *(f"{a}{b}transcoder" for a in ("", "topk_", "jumprelu_") for b in ("", "skip_")),
)

FEATURES_AT_ONCE = 2**22
"""How many feature activations one chunk may hold."""


def check_supported(sae: SAE) -> None:
    """Refuse an SAE for which maialens would not give SAE-Lens's own result, whatever the batch."""
    if not hasattr(sae, "W_dec"):
        raise TypeError(f"{sae!r} is not an SAE. Load one with maialens.load_sae(folder).")
    cfg, kind = sae.cfg, type(sae)
    if hasattr(sae, "save_inference_model"):
        raise ValueError(
            f"A {kind.__name__} is for training, and may compute other features than the finished "
            "SAE does. Export it with sae.save_inference_model(folder), and load that."
        )
    is_stock = all(fn.__module__.startswith("sae_lens.") for fn in (kind.forward, kind.decode))
    if cfg.architecture() not in _ARCHITECTURES or not is_stock:
        raise ValueError(
            f"maialens cannot use a {kind.__name__}. It needs features that are never negative, "
            "depend on one vector alone and are decoded linearly, as in these architectures of "
            f"SAE-Lens: {', '.join(_ARCHITECTURES)}."
        )
    if cfg.normalize_activations != "none" or sae.hook_z_reshaping_mode:
        raise ValueError(
            "The SAE normalises or reshapes its input as it runs. Fold that into its weights, "
            "and set normalize_activations and reshape_activations to 'none' in its config."
        )
    if cfg.metadata.hook_head_index is not None:
        raise ValueError("The SAE reads a single head (hook_head_index), which is not supported.")
    if any(map(has_torch_hooks, sae.modules())):
        raise ValueError(
            "The SAE has hooks of its own, which its error term would cancel. Remove them, "
            f"and hook the model at {writes_at(sae)}.hook_sae_* instead."
        )


def reads_at(sae: SAE) -> str:
    if not sae.cfg.metadata.hook_name:
        raise ValueError("The SAE does not say where it belongs. Set sae.cfg.metadata.hook_name.")
    return str(sae.cfg.metadata.hook_name)


def writes_at(sae: SAE) -> str:
    if not sae.cfg.metadata.hook_name_out and hasattr(sae.cfg, "d_out"):
        raise ValueError(
            "The transcoder does not say where it writes. Set sae.cfg.metadata.hook_name_out."
        )
    return str(sae.cfg.metadata.hook_name_out or reads_at(sae))


def is_pooled(sae: SAE) -> bool:
    """Whether the SAE reads the mean over tokens or squares, rather than each of them."""
    if sae.cfg.metadata.pooled not in (True, False):
        raise ValueError(
            "The SAE does not say if it reads the tokens' mean. Set sae.cfg.metadata.pooled to "
            "True or False."
        )
    return bool(sae.cfg.metadata.pooled)


def feature_names(sae: SAE) -> dict[int, str]:
    """Give an SAE's own dict of names for its features, which you may read and change.

    The names are part of the SAE's metadata, so `save_sae` keeps them. Results, figures and the
    feature browser show them, and a function that takes a feature's index also takes its name.

    Args:
        sae: The SAE or transcoder.

    Returns:
        The names, by the feature's index.

    >>> named = ml.load_sae("mini")
    >>> feature_names(named)[434] = "h1 is no longer attacked"
    >>> ml.add_feature(named, "h1 is no longer attacked").index
    {'feature': [434]}
    """
    if not isinstance(sae.cfg.metadata.feature_names, _Names):
        # JSON has turned the indices into text.
        stored = sae.cfg.metadata.feature_names or {}
        sae.cfg.metadata.feature_names = _Names({int(key): name for key, name in stored.items()})
    return sae.cfg.metadata.feature_names


class _Names(dict[int, str]):
    def __setitem__(self, feature: int, name: str) -> None:
        # NumPy's integers cannot be written as JSON, and a tensor would never be found again.
        super().__setitem__(operator.index(feature), str(name))


@torch.no_grad()
def decoder_rows(sae: SAE, indices: Int[Tensor, " n"] | slice) -> Float[Tensor, "n width"]:
    """What one unit of each of these features adds to the reconstruction."""
    rows = sae.W_dec[indices]
    # A TopK SAE may be set to decode along unit rows.
    unit = getattr(sae.cfg, "rescale_acts_by_decoder_norm", False)
    return nn.functional.normalize(rows, dim=-1) if unit else rows
