"""Networks side by side: their layers' likeness, stitching, and shared features."""

from maialens.compare.crosscoders import Crosscoder, Differences
from maialens.compare.likeness import similarity
from maialens.compare.stitching import Stitch, stitch

__all__ = ["Crosscoder", "Differences", "Stitch", "similarity", "stitch"]
