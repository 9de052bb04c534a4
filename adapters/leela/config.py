"""The sizes and activation functions of a Leela network."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from maialens_adapters.square_tokens.attention import Activation
from maialens_adapters.square_tokens.config import SquareConfig

ActivationName = Literal["relu", "mish", "swish", "squared_relu"]


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


ACTIVATIONS: dict[ActivationName, Activation] = {
    "relu": F.relu,
    "mish": F.mish,
    "swish": F.silu,
    "squared_relu": _squared_relu,
}


@dataclass(frozen=True)
class LeelaConfig(SquareConfig):
    """The sizes of a Leela network. The defaults are those of no released network."""

    d_square_summary: int = 32
    """How many numbers smolgen, the geometric bias, reads from each square."""
    d_board_features: int = 0
    """How many features the dense embedding computes for each square from the whole board. With
    0, the network has the older embedding, whose features are a fixed map of the squares."""
    d_embed_mlp: int = 512
    """The number of neurons in the dense embedding's MLP."""
    gated: bool = True
    """Whether the embedding has a learned gain and offset for each square."""
    d_policy_embed: int = 256
    """The width of the policy head's first layer."""
    d_value: tuple[int, int] = (32, 128)
    """The widths of the value head's layer on each square, and of its hidden layer."""
    d_moves_left: tuple[int, int] = (8, 128)
    """The same two widths for the moves-left head."""
    activation: ActivationName = "mish"
    """The activation function in the embedding and the heads."""
    mlp_activation: ActivationName = "mish"
    """The activation function in the MLPs."""
    smolgen_activation: ActivationName = "swish"
    """The activation function in smolgen."""
