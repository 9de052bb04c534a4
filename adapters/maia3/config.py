"""The sizes of a Maia-3 network."""

from dataclasses import dataclass
from typing import ClassVar

from maialens_adapters.square_tokens.config import SquareConfig


@dataclass(frozen=True)
class Maia3Config(SquareConfig):
    """The sizes of a Maia-3 network. The defaults are those of the released 5M network.

    >>> Maia3Config(n_layers=2).d_model
    256
    """

    d_skill: int = 128
    """The width of one rating's embedding."""

    normalization_type: ClassVar[str] = "RMS"
