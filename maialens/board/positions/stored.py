"""Positions as a table, and that table as a Parquet file with a checksum.

The file has the columns of `to_frame`, and `identity`. Those of `meta` follow as `meta.<name>`,
and all those of `original` as `original.<name>`. The rest is JSON in the file's metadata.
"""

import hashlib
import io
import json
import re
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from maialens.board.meta import Meta
from maialens.board.notation import MoveError
from maialens.board.reading.columns import key_of
from maialens.board.reading.records import ReadReport
from maialens.board.solutions import Line, as_column, parse_line
from maialens.board.vocabulary import NO_MOVE
from maialens.plumbing.files import DamagedError, atomic, check_format, format_stamp

if TYPE_CHECKING:
    import pandas

    from maialens.board.positions.positions import Positions

PositionsT = TypeVar("PositionsT", bound="Positions")

_ENTRY, _META, _ORIGINAL = "maialens", "meta.", "original."
_CHECKSUM = re.compile(rb'(?<="positions_sha256": ")[0-9a-f]{64}')
_NO_CHECKSUM = "0" * 64
"""The checksum is of the whole file, with this in the checksum's own place."""


def to_frame(positions: "Positions") -> "pandas.DataFrame":
    import pandas

    columns = {
        "board": positions.fens,
        "move": positions.moves,
        "active_elo": positions.elo,
        "opponent_elo": positions.opponent_elo,
        "game_id": [f"g{game:016x}" for game in positions.game],
        "best_moves": list(map(" ".join, positions.best_moves)),
        "fen_with_history": positions.fens_with_history,
    }
    if any(solutions := positions.solutions):
        columns["solution_moves"] = list(map(" ".join, solutions))
    return pandas.DataFrame(columns)


def write(positions: "Positions", path: Path) -> Path:
    """Write the file whole or not at all. Nothing is replaced but positions saved earlier."""
    import pyarrow.parquet

    if path.exists() and not (path.is_file() and _CHECKSUM.search(path.read_bytes())):
        raise FileExistsError(f"{path} does not hold saved positions. Save to another file.")
    frame, about = _flattened(positions)
    table, buffer = pyarrow.Table.from_pandas(frame, preserve_index=False), io.BytesIO()
    entry = format_stamp() | about | {"positions_sha256": _NO_CHECKSUM}
    with pyarrow.parquet.ParquetWriter(buffer, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_ENTRY: json.dumps(entry)})
    content = buffer.getvalue()
    checksum = hashlib.sha256(content).hexdigest()
    with atomic(path) as draft:
        draft.write_bytes(_CHECKSUM.sub(checksum.encode(), content))
    return path


def read(kind: type[PositionsT], path: Path) -> PositionsT:
    import pyarrow.parquet

    content = path.read_bytes()
    if not (recorded := _CHECKSUM.search(content)):
        raise DamagedError(
            f"{path} is cut off or damaged, or was not written by Positions.save. Read other "
            "files, and tables that another program has saved again, with Positions.from_file."
        )
    checksum = hashlib.sha256(_CHECKSUM.sub(_NO_CHECKSUM.encode(), content)).hexdigest()
    if checksum.encode() != recorded[0]:
        raise DamagedError(
            f"{path} is damaged: it does not match its checksum. Restore it from a copy, or save "
            "the positions again."
        )
    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
    check_format(about := json.loads(file.metadata.metadata[_ENTRY.encode()]), path)
    return _rebuilt(kind, file.read().to_pandas(), about)


def _flattened(positions: "Positions") -> tuple["pandas.DataFrame", dict[str, Any]]:
    """All that positions hold: what has a value for each, and the rest as JSON can hold it."""
    import pandas

    frames = [to_frame(positions).assign(identity=positions.identity)]
    about: dict[str, Any] = {
        "has_meta": positions._meta is not None,
        "knows_solutions": True,
        "report": positions.report and vars(positions.report),
        "skipped": list(positions.skipped.items()),
    }
    if positions._meta is not None:
        meta = positions.meta
        frames.append(meta.assign(**{n: _storable(meta[n]) for n in meta}).add_prefix(_META))
    if positions._original is not None:
        original, about["original"] = _flattened(positions._original)
        frames.append(original.add_prefix(_ORIGINAL))
    return pandas.concat(frames, axis=1), about


def _storable(column: "pandas.Series") -> "pandas.Series":
    import pyarrow

    try:
        pyarrow.array(column)
    except (pyarrow.ArrowException, OverflowError):
        message = (
            f"Parquet cannot hold the values in meta[{column.name!r}]. They are saved as text."
        )
        warnings.warn(message, stacklevel=2)
        return column.map(str, na_action="ignore")
    return column


def _rebuilt(
    kind: type[PositionsT], frame: "pandas.DataFrame", about: dict[str, Any]
) -> PositionsT:
    positions = kind.from_fens(
        frame.fen_with_history, frame.active_elo, frame.opponent_elo, games=frame.game_id
    )
    played, has_move = np.full(len(frame), NO_MOVE), frame.move.notna().to_numpy()
    played[has_move] = positions[has_move].move_indices(frame.move[has_move])
    histories, identity = positions._histories, frame.identity.to_numpy()
    if (identity != positions.identity).any():
        histories = histories.known_as(identity)
    meta, report = _under(frame, _META), about["report"]
    if report:
        counts = {name: Counter(report[name]) for name in ("skipped_games", "skipped_positions")}
        report = ReadReport(**report | counts)
    original = about.get("original")
    if about.get("knows_solutions"):
        lines = [tuple(text.split()) for text in frame.get("solution_moves", ())]
    else:
        lines = _solutions_in_meta(positions, frame.move, meta)
    return replace(
        positions,
        _histories=histories,
        _played=played,
        _best_moves=np.fromiter((tuple(text.split()) for text in frame.best_moves), dtype=object),
        _meta=Meta(meta, np.arange(len(meta)), frozenset(meta)) if about["has_meta"] else None,
        _solutions=as_column(lines),
        report=report,
        _original=_rebuilt(kind, _under(frame, _ORIGINAL), original) if original else None,
        skipped=dict(about["skipped"]),
    )


def _solutions_in_meta(
    positions: "Positions", played: "pandas.Series", meta: "pandas.DataFrame"
) -> list[Line]:
    """Earlier files have a puzzle's moves only as Lichess's text, after the move that sets it."""
    names = {key_of(name): name for name in meta}
    if not names.keys() >= {"puzzleid", "moves"}:
        return []
    lines = (tuple(str(text).split()[1:]) for text in meta[names["moves"]])
    found = []
    for board, move, line in zip(positions._present_boards(), played, lines, strict=True):
        try:
            parsed = parse_line(board, line)
        except MoveError:
            parsed = ()
        # A position that was pushed or replaced since has no played move.
        found.append(parsed if parsed[:1] == (move,) else ())
    return found


def _under(frame: "pandas.DataFrame", prefix: str) -> "pandas.DataFrame":
    names = {name: name.removeprefix(prefix) for name in frame if name.startswith(prefix)}
    return frame[list(names)].rename(columns=names)
