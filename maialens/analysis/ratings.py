"""The same boards at several ratings, sharing all the work that no rating reaches."""

from typing import Any

from maialens.board.ratings import LEVEL_ELOS, N_LEVELS, Ratings
from maialens.hooks.contract import Inputs
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs

ALL_LEVELS = range(N_LEVELS)


def rated_batch(model: HookedModel[Any, Any], positions: Inputs, elo: Ratings = 1500) -> Any:
    """The positions with both players at a rating, for a model to which that matters."""
    if not model.takes_ratings:
        raise ValueError(f"{model.name} takes no rating, so nothing in it changes with one.")
    return model.to_tokens(positions, elo=elo)


def at_level(runs: Runs, level: int, opponent_level: int | None = None) -> Runs:
    """The runs with both players at a level, unless the opponent's is given."""
    opponent_elo = elo_of(level if opponent_level is None else opponent_level)
    return runs.rerated(runs.model.to_tokens(runs.batch, elo_of(level), opponent_elo))


def elo_of(level: int) -> int:
    if level not in ALL_LEVELS or isinstance(level, bool):
        raise ValueError(
            f"{level!r} is not a level. Levels run from 0 (below 1100) to 10 (2000 and up)."
        )
    return LEVEL_ELOS[int(level)]
