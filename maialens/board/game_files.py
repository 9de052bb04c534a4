"""A game file as chunks of plies, with nothing dropped silently."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from maialens.board.filters import NO_CLOCKS, NO_RATING, GameFilter, ReadReport
from maialens.board.pgn import MALFORMED, Game, read_games
from maialens.board.plies import to_plies
from maialens.files import PathLike, read_lines

GAMES_PER_CHUNK = 256

_CURES = {
    NO_RATING: "Pass elo= to fill in missing ratings.",
    NO_CLOCKS: "filter='maia2' needs a clock on every move; the default filter does not.",
}


class Chunk(NamedTuple):
    plies: np.ndarray
    kept_rows: Int[np.ndarray, " position"]
    elo: Int[np.ndarray, " position"]
    opponent_elo: Int[np.ndarray, " position"]


def read_plies(
    path: PathLike, rules: GameFilter, max_positions: int | None, progress: bool
) -> Iterator[Chunk]:
    """The games that `rules` keep. Raises if that is none, and warns once of malformed ones."""
    if max_positions is not None and max_positions < 1:
        raise ValueError(f"max_positions={max_positions} keeps nothing. Pass None for no limit.")
    pending: list[tuple[Game, Bool[np.ndarray, " ply"]]] = []
    for game in read_games(read_lines(path, progress=progress), rules.objection):
        if (kept := rules.keep(game)).any():
            pending.append((game, kept))
        if max_positions and (excess := rules.report.positions - max_positions) >= 0:
            kept[np.flatnonzero(kept)[kept.sum() - excess :]] = False
            rules.report.positions = max_positions
            break
        if len(pending) == GAMES_PER_CHUNK:
            yield _chunk(pending, rules)
            pending = []
    if pending:
        yield _chunk(pending, rules)
    _conclude(path, rules.report)


def _chunk(games: list[tuple[Game, Bool[np.ndarray, " ply"]]], rules: GameFilter) -> Chunk:
    plies = to_plies([game.plies for game, _ in games])
    rows = np.flatnonzero(np.concatenate([kept for _, kept in games]))
    ratings = np.array([rules.ratings(game.headers) for game, _ in games], dtype=np.int16)
    white, black = ratings.repeat([kept.sum() for _, kept in games], axis=0).T
    white_moves = plies["white"][rows]
    return Chunk(
        plies, rows, np.where(white_moves, white, black), np.where(white_moves, black, white)
    )


def _conclude(path: PathLike, report: ReadReport) -> None:
    if not report.positions:
        cures = [cure for reason, cure in _CURES.items() if report.skipped_games[reason]]
        raise ValueError(" ".join([f"No positions in {path}.", str(report), *cures]))
    if any(report.skipped_games[reason] for reason in MALFORMED):
        warnings.warn(f"{path} has malformed games. {report}", stacklevel=4)
