import chess
import numpy as np
import pytest

from examples.mini.targets import aux_targets
from maialens import Positions
from maialens.board import plies
from maialens.board.bitboards import Bitboards
from maialens.board.encoding import planes
from maialens.board.legal import legal_mask
from maialens.board.ratings import elo_to_level
from maialens.board.vocabulary import MOVES
from tests.helpers import boards_and_moves, mirrored_move

CASTLING = "r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 20"
AWKWARD = [
    CASTLING,
    "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 20",
    "8/8/8/K1pP3r/8/8/8/7k w - c6 0 40",  # En passant would uncover a rook.
    "7k/8/8/2pP4/1K6/8/8/8 w - c6 0 40",  # En passant takes the checking pawn.
    "3r3k/8/8/1PpP4/8/8/8/3K4 w - c6 0 40",  # One of two pawns that could take is pinned.
    "1r2k3/8/8/8/8/8/8/R3K2R w KQ - 0 30",  # b1 may be attacked in castling,
    "3rkr2/8/8/8/8/8/8/R3K2R w KQ - 0 30",  # but not d1 or f1.
    "n1n5/PPPk4/8/8/8/8/4Kppp/5N1N w - - 0 50",
    "4r2k/8/8/8/8/5n2/8/1Q2K3 w - - 0 50",  # Double check.
    "4r2k/8/8/b7/7q/4R1B1/3P4/4K3 w - - 0 50",  # Three pins.
]


@pytest.fixture(scope="module")
def boards():
    awkward = [chess.Board(fen) for fen in AWKWARD]
    return [*awkward, *(b.mirror() for b in awkward), *(b for b, _ in boards_and_moves(range(25)))]


def test_legal_moves_are_python_chesss_and_round_trip(boards):
    positions = Positions.from_fens(boards, 1500)
    rows, indices = positions.legal_mask().nonzero()
    names = np.array(positions[rows].move_names(indices))
    expected = [sorted(move.uci() for move in board.legal_moves) for board in boards]
    assert [sorted(part) for part in np.split(names, np.flatnonzero(np.diff(rows)) + 1)] == expected
    assert (positions.move_mask(expected) == positions.legal_mask()).all()
    assert {name[-1] for name in names[~positions.white_to_move[rows]]} >= set("qrbn")


@pytest.mark.parametrize(
    ("fen", "depth", "n_leaves"),
    [
        (chess.STARTING_FEN, 3, 8902),
        (AWKWARD[1], 3, 97862),
        ("8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1", 4, 43238),
        ("r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1", 3, 9467),
    ],
)
def test_published_perft_counts(fen, depth, n_leaves):
    boards = Positions.from_fens(fen, 1500).bitboards
    for _ in range(depth):
        rows, moves = legal_mask(boards).nonzero()
        boards = boards[rows].after(moves).flipped()
    assert len(boards) == n_leaves


def test_playing_a_move_gives_python_chesss_board():
    boards, moves = zip(*boards_and_moves(range(25)), strict=True)
    positions = Positions.from_fens(boards, 1500, moves=moves)
    for board, move in zip(boards, moves, strict=True):
        board.push(move)
    expected = Bitboards.from_array(plies.to_plies([[plies.snapshot(b)] for b in boards])["board"])
    after = positions.bitboards.after(positions.played).flipped()
    assert (after.pieces == expected.pieces).all()
    assert (after.castling == expected.castling).all()


def test_a_board_and_either_spelling_of_its_fen_are_alike(boards):
    assert any(b.fen() != b.fen(en_passant="fen") for b in boards)
    assert any(b.has_legal_en_passant() for b in boards)
    spellings = [boards, [b.fen() for b in boards], [b.fen(en_passant="fen") for b in boards]]
    first, *others = (Positions.from_fens(given, 1500) for given in spellings)
    assert first.fens == spellings[1]
    for other in others:
        assert (planes(other.bitboards) == planes(first.bitboards)).all()


@pytest.mark.parametrize("black", [False, True])
@pytest.mark.parametrize(
    ("uci", "others"), [("e1g1", ["e1h1", "O-O", "0-0", "o-o"]), ("e1c1", ["e1a1", "O-O-O"])]
)
def test_every_spelling_of_castling_is_one_move(black, uci, others):
    board, spellings = chess.Board(CASTLING), [uci, *others]
    if black:
        board, spellings = board.mirror(), [move.replace("1", "8") for move in spellings]
    spellings.append(chess.Move.from_uci(spellings[1]))
    positions = Positions.from_fens([board] * len(spellings), 1500, moves=spellings)
    assert set(positions.moves) == {spellings[0]}


def test_a_rooks_e1h1_stays_a_rook_move():
    assert Positions.from_fens("k7/8/8/8/8/8/1K6/4R3 w - - 0 40", 1500, moves="e1h1").moves == [
        "e1h1"
    ]


@pytest.mark.parametrize(
    ("typed", "uci"),
    [
        ("Bxc3", "d2c3"),
        ("bxc3", "b2c3"),
        ("B2C3", "b2c3"),
        ("nf3", "g1f3"),
        (" ♘f3!? ", "g1f3"),
        ("Ng1-f3", "g1f3"),
        ("E2E4", "e2e4"),
        ("a8=N", "a7a8n"),
        ("a7a8Q", "a7a8q"),
        ("a8=R$1", "a7a8r"),
    ],
)
def test_moves_as_people_type_them(typed, uci):
    assert Positions.from_fens(
        "8/P6k/8/8/8/2p5/1P1BP3/4K1N1 w - - 0 40", 1500, moves=typed
    ).moves == [uci]


def test_case_is_not_guessed_between_a_bishop_and_the_b_pawn():
    with pytest.raises(ValueError, match="not a legal move"):
        Positions.from_fens("7k/8/8/8/8/2p5/1P6/4K3 w - - 0 40", 1500, moves="Bxc3")


def test_move_order_and_levels_are_the_official_ones(oracle):
    assert [move.uci() for move in MOVES] == oracle.utils.get_all_possible_moves()
    elos, levels = range(100, 3300), oracle.utils.create_elo_dict()
    assert elo_to_level(elos).tolist() == [oracle.utils.map_to_category(e, levels) for e in elos]


def test_planes_and_auxiliary_targets_are_the_official_ones(oracle, real_positions, many):
    positions = Positions.concat([real_positions[::3], many])
    index = {move: i for i, move in enumerate(oracle.utils.get_all_possible_moves())}
    ours = planes(positions.bitboards), aux_targets(positions.bitboards, positions.played)
    assert ours[0][:, 17].any()
    for board, move, our_planes, our_aux in zip(
        positions.boards, positions.moves, *ours, strict=True
    ):
        if not board.turn:
            board, move = board.mirror(), mirrored_move(move)
        assert (oracle.utils.board_to_tensor(board).numpy() == our_planes).all()
        # The official targets take any piece's e1g1 for castling.
        if move not in ("e1g1", "e1c1") or board.king(chess.WHITE) == chess.E1:
            assert (oracle.utils.get_side_info(board, move, index)[1].numpy() == our_aux).all()
