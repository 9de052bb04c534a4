"""Maia-1's weights, from a file in Leela Chess Zero's format."""

from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from maialens_adapters.lc0_files import read_net, values

# Classical input, win-draw-loss, squeeze-excitation, a convolutional policy, ReLU.
_MAIA_KIND = {"input": 1, "output": 2, "network": 4, "policy": 2, "value": 2, "activation": 0}
_BATCH_NORM_EPSILON = 1e-5


def read_weights(path: Path) -> dict[str, Tensor]:
    """Flat tensors under `HookedMaia1`'s names, with BatchNorm folded into the convolutions."""
    net = read_net(path)
    for field, expected in _MAIA_KIND.items():
        if (found := getattr(net.format.kind, field)) != expected:
            raise ValueError(
                f"{path} is not a network of Maia-1's kind, the only convolutional one that can "
                f"be run: its {field} format is lc0's number {found}, not {expected}."
            )
    weights = net.weights
    layers = {
        name: _folded(getattr(weights, name))
        for name in ("policy_hidden", "policy_head", "value_conv")
    }
    layers["cnn.stem"] = _folded(weights.stem)
    layers |= {name: _dense(weights, name) for name in ("value_hidden", "value_head")}
    for index, block in enumerate(weights.blocks):
        name = f"cnn.blocks.{index}"
        layers[f"{name}.first"], layers[f"{name}.second"] = (
            _folded(block.first),
            _folded(block.second),
        )
        for part in ("squeeze", "excite"):
            layers[f"{name}.{part}"] = _dense(block.excitation, part)
    return {
        f"{name}.{part}": tensor
        for name, pair in layers.items()
        for part, tensor in zip(("weight", "bias"), pair, strict=True)
    }


def _dense(owner: Any, name: str) -> tuple[Tensor, Tensor]:
    return values(getattr(owner, name)), values(getattr(owner, f"{name}_bias"))


def _folded(conv: Any) -> tuple[Float[Tensor, " n"], Float[Tensor, " n_out"]]:
    def read(name: str, absent: float) -> Tensor:
        return values(getattr(conv, name)) if getattr(conv, name).steps else torch.tensor(absent)

    scale = (
        read("gain", 1) / (read("variance", 1 - _BATCH_NORM_EPSILON) + _BATCH_NORM_EPSILON).sqrt()
    )
    bias = (read("bias", 0) - read("mean", 0)) * scale + read("offset", 0)
    return (values(conv.weight).view(len(bias), -1) * scale[..., None]).flatten(), bias
