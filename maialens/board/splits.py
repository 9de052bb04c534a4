"""Splitting by game, since positions of one game are too alike to stand on both sides."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from maialens.board.plies import stable_id


def split_by_game(
    game: Int[np.ndarray, " position"], shares: Sequence[float], seed: int
) -> Int[np.ndarray, " position"]:
    """Each position's part. It depends on its game and the seed alone."""
    if len(shares) < 2 or min(shares) <= 0:
        raise ValueError(
            f"A split needs two or more positive shares, such as 0.8 and 0.2, not {shares}."
        )
    games, game_of = np.unique(game, return_inverse=True)
    draws = np.array([stable_id((int(seed), game)) for game in games.tolist()]) / 2**63
    return np.searchsorted(np.cumsum(shares)[:-1] / sum(shares), draws)[game_of]
