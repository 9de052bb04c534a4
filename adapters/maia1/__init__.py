"""Maia-1 (McIlroy-Young et al., KDD 2020): nine networks, one for each rating from 1100 to 1900."""

from maialens_adapters.maia1.model import HookedMaia1, Maia1Output

__all__ = ["HookedMaia1", "Maia1Output"]
