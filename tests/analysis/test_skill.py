import numpy as np
import pytest
import torch

import maialens
from maialens import LEVEL_ELOS, Result, edits, metrics, skill_sweep
from tests.helpers import close, shared_file


def test_a_sweep_equals_eleven_runs_and_runs_the_cnn_once(model, positions):
    calls = []
    with model.hooks([("cnn.hook_out", lambda x, hook: calls.append(len(x)))]):
        sweep = skill_sweep(model, positions)
    assert calls == [10]
    for level, elo in enumerate(LEVEL_ELOS):
        out = model(positions.with_elo(elo))
        close(sweep[level].aux_logits, out.aux_logits, 0)
        close(sweep.prob(positions.moves).sel(level=level).values, out.prob(positions.moves), 1e-6)
        assert sweep.top_move.sel(level=level).values.tolist() == out.top_move
    assert skill_sweep(model, positions.fens[0], [3]).top_move.item() == sweep[3].top_move[0]
    with pytest.raises(ValueError, match="1500 is not a level"):
        skill_sweep(model, positions, [1500])


def test_a_grid_of_edits_by_level_equals_a_plain_loop(model, positions):
    def damp(hook, factor):
        return edits.scale(hook, factor)

    grid = {"hook": ["cnn.hook_stem", "blocks.1.hook_mlp_out"], "factor": [0.0, 0.5]}
    result = maialens.sweep(model, positions, damp, grid, metrics.kl(), levels=[2, 9])
    for level in (2, 9):
        for hook in grid["hook"]:
            at_level = positions.with_elo(LEVEL_ELOS[level])
            expected = metrics.kl(model(at_level))(
                model.run_with_hooks(at_level, [damp(hook, 0.5)])
            )
            close(result.sel(level=level, hook=hook, factor=0.5).values, expected, 1e-5)


def test_transition_points():
    right = np.array(
        [
            [int(c) for c in row]
            for row in ("00001111111", "11111111111", "00000000000", "11110111011", "11111111110")
        ]
    )
    result = Result.of("rate", right, np.arange(5), {"level": range(11)})
    assert maialens.transition_points(result).values.tolist() == [4, 0, 11, 9, 11]
    by_elo = Result.of("rate", right[:, [10, 0, 5]], np.arange(5), {"elo": [1900, 1100, 1500]})
    assert maialens.transition_points(by_elo).values.tolist() == [1, 0, 3, 0, 3]
    nine = maialens.transition_points(result.sel(level=list(range(9, 0, -1))))
    assert nine.values.tolist() == [4, 1, 10, 9, 1]
    with pytest.raises(ValueError, match="needs an axis"):
        maialens.transition_points(result.sel(level=0))


def test_transitional_and_monotonic_positions(model, many):
    model.skill_embed.weight.copy_(torch.linspace(-20, 20, 11)[:, None] + 3 * torch.randn(11, 6))
    sweep = skill_sweep(model, many[:200])
    best = sweep[10].top_move
    right = (sweep.top_move.values == np.array(best)[:, None]).tolist()
    transitional = [row == sorted(row) and not row[0] for row in right]
    assert sweep.is_transitional(best).values.tolist() == transitional
    assert 0 < sum(transitional) < sum(not row[0] for row in right)
    probs = sweep.prob(best).values.tolist()
    assert sweep.is_monotonic(best).values.tolist() == [row == sorted(row) for row in probs]


def test_the_grid_of_both_ratings(model, positions, monkeypatch):
    # One rating in each pass, since a larger pass rounds differently. See test_fast_sweeps.py.
    monkeypatch.setattr(model, "batch_size", len(positions))
    grid = maialens.rating_grid(model, positions, metrics.value())
    close(
        grid.sel(level=2, opponent_level=9).values, model(positions.with_elo(1200, 1900)).value, 0
    )


def test_interpolation_passes_through_the_levels(model, positions):
    result = maialens.interpolate_skill(model, positions, metrics.value())
    close(
        result.sel(level=[float(level) for level in range(11)]).values,
        skill_sweep(model, positions).value.values,
    )
    table = model.skill_embed.weight
    table[3] = 0.75 * table[3] + 0.25 * table[4]
    close(result.sel(level=3.25).values, model(positions.with_elo(1300)).value)


def test_attention_splits_into_board_and_rating(model, positions):
    parts = maialens.attention_by_source(model, positions)
    close(
        parts.values.sum(1),
        model.run_with_cache(positions)[1].stack_activation("attn_scores").movedim(0, 1),
    )
    unrated = model.run_with_cache(positions, fwd_hooks=[edits.zero(("q_skill", 1))])[1]
    close(parts.sel(part="board", layer=1).values, unrated["attn_scores", 1])


def test_slopes_are_least_squares_fits(model, positions, sae):
    by_level = [positions.with_elo(elo) for elo in LEVEL_ELOS]
    neurons = np.array(
        [model.run_with_cache(p)[1]["post", 1].mean(1).flatten().numpy() for p in by_level]
    )
    features = np.array(
        [maialens.feature_activations(model, sae, p).flatten().numpy() for p in by_level]
    )
    close(
        maialens.rating_slopes(model, positions).sel(layer=1).values.ravel(),
        np.polyfit(range(11), neurons, 1)[0],
        1e-5,
    )
    close(
        maialens.rating_slopes(model, positions, sae).values.ravel(),
        np.polyfit(range(11), features, 1)[0],
        1e-5,
    )


def test_a_sweep_over_levels_is_about_one_move(model, many):
    model.skill_embed.weight *= 20
    positions, metric = many[:100], metrics.best_move_rate()
    unedited = maialens.sweep(model, positions, lambda: [], {}, metric, levels=range(11))
    close(unedited.values, skill_sweep(model, positions).measure(metric).values, 0)
    assert unedited.mean().min() < 1
    always_right = unedited.sel(position=np.flatnonzero(unedited.values.all(1))[:1])
    same = maialens.sweep(
        model,
        positions[always_right.data["position"].values],
        lambda: [],
        {},
        metric,
        levels=range(11),
    )
    assert maialens.transition_points(same).change().values.tolist() == [0]


@pytest.fixture(scope="module")
def family(maia1):
    others = {elo: shared_file(f"maia1/maia-{elo}.pb.gz") for elo in (1900, 1100)}
    return {1500: maia1} | {elo: maialens.load_model(path, "cpu") for elo, path in others.items()}


def test_a_network_for_each_rating_is_swept_as_one_rated_model(family, real_positions):
    positions = real_positions[::150]
    sweep, tops = skill_sweep(family, positions), {e: m(positions) for e, m in family.items()}
    assert (sweep.axis, list(sweep.outputs)) == ("elo", [1100, 1500, 1900])
    for elo, out in tops.items():
        close(sweep[elo].probs, out.probs, 1e-6)
    assert "1900 against 1900" in maialens.viz.rating_slider(sweep).body
    right = [np.array(tops[elo].top_move) == positions.moves for elo in (1100, 1500, 1900)]
    expected = np.where(right[2], np.where(right[1], np.where(right[0], 1, 5), 9), 10)
    by_level = skill_sweep(family, positions, [9, 1, 5]).transition_points(positions.moves)
    assert by_level.values.tolist() == expected.tolist()
    assert len(set(expected)) > 2
    with pytest.raises(ValueError, match=r"no network for the rating 1200, only for \[1100"):
        skill_sweep(family, positions, [1, 2])
    with pytest.raises(ValueError, match="For level 1, pass 1100"):
        skill_sweep({1: family[1100]}, positions)


def test_an_edit_or_an_output_plays_like_one_of_several_networks(family, real_positions):
    positions, edit = real_positions[::300].with_elo(1100), edits.scale("cnn.hook_out", 0.9)
    found, edited = (
        fn(m, positions, edit)
        for fn, m in ((maialens.plays_like, family), (maialens.steer, family[1100]))
    )
    distance = metrics.kl(family[1900](positions))
    close(found.sel(elo=1900).values, distance(edited), 1e-5)
    close(found.baseline().sel(elo=1900).values, distance(family[1100](positions)), 1e-5)
    assert found.elo == 1100
    assert found.about["model"]["1900"]["name"] == "maia-1900"
    assert maialens.plays_like(family, positions, family[1900](positions)).elo == 1900
    with pytest.raises(ValueError, match="with_elo"):
        maialens.plays_like(family, real_positions[::300], edit)


@pytest.mark.parametrize(
    "name", ["rating_grid", "interpolate_skill", "patch_ratings", "skill_vector", "logit_lens"]
)
def test_what_would_mix_the_networks_activations_is_refused(model, positions, name):
    with pytest.raises(TypeError, match="unrelated bases"):
        getattr(maialens, name)({1100: model, 1900: model}, positions)
