import copy

import numpy as np
import pytest
import sae_lens
import torch
from sklearn.metrics import r2_score

import maialens as ml
from maialens.sae.crosscoding import joint_features
from tests.helpers import shared_file

SMALL = ml.SAETraining("topk", width=24, k=3, steps=240, batch_size=128, lr=2e-2)
TINY = ml.SAETraining("topk", width=8, k=2, steps=4, batch_size=16)
POOLED = "hook_pooled"


def wrapped(values, name):
    return ml.Activations.from_tensor(values, ml.Site("hook", True, name, name))


@pytest.fixture(scope="module")
def games():
    return ml.Positions.from_file(ml.bundled_games(), max_positions=6000)[::9]


@pytest.fixture(scope="module")
def by_rating(mini, games):
    at = {elo: games.with_elo(elo) for elo in (1000, 2000)}
    found = {elo: ml.collect(mini, at[elo], POOLED)[POOLED] for elo in at}
    return ml.train_crosscoder(found, ml.SAETraining("topk", 16, k=3, steps=40, batch_size=64)), at


def test_planted_features_are_found_in_the_networks_that_have_them():
    random = torch.Generator().manual_seed(0)
    codes = (torch.rand(6000, 12, generator=random) < 0.12) * (
        1 + torch.rand(6000, 12, generator=random)
    )
    rows = {key: torch.randn(12, width, generator=random) for key, width in (("a", 16), ("b", 24))}
    # Feature 0 is the first network's alone, and 1 the second's. 2 is shared, but short in one.
    rows["b"][0], rows["a"][1] = 0, 0
    rows["a"][2] /= 3
    vectors = {"a": 100 * codes @ rows["a"] + 7, "b": codes @ rows["b"]}
    crosscoder = ml.train_crosscoder({key: wrapped(x, key) for key, x in vectors.items()}, SMALL)

    best = {}
    for key, sae in crosscoder.items():
        both = torch.cat([codes, sae.encode(vectors[key])], 1)
        best[key] = both.T.corrcoef()[:12, 12:].nan_to_num().max(1)
        assert r2_score(vectors[key], sae(vectors[key])) > 0.9
    assert best["a"].indices[2:].equal(best["b"].indices[2:])
    assert min(best["a"].values[2:].min(), best["b"].values[2:].min()) > 0.9
    for planted, has, lacks in ((0, "a", "b"), (1, "b", "a")):
        recovery = crosscoder.recovery.loc[best[has].indices[planted].item()]
        assert recovery[has] > 0.8
        assert recovery[lacks] < 0.2
    assert crosscoder.recovery.loc[best["a"].indices[2].item()].min() > 0.8


def twin_of(mini, change):
    twin = copy.deepcopy(mini)
    twin.add_hook(POOLED, lambda x, hook: change(x))
    return twin


def test_a_rotated_copy_has_no_feature_of_its_own_and_a_planted_one_is_found(mini, games):
    def compared(change):
        models = {"one": mini, "other": twin_of(mini, change)}
        found = {key: ml.collect(one, games[300:], POOLED)[POOLED] for key, one in models.items()}
        crosscoder = ml.train_crosscoder(found, SMALL)
        return crosscoder, models["other"], crosscoder.compare(models, games[:300])

    random, width = torch.Generator().manual_seed(0), mini.point(POOLED).width
    rotation = torch.linalg.qr(torch.randn(width, width, generator=random)).Q
    _, _, differences = compared(lambda x: x @ rotation)
    assert differences.only_in("one") == differences.only_in("other") == []

    def is_marked(x):
        return (x[:, :1] * 1e3).frac().abs() < 0.15

    spread = ml.collect(mini, games, POOLED)[POOLED].summary()[1]
    mark = 2 * spread * torch.randn(width, generator=random)
    crosscoder, other, differences = compared(lambda x: x @ rotation + is_marked(x) * mark)
    assert differences.only_in("one") == []
    own = ml.feature_activations(other, crosscoder["other"], games, differences.only_in("other"))
    marked = is_marked(ml.collect(mini, games, POOLED)[POOLED].load())
    assert ml.roc_auc(own.sum(1), marked).item() > 0.95


def test_what_differs_is_what_sae_lens_and_plain_hooks_give(mini, by_rating):
    crosscoder, at = by_rating
    at = {elo: positions[:40] for elo, positions in at.items()}
    assert not at[1000].white_to_move.all()
    differences = crosscoder.compare(mini, at[1000].with_elo(1500))
    swapped = crosscoder.compare(mini, {1000: at[2000], 2000: at[1000]})
    assert swapped.to_frame().equals(differences.to_frame())
    vectors = {elo: mini.run_with_cache(at[elo], POOLED)[1][POOLED] for elo in at}
    scaled = [vectors[elo] / crosscoder[elo].cfg.metadata.spread for elo in at]
    shared = joint_features(crosscoder.joint, torch.cat(scaled, 1))
    feature, table = int(shared.count_nonzero(0).argmax()), differences.to_frame()
    for elo, sae in crosscoder.items():
        is_live = shared.any(0).numpy()
        expected = r2_score(shared, sae.encode(vectors[elo]), multioutput="raw_values")
        assert table["detected"][elo][~is_live].isna().all()
        np.testing.assert_allclose(table["detected"][elo][is_live], expected[is_live], 1e-3, 1e-3)
        written = sae.encode(vectors[elo])[:, [feature]] * sae.W_dec[feature]
        removed = mini.run_with_hooks(at[elo], [(POOLED, lambda x, hook, by=written: x - by)])
        kl = ml.metrics.kl(mini(at[elo]))(removed).mean().item()
        assert table["effect"][elo][feature] == pytest.approx(kl, rel=1e-2)
        assert kl > 1e-5


def test_each_sae_saves_and_loads_like_any_other(mini, by_rating, tmp_path):
    crosscoder, at = by_rating
    ml.feature_names(crosscoder[1000])[3] = "three"
    folder = crosscoder.save(tmp_path / "both")
    loaded, vectors = (
        ml.compare.Crosscoder.load(folder),
        mini.run_with_cache(at[2000][:9], POOLED)[1][POOLED],
    )
    assert list(loaded) == [1000, 2000]
    assert ml.feature_names(loaded[2000]) == {3: "three"}
    assert loaded.recovery.equals(crosscoder.recovery)
    stock = sae_lens.SAE.load_from_disk(folder / "2000")
    assert stock(vectors).equal(crosscoder[2000](vectors))
    with pytest.raises(FileExistsError, match="in use"):
        crosscoder.save(folder)


def test_a_run_resumes_to_the_same_crosscoder(mini, games, tmp_path):
    found = {
        elo: ml.collect(mini, games[:50].with_elo(elo), POOLED, store=tmp_path / str(elo))[POOLED]
        for elo in (1000, 2000)
    }
    first, again = (ml.train_crosscoder(found, TINY, checkpoints=tmp_path / "c") for _ in "12")
    assert first[1000].W_enc.equal(again[1000].W_enc)
    assert first[1000].cfg.metadata.crosscoder == again[2000].cfg.metadata.crosscoder
    shifted = ml.collect(mini, games[1:51], POOLED, store=tmp_path / "shifted")[POOLED]
    with pytest.raises(ValueError, match="other positions"):
        ml.train_crosscoder(found | {2000: shifted}, TINY)


def test_what_would_give_a_wrong_comparison_is_refused(mini, games, by_rating):
    crosscoder, at = by_rating
    rated = {"own": games[:20], "higher": games[:20].with_elo(games[20:40].elo + 600)}
    found = {key: ml.collect(mini, some, POOLED)[POOLED] for key, some in rated.items()}
    for positions in (games[:20], dict.fromkeys(rated, games[:20])):
        with pytest.raises(ValueError, match="by key"):
            ml.train_crosscoder(found, TINY).compare(mini, positions)
    with pytest.raises(ValueError, match="same boards"):
        crosscoder.compare(mini, {1000: at[1000][:9], 2000: at[2000][1:10]})
    with pytest.raises(ValueError, match="lack the key 2000"):
        crosscoder.compare({1000: mini}, at)
    with pytest.raises(ValueError, match="weights"):
        crosscoder.compare(ml.fine_tune(mini, games[:4], parts="cnn", steps=1), at)
    one, other = (ml.collect(mini, part, POOLED)[POOLED] for part in (games[:9], games[9:18]))
    for given, message in (
        ({"a": one, "b": other}, "other positions"),
        ({"a": one}, "two or more"),
        ({"a": one, "x/y": one}, "slash"),
        ({1: one, "1": one}, "folder"),
    ):
        with pytest.raises(ValueError, match=message):
            ml.train_crosscoder(given, TINY)


def test_own_encoders_do_about_as_well_as_the_joint_one_on_released_networks(real_positions):
    hook, positions = "cnn.blocks.4.hook_resid_post", real_positions[::11]
    networks = {n: ml.load_model(shared_file(f"maia1/maia-{n}.pb.gz")) for n in (1100, 1500, 1900)}
    found = {n: ml.collect(networks[n], positions, hook, pooled=False)[hook] for n in networks}
    cfg = ml.SAETraining("topk", width=96, k=8, steps=300, batch_size=256, lr=1e-2)
    crosscoder = ml.train_crosscoder(found, cfg)
    vectors = {n: found[n].load().flatten(0, -2) for n in networks}
    joined = torch.cat([vectors[n] / crosscoder[n].cfg.metadata.spread for n in networks], dim=1)
    jointly = r2_score(joined, crosscoder.joint(joined), multioutput="variance_weighted")
    for n, sae in crosscoder.items():
        alone = r2_score(vectors[n], sae(vectors[n]), multioutput="variance_weighted")
        assert alone > jointly - 0.07
    assert crosscoder.recovery.median().min() > 0.5


def test_gains_are_stored_as_a_vector_and_rebuilt(mini, games, by_rating):
    sae, positions = by_rating[0][1000], games[:16].with_elo(1000)
    gains = ml.fine_tune(mini, positions, teacher=mini(positions, elo=2000), parts=sae, steps=3)
    # As many positions as features, so that a factor for each could be mistaken.
    rebuilt = ml.scale_feature(sae, range(16)[::-1], gains.vector.flip(0).numpy())
    expected = ml.steer(mini, positions, gains).probs
    assert not expected.allclose(mini(positions).probs, atol=1e-4)
    torch.testing.assert_close(ml.steer(mini, positions, rebuilt).probs, expected)
