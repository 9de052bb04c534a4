from dataclasses import replace

import chess
import pytest
import torch
from transformer_lens import patching

from maialens import (
    Each,
    Positions,
    ablate,
    attribution_patch,
    counterfactuals,
    edits,
    gradient_saliency,
    metrics,
    patch,
    patch_ratings,
    path_patch,
)
from tests.helpers import close, random_game


def value(out):
    return out.value


@pytest.mark.parametrize(
    ("theirs", "hook", "over"),
    [
        ("resid_pre", "resid_pre", "token"),
        ("resid_mid", "resid_mid", "token"),
        ("attn_out", "attn_out", "token"),
        ("mlp_out", "mlp_out", "token"),
        ("attn_head_out_all_pos", "z", "head"),
        ("attn_head_q_all_pos", "q", "head"),
        ("attn_head_k_all_pos", "k", "head"),
        ("attn_head_v_by_pos", "v", ["token", "head"]),
        ("attn_head_pattern_all_pos", "pattern", "head"),
        ("attn_head_pattern_by_pos", "pattern", ["head", "query"]),
    ],
)
def test_sweeps_equal_transformer_lenss(model, pair, theirs, hook, over):
    clean, corrupt = pair
    metric = metrics.log_odds(clean.moves)
    score, on_both = metric.bind(model(clean)), model(clean).legal & model(corrupt).legal
    expected = getattr(patching, f"get_act_patch_{theirs}")(
        model,
        model.to_tokens(corrupt),
        model.run_with_cache(clean)[1],
        lambda out: score(replace(out, legal=on_both)).mean(),
    )
    result = patch(model, clean, corrupt, hook, over, metric)
    close(result.mean(), expected, 1e-5)
    assert abs(result.change().mean()).max() > 2e-4


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize(
    ("hook", "name", "axis", "dim"),
    [
        ("post", "blocks.{}.mlp.hook_post", "neuron", 2),
        ("cnn", "cnn.blocks.{}.hook_resid_post", "channel", 1),
    ],
)
def test_sweeps_equal_a_plain_loop(model, pair, direction, hook, name, axis, dim):
    base, source = pair[::-1] if direction == "denoise" else pair
    cache = model.run_with_cache(source)[1]
    result = patch(model, *pair, hook, {axis: [5, 2]}, value, direction=direction)
    for layer in (0, 1):
        for column, unit in enumerate([5, 2]):

            def swap(x, hook, unit=unit):
                x.select(dim, unit).copy_(cache[hook.name].select(dim, unit))

            close(
                result.values[:, layer, column],
                model.run_with_hooks(base, [(name.format(layer), swap)]).value,
                1e-5,
            )


@pytest.mark.parametrize("analysis", [patch, attribution_patch])
def test_squares_are_the_real_boards_for_both_colours(model, pair, analysis):
    clean, corrupt = pair
    assert 0 < clean.white_to_move.mean() < 1
    effects = abs(analysis(model, clean, corrupt, "hook_board", "square", value).change().values)
    for row, (whole, missing) in enumerate(zip(clean.boards, corrupt.boards, strict=True)):
        if whole.castling_rights == missing.castling_rights:
            assert (effects[row] > 1e-6).nonzero()[0].tolist() == list(
                chess.SquareSet(whole.occupied ^ missing.occupied)
            )


def test_patching_features_adds_the_decoded_difference(model, pair, sae):
    clean, corrupt = (sae.encode(model.run_with_cache(p)[1]["resid_post", 1].mean(1)) for p in pair)
    result = patch(model, *pair, sae, metric=value)
    for feature in (clean - corrupt).abs().sum(0).topk(3).indices.tolist():
        edit = edits.add(("resid_post", 1), sae.W_dec[feature], Each((clean - corrupt)[:, feature]))
        close(result.sel(feature=feature).values, model.run_with_hooks(pair[1], [edit]).value, 1e-5)


def test_both_blocks_q_skill_turn_one_rating_exactly_into_the_other(model, positions):
    strong, cache = model.run_with_cache(positions.with_elo(2000))
    swaps = [edits.replace(("q_skill", layer), Each(cache["q_skill", layer])) for layer in (0, 1)]
    weak = positions.with_elo(1000)
    assert torch.equal(model.run_with_hooks(weak, swaps).policy_logits, strong.policy_logits)
    assert not torch.equal(
        model.run_with_hooks(weak, swaps[:1]).policy_logits, strong.policy_logits
    )
    one_head = model.run_with_hooks(weak, [swaps[1].at(head=2)])
    close(
        patch_ratings(model, positions).sel(layer=1, head=2).values,
        metrics.log_odds(strong.top_move)(one_head),
    )


def test_between_ratings_the_cnn_carries_nothing_and_the_last_stream_everything(model, positions):
    model.batch_size = len(positions)
    assert not patch_ratings(model, positions, "cnn", "channel").change().values.any()
    close(patch_ratings(model, positions, "resid_post", ()).normalized().mean()[-1], 1)
    with pytest.raises(ValueError, match="no gap"):
        patch_ratings(model, positions, elos=(2400, 2000)).normalized()


def head_difference(model, pair, layer, head):
    clean, corrupt = (model.run_with_cache(p)[1]["result", layer][:, :, head] for p in pair)
    return corrupt - clean


def test_the_path_to_the_output_is_the_heads_own_write(model, pair):
    result = path_patch(model, *pair, metric=value, direction="noise")
    for layer, head in ((0, 1), (1, 2)):
        change = head_difference(model, pair, layer, head)
        direct = model.run_with_hooks(
            pair[0], [(("resid_post", 1), lambda x, hook, c=change: x + c)]
        )
        close(result.sel(layer=layer, head=head).values, direct.value, 1e-5)
    with_mlps = path_patch(model, *pair, metric=value, through_mlps=True, direction="noise")
    close(
        with_mlps.sel(layer=1).values,
        patch(model, *pair, metric=value, direction="noise").sel(layer=1).values,
        1e-5,
    )


@pytest.mark.parametrize(
    ("to", "kind", "weights"), [("q", "q_board", "W_Q"), ("k", "k", "W_K"), ("v", "v", "W_V")]
)
def test_the_path_to_a_head_changes_only_what_it_reads(model, pair, to, kind, weights):
    stream = model.run_with_cache(pair[0])[1]["resid_pre", 1] + head_difference(model, pair, 0, 1)
    read = model.blocks[1].ln1(stream) @ getattr(model, weights)[1, 2]

    def receive(x, hook):
        x[:, :, 2] = read

    result = path_patch(model, *pair, to, value, direction="noise").sel(
        layer=0, head=1, to_layer=1, to_head=2
    )
    close(result.values, model.run_with_hooks(pair[0], [((kind, 1), receive)]).value, 1e-6)
    assert abs(result.change().values).max() > 1e-5


@pytest.mark.parametrize("hook", ["z", "post", "pattern", "cnn"])
def test_attribution_is_the_limit_of_a_small_patch(model, pair, hook):
    model.double().batch_size = 4
    estimate = attribution_patch(model, *pair, hook, metric=value)
    layer, unit = abs(estimate.change().data.mean("position")).to_series().idxmax()
    name = f"cnn.blocks.{layer}.hook_resid_post" if hook == "cnn" else (hook, layer)
    clean, corrupt = (model.run_with_cache(p)[1][name] for p in pair)
    axis, index = estimate.axes[1], {estimate.axes[1]: unit}
    if axis == "square":
        index = {"square": unit}
    nudged = model.run_with_hooks(
        pair[1], [edits.replace(name, Each(corrupt.lerp(clean, 1e-6)), **index)]
    )
    close(
        estimate.change().sel(**{estimate.axes[0]: layer, axis: unit}).values,
        (nudged.value - model(pair[1]).value) * 1e6,
        1e-5,
    )


def test_integrated_gradients_sum_to_the_whole_patch(model, pair):
    metric = metrics.log_odds(pair[0].moves)
    whole = patch(model, *pair, "resid_pre", (), metric).change().values
    errors = [
        abs(
            attribution_patch(model, *pair, "resid_pre", "token", metric, steps=steps)
            .change()
            .values.sum(-1)
            - whole
        ).max()
        for steps in (None, 16)
    ]
    assert errors[1] < 1e-4 < errors[0] / 10


def test_verifying_patches_the_top_sites_for_real(model, pair, sae):
    for hook in ("z", sae):
        table = attribution_patch(model, *pair, hook, metric=value).verify(3)
        real = patch(model, *pair, hook, metric=value).change().mean().to_series()
        close(table["patched"].to_numpy(), real[table.index].to_numpy(), 1e-6)
        assert table["estimate"].abs().is_monotonic_decreasing


def test_groups_are_edited_all_at_once(model, positions):
    heads = patch_ratings(model, positions).top(6)
    groups = {"all": heads, "layer 1": [(1, head) for head in range(3)], "none": []}
    shares = patch_ratings(model, positions, groups=groups).normalized().mean()
    close(shares, [1, patch_ratings(model, positions, over=()).normalized().mean()[1], 0], 1e-3)
    together = ablate(model, positions, ("z", 1), how="zero", groups={"two": [0, 2]}, metric=value)
    close(
        together.values[:, 0],
        model.run_with_hooks(positions, [edits.zero(("z", 1), head=[0, 2])]).value,
    )
    with pytest.raises(ValueError, match="labelled by layer, token"):
        patch_ratings(model, positions, over="token", groups=groups)


def test_a_lost_history_is_not_patched_as_if_it_were_a_piece(maia1):
    clean = Positions.from_fens(random_game(3, 30), 1500)
    altered, (name, *_) = counterfactuals(clean, kinds=["remove"])
    with pytest.raises(ValueError, match="without_history"):
        patch(maia1, clean, altered[0].without_history())
    effects = patch(maia1, clean, altered[0], "hook_board", "square", value).change()
    assert effects.top(64).query("mean != 0").index.tolist() == [name[-2:]]
    assert clean.without_history().digest == Positions.from_fens(clean.fens, 1500).digest


def test_pairs_and_sites_that_make_no_sense_are_refused(model, pair):
    clean, corrupt = pair
    mirror = clean.with_boards([board.mirror() for board in clean.boards])
    for call, message in (
        (lambda: patch(model, clean, corrupt[:3]), "10 clean and 3 corrupt"),
        (lambda: patch(model, clean, mirror), "same side to move"),
        (lambda: patch(model, *pair, "z", "neuron"), "no axis 'neuron'"),
        (lambda: patch(model, *pair, "z", {"head": [3]}), "no head 3. They run from 0 to 2"),
        (lambda: patch(model, *pair, direction="both"), "neither"),
        (
            lambda: attribution_patch(model, *pair, metric=metrics.best_move_rate(clean.moves)),
            "no gradient",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_share_that_is_always_whole_has_no_uncertainty(model, positions):
    whole = patch_ratings(model, positions, ("resid_post", 1), ()).normalized()
    close(whole.interval(), [1, 1], 1e-3)
    close(whole.sel(position=[0, 1, 2]).mean(), 1, 1e-3)


def test_gradients_that_are_only_rounding_error_are_refused(model, positions):
    pair = positions, positions.with_elo(1000)
    with pytest.raises(ValueError, match="flat at this run"):
        attribution_patch(model, *pair, metric=metrics.kl(), direction="noise")
    assert attribution_patch(
        model, *pair, metric=metrics.kl(), direction="noise", steps=2
    ).values.any()


def test_estimates_are_not_verified_against_another_model(model, pair):
    with model.hooks([edits.zero(("attn_out", 0))]):
        estimate = attribution_patch(model, *pair, metric=value)
    with pytest.raises(ValueError, match="have changed"):
        estimate.verify()


@pytest.mark.parametrize("steps", [None, 16])
def test_attribution_is_zero_where_the_metric_does_not_depend_on_the_hook(model, positions, steps):
    pair = model, positions.with_elo(2000), positions.with_elo(1000)
    early = metrics.activation("blocks.0.mlp.hook_pre", 3, token=0)
    by_layer = attribution_patch(*pair, "z", (), early, steps=steps).change()
    assert by_layer.sel(layer=0).values.any()
    assert not by_layer.sel(layer=1).values.any()
    other_head = attribution_patch(*pair, "hook_value_hidden", (), steps=steps)
    assert not other_head.change().values.any()
    assert not gradient_saliency(model, positions, hook="hook_value_hidden").values.any()
    with pytest.raises(ValueError, match="metric has no gradient"):
        attribution_patch(*pair, "z", (), metrics.best_move_rate(), steps=steps)
    with (
        model.hooks([("hook_pooled", lambda x, hook: x.detach())]),
        pytest.raises(ValueError, match="detached"),
    ):
        attribution_patch(*pair, "z", (), steps=steps)
