"""Concepts in any form that a user may give them, as names and flags."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import chess
import numpy as np
import pandas as pd
from jaxtyping import Bool

from maialens.board.concepts import PAPER_CONCEPTS, label_by_name
from maialens.board.notation import about_position
from maialens.board.positions import Moves, Positions
from maialens.hooks.contract import Batch
from maialens.hooks.point import Point
from maialens.hooks.reading import Reading
from maialens.hooks.real_board import RealBoardArray
from maialens.measure.arrays import ArrayLike, as_columns, as_flags, on_the_board
from maialens.model.chess_model import positions_of
from maialens.plumbing.columns import require_row_order
from maialens.plumbing.sides import MoverSquare

Rule = Callable[[chess.Board], bool | Iterable[chess.Square]]
"""From the real board to whether a concept holds, or to the squares on which it does."""
Concepts: TypeAlias = (
    str | Rule | Sequence[str | Rule] | Mapping[str, str | Rule | ArrayLike] | pd.DataFrame
)
"""Names from `maialens.concepts`, functions of a `chess.Board`, or names of your own with flags."""
Flags = Bool[np.ndarray, "position *place concept"]
_BOARDS_AT_ONCE = 4096


def label_concepts(
    positions: Positions, concepts: Concepts = PAPER_CONCEPTS, *, moves: Moves | None = None
) -> Flags:
    """Say which concepts hold in each position, or on each of its squares.

    Args:
        positions: The positions to label.
        concepts: One concept, a list of them, or a dict that gives each a name. A concept is a name
            from `maialens.concepts`, in which any square is named from the mover's side; a function
            from the real `chess.Board` to a flag, or to squares or 64 flags; or, in a dict or a
            data frame, flags for each position or for each square of its real board.
        moves: The moves that `no_longer_attacked_*` and the `move_*` concepts are about: one for
            all positions or one for each. By default they are the moves that were played.

    Returns:
        Flags as [position, concept]. If any concept is about squares, they are [position, square,
        concept], with the real board's squares from a1 to h8. One concept still has its own axis.

    >>> positions = Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> label_concepts(positions, ["in_check", "no_longer_attacked_e4"], moves="Nc3").tolist()
    [[False, True]]
    >>> label_concepts(positions, ["threatened_mine", chess.Board.checkers]).sum(1).tolist()
    [[1, 0]]
    """
    columns = [flags for _, flags in _columns(positions, concepts, moves)]
    if any(column.ndim > 1 for column in columns):
        flags = np.stack(np.broadcast_arrays(*map(as_columns, columns)), axis=-1)
        is_mirrored = isinstance(positions, Positions) and not positions.white_to_move.all()
        return RealBoardArray.of(flags) if is_mirrored else flags
    return np.stack(columns, axis=-1)


def named_flags(sample: Sized, concepts: Concepts) -> tuple[list[str], Flags]:
    """The concepts' names and their flags, for positions or for any model's batch."""
    first, *others = flags_by_kind(sample, concepts)
    if others:
        raise ValueError(
            f"{first[0][0]} and {others[0][0][0]} differ in kind: one is about a whole position, "
            "and the other about each square. They are scored on different rows, so make a call "
            "for each."
        )
    return first


def flags_by_kind(
    sample: Sized, concepts: Concepts, moves: Moves | None = None
) -> list[tuple[list[str], Flags]]:
    """Names and flags, for the concepts of whole positions and for those of places, if any."""
    columns = _columns(sample, concepts, moves)
    kinds = ([pair for pair in columns if pair[1].ndim == ndim] for ndim in (1, 2))
    return [
        ([name for name, _ in kind], np.stack([x for _, x in kind], -1)) for kind in kinds if kind
    ]


def _columns(
    sample: Sized, concepts: Concepts, moves: Moves | None
) -> list[tuple[str, np.ndarray]]:
    named, positions = by_name(concepts), positions_of(sample)
    ours = [concept for _, concept in named if isinstance(concept, str)]
    rules = {name: concept for name, concept in named if callable(concept)}
    known, by_rule = {}, {}
    if positions is not None:
        known = label_by_name(positions, ours, moves) if ours else {}
        by_rule = _by_rules(rules, positions) if rules else {}
    elif ours or rules:
        raise ValueError(
            "Concepts by name or by rule are for chess. Pass a dict of names and flags."
        )

    def flags_of(name: str, concept: Any) -> np.ndarray:
        if isinstance(concept, str):
            return known[concept]
        require_row_order(concept, name)
        flags = by_rule[name] if callable(concept) else as_flags(on_the_board(concept), name)
        if len(flags := np.atleast_1d(flags)) != len(sample):
            raise ValueError(f"{name} has {len(flags)} labels for {len(sample)} positions.")
        return flags.ravel() if flags.size == len(flags) else as_columns(flags)

    columns = [(name, flags_of(name, concept)) for name, concept in named]
    if len(shapes := {flags.shape for _, flags in columns if flags.ndim > 1}) > 1:
        raise ValueError(f"The concepts have flags of different shapes: {sorted(shapes)}.")
    return columns


def one_named(labels: Any) -> Concepts:
    """Concepts as they are, or bare flags under a name."""
    is_listed = isinstance(labels, list | tuple) and all(
        isinstance(one, str) or callable(one) for one in labels
    )
    is_named = is_listed or isinstance(labels, Mapping | pd.DataFrame)
    return labels if is_named else {"The concept": labels}


def reading_for(point: Point, labels: np.ndarray, batch: Batch, pooled: bool | None) -> Reading:
    """How to read a hook point so that each of some labels, [position, *place, concept], has its
    own vector."""
    if labels.ndim == 2:
        return Reading.of_positions(point, pooled)
    if pooled:
        raise ValueError(
            "These concepts are about each square or token, so there is no one mean to read. "
            "Leave pooled= out."
        )
    (reading := Reading(point)).check_labels(labels.shape[1], batch)
    return reading


def by_name(concepts: Any) -> list[tuple[str, Any]]:
    """Each concept beside its name, in order."""
    if isinstance(concepts, Mapping | pd.DataFrame):
        named = [(str(name), concept) for name, concept in concepts.items()]
    else:
        given = [concepts] if isinstance(concepts, str) or callable(concepts) else list(concepts)
        if not all(isinstance(concept, str) or callable(concept) for concept in given):
            raise TypeError("Flags need a name. Pass them as {'my concept': flags}.")
        named = [(c if isinstance(c, str) else getattr(c, "__name__", "rule"), c) for c in given]
        if len(dict(named)) < len(set(given)):
            raise ValueError("Two of these functions have one name. Pass {'a name': function}.")
    if not named:
        raise ValueError("There are no concepts to label.")
    return named


def _by_rules(rules: Mapping[str, Rule], positions: Positions) -> dict[str, np.ndarray]:
    answers: dict[str, list[Any]] = {name: [] for name in rules}
    # A few at a time, since each board holds its whole game.
    boards = (board for part in positions.batches(_BOARDS_AT_ONCE) for board in part.boards)
    for row, board in enumerate(boards):
        for name, rule in rules.items():
            with about_position(row):
                # A copy, since a rule may well push a move.
                answers[name].append(_on_real_board(rule(board.copy()), board))
    return {name: _as_flags(name, own) for name, own in answers.items()}


def _on_real_board(answer: Any, board: chess.Board) -> Any:
    """A rule's answer, with real names in the place of any from the mover's side."""
    if board.turn or isinstance(answer, str | np.ndarray) or not isinstance(answer, Iterable):
        return answer
    return [f"{x[0]}{9 - int(x[1])}" if isinstance(x, MoverSquare) else x for x in answer]


def _as_flags(name: str, answers: list[Any]) -> np.ndarray:
    if all(isinstance(answer, bool | np.bool_) for answer in answers):
        return np.array(answers, dtype=bool)
    if not all(isinstance(a, Iterable) and not isinstance(a, str) for a in answers):
        raise ValueError(
            f"{name} must always return True or False, or always a chess.SquareSet. "
            "A number could be a count, a square or a mask, so wrap it in bool() or SquareSet()."
        )
    return np.array([_on_squares(name, answer) for answer in answers]).reshape(-1, 64)


def _on_squares(name: str, answer: Any) -> Bool[np.ndarray, " 64"]:
    """From squares, by their numbers or their names, or from a flag for each."""
    given = np.ravel(list(answer))
    # No 64 different squares are all 0 or 1.
    if given.dtype == bool or (len(given) == 64 and np.isin(given, (0, 1)).all()):
        if len(given) != 64:
            raise ValueError(f"{name} returned {len(given)} flags, and a board has 64 squares.")
        return given.astype(bool)
    known = chess.SQUARE_NAMES if given.dtype.kind == "U" else chess.SQUARES
    if not (are_squares := np.isin(given, known)).all():
        raise ValueError(
            f"{name} returned {given[~are_squares][0].item()!r}, which is not a square."
        )
    return np.isin(known, given)
