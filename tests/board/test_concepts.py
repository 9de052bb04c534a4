import csv

import chess
import numpy as np
import pytest

from maialens import Positions, concepts, label_concepts
from tests.helpers import boards_and_moves, mirrored_move, shared_file


def threatened(board, square):
    white, black = (len(board.attackers(side, square)) for side in (chess.WHITE, chess.BLACK))
    return board.color_at(square) == chess.WHITE and black > white


def for_white(board):
    """The per-side concepts, written plainly."""
    captures = {move.to_square for move in board.generate_legal_captures()}
    rooks, bishops = (board.pieces(piece, chess.WHITE) for piece in (chess.ROOK, chess.BISHOP))
    heavy = [board.rooks & side | board.queens & side for side in board.occupied_co]
    open_files = [file for file in chess.BB_FILES if not file & board.pawns]

    def passed(pawn):
        theirs = board.pieces(chess.PAWN, chess.BLACK)
        return not any(
            abs(other % 8 - pawn % 8) <= 1 and other // 8 > pawn // 8 for other in theirs
        )

    def colour(square):
        return (square // 8 + square % 8) % 2

    return {
        "has_connected_rooks": any(board.attacks(rook) & rooks for rook in rooks),
        "has_bishop_pair": len(bishops) == 2,
        "has_control_of_open_file": any(
            f & heavy[True] and not f & heavy[False] for f in open_files
        ),
        "has_contested_open_file": any(f & heavy[True] and f & heavy[False] for f in open_files),
        "can_capture_queen": any(board.piece_type_at(square) == chess.QUEEN for square in captures),
        "has_right_bc_ha_promotion": any(
            pawn % 8 in (0, 7) and passed(pawn) and colour(bishop) == colour(56 + pawn % 8)
            for pawn in board.pieces(chess.PAWN, chess.WHITE)
            for bishop in bishops
        ),
        **{f"capture_possible_on_{chess.square_name(s)}": s in captures for s in chess.SQUARES},
    }


def naive(board, move):
    if not board.turn:
        board, move = board.mirror(), chess.Move.from_uci(mirrored_move(move.uci()))
    handed_over, after = board.copy(), board.copy()
    handed_over.push(chess.Move.null())
    after.push(move)
    mine, theirs = for_white(board), for_white(handed_over.mirror())
    labels = (
        mine
        | {f"{k}_mine": v for k, v in mine.items()}
        | {f"{k}_opponent": v for k, v in theirs.items()}
    )
    labels["in_check"] = board.is_check()
    labels["has_mate_threat"] = any(board.san(move).endswith("#") for move in board.legal_moves)
    for square, name in enumerate(chess.SQUARE_NAMES):
        labels[f"threatened_{name}"] = threatened(board, square)
        labels[f"no_longer_attacked_{name}"] = threatened(board, square) and not threatened(
            after, square
        )
    for square, piece in board.piece_map().items():
        side = "mine" if piece.color else "opponent"
        labels[f"{chess.piece_name(piece.piece_type)}_on_{chess.square_name(square)}_{side}"] = True
    return labels


def test_every_concept_agrees_with_python_chess_for_both_colours():
    names = concepts.STRATEGIC_CONCEPTS + concepts.PIECE_CONCEPTS
    names += concepts.THREATENED_CONCEPTS + concepts.NO_LONGER_ATTACKED_CONCEPTS
    boards, moves = zip(*list(boards_and_moves(range(40)))[::3], strict=True)
    labels = label_concepts(Positions.from_fens(boards, 1500, moves=moves), names)
    expected = np.array(
        [[found.get(name, False) for name in names] for found in map(naive, boards, moves)]
    )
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
