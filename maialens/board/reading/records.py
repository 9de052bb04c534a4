"""What every reader yields, and the report that counts it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal

import chess

from maialens.board.notation import (
    GameOverError,
    MoveError,
    MoveLike,
    VariantError,
    parse_board,
    parse_move,
)
from maialens.board.pasts import Past, Step
from maialens.board.plies import Snapshot, move_index, with_last_move
from maialens.board.ratings import MAX_ELO, MIN_ELO
from maialens.board.solutions import Line
from maialens.board.vocabulary import NO_MOVE

NO_RATING, NO_CLOCKS, VARIANT, GAME_OVER = "no rating", "no clocks", "variant", "mate or stalemate"
CUT_OFF = "cut off"
ILLEGAL_MOVE, BAD_POSITION, BAD_RATING, BAD_SYNTAX = MALFORMED = (
    "illegal move",
    "bad position",
    "bad rating",
    "bad syntax",
)

_NO_VALUE = {"", "?", "-", "none", "null", "nan", "na", "n/a", "#n/a", "<na>"}
_NO_META = {"", "?", "NA", "NaN", "nan", "#N/A"}
_NO_RATING = {"0", "0.0", "-1", "-1.0", "--", "unrated"}
# No rating is near 1.5, so "1,500" and "1.500" can only be fifteen hundred.
_RATING = re.compile(r"(?:(\d)[\s,.'\u2019]?)?(\d{3})(?:[.,]\d+)?\??")
_SCIENTIFIC = re.compile(r"\d(?:[.,]\d+)?[eE]\+?0*[23]")


@dataclass
class Record:
    """A game, or a bare position."""

    where: str
    """Its place in its file."""
    tags: dict[str, str] | None = None
    """A PGN game's tags, by lower-case name."""
    ratings: tuple[int, int] = (0, 0)
    """White's and Black's; 0 where there is none."""
    plies: list[Snapshot] = field(default_factory=list)
    """Each position in which a move was played; or a bare one, after any that led to it."""
    later: tuple[Step, ...] = ()
    """Of a bare position that was altered: all that followed the last of `plies`."""
    clocks: list[float] = field(default_factory=list)
    """The seconds noted on each move, or NaN."""
    bare: bool = False
    best_moves: tuple[str, ...] = ()
    """Of a bare position, where its file gives them."""
    solution: Line = ()
    """Of a puzzle."""
    game: str | None = None
    """Of a bare position, where its file names one."""
    skipped: str | None = None
    detail: str = ""
    """Why it was skipped or, if it was not, why it may be cut off."""
    stale_castling: bool = False
    """Whether its FEN gave a castling right that cannot apply."""
    meta: Callable[[], Mapping[str, object]] = dict
    """Gives its tags or other columns under their own names. Most reads never ask."""
    typed: Collection[str] = ()
    """The columns of `meta` that keep their types. In the others, numbers too are text."""
    final_board: chess.Board | None = None
    """Of a game, the board after its last move."""

    @property
    def last_move(self) -> int:
        """The policy index of the move that was played in the last position, or `NO_MOVE`."""
        return self.plies[-1][-1]

    def read_board(self, fen: str) -> chess.Board:
        board = parse_board(fen)
        self.stale_castling = board.castling_rights != board.clean_castling_rights()
        return board

    def set_position(
        self, past: Past, move: MoveLike | None, best_moves: Sequence[MoveLike]
    ) -> None:
        """Make this the record of a bare position."""
        board = past.board
        best = [parse_move(board, best_move).uci() for best_move in best_moves]
        played = move_index(parse_move(board, move), board.turn) if move else NO_MOVE
        self.plies, self.later = with_last_move(past.snapshots, played), past.later
        self.bare, self.best_moves = True, tuple(dict.fromkeys(best))
        self.stale_castling = past.has_stale_castling

    @contextmanager
    def skipped_on_error(self, reason: str = BAD_POSITION) -> Iterator[None]:
        """One bad record is counted, and does not end the read."""
        try:
            yield
        except LimitError:
            raise
        except ValueError as error:
            particular = {
                VariantError: VARIANT,
                GameOverError: GAME_OVER,
                MoveError: ILLEGAL_MOVE,
                RatingError: BAD_RATING,
            }
            self.skipped, self.detail = particular.get(type(error), reason), str(error)


Objection = Callable[[Record], str | None]
"""Why a game can be skipped before its moves are replayed."""


class RatingError(ValueError):
    pass


class LimitError(ValueError):
    """A file is far beyond anything real, so the read ends."""


def is_blank(text: str) -> bool:
    return text.strip().lower() in _NO_VALUE


def without_blanks(values: Mapping[str, str]) -> dict[str, str | None]:
    """Tags or cells with `None` for those that hold nothing. The word "None" may be a name."""
    return {key: None if text.strip() in _NO_META else text.strip() for key, text in values.items()}


def is_unrated(text: str) -> bool:
    return is_blank(text) or text.strip().lower() in _NO_RATING


def parse_rating(text: str) -> int:
    """A rating as people and spreadsheets write it; 0 for none.

    >>> [parse_rating(text) for text in ("1500", "1,500", "1500.0", "1.5E+03", "1500?", "?")]
    [1500, 1500, 1500, 1500, 1500, 0]
    """
    if is_unrated(text):
        return 0
    if _SCIENTIFIC.fullmatch(text := text.strip()):
        text = str(int(Decimal(text.replace(",", "."))))
    match = _RATING.fullmatch(text)
    if not match or not MIN_ELO <= (rating := int((match[1] or "") + match[2])) <= MAX_ELO:
        raise RatingError(f"{text!r} is not a rating from {MIN_ELO} to {MAX_ELO}, nor blank.")
    return rating


@dataclass
class ReadReport:
    """What a read kept, and why it skipped the rest. Print it for a summary."""

    games: int = 0
    """The number of games that gave positions. Files of single positions count no games."""
    positions: int = 0
    """The number of positions that were kept."""
    skipped_games: Counter[str] = field(default_factory=Counter)
    """The number of games that gave no position, for each reason."""
    skipped_positions: Counter[str] = field(default_factory=Counter)
    """The number of positions skipped for each reason, besides those of the skipped games."""
    first_faults: dict[str, str] = field(default_factory=dict)
    """For each way in which a file was malformed, the place and a description of the first case."""
    stale_castling: int = 0
    """The number of FENs that were kept without a castling right that could not apply."""

    def __str__(self) -> str:
        lines = [
            f"Kept {self.positions:,} positions"
            + (f" of {self.games:,} games." if self.games else ".")
        ]
        for things, counts in (
            ("games", self.skipped_games),
            ("positions", self.skipped_positions),
        ):
            if reasons := ", ".join(f"{count:,} {why}" for why, count in (+counts).most_common()):
                lines.append(f"Skipped {things}: {reasons}.")
        if self.stale_castling:
            lines.append(
                f"Dropped castling rights that cannot apply from {self.stale_castling:,} FENs."
            )
        return "\n".join(
            lines + [f"First {why}: {fault}" for why, fault in self.first_faults.items()]
        )
