"""Sweeps that leave out work must give what one plain run for each cell gives."""

import pytest

import maialens as ml
from tests.circuits.conftest import rated
from tests.conftest import small_sae
from tests.helpers import close


@pytest.mark.parametrize("kind", ["maia2", "maia3"])
@pytest.mark.parametrize("batch_size", [2, 7, 64])
def test_ratings_that_share_a_pass_are_those_of_their_own_runs(kind, batch_size, positions):
    model, some, elos = rated(kind), positions[:3], [900, 1400, 2100]
    model.batch_size, metric = batch_size, ml.metrics.log_odds(some.moves)
    sweep, grid = (
        ml.skill_sweep(model, some, elos=elos),
        ml.rating_grid(model, some, metric, elos=elos),
    )
    for elo in elos:
        close(sweep[elo].probs, model(some, elo=elo).probs)
        assert sweep[elo].positions.elo.tolist() == [elo] * 3
        close(grid.sel(elo=elo, opponent_elo=900).values, metric(model(some.with_elo(elo, 900))))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("over", [None, {"feature": [9, 2, 5]}, {"feature": [3, "error"]}])
def test_zeroing_only_active_features_gives_every_cell(pooled, over, positions, many):
    model, hook = rated("maia2"), "blocks.0.hook_resid_post"
    sae = small_sae(model, many[::20], hook, pooled=pooled, architecture="topk", k=3, width=24)
    model.batch_size, found = 4, []
    for model.fast_paths in (True, False):
        found.append(ml.ablate(model, positions, sae, over, how="zero").change().values)
    assert abs(found[1]).max() > 1e-3
    close(*found)
