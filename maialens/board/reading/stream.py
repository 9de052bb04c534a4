"""Files of any format, as chunks of the plies that a filter keeps."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Int

from maialens.board.plies import stable_id, to_plies
from maialens.board.reading import lists, tables
from maialens.board.reading.filters import GameFilter
from maialens.board.reading.pgn import read_pgn
from maialens.board.reading.records import NO_CLOCKS, NO_RATING, ReadReport, Record
from maialens.files import COMPRESSED_SUFFIXES, PathLike, read_lines

Format = Literal["pgn", "fen", "csv", "parquet", "evals"]
Source = PathLike | Iterable[PathLike] | Any
"""A file, several files, or a pandas data frame."""

SUFFIXES: dict[str, Format] = {
    ".pgn": "pgn",
    ".fen": "fen",
    ".epd": "fen",
    ".txt": "fen",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".jsonl": "evals",
}

_RECORDS_PER_CHUNK, _POSITIONS_PER_CHUNK = 256, 4096
_CURES = {
    NO_RATING: "Pass elo= (or --elo) to fill in missing ratings.",
    NO_CLOCKS: "filter='maia2' needs a clock on every move; the default filter does not.",
    "every position filtered": "filter=None keeps the opening and time trouble too.",
}


class MalformedWarning(UserWarning):
    """Some games or rows could not be read, and were skipped."""


class Chunk(NamedTuple):
    plies: np.ndarray
    kept_rows: Int[np.ndarray, " position"]
    elo: Int[np.ndarray, " position"]
    opponent_elo: Int[np.ndarray, " position"]
    best_moves: np.ndarray


def read_chunks(
    source: Source,
    format: Format | None,
    rules: GameFilter,
    max_positions: int | None,
    progress: bool,
) -> Iterator[Chunk]:
    """What `rules` keep. Raises if that is nothing, and warns once if anything was malformed."""
    if max_positions is not None and max_positions < 1:
        raise ValueError(f"max_positions={max_positions} keeps nothing. Pass None for no limit.")
    files, report = _open_all(source, format, rules, progress), rules.report
    pending: list[tuple[Record, Bool[np.ndarray, " _ply"]]] = []
    n_yielded = 0
    try:
        for name, record in _records(files):
            if (kept := rules.keep(record, name)).any():
                pending.append((record, kept))
            if max_positions and (excess := report.positions - max_positions) >= 0:
                kept[np.flatnonzero(kept)[kept.sum() - excess :]] = False
                report.positions = max_positions
                report.skipped_positions["past max_positions"] += excess
                break
            if (
                len(pending) >= _RECORDS_PER_CHUNK
                and report.positions - n_yielded >= _POSITIONS_PER_CHUNK
            ):
                yield _chunk(pending, rules)
                pending, n_yielded = [], report.positions
        if pending:
            yield _chunk(pending, rules)
    except GeneratorExit:
        _warn_of_faults(report)
        raise
    if not report.positions:
        skipped = report.skipped_games + report.skipped_positions
        cures = [cure for reason, cure in _CURES.items() if skipped[reason]]
        raise ValueError(
            "\n".join(
                [f"No positions in {', '.join(name for name, _ in files)}.", str(report), *cures]
            )
        )
    _warn_of_faults(report)


def _open_all(
    source: Source, format: Format | None, rules: GameFilter, progress: bool
) -> list[tuple[str, Iterator[Record]]]:
    """A lazy reader for each file. All are checked first: the last may be hours away."""
    if hasattr(source, "itertuples"):
        files, formats = [("the data frame", _lazily(lambda: tables.read_frame(source)))], {"frame"}
    else:
        given = [source] if isinstance(source, str | os.PathLike) else list(source)
        if not given or not all(isinstance(path, str | os.PathLike) for path in given):
            raise ValueError("Give a path, a list of paths, or a pandas data frame.")
        paths = [
            (path, _format_of(path, format)) for path in (Path(path).expanduser() for path in given)
        ]
        files = [(path.name, _read(path, kind, rules, progress)) for path, kind in paths]
        formats = {kind for _, kind in paths}
    if formats != {"pgn"} and rules.speed:
        raise ValueError(
            "speed= and filter='maia2' go by the tags of PGN games, and bare positions have none."
        )
    return files


def _lazily(read: Any) -> Iterator[Record]:
    yield from read()


def _format_of(path: Path, given: Format | None) -> Format:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is a folder: list its files." if path.is_dir() else f"There is no file {path}."
        )
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    format = given or SUFFIXES.get(inner.suffix.lower())
    if format is None or format not in get_args(Format):
        raise ValueError(
            f"The format of {path.name} is unknown. Files end in {', '.join(SUFFIXES)}, then "
            f"perhaps {', '.join(COMPRESSED_SUFFIXES)}. For another ending, "
            f"pass format= as one of {get_args(Format)}."
        )
    return format


def _read(path: Path, format: Format, rules: GameFilter, progress: bool) -> Iterator[Record]:
    lines = read_lines(path, progress=progress)
    readers = {
        "pgn": lambda: read_pgn(lines, rules.objection),
        "fen": lambda: lists.read_fens(lines),
        "evals": lambda: lists.read_evaluated(lines),
        "csv": lambda: tables.read_csv(lines),
        "parquet": lambda: tables.read_parquet(path),
    }
    return _lazily(readers[format])


def _records(files: list[tuple[str, Iterator[Record]]]) -> Iterator[tuple[str, Record]]:
    for name, records in files:
        try:
            yield from ((name, record) for record in records)
        except ValueError as error:
            if name in str(error):
                raise
            raise ValueError(f"Cannot read {name}. {error}") from error


def _chunk(kept: list[tuple[Record, Bool[np.ndarray, " _ply"]]], rules: GameFilter) -> Chunk:
    records, masks = zip(*kept, strict=True)
    plies, rows = (
        to_plies([record.plies for record in records]),
        np.flatnonzero(np.concatenate(masks)),
    )
    owner = np.arange(len(records)).repeat([mask.sum() for mask in masks])
    for row, index in zip(rows, owner, strict=True):
        if records[index].game is not None:
            plies["game"][row] = stable_id(records[index].game)
    white, black = np.array([rules.ratings(record) for record in records], dtype=np.int16)[owner].T
    white_moves = plies["white"][rows]
    best_moves = np.fromiter((record.best_moves for record in records), dtype=object)[owner]
    return Chunk(
        plies,
        rows,
        np.where(white_moves, white, black),
        np.where(white_moves, black, white),
        best_moves,
    )


def _warn_of_faults(report: ReadReport) -> None:
    if report.first_faults:
        warnings.warn(
            f"Some of what was read is malformed. {report}", MalformedWarning, stacklevel=4
        )
