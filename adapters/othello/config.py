"""The sizes of an Othello-GPT."""

from dataclasses import dataclass
from typing import ClassVar

from maialens.hooks import axes
from maialens_adapters.othello.rules import N_MOVES, N_TOKENS


@dataclass(frozen=True)
class OthelloConfig:
    """The sizes of an Othello-GPT. The defaults are those of the released networks."""

    n_layers: int = 8
    """The number of transformer blocks."""
    d_model: int = 512
    """The width of the residual stream."""
    n_heads: int = 8
    """The number of attention heads in each block."""
    d_head: int = 64
    """The width of each head."""
    d_mlp: int = 2048
    """The number of neurons in each block's MLP."""
    device: str = "cpu"
    """Where the weights are, for TransformerLens to read. Use `model.to(device)` to move them."""

    n_ctx: ClassVar[int] = N_MOVES - 1
    """The most tokens that a model reads: all of a game's moves but the last."""
    d_vocab: ClassVar[int] = N_TOKENS
    """The number of tokens: one for padding, and one for each square outside the centre."""
    normalization_type: ClassVar[str] = "LNPre"
    """The norms' gains and biases are folded into the weights that read from them."""
    attn_only: ClassVar[bool] = False
    """Tells TransformerLens that the blocks have MLPs."""
    n_key_value_heads: ClassVar[None] = None
    """Tells TransformerLens that every head has its own keys and values."""

    @property
    def tokens(self) -> dict[str, axes.Axis]:
        """The axis along which the residual stream has its tokens."""
        return {"token": axes.tokens(self.n_ctx)}


MINI = OthelloConfig(n_layers=6, d_model=192, n_heads=8, d_head=24, d_mlp=384)
