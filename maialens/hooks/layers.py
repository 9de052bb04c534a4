"""Hooked layers that several networks use."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks.point import Point


class LayerNorm(nn.Module):
    """As in TransformerLens, `hook_normalized` comes before the gain and the bias."""

    def __init__(self, d_model: int, eps: float = 1e-5, **leading_axes: int) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(d_model))
        self.bias = nn.Parameter(torch.zeros(d_model))
        self.hook_scale = Point(**leading_axes, scale=1)
        self.hook_normalized = Point(**leading_axes, d_model=d_model)

    @property
    def w(self) -> Float[Tensor, " d_model"]:
        return self.weight

    @property
    def b(self) -> Float[Tensor, " d_model"]:
        return self.bias

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        normalized = F.layer_norm(x, self.weight.shape, eps=self.eps)
        if self.hook_scale.hooked:
            scale = (x.var(-1, correction=0, keepdim=True) + self.eps).sqrt()
            # The ratio is exactly 1 unless a hook changes it, so caching changes no output.
            normalized = normalized * (scale / self.hook_scale(scale))
        return torch.addcmul(self.bias, self.hook_normalized(normalized), self.weight)


def board_point(n_channels: int) -> Point:
    """A hook point in a CNN. Ranks are counted from the mover's side."""
    return Point(channel=n_channels, rank=8, file=8)


class ConvNorm(nn.Module):
    """A 3x3 convolution and its BatchNorm."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(n_in, n_out, kernel_size=3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(n_out)

    def forward(self, x: Float[Tensor, "batch n_in 8 8"]) -> Float[Tensor, "batch n_out 8 8"]:
        return self.norm(self.conv(x.contiguous(memory_format=torch.channels_last)))
