import copy

import pytest
import torch
from sklearn.linear_model import Ridge

import maialens as ml
from tests.helpers import close, shared_file

HOOK = "cnn.blocks.4.hook_resid_post"


@pytest.fixture(scope="module")
def strong():
    return ml.load_model(shared_file("maia1/maia-1900.pb.gz"), "cpu")


@pytest.fixture(scope="module")
def stitched(maia1, strong, real_positions):
    return ml.compare.stitch(maia1, strong, real_positions[:2000:19], HOOK)


def test_a_stitch_and_its_round_trip_are_scikit_learns_maps(
    maia1, strong, real_positions, stitched
):
    def rows(model, positions):
        return model(positions, stop_at=HOOK).permute(0, 2, 3, 1).reshape(-1, 64).double().numpy()

    def finished(vectors):
        activation = torch.tensor(vectors).reshape(-1, 8, 8, 64).permute(0, 3, 1, 2)
        return strong(new, start_at=HOOK, activation=activation)

    fitted, new = real_positions[:2000:19], real_positions[2001::99]
    x, y = rows(maia1, fitted), rows(strong, fitted)
    there, back = (Ridge(1e-4 * len(a) * a.var(0).mean()).fit(a, b) for a, b in ((x, y), (y, x)))
    expected = finished(there.predict(rows(maia1, new)))
    damaged = finished(there.predict(back.predict(rows(strong, new))))
    close(stitched(new).probs, expected.probs, 1e-3)
    close(ml.steer(strong, new, stitched.edit(new)).probs, expected.probs, 1e-3)
    found, distance = stitched.patch(new, metric=ml.metrics.kl()), ml.metrics.kl(strong(new))
    close(found.values, distance(expected), 1e-2)
    close(found.baseline().values, distance(damaged), 1e-2)
    with pytest.raises(ValueError, match="other weights"):
        ml.steer(maia1, new, stitched.edit(new))


def test_a_square_is_patched_on_the_real_board(strong, real_positions, stitched):
    black = real_positions[~real_positions.white_to_move][:3]
    whole = strong.run_with_cache(black, HOOK, fwd_hooks=[stitched.edit(black)])[1][HOOK]
    activation = strong(black, stop_at=HOOK).clone()
    activation[..., 1, 4] = whole[..., 1, 4]
    expected = strong(black, start_at=HOOK, activation=activation).value
    found = stitched.patch(black, {"square": ["e7", "a1"]}, ml.metrics.value())
    close(found.sel(square="e7").values, expected)
    role = stitched.patch(black, {"square": {"to": "move_to"}}, ml.metrics.value())
    on_each = stitched.edit(black, square=ml.Each([move[2:4] for move in black.moves]))
    close(role.values[:, 0], ml.steer(strong, black, on_each).value)


@pytest.mark.parametrize("hook", ["cnn.blocks.1.hook_resid_post", "cnn.blocks.1.hook_hidden"])
def test_a_network_with_shuffled_channels_is_stitched_back_whole(model, many, hook):
    shuffled = copy.deepcopy(model)
    shuffled.add_hook(hook, ml.Edit(hook, lambda x, _: 2 * x.roll(3, dims=1) + 1))
    stitched = ml.compare.stitch(shuffled, model, many[:100], hook, ridge=1e-7)
    close(stitched(many[-20:]).probs, model(many[-20:]).probs, 1e-4)
    assert not torch.allclose(shuffled(many[-20:]).probs, model(many[-20:]).probs, atol=1e-3)


def test_training_brings_the_policy_nearer_on_other_games(maia1, strong, real_positions, stitched):
    fitted, new = real_positions[:2000:19], real_positions[2100::19]
    trained = ml.compare.stitch(maia1, strong, fitted, HOOK, steps=12, batch_size=32)
    distance = ml.metrics.kl(strong(new))
    assert distance(trained(new)).mean() < 0.8 * distance(stitched(new)).mean()
    with pytest.raises(ValueError, match="steps="):
        ml.compare.stitch(maia1, strong, fitted, HOOK, teacher=strong)


def test_a_stitched_player_plays_the_stitched_networks_moves(maia1, real_positions, stitched):
    match = ml.play_match(stitched.player(), ml.Player(maia1), real_positions[:1], max_plies=6)
    for game, colour in zip(match.games, (True, False), strict=True):
        board = game.end().board()
        for _ in range(6):
            move = board.pop()
            assert (stitched if board.turn == colour else maia1)(board).top_move == [move.uci()]
    assert match.games[0].headers["White"] == stitched.name


def test_other_architectures_are_stitched_where_both_have_squares(maia1, model, many):
    stitched = ml.compare.stitch(maia1, model, many[:30], HOOK, "cnn.hook_stem", steps=1)
    assert stitched.map.weight.shape == (64, 8)
    close(stitched(many[:5]).probs, ml.steer(model, many[:5], stitched.edit(many[:5])).probs)
    with pytest.raises(ValueError, match="same squares or tokens"):
        ml.compare.stitch(maia1, model, many[:30], HOOK, ("resid_post", 0))
