"""Looking positions up in a file of evaluations."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import chess

from maialens.board.evaluations import Evaluation, EvaluationRecord, parse_record, record_of_rows
from maialens.board.notation import names_chess960_rooks
from maialens.board.positions import Positions
from maialens.board.reading.columns import find_columns
from maialens.board.reading.table_files import arrow_table, parquet_batches
from maialens.board.reading.tables import rows_by_role
from maialens.files import PathLike
from maialens.text_files import CutOffError, read_lines

_FEN_FIELD = re.compile(r'"fen"\s*:\s*"\s*([^\s"\\]+)\s.*\}\s*$')


def read_evaluations(
    path: PathLike, positions: Positions, *, allow_cut_off: bool = False
) -> list[Evaluation | None]:
    """Look positions up in Lichess's evaluations database, in one pass and in flat memory.

    Args:
        path: The database or a part of it, as JSON lines (plain or compressed) or as Parquet.
        positions: The positions to look for. Their move counters and ratings do not matter.
        allow_cut_off: Read a compressed file that ends early as far as it goes.

    Returns:
        An `Evaluation` for each position, or `None` where the file has none.

    >>> from maialens import bundled_evaluations
    >>> found = read_evaluations(bundled_evaluations(), positions)
    >>> best_moves = [evaluation.best_move for evaluation in found if evaluation]
    >>> len(found) == len(positions) > len(best_moves) > 0
    True
    """
    path, keys = Path(path).expanduser(), positions.epds
    found: dict[str, Evaluation | None] = dict.fromkeys(keys)
    # Only likely matches are parsed: the database has hundreds of millions of positions.
    placements = {key.split()[0] for key in keys}
    read = _from_parquet if path.suffix.lower() == ".parquet" else _from_json_lines
    try:
        for where, record in read(path, placements):
            try:
                # Through a board, since a FEN may name an en passant square that is of no use.
                key = chess.Board(record["fen"]).epd()
                if key in found and not names_chess960_rooks(record["fen"]):
                    found[key] = Evaluation.from_record(record)
            except ValueError as error:
                raise ValueError(f"{path}, {where}: {error}") from None
    except CutOffError as error:
        if not allow_cut_off:
            raise ValueError(f"{error} Or pass allow_cut_off=True to read what is there.") from None
    return [found[key] for key in keys]


def _from_json_lines(path: Path, placements: set[str]) -> Iterator[tuple[str, EvaluationRecord]]:
    is_empty = True
    for number, line in enumerate(read_lines(path), start=1):
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        fen = _FEN_FIELD.search(line)
        # The first line is always parsed, or a file of another kind would just match nothing.
        if is_empty or fen is None or fen[1] in placements:
            try:
                yield f"line {number}", parse_record(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
        is_empty = False
    if is_empty:
        raise ValueError(f"There are no evaluations in {path}: it is empty.")


def _from_parquet(path: Path, placements: set[str]) -> Iterator[tuple[str, EvaluationRecord]]:
    import pyarrow
    import pyarrow.compute as compute

    header, batches = parquet_batches(path)
    wanted, matches, n_rows = pyarrow.array(placements, pyarrow.string()), [], 0
    try:
        if "line" not in (columns := find_columns(header, {})):
            raise ValueError("Evaluations have the columns fen, line, depth, knodes, cp and mate.")
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from None
    for batch in batches:
        fens = compute.utf8_trim_whitespace(batch[columns["board"]].cast(pyarrow.string()))
        placement = compute.list_element(compute.split_pattern(fens, " ", max_splits=1), 0)
        if len(matching := batch.filter(compute.is_in(placement, wanted))):
            matches.append(matching)
        n_rows += len(batch)
    if not n_rows:
        raise ValueError(f"There are no evaluations in {path}: it is empty.")
    rows = defaultdict(list)
    for _, cells in rows_by_role(arrow_table(header, matches), columns):
        rows[cells["board"]].append(cells)
    for fen, lines in rows.items():
        try:
            yield repr(fen), record_of_rows(fen, lines)
        except ValueError as error:
            raise ValueError(f"{path}, {fen!r}: {error}") from None
