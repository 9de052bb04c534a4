"""The sizes of an Othello-GPT."""

from dataclasses import dataclass
from typing import ClassVar

from maialens_adapters.othello.rules import N_MOVES, N_TOKENS


@dataclass(frozen=True)
class OthelloConfig:
    """The defaults are the released networks'. Names are TransformerLens's."""

    n_layers: int = 8
    d_model: int = 512
    n_heads: int = 8
    d_head: int = 64
    d_mlp: int = 2048
    device: str = "cpu"

    n_ctx: ClassVar[int] = N_MOVES - 1
    d_vocab: ClassVar[int] = N_TOKENS
    normalization_type: ClassVar[str] = "LNPre"
    """The norms' gains and biases are folded into the weights that read from them."""
    attn_only: ClassVar[bool] = False
    n_key_value_heads: ClassVar[None] = None


MINI = OthelloConfig(n_layers=6, d_model=192, n_heads=8, d_head=24, d_mlp=384)
