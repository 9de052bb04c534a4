"""Concepts of a square against python-chess, and concepts of one's own."""

import chess
import numpy as np
import pandas as pd
import pytest

import maialens as ml
from maialens import Positions, label_concepts

WORTH = dict(zip(chess.PIECE_TYPES, (1, 3, 3, 5, 9, 100), strict=True))


def after(board, move):
    board = board.copy()
    board.push(move)
    return board


def forks(board, move):
    board, worth = after(board, move), lambda square: WORTH[board.piece_type_at(square)]
    attacked = board.attacks(move.to_square) & board.occupied_co[board.turn] & ~board.pawns
    return (
        sum(
            square == board.king(board.turn)
            or worth(square) > worth(move.to_square)
            or not board.attackers(board.turn, square)
            for square in attacked
        )
        >= 2
    )


def landing(holds):
    return lambda b: [move.to_square for move in b.legal_moves if holds(b, move)]


def threatened(board, side):
    own = chess.SquareSet(board.occupied_co[side])
    return [s for s in own if len(board.attackers(not side, s)) > len(board.attackers(side, s))]


PLAIN = {
    **{
        f"{chess.piece_name(kind)}_{side}": lambda b, k=kind, s=side: b.pieces(
            k, b.turn == (s == "mine")
        )
        for side in ("mine", "opponent")
        for kind in chess.PIECE_TYPES
    },
    "empty": lambda b: ~chess.SquareSet(b.occupied),
    "attacked_by_mine": lambda b: [s for s in chess.SQUARES if b.attackers(b.turn, s)],
    "attacked_by_opponent": lambda b: [s for s in chess.SQUARES if b.attackers(not b.turn, s)],
    "threatened_mine": lambda b: threatened(b, b.turn),
    "threatened_opponent": lambda b: threatened(b, not b.turn),
    "capturable": landing(chess.Board.is_capture),
    "reachable": landing(lambda b, move: True),
    "check_landing": landing(chess.Board.gives_check),
    "fork_landing": landing(forks),
    "knight_fork_landing": landing(
        lambda b, m: forks(b, m) and after(b, m).piece_type_at(m.to_square) == chess.KNIGHT
    ),
}


def test_each_concept_of_a_square_equals_its_plain_version(many):
    assert tuple(PLAIN) == ml.concepts.SQUARE_CONCEPTS
    positions = many[::3]
    ours, plain = label_concepts(positions, list(PLAIN)), label_concepts(positions, PLAIN)
    assert ours.shape == (len(positions), 64, 22)
    assert ours.any((0, 1)).all()
    np.testing.assert_array_equal(ours, plain)
    kings = label_concepts(positions, "king_mine")[..., 0].argmax(1)
    assert kings.tolist() == [board.king(board.turn) for board in positions.boards]


def test_the_moves_squares_are_those_of_the_real_board(positions):
    found = label_concepts(positions, ["move_from", "move_to"]).argmax(1)
    assert ["".join(map(chess.square_name, row)) for row in found] == [
        m[:4] for m in positions.moves
    ]
    with pytest.raises(ValueError, match="Pass moves="):
        label_concepts(Positions.from_fens(positions.fens, 1500), "move_to")


def test_names_rules_and_flags_mix(many):
    expected = label_concepts(many, "in_check")
    flags = pd.Series(expected[:, 0].astype(int), index=range(len(many), 0, -1))
    own = {"a": "in_check", "b": chess.Board.is_check, "c": flags}
    np.testing.assert_array_equal(label_concepts(many, own), expected.repeat(3, 1))
    mixed = label_concepts(many, [chess.Board.is_check, chess.Board.checkers])
    np.testing.assert_array_equal(mixed[:, 17, 0], mixed[..., 1].any(1))


@pytest.mark.parametrize(
    ("concepts", "message"),
    [
        (lambda board: board.knights, "A number could be"),
        (lambda board: None, "True or False"),
        ([lambda board: True, lambda board: False], "one name"),
        ({"short": [True]}, "1 labels for 10 positions"),
        ([], "no concepts"),
        ("knight_min", "The nearest: knight_mine"),
    ],
)
def test_what_is_no_concept_is_refused(positions, concepts, message):
    with pytest.raises(ValueError, match=message):
        label_concepts(positions, concepts)


def test_a_rule_may_give_its_squares_in_any_form(positions):
    def flags(board):
        return [board.piece_at(square) is None for square in chess.SQUARES]

    forms = {
        "flags": flags,
        "numbers": lambda board: list(map(int, flags(board))),
        "ranks": lambda board: np.reshape(flags(board), (8, 8)),
        "names": lambda board: np.array(chess.SQUARE_NAMES)[flags(board)].tolist(),
    }
    expected = label_concepts(positions, "empty").repeat(4, -1)
    np.testing.assert_array_equal(label_concepts(positions, forms), expected)
