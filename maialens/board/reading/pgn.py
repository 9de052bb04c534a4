"""The main lines of PGN games.

python-chess checks every move, but its reader is too forgiving for numbers that get published: it
ends a game at a stray blank line, and reads `Sf3` as the pawn move `f3`. So the text is split here,
and a game with a word that is not understood is skipped whole.
"""

import math
import re
from collections.abc import Iterable, Iterator

import chess

from maialens.board.notation import parse_board, parse_move
from maialens.board.plies import snapshot
from maialens.board.reading.records import (
    BAD_SYNTAX,
    VARIANT,
    LimitError,
    Objection,
    Record,
    parse_rating,
)
from maialens.files import MAX_CHARACTERS

MAX_DEPTH = 256
MAX_PLIES = 20_000
"""The seventy-five-move rule ends any game by 17,697."""

_TAG = re.compile(r'\[\s*([\w-]+)\s*"(.*?)"?\s*(?:\]\s*(?=\[\s*\w+\s+"|;|$)|$)')
_TOKEN = re.compile(r"\{[^}]*\}?|;.*|[()]|[^\s(){;]+")
_CLOCK = re.compile(r"\[%clk\s+(\d+):(\d+):(\d+(?:\.\d+)?)\s*\]")
_RESULTS = ("1-0", "0-1", "1/2-1/2", "*")
_MOVE_NUMBER = re.compile(r"^\d*[.…]+")
# Whole words that are no move: numbers, NAGs, results, signs such as +/-, novelty, diagram, e.p.
_ANNOTATION = re.compile(
    r"\d*|(?:\$\d+)+|(?:1\W0|0\W1|1/2\W1/2|½\W½|1/2)|(?!--$|@@@@$)\W+|T?N|D|e\.p\."
)
_STANDARD = {"", *(name.lower() for name in chess.Board.aliases)}


def read_pgn(lines: Iterable[str], objection: Objection) -> Iterator[Record]:
    for line_number, tags, movetext in _split(lines):
        record = Record(f"line {line_number}", tags)
        with record.skipped_on_error():
            record.ratings = (
                parse_rating(tags.get("whiteelo", "")),
                parse_rating(tags.get("blackelo", "")),
            )
            record.skipped = (
                VARIANT if tags.get("variant", "").lower() not in _STANDARD else objection(record)
            )
            if not record.skipped:
                board = parse_board(tags["fen"]) if tags.get("fen") else chess.Board()
                with record.skipped_on_error(BAD_SYNTAX):
                    _replay(board, movetext, record)
                # A chapter of a study, or a problem; not a timed game that was abandoned.
                if (
                    not record.plies
                    and tags.get("fen")
                    and not re.search(r"\d", tags.get("timecontrol", ""))
                ):
                    record.plies, record.bare = [snapshot(board)], True
        yield record


def _split(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str], str]]:
    """Each game's line number, tags and moves. A game ends at its result, or the next tags."""
    start, size, in_comment = 0, 0, False
    tags: dict[str, str] = {}
    moves: list[str] = []
    for number, raw in enumerate(lines, start=1):
        # Files that were joined have a byte-order mark in the middle, and DOS ended them with ^Z.
        line = raw.strip().strip("\ufeff\x1a")
        if not line or (not in_comment and line.startswith(("%", ";"))):
            continue
        found = (
            {name.lower(): value.strip() for name, value in _TAG.findall(line)}
            if line[0] == "["
            else {}
        )
        if in_comment and "event" not in found:
            found = {}
        if found and (
            moves or not tags.keys().isdisjoint(found.keys() & {"event", "site", "white"})
        ):
            yield from _game(start, tags, moves)
            tags, moves, in_comment = {}, [], False
        if not tags and not moves:
            start, size = number, 0
        if (size := size + len(raw)) > MAX_CHARACTERS:
            raise LimitError(f"The game at line {start} has over {MAX_CHARACTERS:,} characters.")
        if found:
            tags |= found
            continue
        moves.append(line)
        in_comment, last_word = _line_ending("{" * in_comment + line)
        if last_word in _RESULTS:
            yield from _game(start, tags, moves)
            tags, moves = {}, []
    yield from _game(start, tags, moves)


def _line_ending(line: str) -> tuple[bool, str]:
    """Whether a line of moves ends inside a comment, and its last word."""
    if ";" not in line:
        in_comment = line.rfind("{") > line.rfind("}")
        return in_comment, "" if in_comment else line.rsplit(maxsplit=1)[-1]
    last = [token for token in _TOKEN.findall(line) if token[0] != ";"][-1]
    return last[0] == "{" and last[-1] != "}", last


def _game(
    start: int, tags: dict[str, str], moves: list[str]
) -> Iterator[tuple[int, dict[str, str], str]]:
    movetext = "\n".join(moves)
    # A comment between two games is not a game.
    if tags or any(token[0] not in "{;" for token in _TOKEN.findall(movetext)):
        yield start, tags, movetext


def _replay(board: chess.Board, movetext: str, record: Record) -> None:
    depth = 0
    for token in _TOKEN.findall(movetext):
        if token in ("(", ")"):
            depth += 1 if token == "(" else -1
            if depth > MAX_DEPTH:
                raise LimitError(
                    f"The game at {record.where} has variations over {MAX_DEPTH} deep."
                )
            if depth < 0:
                raise ValueError("A ) closes no variation.")
        elif token[0] in "{;":
            if token[0] == "{" and token[-1] != "}":
                raise ValueError("A comment is never closed with }.")
            if not depth and record.clocks and (clock := _CLOCK.search(token)):
                hours, minutes, seconds = map(float, clock.groups())
                record.clocks[-1] = 3600 * hours + 60 * minutes + seconds
        elif not depth and not _ANNOTATION.fullmatch(word := _MOVE_NUMBER.sub("", token)):
            move = parse_move(board, word)
            record.plies.append(snapshot(board, move))
            record.clocks.append(math.nan)
            board.push(move)
            if len(record.plies) > MAX_PLIES:
                raise LimitError(f"The game at {record.where} has over {MAX_PLIES:,} plies.")
    if depth:
        raise ValueError("A variation is never closed with ).")
