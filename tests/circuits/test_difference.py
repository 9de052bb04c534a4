import chess
import numpy as np
import pytest
import torch

import maialens as ml
from maialens import Each, edits
from maialens.circuits.linear import Linear
from maialens.circuits.passes import record, replay
from maialens.hooks.runs import Runs
from tests.circuits.conftest import rated, transcoders_of
from tests.conftest import small_sae
from tests.helpers import close, mirrored_move


def rivals(positions):
    return [
        next(m for m in b.legal_moves if m.uci() != own)
        for b, own in zip(positions.boards, positions.moves, strict=True)
    ]


def total_of(split):
    return split.values.reshape(len(split.values), -1).sum(1)


def every_split(found, model, many):
    before_blocks = "cnn.hook_out" if hasattr(model, "cnn") else "blocks.0.hook_resid_pre"
    dictionaries = [
        small_sae(model, many[::40], before_blocks, pooled=False),
        small_sae(model, many[::9], "blocks.0.hook_resid_post"),
        transcoders_of(model, many[::40], skip=True),
    ]
    yield found.by("head")
    for half in (None, "looks_for", "writes"):
        yield found.by("square", half=half)
        yield from (found.by("feature", some, half=half) for some in dictionaries)


def test_every_split_of_a_rating_sums_to_the_real_change(rated_net, positions, many):
    rated_net.batch_size, against = 4, rivals(positions)
    lead = ml.metrics.logit_diff(positions.moves, against)
    real = lead(rated_net(positions, elo=2100)) - lead(rated_net(positions, elo=900))
    assert real.abs().mean() > 0.02
    found = ml.explain_rating(
        rated_net, positions, positions.moves, against=against, elos=(900, 2100)
    )
    close(found.total.values, real)
    for split in every_split(found, rated_net, many):
        close(total_of(split), real)


def test_the_log_odds_are_split_as_a_mean_over_single_rivals(rated_net, positions):
    elos, moves = (900, 2100), positions.moves
    before, after = (rated_net(positions, elo=elo) for elo in elos)
    real = after.prob(moves).logit() - before.prob(moves).logit()
    found = ml.explain_rating(rated_net, positions, moves, elos=elos, log_odds=True)
    for split in (found.total, found.by("head"), found.by("square", half="looks_for")):
        close(total_of(split), real, 1e-4)

    # Each rival weighs as much as the logarithmic mean of its shares of the rivals' probability.
    probs = [out.top_moves(None)[0] for out in (before, after)]
    others = [move for move in probs[0] if move != moves[0]]
    low, high = (x / x.sum() for x in np.array([[own[m] for m in others] for own in probs]))
    each = ml.explain_rating(
        rated_net, positions[[0] * len(others)], moves[0], against=others, elos=elos
    )
    mean = np.average(each.by("head").values, 0, (high - low) / np.log(high / low))
    close(found.by("head").values[0], mean, 1e-4)


def test_every_split_of_two_boards_sums_to_the_real_change(net, pair, many):
    found = ml.explain(net, *pair, pair[0].moves)
    for split in every_split(found, net, many):
        close(total_of(split), found.total.values)
    assert abs(found.total.values).mean() > 1e-3


def test_a_network_without_heads_is_split_by_the_squares_that_changed(maia1, pair):
    before, after = (one.without_history() for one in pair)
    found = ml.explain(maia1, before, after, before.moves)
    removed = [
        chess.lsb(a.occupied ^ b.occupied) for a, b in zip(before.boards, after.boards, strict=True)
    ]
    same_rights = [
        a.castling_rights == b.castling_rights
        for a, b in zip(before.boards, after.boards, strict=True)
    ]
    shares = found.by("square").values[range(10), removed]
    close(shares[same_rights], found.total.values[same_rights], 1e-3)


def test_the_same_rating_twice_gives_zero(rated_net, positions, many):
    found = ml.explain_rating(rated_net, positions, positions.moves, elos=(1500, 1500))
    for split in every_split(found, rated_net, many):
        close(split.values, np.zeros(split.values.shape), 1e-6)


def test_a_colour_mirror_gives_mirrored_shares(rated_net, positions):
    board, move = positions.boards[0], positions.moves[0]
    twins = ml.Positions.from_fens([board, board.mirror()], 1500)
    found = ml.explain_rating(rated_net, twins, [move, mirrored_move(move)])
    assert abs(np.diff(found.by("square").values, axis=0)).max() > 1e-4
    for split in (found.by("head"), found.by("square").from_mover()):
        close(*split.values)


def test_a_rating_planted_in_one_head_is_found_there_alone(positions):
    model = rated("maia2")
    model.blocks[0].attn.skill_query.weight.view(3, -1)[[0, 2]] = 0
    model.blocks[1].attn.skill_query.weight.zero_()
    found = ml.explain_rating(model, positions, positions.moves)
    close(found.by("head").sel(layer=0, head=1).values, found.total.values)
    close(np.delete(found.by("head").values.reshape(10, -1), 1, 1), np.zeros((10, 11)), 1e-5)
    close(found.verify(1).loc[(0, 1), ["share", "real"]].to_numpy(float), [found.total.mean()] * 2)


@pytest.mark.parametrize(("half", "weights"), [("looks_for", 1), ("writes", 2)])
def test_each_half_is_about_its_own_side_of_the_head(positions, half, weights):
    """Only e4 reaches the keys, or the values, by one dimension that the embedding's norm keeps."""
    model, white = rated("maia2"), positions[positions.white_to_move]
    model.blocks[1].attn.skill_query.weight.zero_()
    model.embed.weight -= model.embed.weight.mean(0)
    model.embed.weight[:2] = 0
    model.embed.weight -= model.embed.weight.sum(0) / 30 * (torch.arange(32) > 1)[:, None]
    model.embed.weight[:2, chess.E4] = torch.tensor([5.0, -5.0])
    for norm in (model.ln_embed, model.blocks[0].ln1):
        norm.weight.fill_(1)
    model.blocks[0].attn.qkv.weight.view(3, -1, 32)[weights, :, 2:] = 0
    found = ml.explain_rating(model, white, white.moves)
    other = "writes" if half == "looks_for" else "looks_for"
    own, rest = (abs(found.by("square", half=h).values[:, :64]).sum(0) for h in (half, other))
    assert own[chess.E4] > 0.999 * own.sum() > 0
    assert rest[chess.E4] < 0.9 * rest.sum()


def test_small_changes_equal_real_patches(positions):
    """To first order every convention agrees, so here the shares must be the real effects."""
    model = rated("maia3")
    found = ml.explain_rating(model, positions, positions.moves, elos=(1500, 1520))
    sae = small_sae(model, positions, "blocks.0.hook_resid_post", pooled=False)
    for split in (found.by("head"), found.by("square"), found.by("feature", sae)):
        table = split.verify(4)
        close(table.share, table.real, 0.03 * table.share.abs().max())


def test_verifying_a_head_in_maia2_patches_its_rating(positions):
    model, against = rated("maia2"), rivals(positions)
    table = ml.explain_rating(model, positions, positions.moves, against=against).verify(6)
    metric = ml.metrics.logit_diff(positions.moves, against)
    up, down = (
        ml.patch_ratings(model, positions, metric=metric, direction=way).change().mean()
        for way in ("denoise", "noise")
    )
    close(table.real.sort_index(), ((up - down) / 2).values.ravel())


@pytest.mark.parametrize(("half", "kind"), [("looks_for", "k"), ("writes", "v")])
def test_verifying_a_half_takes_the_square_out_of_that_half_alone(positions, half, kind):
    model, against = rated("maia2"), rivals(positions)
    found = ml.explain_rating(model, positions, positions.moves, against=against)
    ((square, row),) = found.by("square", half=half).verify(1).iterrows()

    def lead(elo):
        with model.hooks([edits.zero("cnn.hook_out", square=square)]):
            cache = model.run_with_cache(positions.with_elo(elo))[1]
        without = [edits.replace((kind, layer), Each(cache[kind, layer])) for layer in range(2)]
        out = ml.steer(model, positions, without, elo=elo)
        return ml.metrics.logit_diff(positions.moves, against)(out).mean().item()

    close(row.real, found.total.mean() - (lead(2000) - lead(1000)))


def test_edits_on_the_model_count_and_what_cannot_be_split_is_refused(positions, sae):
    model = rated("maia2")
    with model.hooks([edits.scale(("z", 0), Each(np.zeros(10)), head=1)]):
        assert (
            not ml.explain_rating(model, positions, positions.moves)
            .by("head")
            .sel(layer=0, head=1)
            .values.any()
        )
    with (
        model.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x.sin())]),
        pytest.raises(ValueError, match="do not sum"),
    ):
        ml.explain_rating(model, positions, positions.moves)
    found = ml.explain_rating(model, positions, positions.moves)
    for options, message in (
        ({"unit": "square", "half": "change"}, "change no square"),
        ({"unit": "feature"}, "needs SAEs or transcoders"),
    ):
        with pytest.raises(ValueError, match=message):
            found.by(**options)
    model.policy_head.weight *= 2
    with pytest.raises(ValueError, match="have changed"):
        found.by("square")


@pytest.mark.parametrize("half", ["looks_for", "writes", "change"])
def test_features_where_the_pass_begins_hold_what_their_squares_do(rated_net, pair, many, half):
    """The last cells are a remainder, so the sum alone would not show cells that are wrongly 0."""
    first = "cnn.hook_out" if hasattr(rated_net, "cnn") else "hook_board"
    first = "hook_board" if half == "change" else first
    sae = small_sae(rated_net, many[::40], first, pooled=False)
    sae.b_dec.data.zero_()
    found = ml.explain(rated_net, *pair, pair[0].moves)
    squares = found.by("square", half=half).values[:, :64].sum(1)
    features = found.by("feature", sae, half=half).values[:, : sae.cfg.d_sae + 1]
    assert features[:, :-1].any()
    close(features.sum(1), squares, 1e-3 * abs(squares).max())


def test_dictionaries_in_series_are_verified_by_the_paths_that_they_are_given(positions):
    model = rated("maia3")
    series = transcoders_of(model, positions, skip=True)
    series.append(small_sae(model, positions, "blocks.1.hook_mlp_in", pooled=False))
    split = ml.explain_rating(model, positions, positions.moves, elos=(1500, 1520)).by(
        "feature", series
    )
    early = [("blocks.0.hook_mlp_out", feature) for feature in range(12)]
    shares = split.sel(hook=["blocks.0.hook_mlp_out"], feature=list(range(12))).mean().values
    close(split.patched(early).mean().values, shares, 0.03 * abs(shares).max())


def test_a_rating_that_differs_too_leaves_maia2s_squares_their_share(pair):
    model, (before, after) = rated("maia2"), (one.with_elo(1500) for one in pair)
    alone, same_level, both = (
        ml.explain(model, after.with_elo(elo), before, before.moves).by("square")
        for elo in (1500, 1501, 2000)
    )
    close(same_level.values, np.pad(alone.values, [(0, 0), (0, 1)]))
    assert abs(both.sel(square="other").values).min() > 0
    assert ((both.values[:, :64] != 0) == (alone.values != 0)).all()


def test_a_name_that_means_two_moves_is_refused(model):
    one, other = (
        ml.Positions.from_fens(f"4k3/8/8/3p4/{rows} w - - 0 30", 1500)
        for rows in ("8/8/8/1N2K3", "4N3/8/8/4K3")
    )
    with pytest.raises(ValueError, match="another move on each board"):
        ml.explain(model, one, other, "Kf2", against="Nc3")


def test_a_dictionary_that_no_head_reads_has_no_half(model, positions):
    sae = small_sae(model, positions, "blocks.1.hook_resid_post")
    with pytest.raises(ValueError, match="No head reads"):
        ml.explain_rating(model, positions, positions.moves).by("feature", sae, half="writes")


def test_explain_is_clean_less_corrupt_as_in_patch(net, pair):
    clean, corrupt = pair
    shared = clean.legal_mask() & corrupt.legal_mask()
    shared[range(len(clean)), clean.played] = False
    against = clean.move_names(shared.argmax(1))
    metric = ml.metrics.logit_diff(clean.moves, against)
    patched = ml.patch(net, clean, corrupt, ("z", 0), (), metric)
    total = ml.explain(net, clean, corrupt, clean.moves, against=against).total
    close(total.values, patched.baseline("source").values - patched.baseline().values)
    assert abs(total.values).mean() > 1e-3


def test_the_top_heads_go_into_groups_and_are_patched_in_their_own_cells(positions, tmp_path):
    model = rated("maia3")
    split = ml.explain_rating(model, positions, positions.moves).by("head")
    direct = split.sel(layer="other", head="other").values
    close(split.values[:, :-1, :-1].sum((1, 2)) + direct, total_of(split))
    top = split.top(3)
    assert abs(direct.mean()) > top["mean"].abs().min()
    together = ml.ablate(model, positions, groups={"top": top}, metric=ml.metrics.value())
    by_label = ml.ablate(
        model, positions, groups={"top": list(top.index)}, metric=ml.metrics.value()
    )
    close(together.values, by_label.values)

    some, every = split.patched(top), split.patched()
    assert some.count().values.sum() == 3 * len(positions)
    for layer, head in top.index:
        close(some.sel(layer=layer, head=head).values, every.values[:, layer, head])
    with pytest.raises(ValueError, match=r"given as \(layer, head\)"):
        split.patched(["0.1"])
    loaded = ml.Result.load(split.save(tmp_path / "heads.nc"))
    assert loaded.top(3).equals(top)
    assert sorted(split.sel(layer=0).top(9).index) == [0, 1]
    close(loaded.sel(layer=1, head=0).values, split.values[:, 1, 0])


def test_a_list_of_dictionaries_has_the_axes_of_patch(positions, tmp_path):
    model = rated("maia3")
    first, last = transcoders_of(model, positions, skip=True)
    wide = small_sae(model, positions, "blocks.1.hook_mlp_in", pooled=False)
    found = ml.explain_rating(model, positions, positions.moves)
    split = found.by("feature", [last, first])
    # The last dictionary on a path has all of it, whatever else is split.
    alone = found.by("feature", last).values[:, :13]
    close(split.sel(hook="blocks.1.hook_mlp_out").values[:, :13], alone)
    strong, weak = positions.with_elo(2000), positions.with_elo(1000)
    patched = ml.patch(model, strong, weak, [last, first], groups={"top": split.top(4)})
    assert patched.change().values.any()

    ml.feature_names(first)[3] = "a name"
    unequal = ml.Result.load(found.by("feature", [first, wide]).save(tmp_path / "split.nc"))
    assert unequal.sel(hook="blocks.0.hook_mlp_out").summary().name[3] == "a name"
    table = unequal.top(999)
    assert len(table) == 12 + wide.cfg.d_sae + 2 != 26
    assert table.name[table.name != ""].to_dict() == {("blocks.0.hook_mlp_out", 3): "a name"}


def test_the_frozen_network_agrees_with_each_familys_logit_direction(net, positions):
    """The caches have closed forms, which need no second run. This holds the two together."""
    last = net.point(net.residual_streams[-1])
    runs, rows = Runs(net.new_call(), net.to_tokens(positions)), range(len(positions))
    frozen = replay(runs, [last], Linear(record(runs, [last]).recording))
    logits = frozen.output.policy_logits[rows, positions.played]
    (slope,) = torch.autograd.grad(logits.sum(), frozen.activations[last])
    close(slope, net.run_with_cache(positions)[1].logit_direction(positions.moves)[0])
