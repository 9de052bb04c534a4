"""Everything that decides a reproduction's result, besides the model and the data."""

from dataclasses import dataclass

from maialens import SAETraining

# The paper trains for 10,000 steps, checks every 500 and has a patience of 10.
_SHORT_TRAINING = SAETraining(steps=1500, check_every=250, patience=3)


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    choosing_share: float = 0.35
    """Of the games: they train the SAEs and choose features and strength. The rest are reported."""
    n_sae_positions: int = 60_000
    """At most, with those for early stopping."""
    n_cases: int = 500
    """Reading stops once this many held-out positions have passed the paper's filters."""
    max_positions: int = 2_000_000
    """Or once this many have been read."""
    engine_depth: int = 8
    """For Stockfish, where it is asked."""
    sae: SAETraining = _SHORT_TRAINING
    strengths: tuple[float, ...] = (0.1, 0.2, 0.5, 1, 2, 5, 10)
    """The length of the added vector, in units of the activations' per-dimension spread."""
    n_random_runs: int = 10
