"""What holds for all analyses. Each takes a model, clean and corrupt positions, and an SAE."""

import gc
import weakref

import numpy as np
import pytest
import torch

import maialens as ml
from tests.conftest import small_sae
from tests.helpers import close, n_hooks


def some_direction(model):
    point = model.point(model.residual_streams[-1])
    return ml.Direction(point.name, torch.linspace(-1, 1, point.width))


FEW = {"feature": [0, 1]}
ANY_MODEL = {
    "patch": lambda m, a, b, sae: ml.patch(m, a, b, "cnn", {"block": [1], "square": ["a2", "e4"]}),
    "patch features": lambda m, a, b, sae: ml.patch(m, a, b, sae, FEW),
    "attribution": lambda m, a, b, sae: ml.attribution_patch(m, a, b),
    "integrated": lambda m, a, b, sae: ml.attribution_patch(m, a, b, sae, FEW, steps=2),
    "resample": lambda m, a, b, sae: ml.ablate(m, a, sae, FEW, how="resample"),
    "mean of a direction": lambda m, a, b, sae: ml.ablate(m, a, some_direction(m)),
    "steer": lambda m, a, b, sae: ml.sweep(
        m, a, lambda amount: ml.add_feature(sae, 1, amount), {"amount": [0, 2]}
    ),
    "lens": lambda m, a, b, sae: ml.logit_lens(m, a),
    "removal": lambda m, a, b, sae: ml.removal_saliency(m, a[:1]),
    "gradient": lambda m, a, b, sae: ml.gradient_saliency(m, a),
    "promoted": lambda m, a, b, sae: ml.promoted_moves(
        m, sae, int(ml.feature_activations(m, sae, a)[0].argmax()), a
    ),
}
MAIA2_ONLY = {
    "ratings": lambda m, a, b, sae: ml.patch_ratings(m, a),
    "path": lambda m, a, b, sae: ml.path_patch(m, a[:1], b[:1]),
    "logits": lambda m, a, b, sae: ml.logit_attribution(m, a, by="head"),
    "plays like": lambda m, a, b, sae: ml.plays_like(m, a, ml.skill_vector(m, a).add()),
    "skill": lambda m, a, b, sae: ml.skill_sweep(m, a).prob(),
    "grid": lambda m, a, b, sae: ml.rating_grid(m, a[:1]),
    "interpolation": lambda m, a, b, sae: ml.interpolate_skill(m, a, levels=[0.5]),
    "attention": lambda m, a, b, sae: ml.attention_by_source(m, a),
    "slopes": lambda m, a, b, sae: ml.rating_slopes(m, a, sae),
}
ALL = ANY_MODEL | MAIA2_ONLY


@pytest.fixture(scope="module")
def few(pair):
    """Pairs in which the clean top move cannot be lost: the same boards at other ratings."""
    return pair[0][:3], pair[0][:3].with_elo(1000)


@pytest.fixture(scope="module", params=["mini", "full_size", "maia1"])
def real(request, many):
    model = request.getfixturevalue(request.param)
    return model, small_sae(model, many[:64], model.residual_streams[-1])


@pytest.mark.parametrize("name", ALL)
def test_it_runs_on_every_model_or_says_why_not(real, few, name):
    model, sae = real
    if model.name.startswith("maia-") and name in MAIA2_ONLY:
        with pytest.raises(
            (ValueError, KeyError), match=r"takes no rating|no additive stream|There is no"
        ):
            ALL[name](model, *few, sae)
    else:
        assert np.isfinite(ALL[name](model, *few, sae).values).any()


def test_probes_and_feature_searches_run_on_every_model(real, many):
    model, sae = real
    some, flags = many[::8], {"white": many[::8].white_to_move}
    assert ml.train_probe(model, some, flags).auc.count().all()
    assert (
        max(len(top.positions) for top in ml.top_positions(model, sae, some[:20], k=2).values())
        == 2
    )
    assert ml.matching_concepts(model, sae, 0, some[:60]).count().any()
    assert ml.mean_difference(model, some[:20], flags["white"][:20]).vector.any()


@pytest.mark.parametrize("name", ALL)
def test_an_outer_hook_takes_effect_and_survives(model, few, sae, name):
    with model.hooks([ml.edits.scale("cnn.blocks.0.hook_hidden", 0.5)]):
        hooked = ALL[name](model, *few, sae)
        assert n_hooks(model) == 1
    assert all(weight.grad is None and not weight.requires_grad for weight in model.parameters())
    model.cnn.blocks[0].second.conv.weight *= 0.5
    sae.cfg.metadata.model_fingerprint, own = None, sae.cfg.metadata.model_fingerprint
    try:
        close(hooked.values, ALL[name](model, *few, sae).values)
    finally:
        sae.cfg.metadata.model_fingerprint = own


@pytest.mark.parametrize("name", ALL)
def test_neither_train_mode_nor_the_batch_size_matters(model, few, sae, name):
    expected, fingerprint = ALL[name](model, *few, sae), model.fingerprint
    model.train().requires_grad_().batch_size = 2
    close(ALL[name](model, *few, sae).values, expected.values)
    assert model.fingerprint == fingerprint
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("name", ALL)
def test_activations_are_freed_without_the_garbage_collector(model, few, sae, name):
    seen = []
    gc.disable()
    try:
        with model.hooks([(lambda _: True, lambda x, hook: seen.append(weakref.ref(x)))]):
            ALL[name](model, *few, sae)
        assert seen
        assert not any(tensor() is not None for tensor in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ALL)
def test_it_draws_and_prints(model, few, sae, name, tmp_path):
    result = ALL[name](model, *few, sae)
    result.plot(tmp_path / "figure.svg")
    assert (tmp_path / "figure.svg").stat().st_size > 2000
    assert len(repr(result).splitlines()) < 40
