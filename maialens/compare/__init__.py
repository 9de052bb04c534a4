"""Two networks side by side: how alike their layers are, and one's layers run on the other's."""

from maialens.compare.likeness import similarity
from maialens.compare.stitching import Stitch, stitch

__all__ = ["Stitch", "similarity", "stitch"]
