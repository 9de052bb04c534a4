"""The main lines of the games in a PGN stream, or the reason why each cannot be used."""

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import chess
import chess.pgn

from maialens.board.plies import Snapshot, snapshot

ILLEGAL_MOVE, BAD_START = "illegal move", "bad starting position"
MALFORMED = (ILLEGAL_MOVE, BAD_START)

_TAG = re.compile(r'[\s\ufeff]*\[(\w+)\s+"')
_RESULTS = ("1-0", "0-1", "1/2-1/2", "*")
_CLOCK = re.compile(r"\[%clk\s+(\d+):(\d+):(\d+(?:\.\d+)?)\]")


@dataclass
class Game:
    headers: chess.pgn.Headers = field(default_factory=lambda: chess.pgn.Headers({}))
    plies: list[Snapshot] = field(default_factory=list)
    """Each position in which a move was played."""
    clocks: list[float] = field(default_factory=list)
    """The seconds noted on each move, or NaN."""
    skipped: str | None = None
    """Why the game cannot be used."""


def read_games(
    lines: Iterable[str], objection: Callable[[chess.pgn.Headers], str | None]
) -> Iterator[Game]:
    """Every game. One to whose headers there is an `objection` is not replayed."""
    for text in _game_texts(lines):
        if game := chess.pgn.read_game(io.StringIO(text), Visitor=lambda: _MainLine(objection)):
            yield game


def _game_texts(lines: Iterable[str]) -> Iterator[str]:
    """Split at tags and results. python-chess splits at blank lines, so stray ones cut games."""
    game: list[str] = []
    tags: set[str] = set()
    in_moves = in_comment = False
    for line in lines:
        if line.isspace() or (not in_comment and line.startswith(("%", ";"))):
            continue
        tag = _TAG.match(line)
        if tag and (in_moves or tag[1] in tags) and (not in_comment or tag[1] == "Event"):
            yield "".join(game)
            game, tags, in_moves, in_comment = [], set(), False, False
        game.append(line)
        if tag and not in_moves:
            tags.add(tag[1])
            continue
        in_moves = True
        opened, closed = line.rfind("{"), line.rfind("}")
        in_comment = opened > closed or (in_comment and closed < 0)
        if not in_comment and line.rstrip().endswith(_RESULTS):
            yield "".join(game)
            game, tags, in_moves = [], set(), False
    yield "".join(game)


class _MainLine(chess.pgn.BaseVisitor[Game]):
    def __init__(self, objection: Callable[[chess.pgn.Headers], str | None]) -> None:
        self.objection = objection
        self.game = Game()

    def visit_header(self, tagname: str, tagvalue: str) -> None:
        self.game.headers[tagname] = tagvalue

    def end_headers(self) -> chess.pgn.SkipType | None:
        self.game.skipped = _unplayable(self.game.headers) or self.objection(self.game.headers)
        return chess.pgn.SKIP if self.game.skipped else None

    def begin_variation(self) -> chess.pgn.SkipType:
        return chess.pgn.SKIP

    def visit_move(self, board: chess.Board, move: chess.Move) -> None:
        if not move:
            self.game.skipped = ILLEGAL_MOVE
        elif not self.game.skipped:
            self.game.plies.append(snapshot(board, move))
            self.game.clocks.append(math.nan)

    def visit_comment(self, comment: str | list[str]) -> None:
        if self.game.clocks and (clock := _CLOCK.search(str(comment))):
            hours, minutes, seconds = map(float, clock.groups())
            self.game.clocks[-1] = 3600 * hours + 60 * minutes + seconds

    def handle_error(self, error: Exception) -> None:
        self.game.skipped = ILLEGAL_MOVE

    def result(self) -> Game:
        return self.game


def _unplayable(headers: chess.pgn.Headers) -> str | None:
    try:
        if headers.variant() is not chess.Board:
            return "variant"
    except ValueError:
        return "variant"
    try:
        board = headers.board()
    except ValueError:
        return BAD_START
    if board.chess960:
        return "variant"
    return None if "FEN" not in headers or board.is_valid() else BAD_START
