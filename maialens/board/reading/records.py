"""What every reader yields, and the report that counts it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from maialens.board.notation import GameOverError, MoveError, VariantError
from maialens.board.plies import Snapshot
from maialens.board.ratings import MAX_ELO, MIN_ELO

NO_RATING, NO_CLOCKS, VARIANT, GAME_OVER = "no rating", "no clocks", "variant", "mate or stalemate"
ILLEGAL_MOVE, BAD_POSITION, BAD_RATING, BAD_SYNTAX = MALFORMED = (
    "illegal move",
    "bad position",
    "bad rating",
    "bad syntax",
)

_NO_VALUE = {"", "?", "-", "none", "null", "nan", "na", "n/a", "#n/a", "<na>"}
_NO_RATING = {"0", "0.0", "-1", "-1.0", "--", "unrated"}
# No rating is near 1.5, so "1,500" and "1.500" can only be fifteen hundred.
_RATING = re.compile(r"(?:(\d)[\s,.'\u2019]?)?(\d{3})(?:[.,]\d+)?\??")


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
    clocks: list[float] = field(default_factory=list)
    """The seconds noted on each move, or NaN."""
    bare: bool = False
    best_moves: tuple[str, ...] = ()
    """Of a bare position, where its file gives them."""
    game: str | None = None
    """Of a bare position, where its file names one."""
    skipped: str | None = None
    detail: str = ""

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


def parse_rating(text: str) -> int:
    """A rating as people and spreadsheets write it; 0 for none.

    >>> [parse_rating(text) for text in ("1500", "1,500", "1500.0", "1500?", "?")]
    [1500, 1500, 1500, 1500, 0]
    """
    if is_blank(text) or text.strip().lower() in _NO_RATING:
        return 0
    match = _RATING.fullmatch(text.strip())
    if not match or not MIN_ELO <= (rating := int((match[1] or "") + match[2])) <= MAX_ELO:
        raise RatingError(f"{text!r} is not a rating from {MIN_ELO} to {MAX_ELO}, nor blank.")
    return rating


@dataclass
class ReadReport:
    """What a read kept, and why it skipped the rest."""

    games: int = 0
    """Of PGN files. Rows of other files count as positions only."""
    positions: int = 0
    skipped_games: Counter[str] = field(default_factory=Counter)
    skipped_positions: Counter[str] = field(default_factory=Counter)
    """Bare ones, and those that the filter dropped from sound games."""
    first_faults: dict[str, str] = field(default_factory=dict)
    """For each way of being malformed, where it was first seen."""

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
        return "\n".join(
            lines + [f"First {why}: {fault}" for why, fault in self.first_faults.items()]
        )
