"""The sizes of a Maia-2 network."""

from dataclasses import dataclass
from typing import ClassVar

from maialens.hooks import axes


@dataclass(frozen=True)
class MaiaConfig:
    """The sizes of a Maia-2 network. The defaults are those of the released networks.

    >>> MaiaConfig(n_channels=64, d_model=256).n_heads
    16
    """

    n_channels: int = 256
    """The number of channels in the CNN."""
    n_cnn_blocks: int = 5
    """The number of residual blocks in the CNN."""
    n_ctx: int = 8
    """The number of tokens. Each is one channel of the CNN's output, not a square."""
    d_model: int = 1024
    """The width of the transformer's residual stream."""
    n_layers: int = 2
    """The number of transformer blocks."""
    n_heads: int = 16
    """The number of attention heads in each block. Each is 64 wide."""
    d_mlp: int = 1024
    """The number of neurons in each block's MLP."""
    d_skill: int = 128
    """The width of one rating's embedding."""
    d_value: int = 128
    """The width of the value head's hidden layer."""
    device: str = "cpu"
    """Where the weights are, for TransformerLens to read. Use `model.to(device)` to move them."""

    # Checkpoints do not record the number of heads, so their width is fixed.
    d_head: ClassVar[int] = 64
    # Read by TransformerLens's cache and patching functions.
    attn_only: ClassVar[bool] = False
    normalization_type: ClassVar[str] = "LN"
    n_key_value_heads: ClassVar[None] = None

    @property
    def tokens(self) -> dict[str, axes.Axis]:
        """The axis along which the residual stream has its tokens."""
        return {"token": axes.Axis(self.n_ctx, "place", takes_pos_slice=True)}
