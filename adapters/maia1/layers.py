"""The residual tower of lc0's convolutional networks."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks.kernels import channels_last
from maialens.hooks.layers import module_list
from maialens.hooks.staged import Stage
from maialens.model.chess_model import board_point
from maialens_adapters.maia1.config import Maia1Config
from maialens_adapters.maia1.encoding import N_PLANES
from maialens_adapters.square_tokens.attention import Activation

Features = Float[Tensor, "batch channel 8 8"]
ACTIVATIONS: dict[str, Activation] = {"relu": F.relu, "mish": F.mish}


class Conv(nn.Conv2d):
    def __init__(self, n_in: int, n_out: int, size: int = 3) -> None:
        super().__init__(n_in, n_out, size, padding=size // 2)

    def forward(self, input: Float[Tensor, "batch n_in 8 8"]) -> Float[Tensor, "batch n_out 8 8"]:
        return super().forward(channels_last(input))


class ResidualBlock(nn.Module):
    """Two convolutions. Squeeze-excitation, if any, gates and shifts each channel of their output
    by a function of its mean over the board."""

    def __init__(self, cfg: Maia1Config) -> None:
        super().__init__()
        self.act_fn, self.is_excited = ACTIVATIONS[cfg.activation], cfg.d_squeeze > 0
        self.hook_resid_pre = board_point(cfg.n_channels)
        self.first = Conv(cfg.n_channels, cfg.n_channels)
        self.hook_hidden = board_point(cfg.n_channels)
        self.second = Conv(cfg.n_channels, cfg.n_channels)
        if self.is_excited:
            self.squeeze = nn.Linear(cfg.n_channels, cfg.d_squeeze)
            self.excite = nn.Linear(cfg.d_squeeze, 2 * cfg.n_channels)
        self.hook_resid_post = board_point(cfg.n_channels)

    def stages(self) -> list[Stage]:
        return [self.hook_resid_pre, self._add_branch, self.hook_resid_post]

    def _add_branch(self, x: Features) -> Features:
        branch = self.second(self.hook_hidden(self.act_fn(self.first(x))))
        if not self.is_excited:
            return self.act_fn(x + branch)
        squeezed = self.act_fn(self.squeeze(branch.mean((2, 3))))
        gate, bias = self.excite(squeezed)[..., None, None].chunk(2, 1)
        return self.act_fn(torch.addcmul(x + bias, gate.sigmoid(), branch))


class Trunk(nn.Module):
    def __init__(self, cfg: Maia1Config) -> None:
        super().__init__()
        self.act_fn = ACTIVATIONS[cfg.activation]
        self.stem = Conv(N_PLANES, cfg.n_channels)
        self.hook_stem = board_point(cfg.n_channels)
        self.blocks = module_list(ResidualBlock(cfg) for _ in range(cfg.n_cnn_blocks))
        self.hook_out = board_point(cfg.n_channels)

    def stages(self) -> list[Stage]:
        blocks = [stage for block in self.blocks for stage in block.stages()]
        return [self.stem, self.act_fn, self.hook_stem, *blocks, self.hook_out]
