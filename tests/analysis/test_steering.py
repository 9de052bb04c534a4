import numpy as np
import pytest
import torch

import maialens
from maialens import Each, add_feature, clamp_feature, edits, scale_feature, steer
from tests.helpers import close

POST = "blocks.1.hook_resid_post.hook_sae_acts_post"


def test_no_change_is_exactly_the_clean_model(model, positions, sae):
    now = maialens.feature_activations(model, sae, positions)[:, 3]
    for edit in (
        add_feature(sae, 3, 0),
        add_feature(sae, Each(range(10)), 0.0),
        scale_feature(sae, 3, 1),
        clamp_feature(sae, 3, Each(now)),
    ):
        assert torch.equal(
            steer(model, positions, edit).policy_logits, model(positions).policy_logits
        )


@pytest.mark.parametrize(
    ("make", "change"),
    [(add_feature, torch.add), (scale_feature, torch.mul), (clamp_feature, lambda _, value: value)],
)
def test_a_different_feature_in_each_position_equals_editing_the_attached_sae(
    model, positions, sae, make, change
):
    features = (
        maialens.feature_activations(model, sae, positions)
        .topk(3)
        .indices[range(10), [i % 3 for i in range(10)]]
    )
    amounts = torch.linspace(-2, 5, 10)

    def by_hand(x, hook):
        x[range(10), features] = change(x[range(10), features], amounts)

    expected = model.run_with_hooks_with_saes(
        positions, sae, use_error_term=True, fwd_hooks=[(POST, by_hand)]
    )
    model.batch_size = 4
    close(
        steer(model, positions, make(sae, Each(features), Each(amounts))).policy_logits,
        expected.policy_logits,
    )
    close(
        steer(model, positions[9], make(sae, features[9], 5)).policy_logits,
        expected.policy_logits[9:],
    )


def test_a_feature_that_does_not_exist_is_refused(sae):
    for feature in (20, -1, Each([0, 99])):
        with pytest.raises(IndexError, match="0 to 19"):
            add_feature(sae, feature)


def test_difference_of_means_and_skill_vectors(model, many):
    positions = many[:60]

    def pooled(positions):
        return model.run_with_cache(positions)[1]["resid_post", 1].mean(1)

    flags = maialens.label_concepts(positions, "has_bishop_pair_mine")
    expected = pooled(positions[flags[:, 0]]).mean(0) - pooled(positions[~flags[:, 0]]).mean(0)
    close(maialens.mean_difference(model, positions, flags).vector, expected)
    with pytest.raises(ValueError, match="all the same"):
        maialens.mean_difference(model, positions, np.ones(60, dtype=bool))

    weak, edit = positions.with_elo(1000), maialens.skill_vector(model, positions).add()
    steered = model.run_with_cache(weak, fwd_hooks=[edit])[1]["resid_post", 1]
    close(steered.mean((0, 1)), pooled(positions.with_elo(2000)).mean(0))


@pytest.mark.parametrize("level", [0, 7])
def test_an_edit_that_is_a_rating_plays_like_that_rating(mini, positions, level):
    swaps = [
        edits.replace(hook, mini.skill_embed.weight[level])
        for hook in ("skill_self", "skill_opponent")
    ]
    match = maialens.plays_like(mini, positions.with_elo(1200), swaps)
    assert (match.level, match.elo) == (level, 1000 + 100 * level)
    assert abs(match.kl) < 1e-5 < match.unedited_kl / 100
    assert f"plays like {match.elo}" in repr(match)


@pytest.mark.parametrize("use_error_term", [None, True, False])
def test_several_feature_edits_compose_as_on_the_features(model, positions, sae, use_error_term):
    def by_hand(x, hook):
        x[:, :8] = 0
        x[:, 8] = 2 * (x[:, 8] + 3)
        x[:, 9] = 5

    several = [*(scale_feature(sae, f, 0) for f in range(4)), scale_feature(sae, [4, 5, 6, 7], 0)]
    several += [add_feature(sae, 8, 3), scale_feature(sae, 8, 2), clamp_feature(sae, 9, 5)]
    with model.saes(sae, use_error_term=use_error_term is not False):
        expected = model.run_with_hooks(positions, [(POST, by_hand)]).policy_logits
    with model.saes([] if use_error_term is None else sae, use_error_term=bool(use_error_term)):
        close(steer(model, positions, several).policy_logits, expected)
        close(model.run_with_hooks(positions, several).policy_logits, expected)


def test_labels_may_be_ones_and_zeros_but_nothing_else(model, positions):
    flags = positions.white_to_move
    expected = maialens.mean_difference(model, positions, flags).vector
    for labels in (flags.astype(int), flags.astype(float).tolist(), torch.tensor(flags).long()):
        close(maialens.mean_difference(model, positions, labels).vector, expected, 0)
        assert maialens.roc_auc(flags.astype(float), labels, min_examples=1).item() == 1
    with pytest.raises(ValueError, match="True or False"):
        maialens.mean_difference(model, positions, 2 * flags - 1)


def test_what_is_not_an_edit_of_this_sae_is_refused(model, positions, sae):
    with pytest.raises(TypeError, match=r"direction.add\(amount\)"):
        steer(model, positions, maialens.feature_direction(sae, 0))
    with pytest.raises(ValueError, match="no axis 'token'"):
        steer(model, positions, add_feature(sae, 0, token=1))


def test_the_policy_heads_direction_favours_moves_from_its_square(mini, many):
    some = many[maialens.label_concepts(many, "knight_on_g1_mine")[:, 0] & ~many.white_to_move][:40]
    direction = maialens.move_direction(mini, "g1")
    before, after = (maialens.steer(mini, some, direction.add(amount)) for amount in (0, 300))
    shares = [np.mean([move[:2] == "g8" for move in out.top_move]) for out in (before, after)]
    assert shares[0] < 0.5 < 0.8 < shares[1]
