"""Cells stand alone, and mean the same to every analysis, whatever the order of the axes."""

import copy
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch

import maialens as ml
from maialens import Each, edits, metrics
from maialens.analysis import sweeps
from maialens.hooks.runs import Runs
from maialens_adapters.othello import Games
from tests.conftest import small_sae, tiny_model
from tests.helpers import close

VALUE = metrics.value()
LABELS = {
    "square": ["e2", "a8", "d5"],
    "token": [5, 0],
    "query": [1, 6],
    "key": [7, 2, 3],
    "head": [2, 0],
    "neuron": [3, 1],
    "channel": [4, 0],
    "feature": [7, "error", 2],
}
SITES = {
    "cnn": ("channel", "square"),
    "pattern": ("head", "query", "key"),
    "post": ("token", "neuron"),
    "sae on squares": ("feature", "square"),
    "sae on tokens": ("feature", "token"),
}
CASES = [
    (site, over) for site, axes in SITES.items() for n in (1, 2) for over in permutations(axes, n)
]


@pytest.fixture(scope="module")
def saes(many):
    hooks = {"sae on squares": "cnn.hook_stem", "sae on tokens": "blocks.0.hook_resid_post"}
    return {
        name: small_sae(tiny_model(), many[:100], hook, pooled=False).double()
        for name, hook in hooks.items()
    }


@pytest.mark.parametrize("huge", [1e6, np.inf, np.nan])
@pytest.mark.parametrize("batch_size", [3, 10, 256])
@pytest.mark.parametrize("site", ["neuron", "head", "square", "feature"])
def test_a_cell_equals_its_edit_run_alone(model, positions, sae, site, batch_size, huge):
    def edit(value):
        return {
            "neuron": lambda: edits.replace(("post", 0), value, neuron=3),
            "head": lambda: edits.replace(("z", 1), value, head=1),
            "square": lambda: edits.replace("cnn.hook_stem", value, square="e4"),
            "feature": lambda: ml.clamp_feature(sae, 3, value),
        }[site]()

    model.batch_size = batch_size
    result = ml.sweep(model, positions, lambda i: edit([huge, 1.0][i % 2]), {"i": range(4)}, VALUE)
    alone = ml.steer(model, positions, edit(1.0)).value
    close(result.values[:, 1::2], torch.stack([alone, alone], dim=1), 1e-6)


def test_an_edit_that_does_nothing_has_exactly_no_effect(mini, many):
    some, strengths = many[:400:7], {"factor": [1.0, 1.0, 1.0]}
    swept = ml.sweep(mini, some, lambda factor: edits.scale(("post", 0), factor), strengths)
    for result in (swept, ml.patch(mini, some, some, "z", {"head": [0, 1, 2]})):
        assert not result.change().values.any()
        assert result.p_value() == 1


@pytest.mark.parametrize(("site", "axes"), CASES, ids=str)
def test_attribution_agrees_with_patching_between_nearly_equal_runs(model, pair, saes, site, axes):
    hook, over = saes.get(site, site), {axis: LABELS[axis] for axis in axes}
    model.double().batch_size = 4
    clean, corrupt = (model.to_tokens(some[:5]) for some in pair)
    noise = torch.rand(clean.planes.shape, generator=torch.manual_seed(0), dtype=torch.float64)
    corrupt = copy.copy(clean)
    object.__setattr__(corrupt, "planes", clean.planes + 1e-6 * noise)
    unedited = model(corrupt).value

    def gain(out):
        return (out.value - unedited) * 1e6

    patched = ml.patch(model, clean, corrupt, hook, over, gain).change()
    estimated = ml.attribution_patch(model, clean, corrupt, hook, over, gain).change()
    assert estimated.axes == patched.axes
    close(estimated.values, patched.values, 1e-2 * abs(patched.values).max())
    assert abs(patched.values).max() > 1e-6


@pytest.mark.parametrize("over", [("square",), ("feature", "square"), ("square", "feature")])
def test_a_mean_over_cells_is_of_the_real_boards_squares(model, positions, saes, over):
    from maialens.analysis.grid import Grid

    sae, batch = saes["sae on squares"], model.to_tokens(positions)
    grid = Grid(model.new_call(), batch, sae, over)
    features = sae.encode(model.run_with_cache(batch)[1]["cnn.hook_stem"].movedim(1, -1))
    on_board = torch.where(
        torch.tensor(positions.white_to_move)[:, None, None, None], features, features.flip(1)
    )
    expected = on_board.flatten(1, 2)
    expected = (
        expected.mean(2) if len(over) == 1 else expected if over[0] == "square" else expected.mT
    )
    close(grid.reduce({grid.points[0]: features}, Runs(grid.call, batch), torch.mean), expected)
    assert ml.rating_slopes(model, positions, sae, over).values.shape == expected.shape


def test_rating_slopes_follow_the_order_of_the_axes(model, positions, saes):
    sae = saes["sae on tokens"]
    streams = [model(positions, elo=elo, stop_at=("resid_pre", 1)) for elo in ml.LEVEL_ELOS]
    features = torch.stack([sae.encode(x) for x in streams]).flatten(1).numpy()
    slopes = np.polyfit(range(11), features, 1)[0].reshape(len(positions), 8, -1)
    close(ml.rating_slopes(model, positions, sae, ("token", "feature")).values, slopes, 1e-5)
    close(ml.rating_slopes(model, positions, sae, ("feature", "token")).values, slopes.mT, 1e-5)
    close(ml.rating_slopes(model, positions, sae, "token").values, slopes.mean(2), 1e-5)


@pytest.mark.parametrize("steps", [None, 8])
def test_masked_attention_scores_are_attributed(steps):
    othello = ml.load_model("othello-mini", "cpu")
    clean, corrupt = (Games.from_moves(f"e6 d6 c3 f3 {last}") for last in ("c4", "c5"))
    arguments = (clean, corrupt, ("attn_scores", 1), "head", lambda out: out.policy_logits[:, 12])
    patched = ml.patch(othello, *arguments).change().values
    estimated = ml.attribution_patch(othello, *arguments, steps=steps).change().values
    assert np.corrcoef(patched, estimated)[0, 1] > 0.9
    assert ml.steer(othello, clean, edits.scale(("attn_scores", 0), 0)).probs.isfinite().all()


def test_the_features_and_the_error_are_the_whole_activation(model, pair, saes):
    sae = saes["sae on tokens"]
    whole = ml.patch(model, *pair, ("resid_post", 0), (), VALUE)
    groups = {"all": [*range(20), "error"], "error": ["error"]}
    together = ml.patch(model, *pair, sae, metric=VALUE, groups=groups)
    close(together.sel(group="all").values, whole.values, 1e-5)

    cells = ml.patch(model, *pair, sae, {"feature": [..., "error"]}, VALUE)
    close(cells.sel(feature="error").values, together.sel(group="error").values, 1e-6)
    assert cells.top(1).index.tolist() == ["error"]
    assert cells.data.shape == (10, 21)
    estimates = ml.attribution_patch(model, *pair, sae, {"feature": [..., "error"]}, VALUE, steps=8)
    assert estimates.verify(3).index[0] == "error"
    without = ml.ablate(model, pair[0], sae, {"feature": "error"}, VALUE, how="zero")
    close(without.values[:, 0], model.run_with_saes(pair[0], sae).value, 1e-5)


def test_an_edit_names_squares_of_the_real_board_however_it_is_run(model, positions):
    ranks = np.where(positions.white_to_move, 1, 6)
    by_index = edits.zero("cnn.hook_stem", rank=Each(ranks), file=4)
    expected, by_name = (
        ml.steer(model, positions, by_index).value,
        edits.zero("cnn.hook_stem", square="e2"),
    )
    model.batch_size = 3
    close(ml.steer(model, positions, by_name).value, expected, 1e-6)
    close(ml.sweep(model, positions, lambda: by_name, {}, VALUE).values, expected, 1e-6)
    with model.hooks([by_name]):
        close(model(positions).value, expected, 1e-6)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"channel": True}, "not an index"),
        ({"channel": 1.0}, "not an index"),
        ({"channel": [True, False]}, "not an index"),
        ({"channel": Each([True] * 10)}, "not an index"),
        ({"square": 28}, "not the name of a square"),
        ({"square": "e9"}, "not the name of a square"),
    ],
)
def test_what_is_not_an_index_is_refused(model, positions, index, message):
    with pytest.raises(ValueError, match=message):
        ml.steer(model, positions, edits.zero("cnn.hook_stem", **index))


@pytest.mark.parametrize("label", [True, 1.0, "error"])
def test_what_is_not_a_label_is_refused(model, positions, label):
    with pytest.raises(ValueError, match="There is no head"):
        ml.ablate(model, positions, "z", {"head": label})


def test_a_plain_function_sees_all_positions_and_a_declared_one_only_its_chunk(model, positions):
    model.batch_size, wanted, sizes = 4, positions.played, []

    def closing_over(out):
        return [
            logits[move] for logits, move in zip(out.policy_logits.tolist(), wanted, strict=False)
        ]

    def given(out, moves):
        sizes.append(len(out))
        return out.policy_logits[range(len(out)), moves]

    by_chunk = ml.ablate(model, positions, metric=metrics.per_position(given, wanted))
    close(ml.ablate(model, positions, metric=closing_over).values, by_chunk.values, 1e-5)
    assert set(sizes) == {4, 2}


def test_an_error_in_a_later_chunk_says_where_that_starts(model, positions):
    model.batch_size = 4
    with pytest.raises(ValueError, match=r"(?s)Position 1 has no move.*from position 8"):
        ml.ablate(model, positions, metric=metrics.log_odds([*positions.moves[:9], []]))


def test_an_edit_that_mixes_positions_is_refused_when_the_batch_is_split(model, positions):
    mixing = ml.Edit("hook_embed", lambda x, _: x.mean(0).expand_as(x))
    expected = model.run_with_hooks(positions, [mixing]).value
    model.batch_size = 4
    for run in (
        lambda: model.run_with_hooks(positions, [mixing]),
        lambda: ml.sweep(model, positions, lambda: mixing, {}),
    ):
        with pytest.raises(ValueError, match="mixes positions"):
            run()
    plain = ("hook_embed", lambda x, hook: x.mean(0).expand_as(x))
    close(model.run_with_hooks(positions, [plain]).value, expected, 1e-6)
    noisy = ml.Edit("hook_embed", lambda x, _: x + torch.randn_like(x))
    assert len(ml.steer(model, positions, noisy)) == len(positions)


def test_each_cells_edit_is_made_once_for_all_chunks_levels_and_lots(model, positions, monkeypatch):
    monkeypatch.setattr(sweeps, "_BYTES_OF_EDITS_AT_ONCE", 200)
    model.batch_size, made = 4, []

    def random_direction(run):
        made.append(edits.add("pooled", torch.randn(32)))
        return made[-1]

    result = ml.sweep(model, positions, random_direction, {"run": range(5)}, VALUE, levels=[7, 2])
    assert len(made) == 5
    for run, edit in enumerate(made):
        close(result.sel(run=run, level=2).values, ml.steer(model, positions, edit, 1200).value)
    close(result.baseline().sel(run=4, level=7).values, model(positions, elo=1700).value)


def test_a_run_with_edits_or_a_cache_never_sees_more_than_a_chunk(model, positions, monkeypatch):
    stages, sizes, model.batch_size = model.stages, set(), 4
    edit = edits.scale(("z", 0), Each(np.linspace(0, 2, 10)))
    expected = ml.steer(tiny_model(), positions, edit).value
    monkeypatch.setattr(model, "stages", lambda batch: sizes.add(len(batch)) or stages(batch))
    close(model.run_with_cache(positions, fwd_hooks=[edit])[0].value, expected, 1e-6)
    with model.hooks([edit]):
        close(model(positions).value, expected, 1e-6)
        close(ml.ablate(model, positions, metric=VALUE).data["unedited"], expected, 1e-6)
    assert sizes == {4, 2}


def test_a_group_is_read_from_any_table_that_names_its_cells(model, sae, positions):
    top = ml.ablate(model, positions, sae, {"feature": range(5, 12)}, how="zero").top(3)
    table = top.reset_index()
    tables = [top, top["mean"], top.index, table, table["feature"], pd.Series(top.index.tolist())]
    groups = dict(enumerate([top.index.tolist(), *tables]))
    first, *others = ml.ablate(model, positions, sae, how="zero", groups=groups).values.T
    np.testing.assert_allclose(others, [first] * len(tables), atol=1e-5)
    with pytest.raises(ValueError, match="as its columns or its index"):
        ml.ablate(model, positions, sae, groups={"means": table["mean"]})


def test_an_ellipsis_in_a_group_is_every_label(model, positions):
    heads = ml.ablate(model, positions, "z", how="zero", groups={"first layer": [(0, ...)]})
    whole = ml.ablate(model, positions, ("z", 0), (), how="zero")
    np.testing.assert_allclose(heads.values[:, 0], whole.values, atol=1e-5)


def test_a_sweep_may_reuse_one_tensor(model, positions):
    def one_hot(i, vector=None):
        vector = torch.zeros(32) if vector is None else vector.zero_()
        vector[i] = 5
        return ml.edits.add("hook_pooled", vector)

    shared, over = torch.zeros(32), {"i": range(3)}
    reusing = ml.sweep(model, positions, lambda i: one_hot(i, shared), over)
    np.testing.assert_array_equal(reusing.values, ml.sweep(model, positions, one_hot, over).values)


def test_kl_has_no_interval_below_0_and_no_test_against_it(model, positions):
    result = ml.ablate(model, positions[:4], "z", metric=ml.metrics.kl(), how="zero")
    assert result.top()["low"].min() >= 0
    with pytest.raises(ValueError, match="never below 0"):
        result.p_value()


@pytest.mark.parametrize(
    ("hook", "shape", "index", "part"),
    [
        (("z", 0), (), {"head": 1}, np.s_[:, :, 1]),
        (("resid_pre", 1), ("token",), {"token": 2}, np.s_[:, 2:3]),
    ],
)
def test_removing_a_direction_in_a_part_removes_that_part_of_it(
    model, positions, hook, shape, index, part
):
    point = model.point(hook)
    sizes = (*(point.sizes[axis] for axis in shape), point.width)
    vector = torch.randn(sizes, generator=torch.Generator().manual_seed(0))
    removal = ml.Direction(hook, vector).remove(**index)
    x = model.run_with_cache(positions, hook, fwd_hooks=[removal])[1][hook]
    along = point.from_vectors(vector[None]).expand_as(x)
    assert (x[part] * along[part]).sum(-1).abs().max() < 1e-4


def test_a_probe_refuses_another_models_cache_and_flags_without_a_name(model, positions):
    _, cache = tiny_model(seed=1).run_with_cache(positions)
    with pytest.raises(ValueError, match="other weights"):
        ml.train_probe(model, cache, "in_check")
    with pytest.raises(TypeError, match="Flags need a name"):
        ml.train_probe(model, positions, positions.white_to_move)


def test_one_auc_is_drawn_as_its_mean():
    flags = np.arange(60) % 2
    scores = flags + np.random.default_rng(0).normal(size=60)
    auc = ml.auc_result(scores[:, None], flags[:, None], np.arange(60), ["c"]).sel(concept="c")
    (bar,) = auc.plot().axes[0].patches
    assert bar.get_x() + bar.get_width() == pytest.approx(auc.mean().item())
