"""Splitting by game, since positions of one game are too alike to stand on both sides."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from maialens.board.plies import stable_id


def split_by_game(
    game: Int[np.ndarray, " position"], shares: Sequence[float], seed: int
) -> Int[np.ndarray, " position"]:
    """Each position's part. It depends on its game, the shares and the seed alone."""
    if len(shares) < 2 or min(shares) <= 0:
        raise ValueError(
            f"A split needs two or more positive shares, such as 0.8 and 0.2, not {shares}."
        )
    games, game_of = np.unique(game, return_inverse=True)
    # With the shares, so that splitting a part again, another way, is a fresh draw.
    salt = (int(seed), [round(share / sum(shares), 6) for share in map(float, shares)])
    draws = np.array([stable_id((salt, game)) for game in games.tolist()]) / 2**63
    return np.searchsorted(np.cumsum(shares)[:-1] / sum(shares), draws)[game_of]


def rows_of_parts(
    game: Int[np.ndarray, " position"], shares: Sequence[float], seed: int
) -> list[Bool[np.ndarray, " position"]]:
    """`split_by_game` as a mask for each part, unless these are a part of that very split."""
    part = split_by_game(game, shares, seed)
    if len(set(part)) == 1 and (shares[part[0]] / sum(shares)) ** len(set(game)) < 1e-6:
        raise ValueError("These are a part of just this split. Pass another seed=.")
    return [part == index for index in range(len(shares))]
