"""Othello-GPT (Li et al., 2022; Nanda, Lee and Wattenberg, 2023): the game, and the network."""

import lazy_loader

# Names load on first use, from the list in `__init__.pyi`: the rules need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
