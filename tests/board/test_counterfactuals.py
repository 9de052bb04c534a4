import chess
import pytest

from maialens import Positions, add_piece, counterfactuals, move_piece, remove_piece

POSITION = Positions.from_fens("r3k3/3r4/8/8/3pP3/8/3N4/4K3 b q e3 0 30", 1200, 1700)


def test_changes_are_on_the_real_board_and_clean_up_after_themselves():
    assert remove_piece(POSITION, "a8").epds == ["4k3/3r4/8/8/3pP3/8/3N4/4K3 b - e3"]
    assert move_piece(POSITION, "e4", "h2").epds == ["r3k3/3r4/8/8/3p4/8/3N3P/4K3 b q -"]
    added = add_piece(POSITION, "n", "b8", keep="dxe3")
    assert added.epds == ["rn2k3/3r4/8/8/3pP3/8/3N4/4K3 b q e3"]
    assert (added.elo[0], added.opponent_elo[0], added.game[0]) == (1200, 1700, POSITION.game[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: remove_piece(POSITION, "e1"), "missing king"),
        (lambda: remove_piece(POSITION, "h3"), "no piece on h3"),
        (lambda: remove_piece(POSITION, "z9"), "not a square"),
        (lambda: add_piece(POSITION, "q", "a1"), "opposite check"),
        (lambda: add_piece(POSITION, "n", "b8", keep="O-O-O"), "e8c8 would not be legal"),
        (lambda: move_piece(POSITION, "d2", "e4"), "e4 is not empty"),
    ],
)
def test_illegal_changes_are_refused(change, message):
    with pytest.raises(ValueError, match=f"Position 0: .*{message}"):
        change()


def test_all_counterfactuals_are_legal_and_keep_the_move(positions):
    for position in positions[:2]:
        altered, names = counterfactuals(position, position.moves[0])
        assert {name[0] in "+-" for name in names} == {True, False}
        assert len(set(altered.fens) - set(position.fens)) == len(names) > 100
        move = chess.Move.from_uci(position.moves[0])
        assert all(board.is_valid() and move in board.legal_moves for board in altered.boards)
