"""Which reader a file gets: by its ending, or as the user says."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from maialens.board.reading import lists, tables
from maialens.board.reading.bare import with_games
from maialens.board.reading.filters import GameFilter
from maialens.board.reading.pgn import read_pgn
from maialens.board.reading.records import Record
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


def open_source(
    source: Source, format: Format | None, rules: GameFilter, progress: bool
) -> list[tuple[str, Iterator[Record]]]:
    """Each file's name and its records. All are checked first: the last may be hours away."""
    formats: list[Format] = []
    if hasattr(source, "itertuples"):
        opened = [("the data frame", tables.read_frame(source))]
    else:
        paths = _paths(source)
        formats = [_format_of(path, format) for path in paths]
        opened = [
            (path.name, _read(path, kind, rules, progress))
            for path, kind in zip(paths, formats, strict=True)
        ]
    if (rules.speed or rules.balance) and set(formats) != {"pgn"}:
        raise ValueError(
            "speed=, balance= and filter='maia2' choose among PGN games by their tags, and bare "
            "positions have none."
        )
    return opened


def _paths(source: Source) -> list[Path]:
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise ValueError("Give a path, a list of paths, or a pandas data frame.")
    paths = [Path(path).expanduser() for path in given]
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. List the files in it that you want.")
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
    return paths


def _format_of(path: Path, given: Format | None) -> Format:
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
        "fen": lambda: with_games(lists.read_fens(lines)),
        "evals": lambda: lists.read_evaluated(lines),
        "csv": lambda: tables.read_csv(lines),
        "parquet": lambda: tables.read_parquet(path),
    }
    try:
        yield from readers[format]()
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"Cannot read {path}. {error}") from error
