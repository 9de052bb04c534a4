"""One position a row: CSV, Parquet and data frames, Lichess's puzzles among them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import chess
import numpy as np

from maialens.board.notation import parse_board, parse_move
from maialens.board.plies import ply_of, snapshot
from maialens.board.reading.lists import set_position
from maialens.board.reading.records import BAD_SYNTAX, Record, is_blank, parse_rating

COLUMNS = {
    "board": ("board", "fen", "epd", "position"),
    "move": (
        "move",
        "uci",
        "san",
        "move_uci",
        "move_san",
        "uci_move",
        "san_move",
        "played",
        "played_move",
        "move_played",
    ),
    "best_moves": ("best_moves", "best_move", "bm"),
    "active_elo": ("active_elo", "elo", "mover_elo", "player_elo", "elo_self", "self_elo"),
    "opponent_elo": ("opponent_elo", "opp_elo", "oppo_elo", "elo_oppo", "elo_opponent"),
    "white_elo": ("white_elo", "elo_white"),
    "black_elo": ("black_elo", "elo_black"),
    "game_id": ("game_id", "game"),
}
"""What a column may be called, whatever its case and spacing, and with `rating` for `elo`."""

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_NO_BOARD_COLUMN = f"No column is called one of: {', '.join(COLUMNS['board'])}."

Rows = Iterable[tuple[str, Sequence[str]]]
"""Each row's place in its file, and its cells as text."""


def read_csv(lines: Iterable[str]) -> Iterator[Record]:
    """The header is the first line that names a board column, and it settles the separator."""
    lines = iter(lines)
    for number, line in enumerate(islice(lines, _HEADER_WITHIN), start=1):
        for separator in _SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if _named(header, COLUMNS["board"]):
                rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                return _read_rows(header, _numbered(rows, number))
    raise ValueError(
        f"{_NO_BOARD_COLUMN} Give the table a header, or pass format='fen' for a list of FENs."
    )


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"It is cut off, or is not Parquet ({error})") from error
    rows = (row.values() for batch in file.iter_batches(4096) for row in batch.to_pylist())
    return _read_rows(file.schema_arrow.names, _as_text(rows))


def read_frame(frame: Any) -> Iterator[Record]:
    return _read_rows(list(map(str, frame.columns)), _as_text(frame.itertuples(index=False)))


def _numbered(rows: Any, header_line: int) -> Rows:
    last_line = header_line
    try:
        for row in rows:
            # An unclosed quote would swallow the rows after it without a trace.
            if any(cell.partition("\n")[2].count("/") >= 7 for cell in row):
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


@lru_cache(256)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()).replace("rating", "elo")


def _named(header: Sequence[str], names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(header) if _key(name) in map(_key, names)]


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    found = {}
    for role, names in COLUMNS.items():
        matches = _named(header, [role]) or _named(header, names)
        if len(matches) > 1:
            rivals = " and ".join(repr(header[index]) for index in matches)
            raise ValueError(
                f"The columns {rivals} could each be the {role}. Call just one of them {role!r}."
            )
        if matches:
            found[role] = matches[0]
    if "board" not in found:
        raise ValueError(f"{_NO_BOARD_COLUMN} The columns are: {', '.join(header)}.")
    if _named(header, ["puzzle_id"]) and (solution := _named(header, ["moves"])):
        # A puzzle's rating is its difficulty, not a player's.
        return {"board": found["board"], "puzzle": solution[0]}
    if "move" not in found and _named(header, ["moves"]):
        raise ValueError(
            "The column 'moves' could be a puzzle's solution or the move played. Keep the column "
            "'PuzzleId' for puzzles, or else call it 'move'."
        )
    return found


def _read_rows(header: Sequence[str], rows: Rows) -> Iterator[Record]:
    columns = _find_columns(header)
    width = max(index for index, name in enumerate(header, start=1) if name.strip() or index == 1)
    previous = Record("")
    for where, row in rows:
        # The header comes again where files were joined.
        if all(map(is_blank, row)) or _named(row[columns["board"] :][:1], COLUMNS["board"]):
            continue
        record = Record(where)
        with record.skipped_on_error(BAD_SYNTAX):
            if any(map(str.strip, row[len(header) :])) or len(row) < width:
                raise ValueError(f"The row has {len(row)} cells, and the header {len(header)}.")
            with record.skipped_on_error():
                _fill(record, {role: row[index].strip() for role, index in columns.items()})
        if not record.skipped and all(record.ratings) and "game_id" not in columns:
            record.game, previous = _inferred_game(record, previous), record
        yield record


def _inferred_game(record: Record, previous: Record) -> str:
    """Neighbouring rows with the same two ratings and a rising move number are one game.

    Taken for separate games, they would leak across splits and make intervals too narrow.
    """
    if previous.game and previous.ratings == record.ratings:
        before, now = (ply_of(row.plies[-1]) for row in (previous, record))
        if now > before:
            return previous.game
    return str((record.plies[-1][:2], record.ratings))


def _fill(record: Record, cells: dict[str, str]) -> None:
    board = parse_board(cells["board"])
    if "puzzle" in cells:
        # The FEN is from before the opponent's move, which sets the puzzle.
        setup, solution, *_ = [*cells["puzzle"].split(), "", ""]
        record.plies.append(snapshot(board, first := parse_move(board, setup)))
        board.push(first)
        cells["best_moves"] = parse_move(board, solution).uci()
    move, best = (cells.get(role, "") for role in ("move", "best_moves"))
    set_position(
        record,
        board,
        None if is_blank(move) else move,
        [] if is_blank(best) else re.findall(r"[^\s,;|\[\]'\"]+", best),
    )
    record.game = None if is_blank(cells.get("game_id", "")) else cells["game_id"]

    sides = ("white_elo", "black_elo") if board.turn else ("black_elo", "white_elo")
    own = cells.get("active_elo", cells.get(sides[0], ""))
    # With no column for the opponent, both players have one rating, as everywhere in maialens.
    other = cells.get("opponent_elo", cells.get(sides[1], cells.get("active_elo", "")))
    mover, opponent = parse_rating(own), parse_rating(other)
    record.ratings = (mover, opponent) if board.turn else (opponent, mover)
