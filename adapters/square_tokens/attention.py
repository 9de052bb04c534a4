"""Attention with a geometric bias: Maia-3's GAB, and Leela's smolgen."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks.layers import Linear
from maialens.hooks.point import Point
from maialens.hooks.read_only import read_only
from maialens.hooks.transformer import Attention, Scores, Stream, score_point
from maialens_adapters.square_tokens.config import SquareConfig

Activation = Callable[[Tensor], Tensor]


class Geometry(nn.Module):
    """Reads the whole board, and gives each head its weights for the shared templates."""

    def __init__(self, cfg: SquareConfig, act_fn: Activation, eps: float, *, bias: bool) -> None:
        """`bias` says whether the layer that summarises each square has one."""
        super().__init__()
        self.act_fn, self.n_heads, per_square = act_fn, cfg.n_heads, cfg.d_square_summary
        self.compress = Linear(cfg.d_model, per_square, bias) if per_square else None
        self.hidden = Linear(64 * per_square or cfg.d_model, cfg.d_board_summary)
        self.ln_hidden = nn.LayerNorm(cfg.d_board_summary, eps)
        self.out = Linear(cfg.d_board_summary, cfg.n_heads * cfg.n_templates)
        self.ln_out = nn.LayerNorm(cfg.n_heads * cfg.n_templates, eps)

    def forward(self, x: Stream) -> Float[Tensor, "batch head template"]:
        summary = x.mean(1) if self.compress is None else self.compress(x).flatten(1)
        hidden = self.ln_hidden(self.act_fn(self.hidden(summary)))
        return self.ln_out(self.act_fn(self.out(hidden))).unflatten(1, (self.n_heads, -1))


class GeometricAttention(Attention):
    """Its scores are `hook_content`, from queries and keys, plus `hook_geometry`."""

    def __init__(self, cfg: SquareConfig, geometry: Geometry | None, *, bias: bool) -> None:
        super().__init__(cfg, bias=bias, causal=False)
        self.geometry = geometry
        if not bias:
            self.out.register_parameter("bias", None)

    def define_scores(self, cfg: SquareConfig) -> None:
        self.hook_content = score_point(cfg)
        self.hook_geometry = score_point(cfg)

    def scores(self, from_queries: Scores, x: Stream, context: nn.Linear) -> Scores:
        """`context` is the layer that holds the templates."""
        if self.geometry is None:
            geometry = torch.zeros_like(from_queries)
        else:
            geometry = context(self.geometry(x)).view(from_queries.shape)
        return self.hook_content(from_queries) + self.hook_geometry(geometry)

    @property
    def sources(self) -> dict[str, tuple[Point, ...]]:
        return {"content": (self.hook_content,), "geometry": (self.hook_geometry,)}

    def scores_from(self, *activations: Tensor) -> Scores:
        return activations[0]

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        if self.out.bias is None:
            zeros = self.out.weight.new_zeros(self.out.out_features)
            return read_only(zeros, "This network has no such bias.")
        return self.out.bias
