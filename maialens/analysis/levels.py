"""The same boards at several ratings, sharing all the work that no rating reaches."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from maialens.board.ratings import LEVEL_ELOS, N_LEVELS
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs

ALL_LEVELS = range(N_LEVELS)


def runs_by_rating(
    model: HookedModel[Any, Any], positions: Any, ratings: Iterable[tuple[Any, Any]]
) -> Iterator[Runs[Any, Any]]:
    """Runs for each pair of the mover's rating and the opponent's."""
    cut = getattr(model, "rating_free_until", None)
    if cut is None:
        raise ValueError(f"{model.name} takes no rating, so nothing in it changes with one.")
    # Any rating will do here, and a bare FEN has none.
    batch = model.to_tokens(positions, elo=LEVEL_ELOS[0])
    with torch.no_grad():
        shared = Runs(model, batch, {cut: model(batch, stop_at=cut)})
    shared.remember(model.get_submodule(name) for name in getattr(model, "rating_free_layers", ()))
    for elo, opponent_elo in ratings:
        yield shared.alike(model.to_tokens(batch, elo=elo, opponent_elo=opponent_elo))


def runs_by_level(
    model: HookedModel[Any, Any], positions: Any, levels: Iterable[int] = ALL_LEVELS
) -> Iterator[tuple[int, Runs[Any, Any]]]:
    """Each level, and runs with both players at it."""
    levels = list(levels)
    elos = [(elo_of(level), elo_of(level)) for level in levels]
    return zip(levels, runs_by_rating(model, positions, elos), strict=True)


def elo_of(level: int) -> int:
    if level not in ALL_LEVELS:
        raise ValueError(
            f"{level!r} is not a level. Levels run from 0 (below 1100) to 10 (2000 and up)."
        )
    return LEVEL_ELOS[int(level)]
