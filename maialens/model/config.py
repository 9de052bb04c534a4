"""The sizes of a Maia-2 network."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class MaiaConfig:
    """The defaults are the released networks'. Names are TransformerLens's where it has one."""

    n_channels: int = 256
    """The width of the CNN."""
    n_cnn_blocks: int = 5
    n_ctx: int = 8
    """The number of tokens. Each is one channel of the CNN's output, not a square."""
    d_model: int = 1024
    n_layers: int = 2
    n_heads: int = 16
    d_mlp: int = 1024
    d_skill: int = 128
    """The width of one rating's embedding."""
    d_value: int = 128
    """The width of the value head's hidden layer."""
    device: str = "cpu"

    # Checkpoints do not record the number of heads, so their width is fixed.
    d_head: ClassVar[int] = 64
    # Read by TransformerLens's cache and patching functions.
    attn_only: ClassVar[bool] = False
    normalization_type: ClassVar[str] = "LN"
    n_key_value_heads: ClassVar[None] = None
