from .changes import Changes
from .config import OthelloConfig
from .games import Games
from .labels import label_boards
from .model import HookedOthello, OthelloOutput
from .neurons import neuron_boards
from .pictures import plot_board
from .rules import SQUARE_NAMES, TOKEN_NAMES
from .notation import by_square

__all__ = [
    "SQUARE_NAMES",
    "TOKEN_NAMES",
    "by_square",
    "Changes",
    "Games",
    "HookedOthello",
    "OthelloConfig",
    "OthelloOutput",
    "label_boards",
    "neuron_boards",
    "plot_board",
]
