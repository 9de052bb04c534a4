from . import labels, rules, scores, training
from .changes import Changes, How
from .config import OthelloConfig
from .games import Games
from .labels import label_boards
from .model import HookedOthello, OthelloOutput
from .neurons import neuron_boards
from .notation import by_square, token_mask
from .pictures import draw_board, plot_board
from .rules import SQUARE_NAMES, TOKEN_NAMES

__all__ = [
    "SQUARE_NAMES",
    "TOKEN_NAMES",
    "Changes",
    "Games",
    "HookedOthello",
    "How",
    "OthelloConfig",
    "OthelloOutput",
    "by_square",
    "draw_board",
    "label_boards",
    "labels",
    "neuron_boards",
    "plot_board",
    "rules",
    "scores",
    "token_mask",
    "training",
]
