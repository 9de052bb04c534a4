import csv

import chess
import numpy as np
import pytest

from maialens import Positions, concepts, label_concepts
from tests.helpers import boards_and_moves, mirrored_move, shared_file
from tests.naive import CONCEPTS, threatened


def naive(board, move):
    if not board.turn:
        board, move = board.mirror(), chess.Move.from_uci(mirrored_move(move.uci()))
    after = board.copy()
    after.push(move)
    names = concepts.STRATEGIC_CONCEPTS + concepts.PIECE_CONCEPTS
    labels = {name: CONCEPTS[name](board) for name in names}
    for square, name in enumerate(chess.SQUARE_NAMES):
        labels[f"threatened_{name}"] = threatened(board, square)
        labels[f"no_longer_attacked_{name}"] = threatened(board, square) and not threatened(
            after, square
        )
    return labels


def test_every_concept_agrees_with_python_chess_for_both_colours():
    names = concepts.STRATEGIC_CONCEPTS + concepts.PIECE_CONCEPTS
    names += concepts.THREATENED_CONCEPTS + concepts.NO_LONGER_ATTACKED_CONCEPTS
    boards, moves = zip(*list(boards_and_moves(range(40)))[::3], strict=True)
    labels = label_concepts(Positions.from_fens(boards, 1500, moves=moves), names)
    expected = np.array([[found[name] for name in names] for found in map(naive, boards, moves)])
    assert [
        name for name, wrong in zip(names, (labels != expected).any(0), strict=True) if wrong
    ] == []
    assert expected[:, :29].any(0).all()


def test_the_papers_concepts():
    assert (len(concepts.STRATEGIC_CONCEPTS), len(set(concepts.BOARD_CONCEPTS))) == (29, 64)
    start = label_concepts(Positions.from_fens(chess.STARTING_FEN, 1500), concepts.BOARD_CONCEPTS)
    assert start[0].tolist() == [True] * 32 + [False] * 32


def test_squares_are_the_movers_and_moves_the_real_boards():
    positions = Positions.from_fens(["4k3/8/8/4n3/3P4/8/8/4K3 b - - 0 30"] * 2, 1500)
    names = ["threatened_e4", "threatened_e5", "no_longer_attacked_e4"]
    assert label_concepts(positions, names, moves=["Nc6", "Kf8"]).tolist() == [
        [True, False, True],
        [True, False, False],
    ]


def test_the_authors_squares_are_resolved_by_their_best_moves():
    with shared_file("chess/authors-transitional.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 104
    for row in rows:
        names = [f"no_longer_attacked_{square}" for square in row["squares"].split()]
        assert label_concepts(
            Positions.from_fens(row["fen"], 1500), names, moves=row["best_move"]
        ).all()


def test_refusals(positions):
    with pytest.raises(ValueError, match="nearest: in_check"):
        label_concepts(positions, ["incheck"])
    with pytest.raises(ValueError, match="Pass moves="):
        label_concepts(Positions.from_fens(positions.fens, 1500), "no_longer_attacked_e4")
