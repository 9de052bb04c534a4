"""Which reader a file gets: by its ending, or as the user says."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from chess.pgn import Game

from maialens.board.reading import lists, table_files
from maialens.board.reading.columns import Columns, check_roles
from maialens.board.reading.filters import GameFilter
from maialens.board.reading.game_grouping import with_games
from maialens.board.reading.pgn import read_pgn
from maialens.board.reading.records import CUT_OFF, Record
from maialens.board.reading.tables import read_table
from maialens.files import PathLike
from maialens.text_files import COMPRESSED_SUFFIXES, CutOffError, format_suffix, read_lines

if TYPE_CHECKING:
    import pandas

Format = Literal["pgn", "fen", "csv", "parquet", "evals"]
Source: TypeAlias = "PathLike | Game | Iterable[PathLike] | Iterable[Game] | pandas.DataFrame"
"""A file, a `chess.pgn.Game`, several of either, or a pandas data frame."""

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
    source: Source,
    rules: GameFilter,
    format: Format | None,
    columns: Columns,
    allow_cut_off: bool,
    progress: bool,
) -> list[tuple[str, Iterator[Record]]]:
    """Each file's name and its records. All are checked first: the last may be hours away."""
    check_roles(columns)
    if hasattr(source, "itertuples"):
        return [("the data frame", read_table(table_files.frame_table(source), columns, rules))]
    given: list[Any] = [source] if isinstance(source, str | os.PathLike | Game) else list(source)
    if given and all(isinstance(game, Game) for game in given):
        return [("the games", read_pgn(_lines_of(given), rules.objection))]
    formats = [(path, _format_of(path, format)) for path in _paths(given)]
    kinds = {kind for _, kind in formats}
    if kinds & {"fen", "evals"}:
        rules.refuse_bare_positions()
    if columns and not kinds & {"csv", "parquet"}:
        raise ValueError("columns= is for CSV, Parquet and data frames. Leave it out.")
    return [
        (path.name, _read(path, kind, rules, columns, allow_cut_off, progress))
        for path, kind in formats
    ]


def _lines_of(games: list[Game]) -> Iterator[str]:
    for index, game in enumerate(games):
        # python-chess keeps the moves before an error, which would pass for the whole game.
        if game.errors:
            raise ValueError(f"python-chess could not read all of game {index}: {game.errors[0]}")
        yield from str(game).splitlines()


def _paths(given: list[Any]) -> list[Path]:
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise ValueError("Give a path, a list of paths, a chess.pgn.Game or a pandas data frame.")
    paths = [Path(path).expanduser() for path in given]
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. List the files in it that you want.")
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
    return paths


def _format_of(path: Path, given: Format | None) -> Format:
    format = given or SUFFIXES.get(format_suffix(path))
    if format is None or format not in get_args(Format):
        raise ValueError(
            f"The format of {path.name} is unknown. Files end in {', '.join(SUFFIXES)}, then "
            f"perhaps {', '.join(COMPRESSED_SUFFIXES)}. For another ending, "
            f"pass format= as one of {get_args(Format)}."
        )
    return format


def _read(
    path: Path,
    format: Format,
    rules: GameFilter,
    columns: Columns,
    allow_cut_off: bool,
    progress: bool,
) -> Iterator[Record]:
    lines = read_lines(path, progress=progress)
    readers = {
        "pgn": lambda: read_pgn(lines, rules.objection),
        "fen": lambda: with_games(lists.read_fens(lines)),
        "evals": lambda: lists.read_evaluated(lines),
        "csv": lambda: read_table(table_files.csv_table(lines, columns), columns, rules),
        "parquet": lambda: read_table(
            table_files.arrow_table(*table_files.parquet_batches(path)), columns, rules
        ),
    }
    try:
        yield from readers[format]()
    except CutOffError as error:
        if not allow_cut_off:
            cure = "Or pass allow_cut_off=True (or --allow-cut-off) to read what is there."
            raise ValueError(f"{error} {cure}") from error
        tags: dict[str, str] | None = {} if format == "pgn" else None
        yield Record("at its end", tags, skipped=CUT_OFF)
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"Cannot read {path}. {error}") from error
