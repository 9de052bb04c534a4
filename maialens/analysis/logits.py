"""Reading the residual stream as logits: direct attribution, and the logit lens."""

from typing import Any, Literal

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.sweeps import Model
from maialens.board.positions import Moves
from maialens.hooks.runs import Runs
from maialens.hooks.splice import SAE, is_pooled, with_frozen
from maialens.measure import metrics
from maialens.measure.metrics import MetricLike, as_metric
from maialens.measure.result import Axes, Result
from maialens.model.cache import MaiaCache
from maialens.model.maia import HookedMaia
from maialens.sae.features import decoder_rows

_UNITS = {"head": "z", "neuron": "post"}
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
    layers = range(model.cfg.n_layers)
    axes: Axes
    if not isinstance(by, str):
        names, axes = [model.sae_point(by).name], {"feature": range(by.cfg.d_sae)}
    elif by in _UNITS:
        names = model.hook_names([(_UNITS[by], layer) for layer in layers])
        axes = {"layer": layers, by: range(model.point(names[0]).sizes[by])}
    elif by == "component":
        outputs = [(kind, layer) for layer in layers for kind in ("attn_out", "mlp_out")]
        names = model.hook_names(["embed", "pos_embed", *outputs])
        labels = ["embed", "pos_embed", *(f"{layer}_{kind}" for kind, layer in outputs), "biases"]
        axes = {"component": labels + ["hooks"] * bool(model.is_observed or model.acts_to_saes)}
    else:
        raise ValueError(f"by={by!r} is not 'component', 'head', 'neuron' or an SAE.")

    batch = model.to_tokens(positions)
    given = [
        None if m is None else torch.from_numpy(batch.positions.move_indices(m))
        for m in (moves, against)
    ]
    parts = []
    for rows in model.row_slices(len(batch)):
        output, cache = model.run_with_cache(batch[rows], names + _NORMS)
        assert isinstance(cache, MaiaCache)
        move, other = (None if m is None else m[rows].to(model.device) for m in given)
        move = output.top_index if move is None else move
        direction, bias = cache.logit_direction(move, other)
        total = _dot(cache["ln_final.hook_normalized"] * cache["ln_final.hook_scale"], direction)
        _check_linear(output.policy_logits, move, other, total + bias)
        if not isinstance(by, str):
            parts.append(_by_feature(cache, names[0], by, direction))
        elif by in _UNITS:
            products = [cache[name] * _direction_at(model, name, direction) for name in names]
            parts.append(
                torch.stack([p.sum(1).view(*p.shape[:3:2], -1).sum(-1) for p in products], dim=1)
            )
        else:
            written = torch.stack([_dot(cache[name], direction) for name in names], dim=1)
            parts.append(
                torch.column_stack([written, bias, total - written.sum(1)])[
                    :, : len(axes["component"])
                ]
            )
    return Result.of(
        "logit" if against is None else "logit difference", torch.cat(parts), batch.game, axes
    )


@torch.no_grad()
def logit_lens(model: Model, positions: Any, metric: MetricLike = None) -> Result:
    """A metric of the output that each residual stream would give if it were the last.

    By default, the probability of the model's final top move; `metrics.value()` gives the value.
    For whole outputs, use the cache's `logit_lens()`.
    """
    metric, runs = as_metric(metric or metrics.move_prob()), Runs(model, positions)
    score, values = metric.bind(runs.clean), []
    for name in model.residual_streams:
        stream = runs.activations([name])[name]
        parts = [
            model.read_out(runs.batch[rows], stream[rows]) for rows in model.row_slices(len(stream))
        ]
        values.append(score(type(runs.clean).concat(parts)))
    return Result.of(
        metric.name, torch.stack(values, 1), runs.batch.game, {"stream": model.residual_streams}
    )


def _dot(
    stream: Float[Tensor, "batch token d"], direction: Float[Tensor, "batch token d"]
) -> Float[Tensor, " batch"]:
    return (stream * direction).sum((1, 2))


def _direction_at(
    model: HookedMaia, name: str, direction: Float[Tensor, "batch token d_model"]
) -> Float[Tensor, "batch token ..."]:
    """The logit's direction in the space of a hook point that writes linearly to the stream."""
    kind = name.rsplit("hook_", 1)[1]
    if kind in _STREAM_KINDS and not name.startswith("cnn"):
        return direction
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


def _by_feature(
    cache: MaiaCache, name: str, sae: SAE, direction: Float[Tensor, "batch token d_model"]
) -> Float[Tensor, "batch feature"]:
    point, pooled = cache.model.point(name), is_pooled(sae)
    slopes = point.to_vectors(_direction_at(cache.model, name, direction), pooled=False).to(
        sae.W_dec
    )
    features = with_frozen(
        sae, lambda: sae.encode(point.to_vectors(cache[name], pooled).to(sae.W_dec))
    )
    rows = decoder_rows(sae, torch.arange(sae.cfg.d_sae))
    return features * (slopes.sum(1) @ rows.T) if pooled else (features * (slopes @ rows.T)).sum(1)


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
