"""Yes-or-no facts about positions, against which features and probes are scored.

Concepts compare positions with one another, so **their squares are named from the mover's side**:
with Black to move, `e4` is the real board's e5, and `mine` is Black.

| name | true when |
|---|---|
| `STRATEGIC_CONCEPTS` | the paper's 29; see `maialens.board.strategic` |
| `knight_on_f3_mine`, `pawn_on_e5_opponent`, ... | that piece stands there: 768 in all |
| `threatened_e4` | my piece there has more attackers than defenders, by plain count |
| `no_longer_attacked_e4` | it is threatened, and after the move that square is not |
| `SQUARE_CONCEPTS` | these hold or fail on each square; see `maialens.board.square_concepts` |
"""

import difflib
from collections.abc import Sequence

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board.bitboards import Bitboards, unpack
from maialens.board.plies import mover_square
from maialens.board.positions import Moves, Positions
from maialens.board.square_concepts import OF_THE_MOVE, SQUARE_CONCEPTS, label_squares
from maialens.board.strategic import STRATEGIC_CONCEPTS, label_strategic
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

_OF_A_MOVE = {*NO_LONGER_ATTACKED_CONCEPTS, *OF_THE_MOVE}
_ALL = {*STRATEGIC_CONCEPTS, *PIECE_CONCEPTS, *THREATENED_CONCEPTS, *SQUARE_CONCEPTS, *_OF_A_MOVE}
_ROWS_AT_ONCE = 8192


def label_by_name(
    positions: Positions, names: Sequence[str], moves: Moves | None
) -> dict[str, Bool[np.ndarray, "position *square"]]:
    """Each concept's flags. Those of squares are in the order of the real board."""
    for name in (name for name in names if name not in _ALL):
        nearest = ", ".join(difflib.get_close_matches(name, _ALL, cutoff=0))
        raise ValueError(f"There is no concept {name!r}. The nearest: {nearest}.")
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
        parts.append(_label(boards, move[rows], set(names)) | on_real_board)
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


def _label(
    boards: Bitboards, move: Int[np.ndarray, " position"], names: set[str]
) -> dict[str, Bool[np.ndarray, " position"]]:
    strategic = tuple(names.intersection(STRATEGIC_CONCEPTS))
    families = {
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
