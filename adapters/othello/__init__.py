"""Othello-GPT (Li et al., 2022; Nanda, Lee and Wattenberg, 2023): the game, and the network."""

from maialens_adapters.othello.config import OthelloConfig
from maialens_adapters.othello.games import Games
from maialens_adapters.othello.model import HookedOthello, OthelloOutput

__all__ = ["Games", "HookedOthello", "OthelloConfig", "OthelloOutput"]
