"""Directions of several dimensions, and the search for them."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch

import maialens as ml
from maialens import Direction, Each, MoverSquare, metrics
from maialens.analysis.patching import Pair
from maialens.analysis.subspace_search import Goal, Search
from maialens.plumbing.records import write_record
from maialens_adapters.othello import Games
from tests.conftest import tiny_model
from tests.helpers import close, require
from tests.laws.subjects import subject_of

STREAM, BOARD = "blocks.0.hook_resid_post", "cnn.blocks.0.hook_resid_post"
QUICK = {"steps": 3, "n_random": 2, "test_share": 0.4}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def subspace(hook, rank, *shape):
    return Direction(hook, noise(rank, *shape), rank=rank)


@pytest.fixture(scope="module")
def rated(many):
    return many[::7].with_elo(2000), many[::7].with_elo(1000)


@pytest.fixture(scope="module")
def altered(many):
    """Pairs of both colours, and the square of the piece that each corrupt board lacks."""
    clean = many[::23]
    corrupt = ml.Positions.concat(
        [ml.counterfactuals(p, p.moves[0], ["remove"])[0][-1] for p in clean]
    )
    both = zip(clean.boards, corrupt.boards, strict=True)
    squares = np.array(
        [[a.occupied >> s & 1 > b.occupied >> s & 1 for s in range(64)] for a, b in both]
    )
    assert len(set(clean.white_to_move)) == 2
    return clean, corrupt, squares


@pytest.mark.parametrize(
    ("hook", "width", "over"),
    [
        (STREAM, 32, "token"),
        (("z", 1), None, "head"),
        (BOARD, 8, {"square": [MoverSquare("e4"), MoverSquare("g1")], "channel": [0, 5]}),
        (BOARD, 8, {"square": {"from": "move_from", "kings": "king_mine"}}),
    ],
)
def test_at_full_rank_it_is_an_ordinary_patch_or_ablation(model, pair, hook, width, over):
    width = width or model.point(hook).width
    full, metric = subspace(hook, width, width), metrics.value()
    for run in (
        lambda where: ml.patch(model, *pair, where, over, metric),
        lambda where: ml.ablate(model, pair[0], where, over, metric),
    ):
        expected = run(hook)
        assert np.nanmax(abs(expected.change().values)) > 1e-4
        close(run(full).values, expected.values, 2e-5)


def test_any_basis_gives_scipys_projection_on_each_positions_real_square(model, positions):
    plane, squares = subspace(BOARD, 3, 8), [move[:2] for move in positions.moves]
    before, after = (
        model.run_with_cache(positions, BOARD, fwd_hooks=hooks)[1][BOARD].flatten(2)
        for hooks in ([], [plane.remove(square=Each(squares))])
    )
    basis, expected = scipy.linalg.orth(plane.vector.T.numpy()), before.numpy().copy()
    for row, (name, is_white) in enumerate(zip(squares, positions.white_to_move, strict=True)):
        seen = (ord(name[0]) - 97 + 8 * (int(name[1]) - 1)) ^ (0 if is_white else 56)
        expected[row, :, seen] -= basis @ basis.T @ expected[row, :, seen]
    close(after, expected, 1e-5)


@pytest.mark.parametrize(("shape", "pooling"), [((8,), "each"), ((8, 8, 8), "whole")])
def test_its_units_are_the_components_along_its_vectors(model, positions, shape, pooling):
    plane = replace(subspace(BOARD, 3, *shape), pooling=pooling)
    found = ml.feature_activations(model, plane, positions)
    close(found, torch.cat([ml.feature_activations(model, x, positions) for x in plane], 1), 1e-5)
    with model.hooks([plane.remove()]):
        close(ml.feature_activations(model, plane, positions), 0 * found, 1e-4)
    column = int(found.amax(0).argmax())
    owed = ml.promoted_moves(model, plane, column, positions)
    close(owed.values, ml.promoted_moves(model, plane[column], None, positions).values, 1e-6)
    with pytest.raises(ValueError, match="one feature, not 3"):
        ml.promoted_moves(model, plane, None, positions)


def test_the_catalogue_paths_and_estimates_take_it(model, pair):
    plane = Direction.spanning([subspace(STREAM, 1, 32), subspace(STREAM, 1, 32).random(1)])
    both, second = (ml.feature_catalogue(model, x, pair[0]).to_frame() for x in (plane, plane[1]))
    assert both.iloc[1].astype(str).tolist() == second.iloc[0].astype(str).tolist()
    full, value = subspace("blocks.1.hook_resid_post", 32, 32), metrics.value()
    close(*(ml.path_patch(model, *pair, to, value).values for to in (full, "output")), 1e-5)
    estimate = ml.attribution_patch(model, *pair, plane, "token", value, steps=8)
    estimate = estimate.change().values.sum(1)
    close(estimate, ml.patch(model, *pair, plane, metric=value).change().values, 1e-5)


def test_a_random_control_has_the_same_rank_and_lengths():
    plane = subspace(STREAM, 3, 32)
    control = plane.random(0).vector
    close(control @ control.T, plane.vector.square().sum(1).diag(), 1e-4)
    close(plane.unit.vector.norm(dim=1), [1, 1, 1], 1e-6)
    # A single direction keeps the controls that it always had.
    close(plane[0].unit.random(4).vector, noise(32, seed=4) / noise(32, seed=4).norm(), 1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: subspace(STREAM, 2, 32).add(), r"direction\[0\].add"),
        (lambda: Direction(STREAM, noise(3, 32), rank=2), "one vector for each dimension"),
        (lambda: Direction(STREAM, noise(3, 2) @ noise(2, 32), rank=3), "span only 2"),
        (lambda: Direction.spanning([subspace(STREAM, 1, 8), subspace(BOARD, 1, 8)]), "hook_name"),
        (lambda: Direction.spanning([]), "no directions"),
    ],
)
def test_what_has_no_meaning_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_direction_that_was_stored_without_a_rank_opens(tmp_path):
    fields = {"hook_name": ["z", 0], "fingerprint": "abc", "pooling": "whole"}
    path = write_record(tmp_path / "old", "direction", {"vector": noise(8, 32)}, fields)
    old = Direction.load(path)
    assert (old.hook_name, old.rank, old.report, old.pooling) == (("z", 0), 1, None, "whole")
    close(old.vector, noise(8, 32), 0)


@pytest.mark.parametrize("rank", [1, 3])
def test_outputs_and_gradients_equal_pyvenes(model, rated, rank):
    require(importlib.util.find_spec("pyvene"), "pyvene (pip install --no-deps pyvene)")
    from pyvene import LowRankRotatedSpaceIntervention

    clean, corrupt = (positions[:6] for positions in rated)
    theirs = LowRankRotatedSpaceIntervention(embed_dim=32, low_rank_dimension=rank)
    source, metric = model.run_with_cache(clean, STREAM)[1][STREAM], metrics.log_odds(clean.moves)
    point, pair = model.point(STREAM), Pair(*map(model.to_tokens, (clean, corrupt)), "denoise")
    search = Search(model.new_call(), pair, metric, [point], {})

    def scores(hook):
        return metric(model.run_with_hooks(corrupt, [hook]))

    def in_training(basis):
        ((_, errors),) = search.errors({Goal(point, rank, False): basis}, np.arange(6))
        return errors + metric(model(clean))

    def with_gradient(scores):
        return scores.detach(), *torch.autograd.grad(scores.sum(), list(theirs.parameters()))

    expected = with_gradient(scores((STREAM, lambda x, hook: theirs(x, source))))
    assert expected[1].abs().max() > 1e-3
    for run in (
        lambda basis: scores(Direction(STREAM, basis, rank=rank).remove(Each(source))),
        in_training,
    ):
        for ours, other in zip(
            with_gradient(run(theirs.rotate_layer.weight.T)), expected, strict=True
        ):
            close(ours, other, 1e-5)


def test_a_planted_subspace_is_recovered(model, rated):
    """The runs differ in all dimensions alike, and only a tilted plane reaches the output."""
    planted = torch.linalg.qr(noise(8, 2, seed=1)).Q
    clean = rated[0][rated[0].white_to_move]
    corrupt = clean[np.roll(np.arange(len(clean)), 31)]
    scrambling = ml.Edit(BOARD, lambda x, _: (30 * x).sin(), row_wise=True)
    unused = torch.from_numpy(scipy.linalg.null_space(planted.T).T)
    with model.hooks(
        [scrambling, Direction("cnn.blocks.1.hook_resid_pre", unused, rank=6).remove()]
    ):
        found = ml.find_subspace(model, clean, corrupt, BOARD, 2, metrics.value(), placebo=False)
    assert found.report.sel(subspace="found").mean() > 0.9
    assert np.degrees(scipy.linalg.subspace_angles(found.vector.T, planted)).max() < 3
    close(found.vector @ found.vector.T, np.eye(2), 1e-5)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_the_report_is_what_patch_gives_on_the_held_out_games(model, altered, direction):
    clean, corrupt, squares = altered
    squares = squares & (np.arange(len(clean)) % 4 > 0)[:, None]
    options = {"metric": metrics.log_odds(clean.moves), "direction": direction}
    found = ml.find_subspace(
        model, clean, corrupt, BOARD, 2, square=Each(squares), **options, **QUICK
    )
    rows = np.flatnonzero(found.held_out)
    assert not set(clean.game[rows]) & set(clean.game[~found.held_out])
    options |= {
        "metric": metrics.log_odds(clean[rows].moves),
        "over": {"square": Each(squares[rows])},
    }

    def shares(hook):
        return (
            ml.patch(model, clean[rows], corrupt[rows], hook, **options).normalized().values[:, 0]
        )

    random = (shares(found.random(0)) + shares(found.random(1))) / 2
    assert 0 < np.isnan(random).sum() < len(rows)
    close(found.report.values[:, :3], np.c_[shares(found), shares(BOARD), random], 2e-3)


def test_altered_is_read_from_either_side_of_a_pair(model, altered):
    clean, corrupt, squares = altered
    metric = metrics.log_odds(clean.moves)

    def numbers(pair, role):
        yield ml.patch(model, *pair, BOARD, {"square": {"it": role}}, metric).values
        yield ml.find_subspace(model, *pair, BOARD, 1, metric, square=role, **QUICK).vector

    for pair in ((clean, corrupt), (corrupt, clean)):
        expected = list(numbers(pair, Each(squares)))
        for role in ("altered", ml.label_concepts(corrupt, "altered")):
            for ours, theirs in zip(numbers(pair, role), expected, strict=True):
                close(ours, theirs, 0)
    pair = subject_of("maia1").model, clean[:4], corrupt[:4], metrics.value()
    by_name, by_flags = (
        ml.find_circuit(*pair, roles=roles, steps=1).edges
        for roles in (["altered"], {"altered": squares[:4]})
    )
    assert by_name.equals(by_flags)


def test_an_edit_says_how_to_give_it_a_concept(model, positions):
    flags = ml.label_concepts(positions, "move_to")
    for square in ("move_to", flags):
        with pytest.raises(ValueError, match=r"Each\(label_concepts\(positions, "):
            ml.steer(model, positions, Direction(BOARD, noise(8)).add(square=square))


def test_a_basis_does_not_pass_as_a_vector_for_each_place(tmp_path):
    for basis in (torch.eye(64), torch.linalg.qr(noise(32, 8)).Q.T):
        with pytest.raises(ValueError, match=f"rank={len(basis)} .* or rank=1"):
            Direction(STREAM, basis)
        meant = Direction.load(Direction(STREAM, basis, rank=1).save(tmp_path / "each.safetensors"))
        assert Direction.spanning([meant]).vector.equal(basis)
    assert "rank 1, a vector for each square or token" in repr(Direction(STREAM, noise(8, 32)))


@pytest.mark.parametrize("metric", [None, metrics.kl()])
def test_othello_games_with_other_legal_moves_are_searched(metric):
    model, pair = subject_of("othello").model, [Games.random(8, s).prefix(12) for s in (0, 1)]
    found = ml.find_subspace(model, *pair, ("resid_post", 0), 1, metric, **QUICK)
    close(found.report.sel(subspace="whole").mean(), 1, 1e-3)


def test_the_held_out_pairs_have_no_say(model, rated):
    clean, corrupt = rated
    found = ml.find_subspace(model, clean, corrupt, STREAM, 2, **QUICK)
    other = corrupt.with_elo(np.where(found.held_out, 1500, 1000))
    close(ml.find_subspace(model, clean, other, STREAM, 2, **QUICK).vector, found.vector, 1e-4)


def test_the_placebo_is_the_share_of_the_opposite_effect(model, rated):
    move = (model(rated[0]).policy_logits - model(rated[1]).policy_logits).mean(0).argmax()
    logit = metrics.per_position(lambda out: out.policy_logits[:, move])
    found = ml.find_subspace(model, *rated, "hook_pooled", [1, 32], logit, steps=30)
    # At full rank there is no choice, and the patch has the true effect.
    close(found[32].report.mean(), [1, 1, 1, -1], 1e-3)
    share, _, _, placebo = found[1].report.mean().values
    assert share > 0.9
    assert placebo > 0.2  # Untrained, it would be about minus the random share.


def test_several_hooks_and_ranks_equal_single_searches_and_share_the_prefix(rated, tmp_path):
    model, n_rows = tiny_model(), []
    stem = model.cnn.stem.forward
    model.cnn.stem.forward = lambda x, *args: n_rows.append(len(x)) or stem(x, *args)
    found = ml.find_subspace(model, *rated, "resid_post", [1, 3], metrics.kl(), **QUICK)
    assert sum(n_rows) == 2 * (len(rated[0]) + found[0, 1].held_out.sum())
    assert list(found) == [(0, 1), (0, 3), (1, 1), (1, 3)]
    assert found.report.axes == ("layer", "rank", "subspace")

    alone = ml.find_subspace(model, *rated, ("resid_post", 1), 3, metrics.kl(), **QUICK)
    loaded = Direction.load(found[1, 3].save(tmp_path / "plane.safetensors"))
    close(loaded.vector, alone.vector, 1e-4)
    close(loaded.report.summary(), alone.report.summary(), 1e-3)
    assert loaded.report.about["model"]["fingerprint"] == loaded.fingerprint == model.fingerprint
    assert (loaded.rank, loaded.held_out.tolist()) == (3, alone.held_out.tolist())
    every = Direction.load(found.save(tmp_path / "every.safetensors"))
    assert list(every) == list(found)
    assert every[1, 3].vector.equal(loaded.vector)
    assert every[1, 3].held_out.tolist() == loaded.held_out.tolist()
    close(every.report.summary(), found.report.summary(), 0)
    assert loaded[0].report is loaded.random(0).report is None

    strong, weak = (ml.feature_activations(model, alone, x, by_place=True) for x in rated)
    changes = (strong - weak)[~alone.held_out].flatten(0, 1)
    assert (changes.mean(0) > 0).all()
    assert (changes.norm(dim=0).diff() < 0).all()


def test_a_hook_point_that_the_difference_does_not_reach_warns(model, rated):
    with pytest.warns(UserWarning, match="do not differ"):
        found = ml.find_subspace(model, *rated, BOARD, square="king_mine", **QUICK)
    close(found.report.mean(), [0] * 4, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 33}, "from 1 to 32"),
        ({"rank": []}, "from 1 to 32"),
        ({"rank": [1.5]}, "whole numbers"),
        ({"hook": "pattern"}, "each pair of tokens"),
        ({"square": "e4"}, "no vector for each square"),
        ({"token": Each([0, 1])}, "Give one for each"),
        ({"hook": BOARD, "square": []}, "from 0 games"),
        ({"metric": metrics.best_move_rate("e4")}, "e4"),
        ({"metric": metrics.per_position(lambda out: out.value.detach())}, "no gradient"),
        ({"metric": metrics.activation(BOARD, 0)}, "nothing to restore"),
        ({"metric": lambda out: out.value}, "per_position"),
        ({"test_share": 1}, "between 0 and 1"),
        ({"steps": 0}, "positive"),
    ],
)
def test_a_search_that_cannot_work_names_the_cure(model, rated, options, message):
    with pytest.raises(ValueError, match=message):
        ml.find_subspace(model, *(x[::5] for x in rated), **{"hook": STREAM} | options)
