"""A post-norm transformer block, which normalises the stream itself after each addition to it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from maialens.hooks.axes import Axis
from maialens.hooks.layers import LayerNorm
from maialens.hooks.point import Point
from maialens.hooks.staged import Stage
from maialens.hooks.transformer import MLP, Attention, Block, Config, Stream


class RMSNorm(LayerNorm):
    """A norm that has a gain, but neither subtracts the mean nor adds a bias."""

    def __init__(self, d_model: int, **leading_axes: Axis) -> None:
        super().__init__(d_model, True, **leading_axes)
        del self.bias
        self.register_buffer("bias", torch.zeros(d_model), persistent=False)

    def centred(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return x

    def without_hooks(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class PostNormBlock(Block):
    """`resid_mid` is `ln1(resid_pre + attn_out)`, and `resid_post` is `ln2(resid_mid + mlp_out)`.

    So each stream is what the next layer reads, and is not the plain sum of what was written.
    """

    def __init__(
        self, cfg: Config, attention: Attention, act_fn: Callable[[Tensor], Tensor], eps: float
    ) -> None:
        super().__init__(cfg, attention)
        self.mlp = MLP(cfg, act_fn)
        if cfg.normalization_type == "RMS":
            self.ln1, self.ln2 = (RMSNorm(cfg.d_model, **cfg.tokens) for _ in range(2))
        self.ln1.eps = self.ln2.eps = eps
        # Hook points must be defined in the order in which they fire.
        order = [name for name in self._modules if name not in ("ln1", "ln2")]
        order.insert(order.index("hook_resid_mid"), "ln1")
        order.insert(order.index("hook_resid_post"), "ln2")
        self._modules = {name: self._modules[name] for name in order}

    def stages(self, context: Any = None) -> list[Stage]:
        def attend(x: Stream) -> Stream:
            changes = self._changes_by_head(x, norm=lambda unchanged: unchanged)
            return self.ln1(x + self.hook_attn_out(self.attn(x, context, changes)))

        return [
            self.hook_resid_pre,
            attend,
            self.hook_resid_mid,
            lambda x: self.ln2(x + self.hook_mlp_out(self.mlp(self.hook_mlp_in(x)))),
            self.hook_resid_post,
        ]


def as_last_stream(model: nn.Module, point: Point, stream: Tensor) -> Tensor:
    """What a residual stream becomes if no later layer writes to it (Sandmann et al., 2025).

    A post-norm stream still passes through the later norms, whose gains rescale each dimension as
    the heads expect. Their biases are left out, since those write. Any other stream stays as it is.
    """
    is_later = False
    for block in (module for module in model.modules() if isinstance(module, PostNormBlock)):
        is_later |= point is block.hook_resid_pre
        for norm, after in ((block.ln1, block.hook_resid_mid), (block.ln2, block.hook_resid_post)):
            if is_later:
                stream = norm.without_hooks(stream) - norm.bias
            is_later |= point is after
    return stream
