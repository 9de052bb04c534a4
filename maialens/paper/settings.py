"""Everything that decides a reproduction's result, besides the model and the data."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from maialens import SAETraining

ProtocolName = Literal["default", "paper", "authors"]

_SHORT = SAETraining(steps=1500, check_every=150)
_SHORT_GRID = SAETraining(steps=200, batch_size=256, lr=4e-3)
# The paper's steps, checks and patience. It names no batch size; this is its authors'.
_FULL = SAETraining(steps=10_000, batch_size=8192, check_every=500, patience=10)


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    protocol: ProtocolName = "default"
    """How features are steered; see `maialens.paper.protocols`."""
    strict: bool = False
    """Read the games through Maia-2's own filter and balancing."""
    choosing_share: float = 0.35
    """Of the games: they train the SAEs and choose features and strength. The rest are reported."""
    n_sae_positions: int = 44_000
    """At most, with those for early stopping; an eleventh of them for each rating level."""
    n_choosing_positions: int = 44_000
    """How many of those choose each concept's feature, and train its probe."""
    n_held_out: int = 8000
    """Positions of all kinds on which AUCs are reported."""
    n_per_square: int = 300
    """At most so many further positions with a threat on each square."""
    n_all_levels: int = 1500
    """Positions that run at every level, or under every control, without being cases."""
    n_cases: int = 500
    """The search stops once this many held-out positions have passed the paper's filters."""
    max_positions: int = 2_000_000
    """No pass reads more than this."""
    engine_depth: int = 8
    """For Stockfish, where it is asked."""
    sae: SAETraining = _SHORT
    grid: SAETraining = _SHORT_GRID
    widths: tuple[float, ...] = (1, 2, 4, 8)
    """Of the grid, as multiples of the stream's width."""
    alphas: tuple[float, ...] = (0.5, 1, 5, 10)
    """Of the grid. They stand to our choice, 1, as the paper's four do to its choice."""
    strengths: tuple[float, ...] = (0.1, 0.2, 0.5, 1, 2, 5, 10)
    n_random_runs: int = 10

    @classmethod
    def full(cls, **changes: Any) -> Self:
        """The paper's sizes."""
        sizes: dict[str, Any] = {
            "strict": True,
            "n_sae_positions": 2_000_000,
            "n_choosing_positions": 200_000,
            "n_held_out": 50_000,
            "n_per_square": 1000,
            "n_all_levels": 20_000,
            "n_cases": 4750,
            "max_positions": 30_000_000,
            "sae": _FULL,
            "grid": _FULL,
        }
        return cls(**sizes | changes)

    def __post_init__(self) -> None:
        if self.protocol not in get_args(ProtocolName):
            raise ValueError(f"protocol={self.protocol!r} is not one of {get_args(ProtocolName)}.")
        if self.n_random_runs < 2:
            raise ValueError("An interval over random runs needs n_random_runs of 2 or more.")
