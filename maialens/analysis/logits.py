"""Direct logit attribution: what each part of the residual stream writes to a move's logit."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.sweeps import Model
from maialens.board.positions import Moves
from maialens.hooks.splice import SAE, decoder_rows, is_pooled
from maialens.hooks.transformer import Stream
from maialens.measure.result import Axes, Result
from maialens.model.cache import MaiaCache
from maialens.model.maia import HookedMaia

_UNITS = {"head": "result", "neuron": "post"}
_STREAM_KINDS = ("embed", "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
_NORMS = ["ln_final.hook_scale", "ln_final.hook_normalized", "ln_pooled.hook_scale"]


@torch.no_grad()
def logit_attribution(
    model: Model,
    positions: Any,
    moves: Moves | None = None,
    *,
    against: Moves | None = None,
    by: Literal["component", "head", "neuron"] | SAE = "component",
) -> Result:
    """What each part writes directly to a move's logit: exact, through both norms and the pooling.

    Args:
        moves: By default, the top move.
        against: Attribute the lead over this move instead. A bare logit has an arbitrary zero.
        by: Components sum to the logit: `biases` are those of the norms and the head, and `hooks`,
            if there are any, is what they and SAEs added to the stream. Heads, neurons and an
            SAE's features sum to their layer's part, less its bias (and the SAE's error).
    """
    if not isinstance(model, HookedMaia):
        raise ValueError(
            f"{model.name} has no additive stream to attribute. Use logit_lens or ablate."
        )
    names, axes, split = _decomposition(model, by)
    batch = model.to_tokens(positions)
    given = [
        None if some is None else torch.from_numpy(batch.positions.move_indices(some))
        for some in (moves, against)
    ]
    parts, saes = [], [] if isinstance(by, str) else [by]
    for rows in model.row_slices(len(batch)):
        with model.saes_unless_attached(saes, allow_other_model=True):
            output, cache = model.run_with_cache(batch[rows], names + _NORMS)
        assert isinstance(cache, MaiaCache)
        move, other = (None if some is None else some[rows].to(model.device) for some in given)
        move = output.top_index if move is None else move
        direction, bias = cache.logit_direction(move, other)
        _check_linear(
            output.policy_logits, move, other, _dot(_final_stream(cache), direction) + bias
        )
        parts.append(split(cache, direction, bias))
    name = "logit" if against is None else "logit difference"
    return Result.of(name, torch.cat(parts), batch.game, axes)


def _decomposition(
    model: HookedMaia, by: str | SAE
) -> tuple[list[str], Axes, Callable[..., Tensor]]:
    """The hook points to cache, the result's axes, and how to split a logit along them."""
    layers = range(model.cfg.n_layers)
    if not isinstance(by, str):
        name = model.sae_point(by).name
        return (
            [f"{name}.hook_sae_acts_post"],
            {"feature": range(by.cfg.d_sae)},
            partial(_by_feature, name, by),
        )
    if by in _UNITS:
        names = model.hook_names([(_UNITS[by], layer) for layer in layers])
        units = range(model.point(names[0]).sizes[by])
        return names, {"layer": layers, by: units}, partial(_by_unit, names)
    if by != "component":
        raise ValueError(f"by={by!r} is not 'component', 'head', 'neuron' or an SAE.")
    outputs = [(kind, layer) for layer in layers for kind in ("attn_out", "mlp_out")]
    names = model.hook_names(["embed", "pos_embed", *outputs])
    labels = ["embed", "pos_embed", *(f"{layer}_{kind}" for kind, layer in outputs), "biases"]
    hooked = bool(model.is_observed or model.acts_to_saes)
    return names, {"component": labels + ["hooks"] * hooked}, partial(_by_component, names, hooked)


def _by_component(
    names: list[str],
    hooked: bool,
    cache: MaiaCache,
    direction: Stream,
    bias: Float[Tensor, " batch"],
) -> Float[Tensor, "batch component"]:
    written = torch.stack([_dot(cache[name], direction) for name in names], dim=1)
    by_hooks = [_dot(_final_stream(cache), direction) - written.sum(1)] if hooked else []
    return torch.column_stack([written, bias, *by_hooks])


def _by_unit(
    names: list[str], cache: MaiaCache, direction: Stream, _bias: Tensor
) -> Float[Tensor, "batch layer unit"]:
    products = (cache[name] * _direction_at(cache.model, name, direction) for name in names)
    return torch.stack(
        [einsum(product, "b token unit ... -> b unit") for product in products], dim=1
    )


def _by_feature(
    name: str, sae: SAE, cache: MaiaCache, direction: Stream, _bias: Tensor
) -> Float[Tensor, "batch feature"]:
    point, pooled = cache.model.point(name), is_pooled(sae)
    slopes = point.to_vectors(_direction_at(cache.model, name, direction), pooled=False).to(
        sae.W_dec
    )
    features = cache[f"{name}.hook_sae_acts_post"]
    rows = decoder_rows(sae, torch.arange(sae.cfg.d_sae))
    return features * (slopes.sum(1) @ rows.T) if pooled else (features * (slopes @ rows.T)).sum(1)


def _final_stream(cache: MaiaCache) -> Stream:
    """Centred, and as the final norm got it: after any hook or SAE."""
    return cache["ln_final.hook_normalized"] * cache["ln_final.hook_scale"]


def _dot(stream: Stream, direction: Stream) -> Float[Tensor, " batch"]:
    return (stream * direction).sum((1, 2))


def _direction_at(
    model: HookedMaia, name: str, direction: Stream
) -> Float[Tensor, "batch token ..."]:
    """The logit's direction in the space of a hook point that writes linearly to the stream."""
    kind = name.rsplit("hook_", 1)[1]
    if kind in _STREAM_KINDS and not name.startswith("cnn"):
        return direction
    if kind == "result":
        return direction[:, :, None]
    if kind == "z":
        return einsum(
            direction,
            model.blocks[model.point(name).layer()].attn.W_O,
            "b t m, head d m -> b t head d",
        )
    if kind == "post":
        return direction @ model.blocks[model.point(name).layer()].mlp.W_out.T
    raise ValueError(
        f"{name} does not write directly to the stream. Use attribution_patch or ablate."
    )


def _check_linear(logits: Tensor, move: Tensor, other: Tensor | None, attributed: Tensor) -> None:
    logit = logits.gather(1, move[:, None])[:, 0] - (
        0 if other is None else logits.gather(1, other[:, None])[:, 0]
    )
    tolerance = 1e-3 if logits.dtype.itemsize >= 4 else 0.2
    if not torch.allclose(attributed, logit, rtol=tolerance, atol=tolerance):
        raise ValueError(
            "The parts do not sum to the logit: a hook or an SAE changes something after the last "
            "residual stream. Remove it, or move it to that stream."
        )
