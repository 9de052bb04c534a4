"""Bare positions, and the games from which they seem to come."""

from collections.abc import Iterable, Iterator, Sequence

import chess

from maialens.board.notation import MoveLike, parse_move
from maialens.board.plies import occupied, ply_of, snapshot
from maialens.board.reading.records import Record


def set_position(
    record: Record, board: chess.Board, move: MoveLike | None, best_moves: Sequence[MoveLike]
) -> None:
    best = [parse_move(board, best_move).uci() for best_move in best_moves]
    record.plies.append(snapshot(board, parse_move(board, move) if move else None))
    record.bare, record.best_moves = True, tuple(dict.fromkeys(best))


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
