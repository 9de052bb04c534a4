"""Files with a position on each line: FEN, EPD, and Lichess's evaluations."""

import re
from collections.abc import Iterable, Iterator, Sequence

import chess

from maialens.board.evaluations import Evaluation, parse_record
from maialens.board.notation import MoveLike, parse_board, parse_move
from maialens.board.plies import snapshot
from maialens.board.reading.records import BAD_SYNTAX, Record

_FEN_THEN_OPERATIONS = re.compile(r"((?:\S+\s+){3}[^\s;]+(?:\s+\d+\b){0,2})[\s;]*(.*)")
_OPERATION = re.compile(r'(\w+)((?:"[^"]*"|[^;"])*)')


def set_position(
    record: Record,
    board: chess.Board,
    move: MoveLike | None = None,
    best_moves: Sequence[MoveLike] = (),
) -> None:
    """Make a record a bare position. Where no move was played, the first best move stands in."""
    best = [parse_move(board, best_move) for best_move in best_moves]
    played = parse_move(board, move) if move else next(iter(best), None)
    record.plies.append(snapshot(board, played))
    record.bare, record.best_moves = True, tuple(dict.fromkeys(move.uci() for move in best))


def read_fens(lines: Iterable[str]) -> Iterator[Record]:
    """FENs, with or without EPD operations after them. Of those, `bm` is kept."""
    for number, line in enumerate(lines, start=1):
        text = line.strip().strip("\ufeff\x1a")
        if not text or text.startswith("#"):
            continue
        if text[0] == text[-1] == '"':
            text = text[1:-1].replace('""', '"')
        record = Record(f"line {number}")
        with record.skipped_on_error():
            parts = _FEN_THEN_OPERATIONS.fullmatch(text)
            fen, rest = parts.groups() if parts else (text, "")
            operations = {name.lower(): operands for name, operands in _OPERATION.findall(rest)}
            counters = [
                operations.get(name, usual).strip()
                for name, usual in (("hmvc", "0"), ("fmvn", "1"))
            ]
            board = parse_board(
                " ".join([*fen.split(), *counters[len(fen.split()[4:]) :]]) if parts else fen
            )
            set_position(
                record, board, best_moves=operations.get("bm", "").replace(",", " ").split()
            )
        yield record


def read_evaluated(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        record = Record(f"line {number}")
        with record.skipped_on_error(BAD_SYNTAX):
            evaluated = parse_record(line)
            with record.skipped_on_error():
                board = parse_board(evaluated["fen"])
                set_position(record, board, best_moves=Evaluation.from_record(evaluated).best_moves)
        yield record
