"""Hooks, sparse autoencoders and steering for Maia-2."""

import lazy_loader

# Names load on first use, from the list in `__init__.pyi`: torch and SAE-Lens take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
