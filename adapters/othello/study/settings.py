"""Everything that decides the study's result, besides the model."""

from dataclasses import dataclass

from maialens import ProbeTraining, SAETraining

_LINEAR = ProbeTraining(C=10, batch_size=1024, max_iterations=400, lr=0.1)
# Li et al.'s interventions use this width.
_MLP = ProbeTraining(hidden=128, C=10, batch_size=1024, max_iterations=800, lr=0.04)
_SAE = SAETraining("batchtopk", width=1024, k=32, steps=1000, check_every=1000)


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    n_games: int = 2400
    """For probes: three quarters train them, and the rest score them."""
    n_legality_games: int = 1000
    n_cases: int = 500
    """For each reported intervention; half as many late in the game, and in the centre."""
    n_tuning_cases: int = 128
    """From other games. They choose an intervention's layers and strength."""
    n_saliency_positions: int = 24
    linear: ProbeTraining = _LINEAR
    mlp: ProbeTraining = _MLP
    widths: tuple[int, ...] = (2, 8, 32, 128, 512)
    """Of the MLP probe."""
    descent_steps: int = 30
    descent_lrs: tuple[float, ...] = (0.005, 0.015, 0.045)
    descent_others: tuple[float, ...] = (0.2, 1)
    """Weights of the other squares' loss. The first is Li et al.'s."""
    amounts: tuple[float, ...] = (0.5, 1, 2, 3, 5, 8)
    """Lengths of a linear edit, in units of the stream's per-dimension spread."""
    sae: SAETraining = _SAE
