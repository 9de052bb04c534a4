"""Maia-3: transformers over the 64 squares that predict the move of a player of any rating."""

from maialens_adapters.maia3.config import Maia3Config
from maialens_adapters.maia3.model import HookedMaia3, Maia3Output

__all__ = ["HookedMaia3", "Maia3Config", "Maia3Output"]
