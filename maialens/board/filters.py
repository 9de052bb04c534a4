"""Which games and positions of a file are kept, and the count of what was not."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

import chess.pgn
import numpy as np
from jaxtyping import Bool

from maialens.board.pgn import Game
from maialens.board.ratings import MAX_ELO, MIN_ELO, checked_ratings, elo_to_level

Filter = Literal["default", "maia2"] | None
Speed = Literal["bullet", "blitz", "rapid", "classical"]

FIRST_PLY, LAST_PLY = 10, 300
TIME_TROUBLE_SECONDS = 30
BALANCE_WINDOW, GAMES_PER_LEVEL_PAIR = 20_000, 20
NO_RATING, NO_CLOCKS = "no rating", "no clocks"


@dataclass
class ReadReport:
    """What a read kept, and why it skipped the rest."""

    games: int = 0
    positions: int = 0
    skipped_games: Counter[str] = field(default_factory=Counter)
    skipped_positions: Counter[str] = field(default_factory=Counter)
    """Of the games that were replayed and not skipped for a fault of their own."""

    def __str__(self) -> str:
        text = f"Kept {self.positions:,} positions of {self.games:,} games."
        for things, counts in (
            ("games", self.skipped_games),
            ("positions", self.skipped_positions),
        ):
            if reasons := ", ".join(f"{count:,} {why}" for why, count in (+counts).most_common()):
                text += f" Skipped {things}: {reasons}."
        return text


class GameFilter:
    """Judges the games of one read, in order."""

    def __init__(
        self, filter: Filter, speed: Speed | None, balance: bool, elo: float | None
    ) -> None:
        if filter not in ("default", "maia2", None):
            raise ValueError(f"filter={filter!r} is unknown. Use 'default', 'maia2' or None.")
        if speed is not None and speed not in get_args(Speed):
            raise ValueError(f"speed={speed!r} is unknown. Use one of {get_args(Speed)}.")
        if filter == "maia2" and speed not in ("rapid", "blitz"):
            raise ValueError("filter='maia2' needs speed='rapid' or speed='blitz'.")
        if filter == "maia2" and elo is not None:
            raise ValueError("filter='maia2' keeps only games that have ratings: leave out elo=.")
        self.filter, self.speed, self.balance = filter, speed, balance
        self.missing_elo = 0 if elo is None else int(checked_ratings(elo, 1, "elo")[0])
        self.report = ReadReport()
        self._kept_by_levels: Counter[tuple[int, ...]] = Counter()

    def ratings(self, headers: chess.pgn.Headers) -> tuple[int, int]:
        """White's and Black's rating; 0 where there is none."""
        texts = (headers.get(tag, "").strip() for tag in ("WhiteElo", "BlackElo"))
        white, black = (
            int(text) if text.isdecimal() and MIN_ELO <= int(text) <= MAX_ELO else self.missing_elo
            for text in texts
        )
        return white, black

    def objection(self, headers: chess.pgn.Headers) -> str | None:
        """Why a game can be skipped on its headers alone."""
        if not all(self.ratings(headers)):
            return NO_RATING
        if self.filter == "maia2":
            if objection := _maia2_objection(headers, str(self.speed)):
                return objection
        elif self.speed and self.speed != speed_of(headers.get("TimeControl", "")):
            return "other speed"
        if self.balance and self._kept_by_levels[self._levels(headers)] >= GAMES_PER_LEVEL_PAIR:
            return "over the quota for their ratings"
        return None

    def keep(self, game: Game) -> Bool[np.ndarray, " ply"]:
        """Which positions of a game to keep. Counts the game, so every game must pass here."""
        kept = np.zeros(len(game.plies), dtype=bool)
        skipped = game.skipped or (None if game.plies else "no moves")
        if not skipped and self.filter == "maia2" and any(map(math.isnan, game.clocks)):
            skipped = NO_CLOCKS
        if not skipped:
            kept[:] = True
            for reason, dropped in self._rules(game).items():
                self.report.skipped_positions[reason] += int((kept & dropped).sum())
                kept &= ~dropped
        if kept.any():
            self.report.games += 1
            self.report.positions += int(kept.sum())
            self._kept_by_levels[self._levels(game.headers)] += 1
        else:
            self.report.skipped_games[skipped or "every position filtered"] += 1
        if (self.report.games + self.report.skipped_games.total()) % BALANCE_WINDOW == 0:
            self._kept_by_levels.clear()
        return kept

    def _rules(self, game: Game) -> dict[str, Bool[np.ndarray, " ply"]]:
        if self.filter is None:
            return {}
        ply = np.arange(len(game.plies))
        if self.filter == "default":
            _, white, _, fullmove_number, _ = game.plies[0]
            ply += 2 * (fullmove_number - 1) + (not white)
        rules = {
            "opening": ply < FIRST_PLY,
            "time trouble": np.array(game.clocks) <= TIME_TROUBLE_SECONDS,
        }
        return rules | ({f"after ply {LAST_PLY}": ply > LAST_PLY} if self.filter == "maia2" else {})

    def _levels(self, headers: chess.pgn.Headers) -> tuple[int, ...]:
        return tuple(elo_to_level(sorted(self.ratings(headers))).tolist())


def _maia2_objection(headers: chess.pgn.Headers, speed: str) -> str | None:
    event = headers.get("Event", "")
    titles = {headers.get(tag, "").strip().upper() for tag in ("WhiteTitle", "BlackTitle")}
    objections = {
        "'Rated' not in Event": "Rated" not in event,
        "other speed": speed.capitalize() not in event,
        "bot": "BOT" in titles,
        "no time control": headers.get("TimeControl", "?") == "?",
        "no result": headers.get("Result") not in ("1-0", "0-1", "1/2-1/2"),
    }
    return next((reason for reason, applies in objections.items() if applies), None)


def speed_of(time_control: str) -> Speed | None:
    """Lichess's speed for a TimeControl tag, from the time that 40 moves may take.

    >>> speed_of("300+5"), speed_of("300"), speed_of("-")
    ('rapid', 'blitz', None)
    """
    if not (match := re.fullmatch(r"(\d+)(?:\+(\d+(?:\.\d+)?))?", time_control.strip())):
        return None
    seconds = int(match[1]) + 40 * float(match[2] or 0)
    return get_args(Speed)[np.searchsorted([180, 480, 1500], seconds, side="right")]
