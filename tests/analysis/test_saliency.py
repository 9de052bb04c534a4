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


def test_losing_the_history_is_not_mistaken_for_a_pieces_effect(maia1):
    board = random_game(3, 30)
    close(removal_saliency(maia1, board).values, removal_saliency(maia1, board.fen()).values)
