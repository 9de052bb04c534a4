"""A feature edit is a direction added at the SAE's hook point, whatever looks at it."""

import numpy as np
import pytest
import torch

import maialens as ml
from maialens import edits, metrics
from tests.helpers import close
from tests.hooks.test_sae_lens import TRANSCODERS, WRITES, random_sae

HOOK = "blocks.1.hook_resid_post"


READERS = {
    "cache": lambda model, some: model.run_with_cache(some)[1][HOOK],
    "cache's lens": lambda model, some: torch.stack(
        [output.policy_logits for output in model.run_with_cache(some)[1].logit_lens().values()]
    ),
    "lens": lambda model, some: ml.logit_lens(model, some, metrics.value()).values,
    "collect": lambda model, some: ml.collect(model, some, HOOK)[HOOK].load(),
    "mean difference": lambda model, some: (
        ml.mean_difference(model, some, np.arange(len(some)) % 2).vector
    ),
    "another SAE": lambda model, some: ml.feature_activations(
        model, random_sae("standard", where={"hook_name": HOOK}), some
    ),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_every_reader_sees_a_feature_edit(model, sae, positions, read):
    amounts = ml.Each(5.0 + 20.0 * (np.arange(len(positions)) % 2))
    with model.hooks([ml.feature_direction(sae, 3).add(amounts)]):
        expected = torch.as_tensor(read(model, positions))
    with model.hooks([ml.add_feature(sae, 3, amounts)]):
        close(torch.as_tensor(read(model, positions)), expected, 1e-4)
    assert (torch.as_tensor(read(model, positions)) - expected).abs().max() > 0.01


def test_an_attached_saes_features_are_those_of_its_hook_point(model, sae, positions):
    plain = ml.feature_activations(model, sae, positions)
    with model.saes(sae):
        close(ml.feature_activations(model, sae, positions), plain, 1e-5)
    with model.hooks([ml.add_feature(sae, 3, 20)]):
        close(ml.feature_activations(model, sae, positions)[:, 3], plain[:, 3] + 20, 1e-5)
        with pytest.raises(ValueError, match="Remove them to score it"):
            ml.scorecard(model, sae, positions)


def test_attaching_an_sae_again_keeps_its_hooks(model, sae, positions):
    steering = ml.add_feature(sae, 3, 20)
    expected = ml.steer(model, positions, steering).policy_logits
    with model.hooks([steering]):
        close(model.run_with_saes(positions, sae, use_error_term=True).policy_logits, expected, 0)
        with model.saes(sae, use_error_term=True):
            close(model(positions).policy_logits, expected, 0)
        with pytest.raises(ValueError, match="would stop acting"):
            model.add_sae(random_sae("standard", where={"hook_name": HOOK}))
        close(model(positions).policy_logits, expected, 0)


@pytest.mark.parametrize("use_error_term", [False, True])
def test_patching_a_run_with_itself_does_nothing_under_an_sae(
    model, sae, positions, use_error_term
):
    with model.saes(sae, use_error_term=use_error_term), model.hooks([ml.add_feature(sae, 3, 20)]):
        for patch in (ml.patch, ml.attribution_patch):
            assert abs(patch(model, positions, positions, HOOK).change().values).max() < 1e-5
        assert abs(ml.path_patch(model, positions[:2], positions[:2]).change().values).max() < 1e-5


def test_the_lens_sends_no_stream_through_the_last_streams_sae(model, sae, positions):
    plain = ml.logit_lens(model, positions, metrics.value()).values
    with model.saes(sae):
        spliced = ml.logit_lens(model, positions, metrics.value()).values
        np.testing.assert_allclose(spliced[:, -1], model(positions).value, atol=1e-5)
    np.testing.assert_allclose(spliced[:, :-1], plain[:, :-1], atol=1e-5)


def test_an_edit_where_a_transcoder_writes_acts_on_its_output(model, positions):
    expected = ml.steer(model, positions, edits.zero(WRITES)).policy_logits
    with model.saes(random_sae(next(iter(TRANSCODERS)))):
        close(ml.steer(model, positions, edits.zero(WRITES)).policy_logits, expected, 1e-5)


@pytest.mark.parametrize(("by", "total"), [("head", "attn_out"), ("neuron", "mlp_out")])
def test_parts_are_not_credited_when_their_sum_is_edited(model, positions, by, total):
    with model.hooks([edits.zero((total, 0))]), pytest.raises(ValueError, match="sum of these"):
        ml.logit_attribution(model, positions, by=by)
