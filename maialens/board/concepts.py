"""Yes-or-no facts about positions, against which features and probes are scored.

Concepts compare positions with one another, so **their squares are named from the mover's side**:
with Black to move, `e4` is the real board's e5, and `mine` is Black.

| name | true when |
|---|---|
| `STRATEGIC_CONCEPTS` | the paper's 29; see `maialens.board.strategic` |
| `knight_on_f3_mine`, `pawn_on_e5_opponent`, ... | that piece stands there: 768 in all |
| `threatened_e4` | my piece there has more attackers than defenders, by plain count |
| `threatening_e4` | the opponent's piece there has more attackers than defenders |
| `king_in_danger_mine`, ... | five or more squares beside that king are attacked |
| `has_knight_fork_mine`, ... | an unpinned piece of that type attacks two more valuable ones |
| `rook_pinned_opponent`, ... | such a piece of that side is pinned to its king |
| `no_longer_attacked_e4` | it is threatened, and after the move that square is not |
| `SQUARE_CONCEPTS` | these hold or fail on each square; see `maialens.board.square_concepts` |
| `last_move_to`, `solution_3_to`, ... | see `maialens.board.move_concepts` |
"""

import difflib
import re
from collections.abc import Sequence

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board import move_concepts
from maialens.board.bitboards import SQUARE, Bitboards, Squares, unpack
from maialens.board.plies import mover_square
from maialens.board.positions import Moves, Positions
from maialens.board.square_concepts import OF_THE_MOVE, SQUARE_CONCEPTS, label_squares
from maialens.board.strategic import STRATEGIC_CONCEPTS, label_strategic
from maialens.board.tactics import TACTICAL_CONCEPTS, at_stake
from maialens.board.vocabulary import NO_MOVE

PIECE_CONCEPTS = tuple(
    f"{piece}_on_{square}_{side}"
    for side in ("mine", "opponent")
    for piece in chess.PIECE_NAMES[1:]
    for square in chess.SQUARE_NAMES
)
"""The 768 names, such as `knight_on_f3_mine`, for a piece of either side on a square."""
THREATENED_CONCEPTS = tuple(f"threatened_{square}" for square in chess.SQUARE_NAMES)
"""The 64 names for a piece of the mover's that has more attackers than defenders."""
THREATENING_CONCEPTS = tuple(f"threatening_{square}" for square in chess.SQUARE_NAMES)
"""The 64 names for a piece of the opponent's that has more attackers than defenders."""
NO_LONGER_ATTACKED_CONCEPTS = tuple(f"no_longer_attacked_{square}" for square in chess.SQUARE_NAMES)
"""The 64 names for a square that is threatened before the move and not after it."""


def _board_concepts() -> tuple[str, ...]:
    start = [
        f"{chess.PIECE_NAMES[piece.piece_type]}_on_{chess.SQUARE_NAMES[square]}_"
        f"{'mine' if piece.color else 'opponent'}"
        for square, piece in sorted(chess.Board().piece_map().items())
    ]
    possible = [
        name
        for name in PIECE_CONCEPTS
        if name not in start and not (name.startswith("pawn") and name[9] in "18")
    ]
    # The paper's own draw is unpublished. RandomState's stream is frozen across NumPy versions.
    return (*start, *np.random.RandomState(0).choice(possible, 32, replace=False).tolist())


BOARD_CONCEPTS = _board_concepts()
"""The 32 pieces on their starting squares, and 32 random pairs of a piece and a square."""

PAPER_CONCEPTS = STRATEGIC_CONCEPTS + BOARD_CONCEPTS
"""The 93 concepts over which the paper averages the best feature's AUC (its CC-AUC)."""

PLAYING_DUMB_CONCEPTS = (
    *THREATENED_CONCEPTS,
    *THREATENING_CONCEPTS,
    *(name for name in TACTICAL_CONCEPTS if name != "has_rook_fork_mine"),
    *(name for name in STRATEGIC_CONCEPTS[2:] if "promotion" not in name),
)
"""The 172 concepts of "Playing Dumb": threats of both sides, tactics, and 25 strategic ones."""

_DANGERS = {
    name
    for name in PLAYING_DUMB_CONCEPTS
    if re.fullmatch(r"threatened_..|.*(danger|pinned)_mine|.*(fork|capture).*_opponent", name)
}
_OF_A_MOVE = {*NO_LONGER_ATTACKED_CONCEPTS, *OF_THE_MOVE, move_concepts.HANGS_PIECE}
_ALL = {*STRATEGIC_CONCEPTS, *PIECE_CONCEPTS, *THREATENED_CONCEPTS, *SQUARE_CONCEPTS, *_OF_A_MOVE}
_ALL |= {*THREATENING_CONCEPTS, *TACTICAL_CONCEPTS, *move_concepts.OF_THE_LAST_MOVE}
_ALL |= {move_concepts.ALTERED, "solution", "solution_1_from", "solution_3_to"}
_ROWS_AT_ONCE = 8192
_MIRRORED = list(map(chess.square_mirror, chess.SQUARES))


def label_by_name(
    positions: Positions, names: Sequence[str], moves: Moves | None
) -> dict[str, Bool[np.ndarray, "position *square"]]:
    """Each concept's flags. Those of squares are in the order of the real board."""
    for name in names:
        if name not in _ALL and not move_concepts.OF_THE_SOLUTION.fullmatch(name):
            nearest = ", ".join(difflib.get_close_matches(name, _ALL, cutoff=0))
            raise ValueError(f"There is no concept {name!r}. The nearest: {nearest}.")
        move_concepts.check_known(positions, name)
    move = positions.played if moves is None else positions.move_indices(moves)
    about_a_move = [name for name in names if name in _OF_A_MOVE]
    if about_a_move and (move == NO_MOVE).any():
        raise ValueError(
            f"{about_a_move[0]} is about a move, and position {np.argmin(move)} has none. "
            "Pass moves=."
        )
    parts = []
    for start in range(0, max(len(positions), 1), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        boards, white = positions[rows].bitboards, positions[rows].white_to_move
        order = np.asarray(mover_square(np.arange(64), white[:, None]))
        by_square = label_squares(boards, move[rows], set(names)).items()
        on_real_board = {name: np.take_along_axis(x, order, axis=1) for name, x in by_square}
        of_moves = move_concepts.label_moves(positions[rows], move[rows], set(names))
        parts.append(_label(boards, move[rows], set(names)) | on_real_board | of_moves)
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def threats_resolved(
    boards: Bitboards, move: Int[np.ndarray, " position"]
) -> Bool[np.ndarray, "position 64"]:
    """Find the mover's squares that are threatened before a move and not after it.

    Args:
        boards: The boards, as `Positions.bitboards` gives them.
        move: The policy index of a legal move for each board.

    Returns:
        A flag for each board and square, from the mover's side.

    >>> position = Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> bool(threats_resolved(position.bitboards, position.move_indices("Nc3"))[0, chess.E4])
    True
    """
    return boards.threatened() & ~boards.after(move).threatened()


def addressed(positions: Positions, moves: Moves) -> Bool[np.ndarray, "position 172"]:
    """Find the concepts of "Playing Dumb" that hold, and that a move does something about.

    A move addresses a danger, such as a threat to the mover's piece or a pin of it, if that no
    longer holds afterwards. It addresses a chance, such as a fork of the mover's, if it captures a
    piece at stake. The other concepts, such as the bishop pair, are never addressed.

    Args:
        positions: The positions.
        moves: One move for all of them, or one for each.

    Returns:
        A flag for each position and each of `PLAYING_DUMB_CONCEPTS`.

    >>> position = Positions.from_fens("4k3/8/8/3p4/4B3/8/8/4K3 w - - 0 30", elo=1500)
    >>> np.array(PLAYING_DUMB_CONCEPTS)[addressed(position, "Bxd5")[0]].tolist()
    ['threatened_e4', 'threatening_d5']
    """
    boards, move = positions.bitboards, positions.move_indices(moves)
    after = boards.after(move)
    holds, stays = _label(boards, move, set(PLAYING_DUMB_CONCEPTS)), _label(after, move, _DANGERS)
    captured = boards.theirs & ~after.theirs
    by_move = (
        ~stays[name] if name in _DANGERS else captured & _to_capture(boards, name) != 0
        for name in PLAYING_DUMB_CONCEPTS
    )
    return np.column_stack([holds[name] for name in PLAYING_DUMB_CONCEPTS]) & np.column_stack(
        list(by_move)
    )


def _to_capture(boards: Bitboards, chance: str) -> Squares | np.uint64:
    if chance in TACTICAL_CONCEPTS:
        return at_stake(boards, chance)
    if square := re.search(r"_([a-h][1-8])(_mine)?$", chance):
        return SQUARE[chess.parse_square(square[1])]
    return boards.queens if chance == "can_capture_queen_mine" else np.uint64(0)


def _label(
    boards: Bitboards, move: Int[np.ndarray, " position"], names: set[str]
) -> dict[str, Bool[np.ndarray, " position"]]:
    strategic = tuple(names.intersection(STRATEGIC_CONCEPTS))
    tactical = tuple(names.intersection(TACTICAL_CONCEPTS))
    families = {
        tactical: lambda: np.column_stack([at_stake(boards, name) != 0 for name in tactical]),
        THREATENING_CONCEPTS: lambda: boards.flipped().threatened()[:, _MIRRORED],
        strategic: lambda: label_strategic(boards, strategic),
        PIECE_CONCEPTS: lambda: unpack(boards.pieces).reshape(-1, 12 * 64),
        THREATENED_CONCEPTS: boards.threatened,
        NO_LONGER_ATTACKED_CONCEPTS: lambda: threats_resolved(boards, move),
    }
    return {
        name: column
        for family, label in families.items()
        if names.intersection(family)
        for name, column in zip(family, label().T, strict=True)
        if name in names
    }
