"""Which games and positions are kept."""

import math
import re
from collections import Counter
from typing import Literal, get_args

import numpy as np
from jaxtyping import Bool

from maialens.board.plies import looks_like_opening, occupied, ply_of
from maialens.board.ratings import checked_ratings, elo_to_level
from maialens.board.reading.records import MALFORMED, NO_CLOCKS, NO_RATING, ReadReport, Record

Filter = Literal["default", "maia2"] | None
Speed = Literal["bullet", "blitz", "rapid", "classical"]

ALL_FILTERED = "every position filtered"
FIRST_PLY, LAST_PLY = 10, 300
TIME_TROUBLE_SECONDS = 30
BALANCE_WINDOW, GAMES_PER_LEVEL_PAIR = 20_000, 20


class GameFilter:
    """Judges the records of one read, in order, and counts them in its `report`."""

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
        self._n_seen = 0
        self._kept_by_levels: Counter[tuple[int, ...]] = Counter()

    def refuse_bare_positions(self) -> None:
        if self.speed or self.balance:
            raise ValueError(
                "speed=, balance= and filter='maia2' choose among games by their tags, and bare "
                "positions have none."
            )

    def ratings(self, record: Record) -> tuple[int, int]:
        white, black = record.ratings
        return white or self.missing_elo, black or self.missing_elo

    def objection(self, record: Record) -> str | None:
        """Why a record can be skipped without a look at its moves."""
        tags = record.tags or {}
        if not all(self.ratings(record)):
            return NO_RATING
        if self.filter == "maia2":
            if objection := _maia2_objection(tags, str(self.speed)):
                return objection
        elif self.speed and self.speed != (speed := speed_of(tags.get("timecontrol", ""))):
            return "other speed" if speed else "no time control"
        if self.balance and self._kept_by_levels[self._levels(record)] >= GAMES_PER_LEVEL_PAIR:
            return "over the quota for their ratings"
        return None

    def keep(self, record: Record, file_name: str) -> Bool[np.ndarray, " ply"]:
        """Which positions of a record to keep. Every record must pass here, to be counted."""
        report, is_game = self.report, record.tags is not None
        skipped = record.skipped or self.objection(record) or (None if record.plies else "no moves")
        if (
            not skipped
            and self.filter == "maia2"
            and (record.bare or any(map(math.isnan, record.clocks)))
        ):
            skipped = NO_CLOCKS
        kept = np.full(len(record.plies), not skipped)
        if record.bare:
            kept[:-1] = False
        elif not skipped:
            for reason, dropped in self._rules(record).items():
                report.skipped_positions[reason] += int((kept & dropped).sum())
                kept &= ~dropped

        if kept.any():
            report.games += is_game
            report.positions += int(kept.sum())
            report.stale_castling += record.stale_castling
            if self.balance:
                self._kept_by_levels[self._levels(record)] += 1
        else:
            counts = report.skipped_games if is_game else report.skipped_positions
            counts[skipped or ALL_FILTERED] += 1
        if skipped in MALFORMED or (record.detail and not record.skipped):
            report.first_faults.setdefault(
                record.skipped or "missing result", f"{file_name}, {record.where}: {record.detail}"
            )
        self._n_seen += 1
        if self._n_seen % BALANCE_WINDOW == 0:
            self._kept_by_levels.clear()
        return kept

    def _rules(self, game: Record) -> dict[str, Bool[np.ndarray, " ply"]]:
        if self.filter is None:
            return {}
        ply = np.arange(len(game.plies))
        # A game from a FEN may begin past the opening. Maia-2's own filter does not look.
        if self.filter == "default":
            start = game.plies[0]
            ply += ply_of(start) if looks_like_opening(occupied(start)) else FIRST_PLY
        rules = {
            "opening": ply < FIRST_PLY,
            "time trouble": np.array(game.clocks) <= TIME_TROUBLE_SECONDS,
        }
        return rules | ({f"after ply {LAST_PLY}": ply > LAST_PLY} if self.filter == "maia2" else {})

    def _levels(self, record: Record) -> tuple[int, ...]:
        return tuple(elo_to_level(sorted(self.ratings(record))).tolist())


def _maia2_objection(tags: dict[str, str], speed: str) -> str | None:
    event = tags.get("event", "")
    objections = {
        "'Rated' not in Event": "Rated" not in event,
        "other speed": speed.capitalize() not in event,
        "bot": any(tags.get(title, "").upper() == "BOT" for title in ("whitetitle", "blacktitle")),
        "no time control": tags.get("timecontrol", "?") == "?",
        "no result": tags.get("result") not in ("1-0", "0-1", "1/2-1/2"),
    }
    return next((reason for reason, applies in objections.items() if applies), None)


def speed_of(time_control: str) -> str | None:
    """Lichess's speed for a TimeControl tag, from the time that 40 moves may take.

    >>> [speed_of(tag) for tag in ("300+5", "300", "40/7200:3600", "1/86400", "-", "?")]
    ['rapid', 'blitz', 'classical', 'correspondence', 'correspondence', None]
    """
    if time_control == "-" or time_control.startswith("1/"):
        return "correspondence"
    if not (match := re.fullmatch(r"(?:\d+/)?(\d+)(?:\+(\d+(?:\.\d+)?))?(?::.*)?", time_control)):
        return None
    seconds = int(match[1]) + 40 * float(match[2] or 0)
    return str(get_args(Speed)[np.searchsorted([180, 480, 1500], seconds, side="right")])
