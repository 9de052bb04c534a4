"""A pre-norm transformer block, with TransformerLens's classic hook points and weight names."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from maialens.hooks.axes import Axis, attention_axes, units
from maialens.hooks.layers import LayerNorm, Linear
from maialens.hooks.point import Point
from maialens.hooks.read_only import read_only
from maialens.hooks.staged import Stage

Stream = Float[Tensor, "batch token d_model"]
ByHead = Float[Tensor, "batch token head d_head"]
Scores = Float[Tensor, "batch head query key"]
HeadInputs = Mapping[str, Float[Tensor, "batch token head d_model"]]
"""For `"q"`, `"k"` or `"v"`: how hooks have changed the normalised stream that each head reads."""


class Config(Protocol):
    """A transformer's sizes, under TransformerLens's names."""

    @property
    def tokens(self) -> Mapping[str, Axis]:
        """The one axis along which the stream has its places, such as `token` or `square`."""

    @property
    def d_model(self) -> int: ...
    @property
    def n_heads(self) -> int: ...
    @property
    def d_head(self) -> int: ...
    @property
    def d_mlp(self) -> int: ...
    @property
    def normalization_type(self) -> str: ...


def stream_point(cfg: Config) -> Point:
    return Point(**cfg.tokens, d_model=cfg.d_model)


def head_point(cfg: Config) -> Point:
    return Point(**cfg.tokens, head=units(cfg.n_heads), d_head=cfg.d_head)


def stream_point_by_head(cfg: Config) -> Point:
    point = Point(**cfg.tokens, head=units(cfg.n_heads), d_model=cfg.d_model)
    point.only_if_hooked = True
    return point


def score_point(cfg: Config) -> Point:
    return Point(head=units(cfg.n_heads), **attention_axes(*cfg.tokens.values()))


def residual_streams(n_layers: int) -> list[str]:
    """The stream before the first block, and after each half of every block."""
    later = (f"blocks.{i}.hook_resid_{kind}" for i in range(n_layers) for kind in ("mid", "post"))
    return ["blocks.0.hook_resid_pre", *later]


class Attention(nn.Module):
    def __init__(self, cfg: Config, *, bias: bool, causal: bool) -> None:
        super().__init__()
        self.n_heads, self.d_head, self.causal = cfg.n_heads, cfg.d_head, causal
        d_heads = cfg.n_heads * cfg.d_head
        self.qkv = Linear(cfg.d_model, 3 * d_heads, bias=bias)
        self.define_queries(cfg)
        self.out = Linear(d_heads, cfg.d_model)
        self.hook_q = head_point(cfg)
        self.hook_k = head_point(cfg)
        self.hook_v = head_point(cfg)
        self.define_scores(cfg)
        self.hook_attn_scores = score_point(cfg)
        self.hook_attn_scores.is_causal = causal
        self.hook_pattern = score_point(cfg)
        self.hook_z = head_point(cfg)
        self.hook_result = stream_point_by_head(cfg)

    def define_queries(self, cfg: Any) -> None:
        """Where a subclass adds the layers and hook points that its `queries` use."""

    def queries(self, from_stream: ByHead, context: Any) -> ByHead:
        return from_stream

    def define_scores(self, cfg: Any) -> None:
        """Where a subclass adds the layers and hook points that its `scores` use."""

    def scores(self, from_queries: Scores, x: Stream, context: Any) -> Scores:
        return from_queries

    @property
    def sources(self) -> Mapping[str, tuple[Point, ...]]:
        """For each named part of the scores, if any, the hook points that `scores_from` reads.

        The first part is that of the stream's own queries and keys. Each other part lists first the
        hook point at which it enters the heads.
        """
        return {}

    def scores_from(self, *activations: Tensor) -> Scores:
        """One part of the scores, from the activations at its `sources`."""
        raise NotImplementedError

    def forward(self, x: Stream, context: Any = None, changes: Any = None) -> Stream:
        """`context` goes to `queries` and `scores`, and `changes` are `HeadInputs`."""
        projected = self.qkv(x).unflatten(-1, (3, self.n_heads, self.d_head))
        q, k, v = (
            part + einsum(changes[kind], weight, "b t head m, head m d -> b t head d")
            if changes and kind in changes
            else part
            for kind, part, weight in zip("qkv", projected.unbind(2), self._weights, strict=True)
        )
        q = self.hook_q(self.queries(q, context))
        q, k, v = (part.transpose(1, 2) for part in (q, self.hook_k(k), self.hook_v(v)))
        # Otherwise the product would make its own copy of the keys, by a slow transposition.
        scores = self.scores(q @ k.contiguous().mT * self.d_head**-0.5, x, context)
        if self.causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        pattern = self.hook_pattern(self.hook_attn_scores(scores).softmax(-1))
        z = self.hook_z((pattern @ v).transpose(1, 2))
        out = self.out(z.flatten(2))
        if self.hook_result.hooked:
            result = einsum(z, self.W_O, "b token head d, head d d_model -> b token head d_model")
            # Adding only the change keeps the output exact under a hook that just looks.
            out = out + (self.hook_result(result) - result).sum(2)
        return out

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._weights[0]

    @property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return self._weights[1]

    @property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return self._weights[2]

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self._by_head(self.out.weight.T).mT

    @property
    def b_Q(self) -> Float[Tensor, "head d_head"]:
        return self._biases[0]

    @property
    def b_K(self) -> Float[Tensor, "head d_head"]:
        return self._biases[1]

    @property
    def b_V(self) -> Float[Tensor, "head d_head"]:
        return self._biases[2]

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        return self.out.bias

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def _weights(self) -> Float[Tensor, "3 head d_model d_head"]:
        return self.qkv.weight.unflatten(0, (3, self.n_heads, self.d_head)).mT

    @property
    def _biases(self) -> Float[Tensor, "3 head d_head"]:
        shape = (3, self.n_heads, self.d_head)
        if self.qkv.bias is None:
            return read_only(self.qkv.weight.new_zeros(shape), "This network has no such bias.")
        return self.qkv.bias.view(shape)

    def _by_head(self, weight: Float[Tensor, "d_heads d"]) -> Float[Tensor, "head d d_head"]:
        return weight.unflatten(0, (self.n_heads, self.d_head)).mT


class MLP(nn.Module):
    def __init__(self, cfg: Config, act_fn: Callable[[Tensor], Tensor] = F.gelu) -> None:
        super().__init__()
        self.act_fn = act_fn
        self.up = Linear(cfg.d_model, cfg.d_mlp)
        self.hook_pre = Point(**cfg.tokens, neuron=units(cfg.d_mlp))
        self.hook_post = Point(**cfg.tokens, neuron=units(cfg.d_mlp))
        self.down = Linear(cfg.d_mlp, cfg.d_model)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.hook_post(self.act_fn(self.hook_pre(self.up(x)))))

    @property
    def W_in(self) -> Float[Tensor, "d_model neuron"]:
        return self.up.weight.T

    @property
    def b_in(self) -> Float[Tensor, " neuron"]:
        return self.up.bias

    @property
    def W_out(self) -> Float[Tensor, "neuron d_model"]:
        return self.down.weight.T

    @property
    def b_out(self) -> Float[Tensor, " d_model"]:
        return self.down.bias


class Block(nn.Module):
    """`hook_attn_in`, `hook_q_input` and its kin hold a copy of the stream for each head, and
    `hook_mlp_in` one for the MLP. They come before the norm, and reach only that reader."""

    def __init__(self, cfg: Config, attention: Attention) -> None:
        super().__init__()
        affine = cfg.normalization_type == "LN"
        self.hook_resid_pre = stream_point(cfg)
        self.hook_attn_in = stream_point_by_head(cfg)
        self.hook_q_input = stream_point_by_head(cfg)
        self.hook_k_input = stream_point_by_head(cfg)
        self.hook_v_input = stream_point_by_head(cfg)
        self.ln1 = LayerNorm(cfg.d_model, affine, **cfg.tokens)
        self.attn = attention
        self.hook_attn_out = stream_point(cfg)
        self.hook_resid_mid = stream_point(cfg)
        self.hook_mlp_in = stream_point(cfg)
        self.ln2 = LayerNorm(cfg.d_model, affine, **cfg.tokens)
        self.mlp = MLP(cfg)
        self.hook_mlp_out = stream_point(cfg)
        self.hook_resid_post = stream_point(cfg)
        for point in (self.hook_attn_in, *self.head_inputs.values(), self.hook_mlp_in):
            point.on_request = True

    @property
    def head_inputs(self) -> dict[str, Point]:
        return {"q": self.hook_q_input, "k": self.hook_k_input, "v": self.hook_v_input}

    def stages(self, context: Any = None) -> list[Stage]:
        """`context` goes to the attention's `queries`."""

        def attend(x: Stream) -> Stream:
            changes = self._changes_by_head(x, self.ln1.without_hooks)
            return x + self.hook_attn_out(self.attn(self.ln1(x), context, changes))

        return [
            self.hook_resid_pre,
            attend,
            self.hook_resid_mid,
            lambda x: x + self.hook_mlp_out(self.mlp(self.ln2(self.hook_mlp_in(x)))),
            self.hook_resid_post,
        ]

    def _changes_by_head(self, x: Stream, norm: Callable[[Tensor], Tensor]) -> HeadInputs:
        points = self.head_inputs.items()
        hooked = {kind: p for kind, p in points if p.hooked or self.hook_attn_in.hooked}
        if not hooked:
            return {}
        copies = x[:, :, None].expand(-1, -1, self.attn.n_heads, -1)
        for_all = self.hook_attn_in(copies)
        return {kind: norm(point(for_all)) - norm(copies) for kind, point in hooked.items()}
