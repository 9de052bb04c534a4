"""The skill-aware transformer block. Ratings enter the network at its queries, and only there."""

from collections.abc import Callable

import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from maialens.hooks.layers import LayerNorm
from maialens.hooks.point import Point
from maialens.hooks.staged import Stage
from maialens.model.config import MaiaConfig

Stream = Float[Tensor, "batch token d_model"]
Skill = Float[Tensor, "batch both_skills"]


class Attention(nn.Module):
    def __init__(self, cfg: MaiaConfig) -> None:
        super().__init__()
        self.n_heads, self.d_head = cfg.n_heads, cfg.d_head
        d_heads = cfg.n_heads * cfg.d_head
        self.qkv = nn.Linear(cfg.d_model, 3 * d_heads, bias=False)
        self.skill_query = nn.Linear(2 * cfg.d_skill, d_heads, bias=False)
        self.out = nn.Linear(d_heads, cfg.d_model)
        by_head = {"token": cfg.n_ctx, "head": cfg.n_heads, "d_head": cfg.d_head}
        self.hook_q_board = Point(**by_head)
        self.hook_q_skill = Point(**by_head)
        self.hook_q = Point(**by_head)
        self.hook_k = Point(**by_head)
        self.hook_v = Point(**by_head)
        self.hook_attn_scores = Point(head=cfg.n_heads, query=cfg.n_ctx, key=cfg.n_ctx)
        self.hook_pattern = Point(head=cfg.n_heads, query=cfg.n_ctx, key=cfg.n_ctx)
        self.hook_z = Point(**by_head)
        self.hook_result = Point(token=cfg.n_ctx, head=cfg.n_heads, d_model=cfg.d_model)

    def forward(self, x: Stream, skill: Skill) -> Stream:
        q_board, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, self.d_head)).unbind(2)
        q_skill = self.skill_query(skill).view(len(x), 1, self.n_heads, self.d_head).expand_as(k)
        q = self.hook_q(self.hook_q_board(q_board) + self.hook_q_skill(q_skill))
        q, k, v = (part.transpose(1, 2) for part in (q, self.hook_k(k), self.hook_v(v)))
        scores = self.hook_attn_scores(q @ k.mT * self.d_head**-0.5)
        pattern = self.hook_pattern(scores.softmax(-1))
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
    def W_Q_skill(self) -> Float[Tensor, "head both_skills d_head"]:
        return self._by_head(self.skill_query.weight)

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
    def __init__(self, cfg: MaiaConfig) -> None:
        super().__init__()
        self.up = nn.Linear(cfg.d_model, cfg.d_mlp)
        self.hook_pre = Point(token=cfg.n_ctx, neuron=cfg.d_mlp)
        self.hook_post = Point(token=cfg.n_ctx, neuron=cfg.d_mlp)
        self.down = nn.Linear(cfg.d_mlp, cfg.d_model)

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
    def __init__(self, cfg: MaiaConfig) -> None:
        super().__init__()
        self.hook_resid_pre = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.ln1 = LayerNorm(cfg.d_model, token=cfg.n_ctx)
        self.attn = Attention(cfg)
        self.hook_attn_out = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.hook_resid_mid = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.ln2 = LayerNorm(cfg.d_model, token=cfg.n_ctx)
        self.mlp = MLP(cfg)
        self.hook_mlp_out = Point(token=cfg.n_ctx, d_model=cfg.d_model)
        self.hook_resid_post = Point(token=cfg.n_ctx, d_model=cfg.d_model)

    def stages(self, skill: Callable[[], Tensor]) -> list[Stage]:
        return [
            self.hook_resid_pre,
            lambda x: x + self.hook_attn_out(self.attn(self.ln1(x), skill())),
            self.hook_resid_mid,
            lambda x: x + self.hook_mlp_out(self.mlp(self.ln2(x))),
            self.hook_resid_post,
        ]
