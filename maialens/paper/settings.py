"""Everything that decides a reproduction's result, besides the model and the data."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, get_args

from maialens import SAETraining

ProtocolName = Literal["default", "paper", "authors"]

_SHORT = SAETraining(steps=1500, check_every=150)
_SHORT_GRID = SAETraining(steps=200, batch_size=256, lr=4e-3)
# The paper's steps, checks and patience. It names no batch size; this is its authors'.
_FULL = SAETraining(steps=10_000, batch_size=8192, check_every=500, patience=10)


@dataclass(frozen=True)
class CommonSettings:
    """The sizes and choices that the reproductions of both chess papers have."""

    seed: int = 0
    """The seed for the split of the games, the SAEs and the random controls."""
    strict: bool = False
    """Whether to read the games through Maia-2's own filter and balancing."""
    choosing_share: float = 0.35
    """The share of games in the training split, which trains the SAEs and on which features and
    the steering strength are picked. Results are reported on the other, held-out games."""
    n_sae_positions: int = 44_000
    """The maximum number of positions for training and validating the SAEs, split evenly over the
    11 rating levels."""
    n_choosing_positions: int = 44_000
    """How many of the SAEs' training positions are used to pick each concept's best feature and to
    train its probe."""
    n_held_out: int = 8000
    """The number of held-out positions, of all kinds, on which AUCs are reported."""
    n_all_levels: int = 1500
    """The number of ordinary positions that run at every rating level, or under every control."""
    n_cases: int = 500
    """The number of held-out cases at which the search for them stops."""
    max_positions: int = 2_000_000
    """The maximum number of positions that any pass over the games reads."""
    engine_depth: int = 8
    """Stockfish's search depth, used when no evaluations file is given."""
    sae: SAETraining = _SHORT
    """How an SAE is trained. Its seed follows from `seed` above."""
    n_saes: int = 3
    """How many SAEs are trained at the last block, each from its own seed. Every estimate about
    features is their mean, with an interval that covers the spread between them."""

    _AT_FULL_SIZE: ClassVar[dict[str, Any]] = {}

    @classmethod
    def full(cls, **changes: object) -> Self:
        """The paper's own sizes, with Maia-2's filter.

        Args:
            **changes: Fields to set otherwise.

        Returns:
            The settings that `--full` uses.
        """
        sizes: dict[str, Any] = {
            "strict": True,
            "n_sae_positions": 2_000_000,
            "n_choosing_positions": 200_000,
            "n_held_out": 50_000,
            "n_all_levels": 20_000,
            "max_positions": 30_000_000,
            "sae": _FULL,
        }
        sizes.update(cls._AT_FULL_SIZE | changes)
        return cls(**sizes)

    def __post_init__(self) -> None:
        if self.n_saes < 1:
            raise ValueError("n_saes must be 1 or more.")


@dataclass(frozen=True)
class Settings(CommonSettings):
    """The sizes and choices of a reproduction. The defaults take minutes on a CPU.

    A *case* is a position with a threat that the model answers only from some rating level up.
    The cases make up the paper's intervention set, on which the steering experiments run.

    >>> Settings().n_cases, Settings.full(seed=1).n_cases
    (500, 4750)
    """

    protocol: ProtocolName = "default"
    """How features are steered: our way, by the paper's equations, or as its authors' code does.
    See `maialens.paper.protocols`."""
    n_per_square: int = 300
    """The maximum number of further held-out positions with a threat on each square."""
    grid: SAETraining = _SHORT_GRID
    """How the SAEs of the grid search are trained. `widths`, `alphas` and `seed` take the place of
    its width, alpha and seed."""
    widths: tuple[float, ...] = (1, 2, 4, 8)
    """The grid's numbers of features, as multiples of the residual stream's width."""
    alphas: tuple[float, ...] = (0.5, 1, 5, 10)
    """The grid's sparsity penalties. Their ratios to the default of 1 are the paper's."""
    strengths: tuple[float, ...] = (0.1, 0.2, 0.5, 1, 2, 5, 10)
    """The steering strengths that are tried. One is picked on the training split."""
    n_random_runs: int = 10
    """The number of times that each random control is drawn. It must be at least 2."""

    _AT_FULL_SIZE: ClassVar = {"n_per_square": 1000, "n_cases": 4750, "grid": _FULL}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.protocol not in get_args(ProtocolName):
            raise ValueError(f"protocol={self.protocol!r} is not one of {get_args(ProtocolName)}.")
        try:
            replace(self.grid, alpha=1)
        except ValueError:
            raise ValueError(
                f"The grid varies alpha, which {self.grid.architecture!r} does not use."
            ) from None
        if self.n_random_runs < 2:
            raise ValueError("An interval over random runs needs n_random_runs of 2 or more.")
