"""Puzzles' solutions, and the concepts about moves, against python-chess."""

import io
import pickle
from pathlib import Path

import chess
import numpy as np
import pandas as pd
import pytest

import maialens as ml
from maialens import Positions
from maialens.plumbing.text_files import zstd
from tests.helpers import random_game, shared_file

# Black castles; White takes en passant and promotes; and a solution of one move.
PUZZLES = """PuzzleId,FEN,Moves,Rating
a,4k2r/p7/8/8/8/8/P4K2/1R6 w k - 0 30,b1b2 e8g8 f2e3 f8f1,1500
b,7k/3p4/8/4P3/8/8/P7/4K3 b - - 0 30,d7d5 e5d6 h8g7 d6d7 g7f6 d7d8n,1500
c,6k1/p4ppp/8/8/8/8/8/1R2K3 b - - 0 30,a7a6 b1b8,1500
"""
SOLUTIONS = [["e8g8", "f2e3", "f8f1"], ["e5d6", "h8g7", "d6d7", "g7f6", "d7d8n"], ["b1b8"]]
WORTH = [0, 1, 3, 3, 5, 9, 0]


@pytest.fixture(scope="module")
def puzzles():
    return Positions.from_file(pd.read_csv(io.StringIO(PUZZLES)), elo=1500)


def squares(positions, concept):
    flags = np.asarray(ml.label_concepts(positions, concept))[..., 0]
    return [" ".join(np.array(chess.SQUARE_NAMES)[row]) for row in flags]


def test_lichesss_solutions_start_at_the_second_move():
    path = shared_file("chess/puzzles.csv.zst")
    moves = pd.read_csv(io.BytesIO(zstd.decompress(path.read_bytes())), nrows=500).Moves
    found = Positions.from_file(path, elo=1500, max_positions=500)
    assert found.solutions == [text.split()[1:] for text in moves]
    assert found.last_moves == [text.split()[0] for text in moves]


def test_a_solutions_squares_are_concepts_of_the_real_board(puzzles):
    assert squares(puzzles, "solution_1_to") == ["g8", "d6", "b8"]
    assert squares(puzzles, "solution_3_from") == ["f8", "d6", ""]
    assert squares(puzzles, "solution_5_to") == ["", "d8", ""]
    assert squares(puzzles[0], "solution_to") == ["f1 e3 g8"]
    assert squares(puzzles[0], "solution") == ["f1 f2 e3 e8 f8 g8"]
    with pytest.raises(ValueError, match="no concept 'solution_0_to'"):
        squares(puzzles, "solution_0_to")
    with pytest.raises(ValueError, match="have none"):
        squares(puzzles.with_boards(puzzles.fens), "solution_1_to")


def test_a_role_is_undefined_where_the_solution_is_too_short(puzzles, model):
    by_role = ml.ablate(model, puzzles, "cnn", {"square": {"third": "solution_3_to"}}, how="zero")
    by_name = ml.ablate(model, puzzles, "cnn", {"square": ["f1", "d7"]}, how="zero").values
    np.testing.assert_allclose(by_role.values[:2, :, 0], by_name[[0, 1], :, [0, 1]], atol=1e-5)
    assert np.isnan(by_role.values[2]).all()


@pytest.mark.parametrize(
    "through",
    [
        lambda p, folder: Positions.load(p.save(folder / "a.parquet")),
        lambda p, folder: Positions.from_file(p.save(folder / "a.parquet")),
        lambda p, folder: Positions.from_file(p.to_frame()),
        lambda p, folder: pickle.loads(pickle.dumps(p)),
        lambda p, folder: Positions.concat(p[::-1])[::-1].with_elo(1000).without_history(),
    ],
)
def test_solutions_stay_with_their_positions(puzzles, through, tmp_path):
    mixed = Positions.concat([Positions.from_fens("startpos", 1500), puzzles])
    assert through(mixed, tmp_path).solutions == [[], *SOLUTIONS]


def test_pushing_follows_the_solution_or_leaves_it(puzzles):
    assert puzzles[:2].push().push().solutions == [line[2:] for line in SOLUTIONS[:2]]
    after = puzzles[:2].push(["Kd8", "exd6"])
    assert (after.solutions, after.moves) == ([[], SOLUTIONS[1][1:]], [None, "h8g7"])


def test_an_alteration_keeps_a_solution_only_if_all_of_it_is_legal(puzzles, tmp_path):
    altered = ml.add_piece(puzzles, "N", ["a4", "d8", "b5"])
    assert altered.moves == ["e8g8", "e5d6", None]
    assert squares(altered, "altered") == ["a4", "d8", "b5"]
    assert squares(ml.move_piece(puzzles[0], "a7", "c6"), "altered") == ["c6 a7"]
    for positions in (altered, Positions.load(altered.save(tmp_path / "a.parquet"))):
        assert positions.solutions == [SOLUTIONS[0], [], []]
        assert positions.original.solutions == SOLUTIONS


def test_puzzles_that_were_saved_without_solutions_get_them_from_their_meta():
    # The puzzles above, altered as above, and then the first after its first move.
    found = Positions.load(Path(__file__).with_name("saved-puzzles.parquet"))
    assert found.solutions == [*SOLUTIONS, SOLUTIONS[0], [], [], []]
    assert found.meta.Moves[0] == "b1b2 e8g8 f2e3 f8f1"


@pytest.mark.parametrize(
    "typed",
    [
        "30... O-O+ 31.Ke3 Rf1 0-1",
        "0-0, Ke3, Rf1",
        "['e8h8', 'f2e3', 'f8f1']",
        "30…O-O 31. Ke3 Rf1!",
    ],
)
def test_a_solution_may_be_typed_as_people_do(puzzles, typed):
    table = pd.DataFrame({"fen": puzzles.fens[:1], "Solution": [typed]})
    read = Positions.from_file(table, elo=1500, columns={"solution_moves": "Solution"})
    assert (read.solutions, read.moves, read.best_moves) == (SOLUTIONS[:1], ["e8g8"], [["e8g8"]])
    assert puzzles[0].with_solutions(typed).solutions == SOLUTIONS[:1]
    assert Positions.from_file(table, elo=1500).meta.Solution[0] == typed


def test_an_illegal_move_in_a_solution_is_named(puzzles):
    with pytest.raises(ValueError, match="Position 1: 'Kf8' is not a legal move"):
        puzzles.with_solutions([None, "exd6 Kf8", []])
    table = pd.read_csv(io.StringIO(PUZZLES.replace("f8f1", "f8e1")))
    with pytest.warns(UserWarning, match="'f8e1' is not a legal move"):
        assert Positions.from_file(table, elo=1500).solutions == SOLUTIONS[1:]


def lead(board):
    pieces = board.piece_map().values()
    return sum(WORTH[p.piece_type] * (1 if p.color == board.turn else -1) for p in pieces)


def lead_after_captures(board, victims):
    best = lead(board)
    for move in [move for move in board.legal_moves if move.to_square in victims]:
        board.push(move)
        best = max(best, -lead_after_captures(board, [move.to_square]))
        board.pop()
    return best


def test_the_last_move_and_hanging_a_piece_agree_with_python_chess():
    boards, moves, expected, last = [], [], [], []
    for seed in range(4):
        board, captured = chess.Board(), False
        for move in random_game(seed, 100).move_stack:
            boards.append(board.copy())
            moves.append(move)
            last.append(board.peek().uci() if board.move_stack else "")
            before, captures = lead(board), board.is_capture(move)
            board.push(move)
            pieces = chess.SquareSet(board.occupied_co[not board.turn] & ~board.pawns)
            expected.append([captured, -lead_after_captures(board, pieces) < before])
            captured = captures
    positions = Positions.from_fens(boards, 1500, moves=moves)
    found = ml.label_concepts(positions, ["has_just_captured", "move_hangs_piece"])
    assert found.tolist() == expected
    assert ((found.mean(0) > 0.1) & (found.mean(0) < 0.9)).all()
    assert squares(positions, "last_move_from") == [move[:2] for move in last]
    assert squares(positions, "last_move_to") == [move[2:4] for move in last]
    with pytest.raises(ValueError, match="position 1 has no history"):
        squares(positions.without_history(), "last_move_to")


def test_a_trade_hangs_nothing():
    positions = Positions.from_fens(["4k3/2p5/3n4/8/4N3/8/8/R3K3 w - - 0 30"] * 4, 1500)
    hangs = ml.label_concepts(positions, "move_hangs_piece", moves=["Nxd6+", "Nc3", "Ra2", "Nf6+"])
    assert hangs[:, 0].tolist() == [False, False, True, False]


def test_an_alteration_keeps_the_last_capture():
    position = Positions.from_fens("startpos moves e4 d5 exd5", 1500)
    for altered in (
        ml.remove_piece(position, "a7"),
        ml.add_piece(ml.remove_piece(position, "b8"), "n", "e4"),
    ):
        assert ml.label_concepts(altered, "has_just_captured").item()
        assert altered.last_moves == ["e4d5"]
