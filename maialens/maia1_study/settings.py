"""The sizes and choices of the study."""

from dataclasses import dataclass

from maialens import SAETraining
from maialens.reports.chess_study.settings import CommonSettings

_CROSSCODER = SAETraining("topk", width=512, k=12, steps=1600, lr=4e-3)


@dataclass(frozen=True)
class Settings(CommonSettings):
    """The sizes and choices of the study of Maia-1.

    >>> Settings().sae.width, Settings(n_openings=1000).n_openings
    (512, 1000)
    """

    hook: str = "cnn.blocks.4.hook_resid_post"
    """Where the dictionaries read each square, and where the networks are steered."""
    sae: SAETraining = _CROSSCODER
    """How a crosscoder is trained. Its seed follows from `seed`."""
    n_sae_positions: int = 33_000
    """The number of positions that are drawn from the training games."""
    n_dictionary_positions: int = 6000
    """How many of those train the crosscoders, with all 64 squares of each."""
    n_choosing_positions: int = 3000
    """How many of those are used to pick each concept's features, and to train its probes."""
    n_held_out: int = 3000
    """The number of held-out positions on which AUCs and KL divergences are reported."""
    n_cases: int = 300
    """The number of held-out cases at which the search for them stops."""
    strengths: tuple[float, ...] = (2, 4, 8, 16, 32)
    """The lengths at which a direction is added, in units of the activation's spread."""
    n_random_runs: int = 10
    """How many times each random control is drawn."""
    n_for_use: int = 600
    """The most held-out examples of each concept in which its features are removed."""
    n_removals: int = 128
    """The number of held-out positions in which every feature is removed in turn."""
    n_tuning_positions: int = 20_000
    """How many of the training positions the ladder's rungs are trained on."""
    tuning_steps: int = 300
    """The number of steps for which each rung of the ladder is trained."""
    n_openings: int = 350
    """The number of openings in a match. Each is played twice."""
