"""A pre-norm transformer block, with TransformerLens's classic hook points and weight names."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from maialens.hooks.layers import LayerNorm
from maialens.hooks.point import Point
from maialens.hooks.reuse import Linear
from maialens.hooks.staged import Stage

Stream = Float[Tensor, "batch token d_model"]
ByHead = Float[Tensor, "batch token head d_head"]
Config = Any
"""A model's config, with TransformerLens's names: `n_ctx`, `d_model`, `n_heads`, and so on."""


def head_point(cfg: Config) -> Point:
    return Point(token=cfg.n_ctx, head=cfg.n_heads, d_head=cfg.d_head)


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
        self.hook_attn_scores = Point(head=cfg.n_heads, query=cfg.n_ctx, key=cfg.n_ctx)
        self.hook_pattern = Point(head=cfg.n_heads, query=cfg.n_ctx, key=cfg.n_ctx)
        self.hook_z = head_point(cfg)
        self.hook_result = Point(token=cfg.n_ctx, head=cfg.n_heads, d_model=cfg.d_model)

    def define_queries(self, cfg: Config) -> None:
        """Where a subclass adds the layers and hook points that its `queries` use."""

    def queries(self, from_stream: ByHead, context: Any) -> ByHead:
        return from_stream

    def forward(self, x: Stream, context: Any = None) -> Stream:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, self.d_head)).unbind(2)
        q = self.hook_q(self.queries(q, context))
        q, k, v = (part.transpose(1, 2) for part in (q, self.hook_k(k), self.hook_v(v)))
        scores = q @ k.mT * self.d_head**-0.5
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
        return self._by_head(self.qkv.weight.chunk(3)[0])

    @property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return self._by_head(self.qkv.weight.chunk(3)[1])

    @property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return self._by_head(self.qkv.weight.chunk(3)[2])

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self._by_head(self.out.weight.T).mT

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        return self.out.bias

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def _by_head(self, weight: Float[Tensor, "d_heads d"]) -> Float[Tensor, "head d d_head"]:
        return weight.unflatten(0, (self.n_heads, self.d_head)).mT


class MLP(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.up = Linear(cfg.d_model, cfg.d_mlp)
        self.hook_pre = Point(token=cfg.n_ctx, neuron=cfg.d_mlp)
        self.hook_post = Point(token=cfg.n_ctx, neuron=cfg.d_mlp)
        self.down = Linear(cfg.d_mlp, cfg.d_model)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.hook_post(F.gelu(self.hook_pre(self.up(x)))))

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
    def __init__(self, cfg: Config, attention: Attention) -> None:
        super().__init__()
        affine = cfg.normalization_type == "LN"
        self.hook_resid_pre = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.ln1 = LayerNorm(cfg.d_model, affine, token=cfg.n_ctx)
        self.attn = attention
        self.hook_attn_out = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.hook_resid_mid = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.ln2 = LayerNorm(cfg.d_model, affine, token=cfg.n_ctx)
        self.mlp = MLP(cfg)
        self.hook_mlp_out = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.hook_resid_post = Point(token=cfg.n_ctx, d_model=cfg.d_model)

    def stages(self, context: Any = None) -> list[Stage]:
        """`context` goes to the attention's `queries`."""
        return [
            self.hook_resid_pre,
            lambda x: x + self.hook_attn_out(self.attn(self.ln1(x), context)),
            self.hook_resid_mid,
            lambda x: x + self.hook_mlp_out(self.mlp(self.ln2(x))),
            self.hook_resid_post,
        ]
