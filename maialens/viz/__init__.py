"""Results to pictures. Computes nothing, and fetches nothing from the network."""

from maialens.viz.attention import attention, attention_from
from maialens.viz.boards import before_after, square_map
from maialens.viz.notebook import rating_slider

__all__ = ["attention", "attention_from", "before_after", "rating_slider", "square_map"]
