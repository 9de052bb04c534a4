"""The concepts of "Playing Dumb", and the moves that address them, against plain python-chess."""

import chess
import numpy as np
import pytest

from maialens import Positions, concepts, label_concepts
from tests.helpers import boards_and_moves, mirrored_move
from tests.naive import CONCEPTS, threatened

GREATER = {"pawn": "NBRQK", "knight": "RQK", "bishop": "RQK", "rook": "QK"}


def pieces_at_stake(board):
    """For a board with White to move: each tactical concept's squares."""
    found = {}
    for side, colour in (("mine", chess.WHITE), ("opponent", chess.BLACK)):
        king = board.king(colour)
        beside = chess.SquareSet(chess.BB_KING_ATTACKS[king])
        n_attacked = sum(board.is_attacked_by(not colour, square) for square in beside)
        found[f"king_in_danger_{side}"] = {king} if n_attacked >= 5 else set()
        for kind, name in enumerate(chess.PIECE_NAMES[1:6], start=1):
            own = set(board.pieces(kind, colour))
            found[f"{name}_pinned_{side}"] = pins = {s for s in own if board.is_pinned(colour, s)}
            if name in GREATER:
                theirs = board.piece_map(mask=board.occupied_co[not colour])
                targets = {s for s, p in theirs.items() if p.symbol().upper() in GREATER[name]}
                hits = (targets & set(board.attacks(square)) for square in own - pins)
                found[f"has_{name}_fork_{side}"] = set().union(*(h for h in hits if len(h) > 1))
    return found


def holding(board):
    found = {name: bool(squares) for name, squares in pieces_at_stake(board).items()}
    for square, name in enumerate(chess.SQUARE_NAMES):
        found[f"threatened_{name}"] = threatened(board, square)
        found[f"threatening_{name}"] = threatened(board.mirror(), chess.square_mirror(square))
    return found | {name: CONCEPTS[name](board) for name in concepts.STRATEGIC_CONCEPTS[2:]}


def addressed(board, move):
    before, stakes = holding(board), pieces_at_stake(board)
    victim = move.to_square - 8 * board.is_en_passant(move) if board.is_capture(move) else None
    after = board.copy()
    after.push(move)
    after.push(chess.Move.null())
    stays = holding(after)
    for name in concepts.PLAYING_DUMB_CONCEPTS:
        is_ours = name.endswith("_mine") != ("pinned" in name or "danger" in name)
        if name.startswith("threatening") or ("possible" in name and is_ours):
            by_move = victim == chess.parse_square(name.removesuffix("_mine")[-2:])
        elif name.startswith("has_") and "fork" not in name:
            by_move = False
        elif is_ours:
            by_move = victim in stakes.get(name, set(board.pieces(chess.QUEEN, chess.BLACK)))
        else:
            by_move = not stays[name]
        yield before[name] and by_move


@pytest.fixture(scope="module")
def sample():
    rare = [chess.Board("1k6/8/8/8/8/8/8/Q2r3K w - - 0 30")]
    pairs = list(boards_and_moves(range(60)))[::3] + [(b, next(iter(b.legal_moves))) for b in rare]
    boards, moves = zip(*pairs, strict=True)
    as_white = [
        (b, m) if b.turn else (b.mirror(), chess.Move.from_uci(mirrored_move(m.uci())))
        for b, m in zip(boards, moves, strict=True)
    ]
    return Positions.from_fens(boards, 1500, moves=moves), as_white


def test_every_concept_agrees_with_python_chess_for_both_colours(sample):
    assert len(set(concepts.PLAYING_DUMB_CONCEPTS)) == 172
    names = [*concepts.PLAYING_DUMB_CONCEPTS, "has_rook_fork_mine"]
    expected = np.array(
        [[found[name] for name in names] for found in (holding(b) for b, _ in sample[1])]
    )
    wrong = (label_concepts(sample[0], names) != expected).any(0)
    assert np.array(names)[wrong].tolist() == []
    assert np.array(names)[128:][~expected[:, 128:].any(0)].tolist() == []


def test_the_moves_that_address_them_agree_too(sample):
    positions, as_white = sample[0][::2], sample[1][::2]
    expected = np.array([list(addressed(*pair)) for pair in as_white])
    wrong = (concepts.addressed(positions, positions.moves) != expected).any(0)
    assert np.array(concepts.PLAYING_DUMB_CONCEPTS)[wrong].tolist() == []
    assert expected[:, 128:].any(0).sum() > 15


def test_a_fork_is_addressed_by_taking_a_forked_piece():
    positions = Positions.from_fens(["r3q2k/2N5/4p3/8/8/8/8/1K6 w - - 0 30"] * 3, 1500)
    column = concepts.PLAYING_DUMB_CONCEPTS.index("has_knight_fork_mine")
    found = concepts.addressed(positions, ["Nxe8", "Nxe6", "Nb5"])[:, column]
    assert found.tolist() == [True, False, False]
