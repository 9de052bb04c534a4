import chess
import numpy as np
import pytest

from maialens import Positions, edits, gradient_saliency, metrics, removal_saliency, remove_piece
from tests.helpers import close, random_game


def test_removal_is_the_fall_in_the_metric_wherever_it_is_legal(model, positions):
    some = positions[:3]
    result = removal_saliency(model, some, metrics.log_odds(some.moves))
    for row, position in enumerate(some):
        metric = metrics.log_odds(position.moves)
        for square in chess.SQUARE_NAMES:
            try:
                expected = (
                    metric(model(position))
                    - metric(model(remove_piece(position, square, keep=position.moves)))
                ).item()
            except ValueError:
                expected = np.nan
            close(result.sel(square=square).values[row], expected)


def test_the_gradient_is_the_limit_of_fading_a_piece(model):
    position = Positions.from_fens("4k3/8/2n5/8/8/8/8/4K2R b - - 0 40", 1500)
    result = gradient_saliency(model.double(), position, metrics.value())
    faded = model.run_with_hooks(position, [edits.scale("hook_board", 1 - 1e-6, plane=1)])
    close(result.sel(square="c6").values, (model(position).value - faded.value) * 1e6, 1e-5)
    assert result.mean().dropna("square")["square"].values.tolist() == ["e1", "h1", "c6", "e8"]


@pytest.mark.parametrize("saliency", [removal_saliency, gradient_saliency])
def test_a_colour_mirror_gives_a_mirrored_map(model, positions, saliency):
    mirror = positions.with_boards([board.mirror() for board in positions.boards])
    close(saliency(model, mirror).values[:, np.arange(64) ^ 56], saliency(model, positions).values)


def test_a_piece_is_removed_from_the_history_too(maia1):
    game = Positions.from_fens(random_game(3, 30), 1500)
    result, value = removal_saliency(maia1, game, metrics.value()), maia1(game).value
    squares = result.mean().dropna("square")["square"].values.tolist()
    for square in squares:
        close(result.sel(square=square).values, value - maia1(remove_piece(game, square)).value)
    assert len(squares) > 20


def test_the_gradient_counts_a_piece_on_every_board_that_shows_it(maia1):
    fen, knight_planes = "4k3/8/2n5/8/8/8/8/4K2R b - - 0 40", list(range(1, 104, 13))
    faded = maia1.run_with_hooks(fen, [edits.scale("hook_board", 0.999, plane=knight_planes)])
    slope = gradient_saliency(maia1, fen, metrics.value()).sel(square="c6").values
    close(slope, (maia1(fen).value - faded.value) * 1000, 0.01)
    assert abs(slope) > 0.1
