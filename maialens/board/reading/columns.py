"""Which column of a table holds what."""

import re
from collections.abc import Sequence
from functools import lru_cache

COLUMNS = {
    "board": "fen epd position",
    "move": "uci san move_uci move_san uci_move san_move played played_move move_played "
    "next_move human_move actual_move",
    "best_moves": "best_move bm",
    "active_elo": "elo mover_elo elo_mover player_elo elo_self self_elo",
    "opponent_elo": "opp_elo oppo_elo elo_oppo elo_opponent opponents_elo inactive_elo",
    "white_elo": "elo_white",
    "black_elo": "elo_black",
    "game_id": "game",
}
"""Each role, and its other names: whatever their case and spacing, and with `rating` for `elo`."""

NO_BOARD_COLUMN = f"No column is called one of: board, {', '.join(COLUMNS['board'].split())}."
_LOOKS_LIKE_A_RATING = re.compile(r"(?!.*(diff|dev|change|avg|mean))(elo.*|.*elo\d*)")


def is_board_column(name: str) -> bool:
    return bool(_named([name], f"board {COLUMNS['board']}"))


def find_columns(header: Sequence[str]) -> dict[str, int]:
    """The index of each role that the table has. Whatever would be a guess is refused."""
    found = {}
    for role, other_names in COLUMNS.items():
        matches = _named(header, role) or _named(header, other_names)
        # One move in two notations.
        if (
            len({_key(header[index]).replace("san", "uci") for index in matches}) == 1
            and role == "move"
        ):
            matches = matches[:1]
        if len(matches) > 1:
            rivals = " and ".join(repr(header[index]) for index in matches)
            raise ValueError(
                f"The columns {rivals} could each be the {role}. Call just one of them {role!r}."
            )
        if matches:
            found[role] = matches[0]
    if "board" not in found:
        raise ValueError(f"{NO_BOARD_COLUMN} The columns are: {', '.join(header)}.")
    if _named(header, "puzzle_id") and (solution := _named(header, "moves")):
        # A puzzle's rating is its difficulty, not a player's.
        return {"board": found["board"], "puzzle": solution[0]}
    if "move" not in found and _named(header, "moves"):
        raise ValueError(
            "The column 'moves' could be a puzzle's solution or the move played. Keep the column "
            "'PuzzleId' for puzzles, or else call it 'move'."
        )
    _refuse_unread_ratings(header, found)
    return found


def _refuse_unread_ratings(header: Sequence[str], found: dict[str, int]) -> None:
    if found.keys() >= {"active_elo", "opponent_elo"} or found.keys() >= {"white_elo", "black_elo"}:
        return
    for index, name in enumerate(header):
        if index not in found.values() and _LOOKS_LIKE_A_RATING.fullmatch(_key(name)):
            raise ValueError(
                f"The column {name!r} looks like a rating, but not whose. Call it 'active_elo', "
                "'opponent_elo', 'white_elo' or 'black_elo', or drop it."
            )


def _named(header: Sequence[str], names: str) -> list[int]:
    keys = set(map(_key, names.split()))
    return [index for index, name in enumerate(header) if _key(name) in keys]


@lru_cache(256)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()).replace("rating", "elo")
