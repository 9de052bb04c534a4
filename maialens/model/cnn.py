"""The convolutional trunk: most of the work, and none of it depends on a rating."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.board.encoding import N_PLANES
from maialens.hooks.layers import ConvNorm, module_list
from maialens.hooks.staged import Stage
from maialens.model.chess_model import board_point
from maialens.model.config import MaiaConfig


class ResidualBlock(nn.Module):
    def __init__(self, n_channels: int) -> None:
        super().__init__()
        self.hook_resid_pre = board_point(n_channels)
        self.first = ConvNorm(n_channels, n_channels)
        self.hook_hidden = board_point(n_channels)
        self.second = ConvNorm(n_channels, n_channels)
        self.hook_resid_post = board_point(n_channels)

    def stages(self) -> list[Stage]:
        return [self.hook_resid_pre, self._add_branch, self.hook_resid_post]

    def _add_branch(
        self, x: Float[Tensor, "batch channel 8 8"]
    ) -> Float[Tensor, "batch channel 8 8"]:
        return (self.second(self.hook_hidden(self.first(x).relu())) + x).relu()


class CNN(nn.Module):
    def __init__(self, cfg: MaiaConfig) -> None:
        super().__init__()
        self.stem = ConvNorm(N_PLANES, cfg.n_channels)
        self.hook_stem = board_point(cfg.n_channels)
        self.blocks = module_list(ResidualBlock(cfg.n_channels) for _ in range(cfg.n_cnn_blocks))
        self.out = ConvNorm(cfg.n_channels, cfg.n_ctx)
        self.hook_out = board_point(cfg.n_ctx)

    def stages(self) -> list[Stage]:
        blocks = [stage for block in self.blocks for stage in block.stages()]
        return [self.stem, torch.relu, self.hook_stem, *blocks, self.out, self.hook_out]
