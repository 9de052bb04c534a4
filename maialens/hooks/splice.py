"""An SAE spliced into a hook point.

With the error term, the output is the activation plus whatever hooks changed in the
reconstruction. Without an edit that change is exactly zero, in value and in gradient, so the
model's outputs and upstream gradients are its own while the features' gradients are the true ones.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.hooks.point import Point, has_hooks
from maialens.hooks.reuse import reusing

SAE = Any
"""A `sae_lens.SAE`. Importing that takes seconds, so it is not done for the sake of a type."""

T = TypeVar("T")


def hook_name_of(sae: SAE) -> str:
    if not sae.cfg.metadata.hook_name:
        raise ValueError("The SAE does not say where it belongs. Set sae.cfg.metadata.hook_name.")
    return str(sae.cfg.metadata.hook_name)


def is_pooled(sae: SAE) -> bool:
    """Whether the SAE reads the mean over tokens or squares, rather than each of them."""
    if sae.cfg.metadata.pooled is None:
        raise ValueError(
            "The SAE does not say if it reads the tokens' mean. Set sae.cfg.metadata.pooled."
        )
    return bool(sae.cfg.metadata.pooled)


def check_fits(sae: SAE, point: Point) -> None:
    if sae.cfg.d_in != point.width:
        raise ValueError(
            f"The SAE reads {sae.cfg.d_in} numbers, but {point.name} has {point.width}."
        )
    if (sae.cfg.normalize_activations, sae.cfg.reshape_activations) != ("none", "none"):
        raise ValueError(
            "The SAE normalises or reshapes its input as it runs. Fold that into its weights, "
            "and set both to 'none' in its config."
        )
    if any(map(has_hooks, sae.modules())):
        raise ValueError(
            "The SAE has hooks of its own, which its error term would cancel. Remove them, "
            f"and hook the model at {point.name}.hook_sae_* instead."
        )


@torch.no_grad()
def decoder_rows(sae: SAE, indices: Int[Tensor, " n"] | slice) -> Float[Tensor, "n width"]:
    """What one unit of each of these features adds to the reconstruction."""
    rows = sae.W_dec[indices]
    # A TopK SAE may be set to decode along unit rows.
    unit = getattr(sae.cfg, "rescale_acts_by_decoder_norm", False)
    return torch.nn.functional.normalize(rows, dim=-1) if unit else rows


class _Caller(nn.Module):
    def __init__(self, sae: SAE) -> None:
        super().__init__()
        self.sae = sae

    def forward(self, fn: Callable[[], T]) -> T:
        return fn()


def with_frozen(sae: SAE, fn: Callable[[], T]) -> T:
    """Call `fn` while the SAE's weights take no gradients, so that results hold no graph."""
    weights = {f"sae.{name}": weight.detach() for name, weight in sae.named_parameters()}
    return torch.func.functional_call(_Caller(sae), weights, (fn,))


class Splice:
    """Its hook points are its own, so the SAE is left exactly as it was."""

    def __init__(self, sae: SAE, point: Point, use_error_term: bool) -> None:
        self.sae, self.point, self.use_error_term = sae, point, use_error_term
        places = {} if is_pooled(sae) else point.places
        self.points: dict[str, Point] = {}
        for kind in ("input", "acts_pre", "acts_post", "recons", "error", "output"):
            if kind != "error" or use_error_term:
                size = {"feature": sae.cfg.d_sae} if "acts" in kind else {"d_in": sae.cfg.d_in}
                self.points[kind] = Point(**places, **size)
                self.points[kind].name = f"{point.name}.hook_sae_{kind}"

    def __call__(self, activation: Float[Tensor, "batch *axes"]) -> Float[Tensor, "batch *axes"]:
        check_fits(self.sae, self.point)
        if self.use_error_term and not any(point.hooked for point in self.points.values()):
            return activation
        vectors = self.point.to_vectors(activation, is_pooled(self.sae)).to(self.sae.W_dec)
        change = with_frozen(self.sae, lambda: self._change(vectors))
        return activation + self.point.from_vectors(change).to(activation)

    def _change(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_in"]:
        hooked = {kind for kind, point in self.points.items() if point.hooked}
        steers = self.use_error_term and hooked == {"acts_post"}
        if not steers or torch.is_grad_enabled():
            return self._output(x) - x
        # Steering changes few features, and only those need decoding.
        features = reusing(self.sae, x, self.sae.encode)
        changes = (self.points["acts_post"](features) - features).flatten(0, -2)
        if changes.count_nonzero() > changes.numel() // 64:
            return (changes @ decoder_rows(self.sae, slice(None))).view_as(x)
        row, feature = changes.nonzero().T
        decoded = changes[row, feature, None] * decoder_rows(self.sae, feature)
        return x.new_zeros(len(changes), x.shape[-1]).index_add(0, row, decoded.to(x)).view_as(x)

    def _output(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_in"]:
        sae, hook = self.sae, self.points
        with sae.hook_sae_acts_pre.register_forward_hook(lambda _, __, pre: hook["acts_pre"](pre)):
            features = sae.encode(hook["input"](x))
        output = hook["recons"](sae.decode(hook["acts_post"](features)))
        if self.use_error_term:
            clean = sae.decode(
                sae.encode(x) if hook["input"].hooked or hook["acts_pre"].hooked else features
            )
            error = x - clean
            output = x + (output - clean) + (hook["error"](error) - error)
        return hook["output"](output)
