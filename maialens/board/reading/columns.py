"""Which column of a table holds what. Whatever would be a guess is refused."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

ROLES = {
    "board": "fen epd position",
    "fen_with_history": "",
    "move": "uci san move_uci move_san uci_move san_move played played_move move_played "
    "next_move human_move actual_move",
    "best_moves": "best_move bm",
    "solution_moves": "",
    "active_elo": "elo mover_elo player_elo elo_self",
    "opponent_elo": "opp_elo elo_oppo opponents_elo inactive_elo",
    "white_elo": "players_white_elo",
    "black_elo": "players_black_elo",
    "game_id": "game",
    "movetext": "pgn transcript",
}
"""Each role, and its other names: whatever their case and spacing, and with `rating` for `elo`."""

OF_THE_START = tuple(
    when + what
    for when in ("initial", "start", "starting")
    for what in ("fen", "setup", "position", "pos", "board", "epd")
)
"""In a table of games, the keys of columns that can only be the first position."""

Columns = Mapping[str, str | None]
"""The name of the column that has each role, or `None` for a role that no column has."""

NO_BOARD_COLUMN = (
    f"No column is called one of: board, {', '.join(ROLES['board'].split())}, movetext, pgn. "
    "Name it with columns={'board': ...}, or with columns={'movetext': ...} for games."
)
_BY_TURN, _BY_COLOUR = {"active_elo", "opponent_elo"}, {"white_elo", "black_elo"}
_OF_EVALUATIONS = ("line", "depth", "knodes", "cp", "mate")
_RATING = re.compile(r"elo|glicko|^rtg|rtg$")
_NO_PLAYERS_RATING = re.compile(r"diff|delta|dev|change|avg|mean|below|velocity")


def check_roles(columns: Columns) -> None:
    if unknown := [role for role in columns if role not in ROLES]:
        raise ValueError(
            f"{unknown[0]!r} is not a role that a column can have. columns= maps some of "
            f"{', '.join(ROLES)} to the table's own names, as in {{'active_elo': 'my_rating'}}."
        )


def is_main_column(name: str, given: Columns) -> bool:
    """Whether a column of this name holds boards or games, so that its row is a header."""
    named = given.get("board") or given.get("movetext")
    usual = ["board", *_others("board"), "movetext", *_others("movetext"), "moves"]
    return bool(_named([name], [named] if named else usual))


def find_columns(header: Sequence[str], given: Columns) -> dict[str, int]:
    """The index of each role that the table has.

    Puzzles also have the role `puzzle`, and evaluations `line`, `depth`, `knodes`, `cp` and `mate`.
    Only a table of games has `movetext`, and there a `board` is where each game starts.
    """
    found = {role: _index(header, name) for role, name in given.items() if name is not None}
    left = [name if index not in found.values() else "" for index, name in enumerate(header)]
    roles = [role for role in ROLES if role not in given]
    solution = _named(left, ["moves"])
    if is_puzzle := bool(solution and _named(left, ["puzzle_id"]) and "move" not in found):
        # A puzzle's rating is its difficulty, not a player's.
        roles = ["board"] if "board" in roles else []
    elif "movetext" in found or not _has_boards(left, found, given):
        roles = [role for role in roles if role in {"movetext", *_BY_COLOUR}]
        if "movetext" in roles and solution and _find(left, "movetext") is None:
            found["movetext"] = solution[0]
    elif found.keys() & _BY_COLOUR:
        # These would take precedence over the columns that the user chose.
        roles = [role for role in roles if role not in _BY_TURN]
    found |= {role: index for role in roles if (index := _find(left, role)) is not None}

    if not found.keys() & {"board", "movetext"}:
        raise ValueError(f"{NO_BOARD_COLUMN} The columns are: {', '.join(header)}.")
    if is_puzzle:
        return found | {"puzzle": solution[0]}
    if "board" in found and not given.get("movetext"):
        found = _of_positions(left, found, given)
    elif unused := found.keys() - {"movetext", "board", *_BY_COLOUR}:
        raise ValueError(f"A table of games has no {min(unused)}. Leave it out of columns=.")
    _refuse_unread_ratings(header, found, given)
    return found


def _has_boards(header: Sequence[str], found: dict[str, int], given: Columns) -> bool:
    """Whether a column holds positions to read. chess.com's `fen` is only where a game ended."""
    is_chess_com = len(_named(header, ["pgn", "time_class"])) == 2 and "movetext" not in given
    is_there = bool(_named(header, ["board", *_others("board")])) and "board" not in given
    return "board" in found or (is_there and not is_chess_com)


def _of_positions(header: Sequence[str], found: dict[str, int], given: Columns) -> dict[str, int]:
    has_moves = found.keys() & {"move", "best_moves", "solution_moves"}
    if "movetext" in found and not has_moves:
        name = header[found["movetext"]]
        raise ValueError(
            "A row could be a position or a game, as the table has both a board and movetext. Pass "
            f"columns={{'movetext': None}} for positions, or {{'movetext': {name!r}}} for games."
        )
    if "move" not in found and "move" not in given and _named(header, ["moves"]):
        raise ValueError(
            "The column 'moves' could be a puzzle's solution, the move played or a game. Keep the "
            "column 'PuzzleId' for puzzles, or else pass columns={'move': 'moves'} or "
            "columns={'movetext': 'moves'}."
        )
    found = {role: index for role, index in found.items() if role != "movetext"}
    analysis = {role: at[0] for role in _OF_EVALUATIONS if (at := _named(header, [role]))}
    if (
        has_moves
        or "game_id" in found
        or not ("line" in analysis and analysis.keys() & {"cp", "mate"})
    ):
        return found
    if "depth" not in analysis:
        raise ValueError("These evaluations lack the column 'depth', which tells analyses apart.")
    return found | analysis


def _index(header: Sequence[str], name: str) -> int:
    matches = [index for index, other in enumerate(header) if other == name]
    if len(matches := matches or _named(header, [name])) != 1:
        raise ValueError(
            f"columns= names {name!r}, and the table has {len(matches)} such columns. "
            f"Its columns are: {', '.join(header)}."
        )
    return matches[0]


def _find(header: Sequence[str], role: str) -> int | None:
    matches = _named(header, [role]) or _named(header, _others(role))
    keys = [key_of(header[index]) for index in matches]
    in_two_notations = len(set(keys)) == len(keys) == 2 and (
        keys[0].replace("san", "uci") == keys[1].replace("san", "uci")
    )
    if len(matches) > 1 and not in_two_notations:
        rivals = " and ".join(repr(header[index]) for index in matches)
        raise ValueError(
            f"The columns {rivals} could each be the {role}. Choose with columns={{{role!r}: ...}}."
        )
    return matches[0] if matches else None


def _refuse_unread_ratings(header: Sequence[str], found: dict[str, int], given: Columns) -> None:
    if found.keys() >= _BY_COLOUR or any(
        {*found, *given} >= pair for pair in (_BY_TURN, _BY_COLOUR)
    ):
        return
    unread = [
        repr(name)
        for index, name in enumerate(header)
        if index not in found.values()
        and _RATING.search(key_of(name))
        and not _NO_PLAYERS_RATING.search(key_of(name))
    ]
    if unread:
        first, second = sorted(_BY_COLOUR if "movetext" in found else _BY_TURN)
        raise ValueError(
            f"{' and '.join(unread)} {'look like ratings' if unread[1:] else 'looks like a rating'}"
            f", but not whose. Say which is which with columns={{{first!r}: ..., {second!r}: ...}}"
            f"{'' if 'movetext' in found else ', or by white_elo and black_elo'}. "
            "Give None for a rating that the table lacks."
        )


def _others(role: str) -> list[str]:
    return ROLES[role].split()


def _named(header: Sequence[str], names: Sequence[str]) -> list[int]:
    keys = set(map(key_of, names))
    return [index for index, name in enumerate(header) if key_of(name) in keys]


@lru_cache(256)
def key_of(name: str) -> str:
    """A column's or a tag's name, without what does not matter in it."""
    return re.sub(r"[\W_]", "", name.lower()).replace("rating", "elo")
