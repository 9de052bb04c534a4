"""Hooked layers that several networks use."""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks import kernels
from maialens.hooks.axes import Axis
from maialens.hooks.forward_pass import fast_paths_are_on, shared_while_clean
from maialens.hooks.point import Point, has_torch_hooks

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def module_list(modules: Iterable[ModuleT]) -> Sequence[ModuleT]:
    """An `nn.ModuleList` whose members keep their type."""
    return cast(Sequence[ModuleT], nn.ModuleList(modules))


class Linear(nn.Linear):
    def forward(self, input: Float[Tensor, "*batch n_in"]) -> Float[Tensor, "*batch n_out"]:
        return shared_while_clean(self, self._product, input)

    def _product(self, x: Tensor) -> Tensor:
        if fast_paths_are_on():
            return kernels.linear(x, self.weight, self.bias)
        return super().forward(x)


class LayerNorm(nn.Module):
    """As in TransformerLens, `hook_normalized` comes before the gain and the bias."""

    weight: Tensor
    bias: Tensor

    def __init__(self, d_model: int, affine: bool = True, **leading_axes: Axis) -> None:
        """Without `affine` the gain stays 1 and the bias 0: TransformerLens's `LNPre`."""
        super().__init__()
        self.eps = 1e-5
        for name, value in (("weight", torch.ones(d_model)), ("bias", torch.zeros(d_model))):
            if affine:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value, persistent=False)
        self.hook_scale = Point(**leading_axes, scale=1)
        self.hook_normalized = Point(**leading_axes, d_model=d_model)

    @property
    def w(self) -> Float[Tensor, " d_model"]:
        return self.weight

    @property
    def b(self) -> Float[Tensor, " d_model"]:
        return self.bias

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        out = self.without_hooks(x)
        if not (self.hook_scale.hooked or self.hook_normalized.hooked):
            return out
        centred = self.centred(x)
        scale = (centred.square().mean(-1, keepdim=True) + self.eps).sqrt()
        # Adding only the change keeps the output exact under a hook that just looks.
        change = self.hook_normalized(centred / self.hook_scale(scale)) - centred / scale
        return out + change * self.weight

    def centred(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return x - x.mean(-1, keepdim=True)

    def without_hooks(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class ConvNorm(nn.Module):
    """A 3x3 convolution and its BatchNorm."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(n_in, n_out, kernel_size=3, padding=1, bias=False)
        self.conv.weight.data = self.conv.weight.data.contiguous(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(n_out)

    def forward(self, x: Float[Tensor, "batch n_in 8 8"]) -> Float[Tensor, "batch n_out 8 8"]:
        norm = self.norm
        if norm.training:
            return norm(self.conv(kernels.channels_last(x)))
        if has_torch_hooks(self.conv) or has_torch_hooks(norm):
            # On MPS, BatchNorm's backward pass is wrong for channels-last input.
            return norm(self.conv(kernels.channels_last(x)).contiguous())
        # Worked out afresh in each call, so that it follows weights that have been edited.
        gain = norm.weight * (norm.get_buffer("running_var") + norm.eps).rsqrt()
        bias = norm.bias - norm.get_buffer("running_mean") * gain
        return kernels.convolve(x, self.conv.weight, gain, bias)
