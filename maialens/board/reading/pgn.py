"""The main lines of PGN games.

python-chess checks every move, but its reader is too forgiving for numbers that get published: it
ends a game at a stray blank line, and reads `Sf3` as the pawn move `f3`. So the text is split here,
and a game with a word that is not understood is skipped whole.
"""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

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

_TAG = re.compile(r'\s*+\[\s*+([\w-]+)\s*+"(.*?)"\s*+\]')
# Where files were joined and the first had no final newline.
_JOIN = re.compile(r'(?<=[012*])(?=\ufeff?\[Event ")')
_TOKEN = re.compile(r"\{[^}]*\}?|;.*|[()]|[^\s(){;]+")
_CLOCK = re.compile(r"\[%clk\s+(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)\s*\]")
_RESULTS = ("1-0", "0-1", "1/2-1/2", "*")
_MOVE_NUMBER = re.compile(r"^\d*[.…]+")
# Whole words that are no move: numbers, NAGs, results, signs such as +/-, novelty, diagram, e.p.
_ANNOTATION = re.compile(
    r"\d*|(?:\$\d+)+|(?:1\W0|0\W1|1/2\W1/2|½\W½|1/2)|(?!--$|@@@@$)\W+|T?N|D|e\.p\."
)
_STANDARD = {"", *(name.lower() for name in chess.Board.aliases)}


def read_pgn(lines: Iterable[str], objection: Objection) -> Iterator[Record]:
    had_result = False
    for (line_number, tags, movetext), following in pairwise(chain(_split(lines), [None])):  # type: ignore[misc]
        record = Record(f"line {line_number}", tags)
        has_result = movetext.endswith((*_RESULTS, "}"))
        if not following and had_result and not has_result and "result" in tags:
            record.skipped, record.detail = BAD_SYNTAX, "The file is cut off in this game."
        else:
            with record.skipped_on_error():
                _read_game(record, tags, movetext, objection)
        had_result = has_result
        yield record


def _read_game(record: Record, tags: dict[str, str], movetext: str, objection: Objection) -> None:
    white, black = (parse_rating(tags.get(tag, "")) for tag in ("whiteelo", "blackelo"))
    record.ratings = white, black
    record.skipped = objection(record) if tags.get("variant", "").lower() in _STANDARD else VARIANT
    if record.skipped:
        return
    board = parse_board(tags["fen"]) if tags.get("fen") else chess.Board()
    with record.skipped_on_error(BAD_SYNTAX):
        _replay(board, movetext, record)
    # A chapter of a study, or a problem; not a timed game that was abandoned.
    if tags.get("fen") and not record.plies and not re.search(r"\d", tags.get("timecontrol", "")):
        record.plies, record.bare = [snapshot(board)], True


def _split(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str], str]]:
    """Each game's line number, tags and moves. A game ends at its result, or the next tags."""
    start, size, in_comment = 0, 0, False
    tags: dict[str, str] = {}
    moves: list[str] = []
    for number, line in _stripped(lines):
        if not in_comment and line.startswith(("%", ";")):
            continue
        found, rest = _leading_tags(line)
        if in_comment and "event" not in found:
            found, rest = {}, line
        if found and (moves or found.keys() & tags.keys() & {"event", "site", "white"}):
            yield from _game(start, tags, moves)
            tags, moves, in_comment = {}, [], False
        if not tags and not moves:
            start, size = number, 0
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise LimitError(f"The game at line {start} has over {MAX_CHARACTERS:,} characters.")
        tags |= found
        if rest and (in_comment or rest[0] != ";"):
            moves.append(rest)
            in_comment, last_word = _line_ending("{" * in_comment + rest)
            if last_word in _RESULTS:
                yield from _game(start, tags, moves)
                tags, moves = {}, []
    yield from _game(start, tags, moves)


def _stripped(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, start=1):
        for piece in _JOIN.split(line) if line.find('[Event "', 2) > 0 else [line]:
            # Joined files have a byte-order mark in the middle, and DOS ended them with ^Z.
            if stripped := piece.strip().strip("\ufeff\x1a"):
                yield number, stripped


def _leading_tags(line: str) -> tuple[dict[str, str], str]:
    tags, end = {}, 0
    while tag := _TAG.match(line, end):
        tags[tag[1].lower()], end = tag[2].strip(), tag.end()
    return tags, line[end:].lstrip()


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
                hours, minutes, seconds = (float(x.replace(",", ".")) for x in clock.groups("0"))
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
