from .changes import Changes
from .config import OthelloConfig
from .games import Games
from .labels import label_boards
from .model import HookedOthello, OthelloOutput
from .neurons import neuron_boards
from .notation import by_square
from .pictures import plot_board
from .rules import SQUARE_NAMES, TOKEN_NAMES

__all__ = [
    "SQUARE_NAMES",
    "TOKEN_NAMES",
    "Changes",
    "Games",
    "HookedOthello",
    "OthelloConfig",
    "OthelloOutput",
    "by_square",
    "label_boards",
    "neuron_boards",
    "plot_board",
]
