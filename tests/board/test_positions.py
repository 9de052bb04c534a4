import math

import chess
import chess.variant
import numpy as np
import pytest
import torch

from maialens import Positions, remove_piece
from maialens.board.splits import split_by_game
from tests.helpers import boards_and_moves, random_game

FEN = "r1bq1rk1/ppp2ppp/2n2n2/3pp3/1b2P3/2NP1N2/PPP1BPPP/R1BQK2R w KQ - 0 7"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("hello", "is not a FEN"),
        ("", "is not a FEN"),
        (FEN.split()[0], "not a whole FEN. Give the turn"),
        (FEN.replace("K2R", "3R"), "impossible position.*(missing|no white) king"),
        ("4k3/8/8/8/8/8/4R3/4K3 w - - 0 1", "impossible position.*opposite check"),
        ("P3k3/8/8/8/8/8/8/4K3 w - - 0 1", "impossible position.*backrank"),
        ("7k/6Q1/6K1/8/8/8/8/8 b - - 0 1", "checkmate.*Leave it out"),
        ("7k/5Q2/6K1/8/8/8/8/8 b - - 0 1", "stalemate.*Leave it out"),
        ("nnrbkrbq/pppppppp/8/8/8/8/PPPPPPPP/NNRBKRBQ w FCfc - 0 1", "Chess960"),
        (chess.Board.from_chess960_pos(7).shredder_fen(), "Chess960"),
        (chess.Board.from_chess960_pos(7), "Chess960"),
        (chess.variant.AtomicBoard(), "Atomic"),
        (FEN.replace("0 7", "0 99999999999"), "move counter"),
        (None, "neither a FEN nor"),
        (math.nan, "neither a FEN nor"),
    ],
)
def test_a_bad_board_is_named_with_its_cure(bad, message):
    with pytest.raises(ValueError, match=f"Position 1: .*{message}"):
        Positions.from_fens([FEN, bad], 1500)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"elo": 5}, "elo=5 is not a rating. For level 5, pass 1500"),
        ({"elo": [1500, math.nan]}, r"elo\[1\]=nan is not a rating"),
        ({"elo": 15000}, "Ratings run from 100 to 4000"),
        ({"elo": [1500] * 3}, "3 ratings for 2 positions"),
        ({"elo": [1500]}, "1 ratings for 2 positions"),
        ({"elo": 1500, "opponent_elo": 0}, "opponent_elo=0 .* level 0, pass 1000"),
        ({"elo": 1500, "moves": ["O-O"]}, "1 moves for 2 positions"),
        (
            {"elo": 1500, "moves": ["O-O", "e4"]},
            "Position 1: 'e4' is not a legal move.*These are: ",
        ),
        ({"elo": 1500, "moves": "0000"}, "not a legal move"),
        ({"elo": 1500, "moves": np.array([0, -1])}, "not the index of a legal move"),
        ({"elo": 1500, "games": ["a"]}, "1 games for 2 positions"),
    ],
)
def test_bad_ratings_moves_and_lengths(options, message):
    with pytest.raises(ValueError, match=message):
        Positions.from_fens([FEN, FEN], **options)


@pytest.mark.parametrize(
    ("placement", "rights"),
    [
        ("4k3/8/8/8/8/8/4P3/4K3", "-"),
        ("r3k1r1/8/8/8/8/8/8/1R2K2R", "Kq"),
        ("r2k3r/8/8/8/8/8/8/R4K1R", "-"),
        ("r4rk1/8/8/8/8/8/8/R3K2R", "KQ"),
    ],
)
def test_castling_rights_that_cannot_apply_are_dropped(placement, rights):
    board = chess.Board(stale := f"{placement} w KQkq - 0 1")
    positions = Positions.from_fens([stale, board, clean := f"{placement} w {rights} - 0 1"], 1500)
    assert positions.fens == [board.fen()] * 3 == [clean] * 3
    assert len({position.digest for position in positions}) == 1
    assert positions.legal_mask().sum(1).tolist() == [board.legal_moves.count()] * 3


def test_an_ambiguous_move_is_refused():
    with pytest.raises(ValueError, match=r"ambiguous.*UCI"):
        Positions.from_fens("4k3/8/8/8/8/8/4K3/R6R w - - 0 30", 1500, moves="Rd1")


def test_with_elo_sets_both_players_and_leaves_the_original(positions):
    before = positions.elo.tolist()
    both, own = positions.with_elo(1900), positions.with_elo(1099.9, opponent_elo=2000)
    assert set(both.elo) == set(both.opponent_elo) == {1900}
    assert (set(own.level), set(own.opponent_level)) == ({0}, {10})
    assert positions.elo.tolist() == before
    with pytest.raises(ValueError, match="read-only"):
        positions.elo[0] = 1


def test_indexing_is_an_arrays(positions):
    fens = np.array(positions.fens)
    for index in (3, -1, slice(2, 7, 2), [4, 0, 4], positions.white_to_move, []):
        assert positions[index].fens == np.atleast_1d(fens[index]).tolist()
    assert positions[torch.tensor([2])].fens == [fens[2]]
    assert len(positions[:1][torch.tensor([False])]) == 0
    assert [one.fens[0] for one in positions] == fens.tolist()


def test_an_empty_batch_works_until_it_is_run(model):
    empty = Positions.from_fens([], 1500)
    assert (empty.fens, empty.moves, empty.legal_mask().shape) == ([], [], (0, 1880))
    with pytest.raises(ValueError, match="empty"):
        model(empty)


def test_history_survives_slicing_and_joining():
    boards = [random_game(seed, plies) for seed, plies in enumerate((3, 20, 33))]
    whole = Positions.from_fens(boards, 1500)
    joined = Positions.concat([whole[2], whole[:2]])[[1, 2, 0]]
    assert joined.digest == whole.digest != Positions.from_fens(whole.fens, 1500).digest
    for plies_ago in range(8):
        earlier, _, known = joined.history(plies_ago)
        for row, board in enumerate(boards):
            then = board.copy()
            for _ in range(min(plies_ago, board.ply())):
                then.pop()
            assert (
                earlier.mine[row]
                == (then if board.turn else then.mirror()).occupied_co[chess.WHITE]
            )
            assert known[row] == (plies_ago <= board.ply())


def test_a_game_stays_in_one_part_whatever_else_is_there(many):
    first, second = many.split(0.3, 0.7, seed=1)
    assert len(first) + len(second) == len(many)
    assert not set(first.game) & set(second.game)
    assert split_by_game(np.arange(10_000), (0.3, 0.7), seed=1).mean() == pytest.approx(
        0.7, abs=0.02
    )
    assert (many[::5].part(0.3, 0.7, seed=1) == many.part(0.3, 0.7, seed=1)[::5]).all()
    assert (many.part(0.3, 0.7, seed=2) != many.part(0.3, 0.7, seed=1)).any()


def test_openings_get_one_note_and_positions_without_counters_none(model, many, recwarn):
    model(many[many.ply > 40].epds[:50], elo=1500)
    # The garbage collector may be closing what an earlier test left open.
    recwarn.list[:] = [one for one in recwarn if one.category is not ResourceWarning]
    assert not recwarn
    model([FEN, random_game(0, 9)], elo=1500)
    model(chess.Board(), elo=1500)
    assert [str(note.message)[:50] for note in recwarn] == [
        "1 of these positions are from the first 10 plies, "
    ]


def test_fens_are_python_chesss():
    boards = [board for board, _ in boards_and_moves(range(40))]
    pinned, free = (f"8/8/8/K1pP3{piece}/8/8/8/7k w - c6 0 9" for piece in "rn")
    boards += [chess.Board(pinned), chess.Board(free), chess.Board(free).mirror()]
    expected = [board.fen() for board in boards]
    assert [fen.split()[3] for fen in expected[-3:]] == ["-", "c6", "c3"]
    assert Positions.from_fens(boards, 1500).fens == expected


@pytest.mark.parametrize(
    "use",
    [
        lambda p, frame: p[frame.active_elo > 1500],
        lambda p, frame: p.with_elo(frame.active_elo),
        lambda p, frame: p.with_elo(1500, frame.active_elo),
        lambda p, frame: p.push(frame.move),
        lambda p, frame: p.with_boards(frame.board),
        lambda p, frame: remove_piece(p, frame.move.str[:2], skip=True),
    ],
)
def test_a_shuffled_column_is_not_matched_with_positions_by_a_guess(positions, use):
    shuffled = (frame := positions.to_frame()).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=r"sort_index.*to_numpy"):
        use(positions, shuffled)
    assert use(positions, shuffled.sort_index()).digest == use(positions, frame).digest


def test_the_columns_of_one_shuffled_frame_make_positions(positions, model):
    rows = (frame := positions.to_frame()).sample(frac=1, random_state=0)
    made = Positions.from_fens(
        rows.fen_with_history,
        rows.active_elo,
        rows.opponent_elo,
        moves=rows.move,
        games=rows.game_id,
    )
    assert made.to_frame().equals(rows.reset_index(drop=True))
    assert model(rows.board, elo=rows.active_elo).positions.elo.tolist() == made.elo.tolist()
    assert positions[rows.index.to_series()].fens == made.fens
    with pytest.raises(ValueError, match="fens and elo have the same index in different orders"):
        Positions.from_fens(rows.board, frame.active_elo)
