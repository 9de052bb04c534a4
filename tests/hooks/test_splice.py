"""One set of invariants, over every architecture and every kind of site."""

import copy
from typing import get_args

import pytest
import sae_lens
import torch

from maialens import Each, edits, save_sae, scale_feature, steer
from maialens.sae.config import Architecture
from tests.conftest import small_sae, tiny_model
from tests.helpers import close

SITES = [
    ("blocks.0.hook_resid_post", True),
    ("blocks.0.hook_resid_post", False),
    ("blocks.0.attn.hook_z", False),
    ("cnn.hook_stem", False),
    ("cnn.hook_stem", True),
    ("hook_pooled", True),
]
CASES = [(kind, *site) for kind in get_args(Architecture) for site in SITES]


@pytest.fixture(scope="module", params=CASES, ids=str)
def any_sae(request, many):
    architecture, hook, pooled = request.param
    return small_sae(tiny_model(), many[:200], hook, pooled, architecture=architecture)


def names(sae, *kinds):
    return [f"{sae.cfg.metadata.hook_name}.hook_sae_{kind}" for kind in kinds]


def test_with_the_error_term_outputs_and_upstream_gradients_are_the_models_own(
    model, positions, any_sae
):
    options = {"incl_bwd": True, "metric": lambda out: out.value}
    clean, own = model.run_with_cache(positions, **options)
    out, cache = model.run_with_cache_with_saes(positions, any_sae, use_error_term=True, **options)
    close(out.policy_logits, clean.policy_logits, 0)
    close(cache["hook_board_grad"], own["hook_board_grad"], 1e-6)
    given, recons, error, output = (
        cache[n] for n in names(any_sae, "input", "recons", "error", "output")
    )
    close(recons + error, given)
    close(output, given, 0)


def test_without_it_the_reconstruction_takes_the_activations_place(model, positions, any_sae):
    point, pooled = model.point(any_sae.cfg.metadata.hook_name), any_sae.cfg.metadata.pooled

    def by_hand(x, hook):
        vectors = point.to_vectors(x, pooled)
        return x + point.from_vectors(any_sae(vectors) - vectors)

    out = model.run_with_saes(positions, any_sae)
    close(out.policy_logits, model.run_with_hooks(positions, [(point.name, by_hand)]).policy_logits)
    assert (out.policy_logits - model(positions).policy_logits).abs().max() > 1e-3


def test_ablating_a_feature_takes_away_its_decoder_row(model, positions, any_sae):
    post, given, output = names(any_sae, "acts_post", "input", "output")
    with model.saes(any_sae, use_error_term=True):
        features = model.run_with_cache(positions, post)[1][post]
        feature = int(features.flatten(0, -2).sum(0).argmax())
        out, cache = model.run_with_cache(positions, fwd_hooks=[edits.zero(post, feature=feature)])
    close(cache[output] - cache[given], -features[..., feature, None] * any_sae.W_dec[feature])
    assert features[..., feature].max() > 0
    close(
        steer(model, positions, scale_feature(any_sae, feature, 0)).policy_logits, out.policy_logits
    )


def test_every_sae_hook_takes_effect_and_feature_gradients_are_true(model, positions, any_sae):
    model.double()
    with model.saes(copy.deepcopy(any_sae).double(), use_error_term=True):
        out, cache = model.run_with_cache(positions, incl_bwd=True, metric=lambda out: out.value)
        for name in names(any_sae, "input", "acts_pre", "acts_post", "recons", "error", "output"):
            nudge = torch.randn_like(cache[name]) * 1e-7
            moved = (
                model.run_with_hooks(
                    positions, [edits.replace(name, Each(cache[name] + nudge))]
                ).value
                - out.value
            )
            close((cache[f"{name}_grad"] * nudge).flatten(1).sum(1) * 1e7, moved * 1e7)
            assert moved.abs().max() > 0, name


def test_stock_sae_lens_reloads_it_with_the_same_features(model, positions, any_sae, tmp_path):
    stock = sae_lens.SAE.load_from_disk(save_sae(any_sae, tmp_path))
    given, post = names(any_sae, "input", "acts_post")
    _, cache = model.run_with_cache_with_saes(positions, any_sae)
    close(stock.encode(cache[given]), cache[post], 0)
    assert type(stock).__module__.startswith("sae_lens.")


def test_a_pooled_sae_replaces_only_the_mean(model, positions, sae):
    _, cache = model.run_with_cache_with_saes(positions, sae)
    before = cache["resid_post", 1]
    expected = before - before.mean(1, keepdim=True) + sae(before.mean(1))[:, None]
    close(cache["ln_final.hook_normalized"], torch.nn.functional.layer_norm(expected, [32]))


def test_attaching_leaves_the_sae_and_the_model_as_they_were(model, positions, sae):
    sae = copy.deepcopy(sae).requires_grad_()
    x, own_names, fingerprint = torch.randn(4, 32), list(model.hook_dict), model.fingerprint
    before, (post,) = sae(x), names(sae, "acts_post")
    model.add_sae(sae)
    spliced = model(positions).value
    assert (model.acts_to_saes, model.fingerprint, spliced.grad_fn) == (
        {"blocks.1.hook_resid_post": sae},
        fingerprint,
        None,
    )
    model.add_perma_hook(post, edits.zero(post))
    zeroed = model(positions).value
    close(sae(x), before, 0)
    with model.saes(sae, use_error_term=True):
        model.run_with_cache(positions, incl_bwd=True, metric=lambda out: out.value)
    close(model(positions).value, zeroed, 0)
    model.reset_saes()
    assert list(model.hook_dict) == own_names
    close(model.run_with_saes(positions, sae).value, spliced, 0)
    assert all(weight.grad is None and weight.requires_grad for weight in sae.parameters())
    with pytest.raises(KeyError, match="only while an SAE is attached"):
        model.run_with_cache(positions, post)


def test_an_sae_that_does_not_belong_is_refused(model, positions, sae, mini):
    other = tiny_model(seed=1)
    for use in (
        lambda: other.add_sae(sae),
        lambda: steer(other, positions, scale_feature(sae, 0, 0)),
        lambda: other.run_with_hooks(positions, [scale_feature(sae, 0, 0)]),
    ):
        with pytest.raises(ValueError, match=r"other weights.*allow_other_model=True"):
            use()
    with other.saes(sae, allow_other_model=True):
        assert other.acts_to_saes
    with pytest.raises(ValueError, match=r"reads 32 numbers, but .* has 400"):
        mini.add_sae(sae, allow_other_model=True)
    with (
        sae.hooks([("hook_sae_acts_post", lambda x, hook: 0 * x)]),
        pytest.raises(ValueError, match="hooks of its own"),
    ):
        model.add_sae(sae)
