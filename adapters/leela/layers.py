"""Leela's embedding, and its heads for the value and for the moves left."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.board.vocabulary import FROM_SQUARE, TO_SQUARE
from maialens.hooks.axes import units
from maialens.hooks.layers import Linear
from maialens.hooks.point import Point
from maialens.hooks.transformer import MLP, Stream
from maialens_adapters.leela.config import ACTIVATIONS, LeelaConfig
from maialens_adapters.maia1.encoding import N_PLANES

EPSILON = 1e-3


class Embedding(nn.Module):
    """Gives each square features of its place, or of the whole board, beside its own planes."""

    square_map: Tensor

    def __init__(self, cfg: LeelaConfig) -> None:
        super().__init__()
        self.act_fn, self.gated = ACTIVATIONS[cfg.activation], cfg.gated
        self.is_dense = cfg.d_board_features > 0
        self.linear = Linear(N_PLANES + (cfg.d_board_features or 64), cfg.d_model)
        if self.gated:
            self.gain = nn.Parameter(torch.ones(cfg.d_model, 64))
            self.offset = nn.Parameter(torch.zeros(cfg.d_model, 64))
        if self.is_dense:
            self.preprocess = Linear(64 * 12, 64 * cfg.d_board_features)
            self.ln = nn.LayerNorm(cfg.d_model, EPSILON)
            self.mlp = MLP(replace(cfg, d_mlp=cfg.d_embed_mlp), ACTIVATIONS[cfg.mlp_activation])
            self.ln_mlp = nn.LayerNorm(cfg.d_model, EPSILON)
        else:
            # 1 wherever a queen or a knight could go.
            square_map = -torch.eye(64)
            square_map[FROM_SQUARE, TO_SQUARE] = 1
            self.register_buffer("square_map", square_map, persistent=False)

    def forward(self, planes: Float[Tensor, "batch plane 8 8"]) -> Stream:
        squares = planes.flatten(2).mT
        if self.is_dense:
            features = self.preprocess(squares[..., :12].flatten(1)).unflatten(1, (64, -1))
        else:
            features = self.square_map.expand(len(planes), -1, -1)
        x = self.act_fn(self.linear(torch.cat([squares, features], dim=-1)))
        x = self.ln(x) if self.is_dense else x
        x = x * self.gain.T + self.offset.T if self.gated else x
        return self.ln_mlp(x + self.mlp(x)) if self.is_dense else x


class BoardHead(nn.Module):
    """A layer on each square, and two on all of them together."""

    def __init__(self, cfg: LeelaConfig, widths: tuple[int, int], n_out: int) -> None:
        super().__init__()
        self.act_fn = ACTIVATIONS[cfg.activation]
        self.embed = Linear(cfg.d_model, widths[0])
        self.hidden = Linear(64 * widths[0], widths[1])
        self.hook_hidden = Point(neuron=units(widths[1]))
        self.head = nn.Linear(widths[1], n_out)

    def forward(self, x: Stream) -> Float[Tensor, "batch n_out"]:
        hidden = self.act_fn(self.hidden(self.act_fn(self.embed(x)).flatten(1)))
        return self.head(self.hook_hidden(hidden))
