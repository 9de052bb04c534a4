"""Everything that decides a reproduction's result, besides the model and the data."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

from maialens import SAETraining
from maialens.reports.chess_study.settings import FULL_TRAINING, CommonSettings

ProtocolName = Literal["default", "squares", "paper", "authors"]

_SHORT_GRID = SAETraining(steps=200, batch_size=256, lr=4e-3)


@dataclass(frozen=True)
class Settings(CommonSettings):
    """The sizes and choices of a reproduction. The defaults take minutes on a CPU.

    A *case* is a position with a threat that the model answers only from some rating level up.
    The cases make up the paper's intervention set, on which the steering experiments run.

    >>> Settings().n_cases, Settings.full(seed=1).n_cases
    (500, 4750)
    """

    protocol: ProtocolName | None = None
    """How features are steered: our way, on all tokens or on one square; by the paper's equations;
    or as its authors' code does. Unless it is given, it is `"squares"` for a model whose tokens
    are squares, and else `"default"`. See `maialens.paper.protocols`."""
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

    _AT_FULL_SIZE: ClassVar = {"n_per_square": 1000, "n_cases": 4750, "grid": FULL_TRAINING}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.protocol not in (None, *get_args(ProtocolName)):
            raise ValueError(f"protocol={self.protocol!r} is not one of {get_args(ProtocolName)}.")
        try:
            replace(self.grid, alpha=1)
        except ValueError:
            raise ValueError(
                f"The grid varies alpha, which {self.grid.architecture!r} does not use."
            ) from None
        if self.n_random_runs < 2:
            raise ValueError("An interval over random runs needs n_random_runs of 2 or more.")
