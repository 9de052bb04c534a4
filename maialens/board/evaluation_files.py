"""Looking positions up in a file of evaluations."""

import re

import chess

from maialens.board.evaluations import Evaluation, parse_record
from maialens.board.positions import Positions
from maialens.files import PathLike, read_lines

_FEN_FIELD = re.compile(r'"fen"\s*:\s*"\s*([^\s"\\]+)\s.*\}\s*$')


def read_evaluations(path: PathLike, positions: Positions) -> list[Evaluation | None]:
    """Each position's evaluation in a file, or `None`. One pass, in flat memory."""
    keys = positions.epds
    found: dict[str, Evaluation | None] = dict.fromkeys(keys)
    placements = {key.split()[0] for key in keys}
    for number, line in enumerate(read_lines(path), start=1):
        try:
            fen = _FEN_FIELD.search(line)
            # Only a likely match is parsed: the database has hundreds of millions of lines.
            if not line.isspace() and (fen is None or fen[1] in placements):
                record = parse_record(line)
                # Through a board, since a FEN may name an en passant square that is of no use.
                if (key := chess.Board(record["fen"]).epd()) in found:
                    found[key] = Evaluation.from_record(record)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return [found[key] for key in keys]
