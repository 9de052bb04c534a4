import chess
import numpy as np
import pytest

import maialens as ml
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


def test_one_pass_gives_the_slopes_of_fading_heads_features_and_a_direction(mini, positions):
    sae, metric = ml.load_sae("mini", "cpu"), metrics.log_odds(positions.moves)
    feature = ml.feature_activations(mini, sae, positions).sum(0).argmax().item()
    ml.feature_names(sae)[feature] = "the strongest"
    direction = ml.feature_direction(sae, feature)
    hooks = {"pieces": "pieces", "heads": "z", "features": sae, "along": direction}
    passes = []
    with mini.hooks([("hook_value_hidden", lambda x, hook: passes.append(1))]):
        found = gradient_saliency(mini, positions, metric, hook=hooks)
    assert passes == [1]

    def partly_removed(factor):
        def act(x, hook):
            return x.lerp(direction.remove(None)(x.clone(), hook), 1 - factor)

        return direction.hook_name, act

    fading = [
        (found["heads"].sel(layer=0, head=3), lambda x: edits.scale(("z", 0), x, head=3)),
        (found["features"].sel(feature=feature), lambda x: ml.scale_feature(sae, feature, x)),
        (found["along"], partly_removed),
    ]
    for estimate, faded in fading:
        low, high = (metric(mini.run_with_hooks(positions, [faded(x)])) for x in (0.99, 1.01))
        close(estimate.values, (high - low) / 0.02, 5e-3)
        assert abs(estimate.values).max() > 0.05
    close(found["pieces"].values, gradient_saliency(mini, positions, metric).values)
    assert found["features"].names[feature] == "the strongest"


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
