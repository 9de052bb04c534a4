"""The same boards at several ratings, sharing all the work that no rating reaches.

Where only outputs are compared, a mapping from ratings to networks may stand for one rated model.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from maialens.board.ratings import LEVEL_ELOS, N_LEVELS, Ratings, checked_ratings
from maialens.hooks.contract import Inputs
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs
from maialens.measure.recording import require_one_model
from maialens.model.chess_model import ChessBatch, ChessModel

ALL_LEVELS = range(N_LEVELS)
RatingPair = tuple[Ratings, Ratings]
"""Both players' rating before a change, and after it."""
Rated = HookedModel[Any, Any] | Mapping[int, HookedModel[Any, Any]]
"""A model that takes ratings, or a network for each rating, as Maia-1 has."""


def rated_batch(model: HookedModel[Any, Any], positions: Inputs, elo: Ratings = 1500) -> ChessBatch:
    """The positions with both players at a rating, for a model to which that matters."""
    require_one_model(model)
    _require_ratings(model)
    return model.to_tokens(positions, elo=elo)


def rated_pair(
    model: HookedModel[Any, Any], positions: Inputs, elos: RatingPair
) -> tuple[ChessBatch, ChessBatch]:
    """The same boards at the first of two ratings, and at the second."""
    if not isinstance(elos, tuple | list) or len(elos) != 2:
        raise ValueError(f"elos={elos} must be two ratings: the one before, and the one after.")
    before = rated_batch(model, positions, elos[0])
    return before, rated_batch(model, before, elos[1])


def at_elo(runs: Runs, elo: int) -> Runs:
    """The runs with both players at a rating."""
    return runs.rerated(runs.model.to_tokens(runs.batch, elo))


def outputs_at(runs: Runs, ratings: Iterable[tuple[int, int]]) -> Iterator[Any]:
    """The unedited output at each pair of the mover's and the opponent's rating. A small chunk runs
    at several of them in one pass."""
    n_rows, ratings = len(runs.batch), iter(ratings)
    while stack := list(islice(ratings, runs.copies_per_pass)):
        copies = runs.batch[np.tile(np.arange(n_rows), len(stack))] if stack[1:] else runs.batch
        output = runs.rerated(
            runs.model.to_tokens(copies, *np.repeat(stack, n_rows, axis=0).T)
        ).clean
        yield from (output[start : start + n_rows] for start in range(0, len(output), n_rows))


def outputs_of(runs: Runs, model: Rated, elos: Iterable[int]) -> Iterator[Any]:
    """The unedited output for a chunk's boards, with both players at each rating."""
    if not isinstance(model, Mapping):
        return outputs_at(runs, ((elo, elo) for elo in elos))

    def output(elo: int) -> Any:
        call = model[elo].new_call().for_rows(runs.rows, runs.n_rows)
        return call.run(model[elo].to_tokens(runs.batch, elo))

    return map(output, elos)


def network_at(model: Rated, elo: int) -> HookedModel[Any, Any]:
    """The network that plays at a rating."""
    if not isinstance(model, Mapping):
        _require_ratings(model)
        return model
    if elo not in model:
        raise ValueError(f"There is no network for the rating {elo}, only for {sorted(model)}.")
    return model[elo]


def ratings_of(
    model: Rated, levels: Iterable[int] | None, elos: Iterable[int] | None
) -> tuple[str, dict[int, int]]:
    """As `rating_axis`. For a mapping of networks, the default is the ratings that it has."""
    if isinstance(model, Mapping):
        if not all(isinstance(network, ChessModel) for network in model.values()):
            raise TypeError("Map each rating to a chess model, as in {1100: load_model(...)}.")
        if checked_ratings(list(model), len(model), "ratings").tolist() != list(model):
            raise ValueError(f"The networks' ratings must be whole numbers, not {list(model)}.")
        elos = sorted(model) if levels is None and elos is None else elos
    axis, ratings = rating_axis(levels, elos)
    for elo in ratings.values():
        network_at(model, elo)
    return axis, ratings


def rating_axis(
    levels: Iterable[int] | None, elos: Iterable[int] | None
) -> tuple[str, dict[int, int]]:
    """The name of a result's axis over ratings, and the rating for each of its labels."""
    if levels is not None and elos is not None:
        raise ValueError("Give levels= or elos=, not both.")
    if elos is None:
        axis, by_label = "level", {i: elo_of(i) for i in (ALL_LEVELS if levels is None else levels)}
    else:
        whole = checked_ratings(given := list(elos), len(given), "elos").tolist()
        axis, by_label = "elo", dict(zip(whole, whole, strict=True))
    if not by_label:
        raise ValueError(f"The axis {axis!r} is empty: there is nothing to run.")
    return axis, by_label


def _require_ratings(model: HookedModel[Any, Any]) -> None:
    if not model.takes_ratings:
        raise ValueError(
            f"{model.name} takes no rating, so nothing in it changes with one. To follow separate "
            "networks over their ratings, give skill_sweep a mapping from ratings to networks."
        )


def elo_of(level: int) -> int:
    if level not in ALL_LEVELS or isinstance(level, bool):
        raise ValueError(
            f"{level!r} is not a level. Levels run from 0 (below 1100) to 10 (2000 and up)."
        )
    return LEVEL_ELOS[int(level)]
