"""Files of any format, as chunks of the plies that a filter keeps."""

import warnings
from collections.abc import Iterator
from itertools import chain, repeat, zip_longest
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from maialens.board.history import Histories
from maialens.board.meta import Meta
from maialens.board.plies import game_id, stable_id
from maialens.board.reading.filters import ALL_FILTERED, GameFilter
from maialens.board.reading.records import NO_CLOCKS, NO_RATING, ReadReport, Record
from maialens.board.solutions import as_column

_RECORDS_PER_CHUNK, _POSITIONS_PER_CHUNK = 256, 4096
_CURES = {
    NO_RATING: "Pass elo= (or --elo) to fill in missing ratings.",
    NO_CLOCKS: "filter='maia2' needs a clock on every move; the default filter does not.",
    ALL_FILTERED: "filter=None keeps the opening and time trouble too.",
}

Kept = tuple[Record, Bool[np.ndarray, " _ply"]]


class MalformedWarning(UserWarning):
    """Some games or rows could not be read, and were skipped."""


class Chunk(NamedTuple):
    """The first fields of `Positions`, in their order."""

    histories: Histories
    elo: Int[np.ndarray, " position"]
    opponent_elo: Int[np.ndarray, " position"]
    game: Int[np.ndarray, " position"]
    played: Int[np.ndarray, " position"]
    best_moves: np.ndarray
    meta: Meta | None
    solutions: np.ndarray | None


def read_chunks(
    files: list[tuple[str, Iterator[Record]]],
    rules: GameFilter,
    max_positions: int | None,
    interleave: bool,
    with_meta: bool,
) -> Iterator[Chunk]:
    """What `rules` keep. Raises if that is nothing, and warns once if anything was malformed."""
    report, n_yielded = rules.report, 0
    pending: list[Kept] = []
    try:
        for kept in _kept(_records(files, interleave), rules, max_positions):
            pending.append(kept)
            n_pending = report.positions - n_yielded
            if len(pending) >= _RECORDS_PER_CHUNK and n_pending >= _POSITIONS_PER_CHUNK:
                yield _chunk(pending, rules, with_meta)
                pending, n_yielded = [], report.positions
        if pending:
            yield _chunk(pending, rules, with_meta)
    except GeneratorExit:
        _warn_of_faults(report)
        raise
    if not report.positions:
        names = ", ".join(name for name, _ in files)
        skipped = report.skipped_games + report.skipped_positions
        cures = [cure for reason, cure in _CURES.items() if skipped[reason]]
        raise ValueError("\n".join([f"No positions in {names}.", str(report), *cures]))
    _warn_of_faults(report)


def _records(
    files: list[tuple[str, Iterator[Record]]], interleave: bool
) -> Iterator[tuple[str, Record]]:
    named = [zip(repeat(name), records) for name, records in files]
    return filter(None, chain.from_iterable(zip_longest(*named) if interleave else named))


def _kept(
    records: Iterator[tuple[str, Record]], rules: GameFilter, max_positions: int | None
) -> Iterator[Kept]:
    if max_positions is not None and max_positions < 1:
        raise ValueError(f"max_positions={max_positions} keeps nothing. Pass None for no limit.")
    report = rules.report
    for name, record in records:
        kept = rules.keep(record, name)
        if max_positions and (excess := report.positions - max_positions) > 0:
            kept[np.flatnonzero(kept)[-excess:]] = False
            report.positions = max_positions
            report.skipped_positions["past max_positions"] += excess
        if kept.any():
            yield record, kept
        if report.positions == max_positions:
            return


def _chunk(kept: list[Kept], rules: GameFilter, with_meta: bool) -> Chunk:
    records, masks = zip(*kept, strict=True)
    owner = np.arange(len(records)).repeat([mask.sum() for mask in masks])
    plies_ago = np.concatenate([np.flatnonzero(mask[::-1])[::-1] for mask in masks])
    ends = Histories.of([(record.plies, record.later) for record in records])
    histories = ends[owner].taken_back(plies_ago)
    last_moves = np.array([record.last_move for record in records], dtype=np.int64)
    played = np.where(plies_ago, histories.column("move"), last_moves[owner])
    games = [game_id(r.plies) if r.game is None else stable_id(r.game) for r in records]
    white, black = np.array([rules.ratings(record) for record in records], dtype=np.int32)[owner].T
    own, opponent = np.where(histories.column("white"), [white, black], [black, white])
    best_moves = np.fromiter((record.best_moves for record in records), dtype=object)
    typed = {name for record in records for name in record.typed} if with_meta else set()
    meta = Meta.of([record.meta() for record in records], owner, typed) if with_meta else None
    solutions = as_column(records[index].solution for index in owner.tolist())
    game = np.array(games)[owner]
    return Chunk(histories, own, opponent, game, played, best_moves[owner], meta, solutions)


def _warn_of_faults(report: ReadReport) -> None:
    if report.first_faults:
        message = f"Some of what was read is malformed. {report}"
        warnings.warn(message, MalformedWarning, stacklevel=5)
