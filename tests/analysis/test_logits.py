import pytest
import torch

from maialens import Each, edits, logit_attribution, logit_lens, metrics, scale_feature
from tests.conftest import small_sae
from tests.helpers import close


def logits(out, positions):
    return out.policy_logits[range(len(positions)), positions.played]


def direct_effect(model, positions, edit):
    """The fall in the logit under an edit, with later layers and both norms' scales held."""
    out, cache = model.run_with_cache(positions)
    name = edit.hook_name if edit.sae is None else edit.sae.cfg.metadata.hook_name
    place = list(model.hook_dict).index(model.point(name).name)
    edited, *later = list(model.hook_dict)[place:]
    own_output = {"z": "hook_attn_out", "post": "hook_mlp_out"}.get(edited.rsplit("hook_")[-1])
    held = [name for name in later if name.endswith("_out")][own_output is not None :]
    holds = [
        edits.replace(name, Each(cache[name]))
        for name in (*held, "ln_final.hook_scale", "ln_pooled.hook_scale")
    ]
    return logits(out, positions) - logits(
        model.run_with_hooks(positions, [edit, *holds]), positions
    )


def test_components_sum_to_the_logit(model, positions):
    model.batch_size = 4
    out = model(positions)
    close(
        logit_attribution(model, positions, positions.moves).values.sum(1), logits(out, positions)
    )
    lead = logit_attribution(model, positions, against=positions.moves)
    close(lead.values.sum(1), metrics.logit_diff(out.top_move, positions.moves)(out))


@pytest.mark.parametrize(
    ("by", "cell", "edit"),
    [
        ("component", {"component": "0_mlp_out"}, edits.zero(("mlp_out", 0))),
        ("component", {"component": "embed"}, edits.zero("embed")),
        ("head", {"layer": 0, "head": 2}, edits.zero(("z", 0), head=2)),
        ("neuron", {"layer": 1, "neuron": 7}, edits.zero(("post", 1), neuron=7)),
    ],
)
def test_each_attribution_agrees_with_making_the_intervention(model, positions, by, cell, edit):
    result = logit_attribution(model, positions, positions.moves, by=by).sel(**cell)
    close(result.values, direct_effect(model, positions, edit), 1e-5)
    assert abs(result.values).max() > 1e-3


@pytest.mark.parametrize(
    ("hook", "pooled"), [("blocks.0.hook_resid_post", True), ("blocks.1.attn.hook_z", False)]
)
def test_so_does_a_features(model, positions, many, hook, pooled):
    sae = small_sae(model, many[:100], hook, pooled)
    result = logit_attribution(model, positions, positions.moves, by=sae)
    feature = int(result.top(1).index[0])
    close(
        result.sel(feature=feature).values,
        direct_effect(model, positions, scale_feature(sae, feature, 0)),
        1e-5,
    )


def test_what_hooks_add_is_a_component_or_an_error(model, positions, sae):
    with model.saes(sae):
        result = logit_attribution(model, positions, positions.moves)
        close(result.values.sum(1), logits(model(positions), positions))
    assert abs(result.sel(component="hooks").values).max() > 1e-3
    with (
        model.hooks([edits.add("pooled", torch.randn(32))]),
        pytest.raises(ValueError, match="do not sum"),
    ):
        logit_attribution(model, positions)


def test_the_lens_scores_the_caches_outputs(model, positions):
    out, cache = model.run_with_cache(positions)
    probs, values = logit_lens(model, positions), logit_lens(model, positions, metrics.value())
    for stream, lensed in cache.logit_lens().items():
        close(probs.sel(stream=stream).values, lensed.prob(out.top_move))
        close(values.sel(stream=stream).values, lensed.value)


def test_what_a_hook_has_silenced_gets_no_credit(model, positions, sae):
    with model.hooks([edits.zero(("result", 0), head=1), scale_feature(sae, range(10), 0)]):
        heads, features = (
            logit_attribution(model, positions, by=by).values for by in ("head", sae)
        )
    assert (heads.any(0).tolist(), features[:, :10].any()) == (
        [[True, False, True], [True] * 3],
        False,
    )
    assert features.any()


def test_the_lens_ends_in_the_models_output_with_an_sae_too(model, positions, sae):
    with model.saes(sae):
        close(logit_lens(model, positions, metrics.value()).values[:, -1], model(positions).value)
