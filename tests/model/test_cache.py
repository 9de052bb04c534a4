import pytest
import torch
from transformer_lens import ActivationCache, HookedRootModule

from tests.helpers import close


@pytest.fixture
def run(model, positions):
    return model.run_with_cache(positions)


def test_transformer_lenss_decompositions_sum_to_the_stream(model, run):
    _, cache = run
    assert isinstance(model, HookedRootModule)
    assert isinstance(cache, ActivationCache)
    final = cache["resid_post", -1]
    close(cache.decompose_resid().sum(0), final)
    close(cache.accumulated_resid(incl_mid=True)[-1], final)
    close(cache.stack_head_results(incl_remainder=True).sum(0), final)
    for expand in (True, False):
        close(cache.get_full_resid_decomposition(expand_neurons=expand).sum(0), final)
    close(cache.get_full_resid_decomposition(1, mlp_input=True).sum(0), cache["resid_mid", 1])
    close(cache.decompose_resid(1, apply_ln=True).sum(0), cache["blocks.1.ln1.hook_normalized"])


def test_logit_attrs_sum_to_the_logit(run, positions):
    out, cache = run
    stack, rows = cache.get_full_resid_decomposition(), torch.arange(len(positions))
    logits = out.policy_logits[rows, positions.played]
    close(
        cache.logit_attrs(stack, positions.moves).sum((0, 2))
        + cache.logit_direction(positions.moves)[1],
        logits,
    )
    lead = cache.logit_attrs(stack, out.top_index, positions.moves).sum((0, 2))
    close(
        lead + cache.logit_direction(out.top_index, positions.moves)[1],
        out.policy_logits[rows, out.top_index] - logits,
    )


def test_logit_attrs_follow_every_way_of_slicing(model, run, positions):
    _, cache = run
    stack, moves = cache.decompose_resid(), positions.moves
    whole = cache.logit_attrs(stack, moves)
    close(cache.logit_attrs(cache.decompose_resid(pos_slice=3), moves, pos_slice=3), whole[:, :, 3])
    close(cache.logit_attrs(stack, moves, batch_slice=(2, 5)), whole[:, 2:5])
    part = cache.apply_slice_to_batch_dim((2, 5))
    close(part.logit_attrs(part.decompose_resid(), moves[2:5]), whole[:, 2:5])
    for one in (
        cache.apply_slice_to_batch_dim(4),
        model.run_with_cache(positions[4], remove_batch_dim=True)[1],
    ):
        close(one.logit_attrs(one.decompose_resid(), moves[4]), whole[:, 4])
    with pytest.raises(ValueError, match="pos_slice"):
        cache.logit_attrs(cache.decompose_resid(pos_slice=3), moves)
    _, sliced = model.run_with_cache(positions, pos_slice=3)
    with pytest.raises(ValueError, match="without pos_slice"):
        sliced.logit_attrs(sliced.decompose_resid(), moves)


def test_the_lens_is_the_model_with_its_later_layers_silenced(model, run, positions):
    out, cache = run
    lens = cache.logit_lens()
    silenced = model.run_with_hooks(
        positions,
        [
            (
                lambda name: name.startswith("blocks.1.hook") and name.endswith("_out"),
                lambda x, hook: 0 * x,
            )
        ],
    )
    close(lens["blocks.0.hook_resid_post"].probs, silenced.probs)
    close(lens["blocks.0.hook_resid_post"].value, silenced.value)
    close(lens["blocks.1.hook_resid_post"].probs, out.probs, 0)
    assert len(lens) == 5
