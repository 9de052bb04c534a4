"""Positions, moves, ratings, concepts, game files and engine evaluations. Knows no network."""

import lazy_loader

# For `from maialens import concepts`.
__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["concepts"])
