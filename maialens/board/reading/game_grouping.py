"""Telling which rows come from one game, in a file of single positions that does not say."""

from collections.abc import Iterable, Iterator

from maialens.board.plies import occupied, ply_of
from maialens.board.reading.records import Record


def with_games(records: Iterable[Record]) -> Iterator[Record]:
    """Put neighbours that come from one game together, where their file does not say.

    Taken for separate games, they would leak across splits and make intervals too narrow.
    """
    previous, n_games = None, 0
    for record in records:
        if not record.skipped:
            if previous and _follows(record, previous):
                record.game = previous.game
            else:
                # Counted as well, since many games begin on the same board.
                n_games += 1
                record.game = str((n_games, record.plies[-1][:2]))
            previous = record
        yield record


def _follows(record: Record, previous: Record) -> bool:
    now, before = record.plies[-1], previous.plies[-1]
    same_players = all(record.ratings) and record.ratings == previous.ratings
    # Castling fills or empties four squares, and no move more.
    one_move_on = now[1] != before[1] and (occupied(now) ^ occupied(before)).bit_count() <= 4
    return one_move_on or (same_players and ply_of(now) > ply_of(before))
