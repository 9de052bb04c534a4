"""What the rows of a table are: positions, or Lichess's puzzles, games or evaluations."""

import re
from collections.abc import Iterator
from itertools import groupby

import chess

from maialens.board.evaluations import Evaluation, record_of_rows
from maialens.board.notation import parse_move
from maialens.board.pasts import Past, past_of
from maialens.board.reading.columns import Columns, find_columns
from maialens.board.reading.filters import GameFilter
from maialens.board.reading.game_grouping import with_games
from maialens.board.reading.game_tables import read_games
from maialens.board.reading.records import (
    BAD_SYNTAX,
    Record,
    parse_rating,
)
from maialens.board.reading.table_files import Table
from maialens.board.reading.table_rows import Cells, rows_by_role
from maialens.board.solutions import parse_line

_POSITIONS_REMEMBERED = 200_000


def read_table(table: Table, columns: Columns, rules: GameFilter) -> Iterator[Record]:
    found = find_columns(table.header, columns)
    if "movetext" in found:
        return read_games(table, found, columns, rules.objection)
    rules.refuse_bare_positions()
    if "line" in found:
        return _evaluated(table, found)
    records = _positions(table, found)
    return records if found.keys() & {"game_id", "puzzle"} else with_games(records)


def _positions(table: Table, columns: dict[str, int]) -> Iterator[Record]:
    past = None
    for record, cells in rows_by_role(table, columns):
        if not record.skipped:
            with record.skipped_on_error():
                past = _past(cells, past)
                (_fill_puzzle if "puzzle" in cells else _fill)(record, past, cells)
        yield record


def _evaluated(table: Table, columns: dict[str, int]) -> Iterator[Record]:
    """A position has a row for each line of each analysis."""
    seen: set[str] = set()
    for fen, group in groupby(rows_by_role(table, columns), lambda row: row[1].get("board")):
        records, rows = zip(*group, strict=True)
        if fen is None:
            yield from records
            continue
        if fen and fen in seen:
            raise ValueError(
                f"The rows of {fen!r} are not together: it comes again at {records[0].where}. "
                "Sort the table by its FENs."
            )
        # Enough to notice a shuffled table, in flat memory.
        if len(seen) == _POSITIONS_REMEMBERED:
            seen.clear()
        seen.add(fen)
        with (record := records[0]).skipped_on_error(BAD_SYNTAX):
            evaluated = record_of_rows(fen, rows)
            with record.skipped_on_error():
                past = past_of(fen)
                best = Evaluation.from_record(evaluated).best_moves
                record.set_position(past, best[0], best)
                record.ratings = _ratings(rows[0], past.board.turn)
        yield record


def _past(cells: Cells, previous: Past | None) -> Past:
    if not (text := cells.get("fen_with_history")):
        return past_of(cells["board"], previous)
    past = past_of(text, previous)
    if past.board.epd() != past_of(cells["board"]).board.epd():
        raise ValueError(
            f"The column fen_with_history does not lead to the board {cells['board']!r}. If you "
            "changed the boards, drop that column."
        )
    return past


def _fill(record: Record, past: Past, cells: Cells) -> None:
    best_moves = re.findall(r"[^\s,;|\[\]'\"]+", cells.get("best_moves", ""))
    if text := cells.get("solution_moves"):
        record.solution = parse_line(past.board, text)
        best_moves = best_moves if "best_moves" in cells else list(record.solution[:1])
    # Never in a column of played moves, among which an engine's would go unnoticed.
    stand_in = None if "move" in cells else next(iter([*record.solution, *best_moves]), None)
    record.set_position(past, cells.get("move") or stand_in, best_moves)
    record.game, record.ratings = cells.get("game_id") or None, _ratings(cells, past.board.turn)


def _fill_puzzle(record: Record, past: Past, cells: Cells) -> None:
    """The FEN is from before the opponent's move, which sets the puzzle."""
    setup, given, *_ = [*(words := cells["puzzle"].split()), "", ""]
    board = (past := past.continued(["moves", setup])).board
    best = [solution := parse_move(board, given)]
    # Lichess lists one solution, and accepts any mate.
    if _mates(board, solution):
        best += [move for move in list(board.legal_moves) if _mates(board, move)]
    record.set_position(past, solution, best)
    record.solution = parse_line(board, words[1:])
    record.game, record.ratings = cells.get("game_id") or None, _ratings(cells, board.turn)


def _mates(board: chess.Board, move: chess.Move) -> bool:
    board.push(move)
    is_mate = board.is_checkmate()
    board.pop()
    return is_mate


def _ratings(cells: Cells, white_to_move: bool) -> tuple[int, int]:
    own, other = ("white_elo", "black_elo") if white_to_move else ("black_elo", "white_elo")
    mover = parse_rating(cells.get("active_elo") or cells.get(own, ""))
    opponent = parse_rating(cells.get("opponent_elo") or cells.get(other, ""))
    # With no column for the opponent, both players have one rating, as everywhere in maialens.
    if "active_elo" in cells and not cells.keys() & {"opponent_elo", other}:
        opponent = mover
    return (mover, opponent) if white_to_move else (opponent, mover)
