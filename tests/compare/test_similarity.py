import copy

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.stats import special_ortho_group
from sklearn.linear_model import Ridge

import maialens as ml
from maialens.compare.likeness import _halves
from maialens_adapters.othello import Games
from tests.conftest import tiny_model
from tests.helpers import close, shared_file
from tests.laws.subjects import subject_of

EARLY, LATE = "cnn.blocks.0.hook_resid_post", "cnn.blocks.5.hook_resid_post"


def on_squares(model, positions, hook):
    return model.run_with_cache(positions, hook)[1][hook].flatten(2).mT.double().numpy()


@pytest.fixture(scope="module")
def released(maia1, real_positions):
    """Two networks, positions with history and of both colours, and two layers' vectors."""
    other, positions = (
        ml.load_model(shared_file("maia1/maia-1900.pb.gz"), "cpu"),
        real_positions[::19],
    )
    vectors = on_squares(maia1, positions, EARLY), on_squares(other, positions, LATE)
    return (maia1, other, positions, EARLY, LATE), *vectors


def plain_cka(x, y):
    x, y = (v.reshape(-1, v.shape[-1]) for v in (x, y))
    x, y = x - x.mean(0), y - y.mean(0)
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def test_cka_of_released_networks_is_the_textbooks_but_for_its_bias(released):
    call, x, y = released
    close(ml.compare.similarity(*call).mean().item(), plain_cka(x, y), 0.01)
    centred = ml.compare.similarity(*call, centre_places=True).mean().item()
    close(centred, plain_cka(x - x.mean(0), y - y.mean(0)), 0.01)
    assert abs(centred - plain_cka(x, y)) > 0.02


@pytest.mark.parametrize("measure", ["linear", "orthogonal"])
def test_variance_explained_is_that_of_scikit_learn_and_scipy_on_held_out_games(released, measure):
    (call, x, y), error, total = released, 0, 0
    half = _halves(call[2].game, 0).numpy()
    assert not set(call[2].game[half]) & set(call[2].game[~half])
    for fitted in (half, ~half):
        a, b, a_out, b_out = (v[rows].reshape(-1, 64) for rows in (fitted, ~fitted) for v in (x, y))
        if measure == "linear":
            predicted = Ridge(alpha=1e-4 * len(a) * a.var(0).mean()).fit(a, b).predict(a_out)
        else:
            rotation, overlap = orthogonal_procrustes(a - a.mean(0), b - b.mean(0))
            scale = overlap / np.square(a - a.mean(0)).sum()
            predicted = (a_out - a.mean(0)) @ rotation * scale + b.mean(0)
        error += np.square(predicted - b_out).sum()
        total += np.square(b.mean(0) - b_out).sum()
    close(ml.compare.similarity(*call, measure=measure).mean().item(), 1 - error / total, 1e-4)


def with_vectors(model, vectors):
    """A copy of a model with given vectors at `hook_pooled`."""
    model = copy.deepcopy(model)
    edit = ml.edits.replace("hook_pooled", ml.Each(torch.tensor(vectors, dtype=torch.float32)))
    model.add_hook("hook_pooled", edit)
    return model


def alike(model, positions, x, y, **options):
    pair = with_vectors(model, x), with_vectors(model, y)
    return ml.compare.similarity(*pair, positions, "hook_pooled", **options).estimate()


def test_a_rotated_copy_is_the_same_and_noise_is_unrelated(model, many):
    x, noise = np.random.default_rng(0).normal(size=(2, 200, 32))
    rotated = 3 * x @ special_ortho_group.rvs(32, random_state=0) + 100
    for measure in ("cka", "linear", "orthogonal"):
        close(alike(model, many[::5][:200], x, rotated, measure=measure)["mean"], 1, 1e-3)
    unrelated = alike(model, many[::5][:200], x, noise)
    assert unrelated["low"] < 0 < unrelated["high"] < plain_cka(x, noise)


@pytest.mark.slow
def test_ckas_interval_covers_the_truth_when_a_games_positions_are_alike(model, many):
    random, scales = np.random.default_rng(0), 1 / np.arange(1, 33)
    positions = ml.Positions.from_fens(many.fens[:1] * 180, 1500, games=np.arange(180) // 3)

    def correlated():
        return (random.normal(size=(60, 32)).repeat(3, 0) + random.normal(size=(180, 32))) * scales

    found = [alike(model, positions, x := correlated(), x + correlated()) for _ in range(100)]
    assert 90 <= sum(one["low"] < 0.5 < one["high"] for one in found) < 100
    close(np.mean([one["mean"] for one in found]), 0.5, 0.02)


def test_padding_is_left_out():
    model, games = subject_of("othello").model, Games.random(12, 0).prefix(np.arange(12) % 5 + 6)
    hooks, zeroed = model.residual_streams[:2], copy.deepcopy(model)
    padding = ~model.to_tokens(games).present[..., None]
    zeroed.add_hook(hooks[1], lambda x, hook: x.masked_fill(padding, 1000))
    close(*(ml.compare.similarity(model, one, games, hooks).values for one in (model, zeroed)))


def test_other_architectures_are_compared_by_square_or_pooled(maia1, model, many, tmp_path):
    positions = many[::30]
    by_square = ml.compare.similarity(model, maia1, positions, "cnn")
    assert by_square.mean().shape == (2, 6)
    assert not by_square.about["settings"]["pooled"]
    assert "second: maia-1500" in by_square.plot().axes[0].get_xlabel()
    assert ml.compare.similarity(model, tiny_model(1), positions).about["settings"]["pooled"]
    with pytest.raises(ValueError, match="pooled=True"):
        ml.compare.similarity(model, maia1, positions, pooled=False)
    with pytest.raises(ValueError, match="from 1"):
        ml.compare.similarity(model, maia1, many[:5])
