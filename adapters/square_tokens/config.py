"""The sizes that every transformer over squares has."""

from dataclasses import dataclass, replace
from typing import ClassVar

from maialens.hooks.axes import Axis
from maialens.model.chess_model import SQUARES


@dataclass(frozen=True)
class SquareConfig:
    """The sizes of a transformer over squares. The defaults are those of Maia-3's 5M network."""

    d_model: int = 256
    """The width of the residual stream."""
    n_layers: int = 8
    """The number of transformer blocks."""
    n_heads: int = 8
    """The number of attention heads in each block."""
    d_head: int = 32
    """The width of each attention head."""
    d_mlp: int = 512
    """The number of neurons in each block's MLP."""
    d_square_summary: int = 0
    """How many numbers the geometric bias reads from each square. With 0, it reads the mean of the
    stream over the squares instead."""
    d_board_summary: int = 64
    """The width of the hidden layer that computes the geometric bias."""
    n_templates: int = 64
    """The number of 64 x 64 maps of which each head's geometric bias is a weighted sum. All blocks
    share them. With 0, the geometric bias is zero."""
    d_policy: int = 256
    """The width of the from-square and to-square vectors, whose product is a move's logit."""
    device: str = "cpu"
    """Where the weights are, for TransformerLens to read. Use `model.to(device)` to move them."""

    # Read by TransformerLens's cache and patching functions.
    n_ctx: ClassVar[int] = 64
    attn_only: ClassVar[bool] = False
    normalization_type: ClassVar[str] = "LN"
    n_key_value_heads: ClassVar[None] = None

    @property
    def tokens(self) -> dict[str, Axis]:
        """The axis along which the residual stream has its squares."""
        return {"square": replace(SQUARES, takes_pos_slice=True)}
