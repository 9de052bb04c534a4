"""One position a row: CSV, Parquet and data frames, Lichess's puzzles among them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import chess
import numpy as np

from maialens.board.notation import parse_board, parse_move
from maialens.board.plies import snapshot
from maialens.board.reading.bare import set_position, with_games
from maialens.board.reading.columns import NO_BOARD_COLUMN, find_columns, is_board_column
from maialens.board.reading.records import BAD_SYNTAX, Record, is_blank, parse_rating

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_FEN_ON_A_LATER_LINE = re.compile(r"\n.*(?:[\dpnbrqkPNBRQK]+/){7}")

Rows = Iterable[tuple[str, Sequence[str]]]
"""Each row's place in its file, and its cells as text."""


def read_csv(lines: Iterable[str]) -> Iterator[Record]:
    """The header is the first line that names a board column, and it settles the separator."""
    lines = iter(lines)
    for number, line in enumerate(islice(lines, _HEADER_WITHIN), start=1):
        for separator in _SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(map(is_board_column, header)):
                rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                return _read_rows(header, _numbered(rows, number))
    raise ValueError(f"{NO_BOARD_COLUMN} Give the table a header with one.")


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"It is cut off, or is not Parquet ({error})") from error
    rows = (row.values() for batch in file.iter_batches(4096) for row in batch.to_pylist())
    return _read_rows(file.schema_arrow.names, _as_text(rows))


def read_frame(frame: Any) -> Iterator[Record]:
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    return _read_rows(list(map(str, frame.columns)), _as_text(frame.itertuples(index=False)))


def _numbered(rows: Any, header_line: int) -> Rows:
    last_line = header_line
    try:
        for row in rows:
            # An unclosed quote would swallow the rows after it without a trace.
            if any(map(_FEN_ON_A_LATER_LINE.search, row)):
                raise csv.Error("a quote is never closed")
            yield f"line {last_line + 1}", row
            last_line = header_line + rows.line_num
    except csv.Error as error:
        raise ValueError(f"The row at line {last_line + 1} cannot be read: {error}.") from error


def _as_text(rows: Iterable[Iterable[Any]]) -> Rows:
    def text(cell: Any) -> str:
        if isinstance(cell, list | tuple | np.ndarray):
            return " ".join(map(str, cell))
        return cell.fen(shredder=cell.chess960) if isinstance(cell, chess.Board) else str(cell)

    return ((f"row {index}", [text(cell) for cell in row]) for index, row in enumerate(rows))


def _read_rows(header: Sequence[str], rows: Rows) -> Iterator[Record]:
    columns = find_columns(header)
    records = _records(header, columns, rows)
    return records if "game_id" in columns or "puzzle" in columns else with_games(records)


def _records(header: Sequence[str], columns: dict[str, int], rows: Rows) -> Iterator[Record]:
    width = max(index for index, name in enumerate(header, start=1) if name.strip())
    for where, row in rows:
        # The header comes again where files were joined.
        is_header = len(row) >= width and is_board_column(row[columns["board"]])
        if is_header or all(map(is_blank, row)):
            continue
        record = Record(where)
        with record.skipped_on_error(BAD_SYNTAX):
            if any(map(str.strip, row[len(header) :])) or len(row) < width:
                raise ValueError(f"The row has {len(row)} cells, and the header {len(header)}.")
            cells = {
                role: "" if is_blank(row[i]) else row[i].strip() for role, i in columns.items()
            }
            with record.skipped_on_error():
                (_fill_puzzle if "puzzle" in cells else _fill)(record, cells)
        yield record


def _fill(record: Record, cells: dict[str, str]) -> None:
    board = parse_board(cells["board"])
    best_moves = re.findall(r"[^\s,;|\[\]'\"]+", cells.get("best_moves", ""))
    # Never in a column of played moves, among which an engine's would go unnoticed.
    stand_in = best_moves[0] if best_moves and "move" not in cells else None
    set_position(record, board, cells.get("move") or stand_in, best_moves)
    record.game = cells.get("game_id") or None

    own, other = ("white_elo", "black_elo") if board.turn else ("black_elo", "white_elo")
    mover = parse_rating(cells.get("active_elo") or cells.get(own, ""))
    opponent = parse_rating(cells.get("opponent_elo") or cells.get(other, ""))
    # With no column for the opponent, both players have one rating, as everywhere in maialens.
    if "active_elo" in cells and not cells.keys() & {"opponent_elo", other}:
        opponent = mover
    record.ratings = (mover, opponent) if board.turn else (opponent, mover)


def _fill_puzzle(record: Record, cells: dict[str, str]) -> None:
    """The FEN is from before the opponent's move, which sets the puzzle."""
    board = parse_board(cells["board"])
    setup, solution, *_ = [*cells["puzzle"].split(), "", ""]
    record.plies.append(snapshot(board, first := parse_move(board, setup)))
    board.push(first)
    set_position(record, board, solution, [solution])
