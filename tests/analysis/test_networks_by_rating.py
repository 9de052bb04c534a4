import pytest

import maialens as ml
from tests.conftest import tiny_model
from tests.helpers import close


def test_a_grid_of_edits_runs_on_each_network_and_follows_one_move(model, positions, sae):
    family = {1100: model, 1900: tiny_model(1)}

    def damp(factor, elo):
        return ml.edits.scale("cnn.hook_out", factor * elo / 1900)

    found = ml.sweep(family, positions, damp, {"factor": [0.5, 1]})
    metric = ml.metrics.log_odds(family[1900](positions, elo=1900).top_move)
    for elo, network in family.items():
        expected = metric(ml.steer(network, positions, damp(0.5, elo), elo))
        close(found.sel(elo=elo, factor=0.5).values, expected, 1e-4)
    with pytest.raises(ValueError, match="other weights"):
        ml.sweep(
            family, positions, lambda feature, elo: ml.add_feature(sae, feature), {"feature": [0]}
        )


def test_a_probe_is_trained_in_each_ratings_network(model, mini, many):
    found = ml.probe_levels({1100: model, 1900: mini}, many[::3], "king_on_e1_mine")
    for elo, network in ((1100, model), (1900, mini)):
        alone = ml.train_probe(network, many[::3].with_elo(elo), "king_on_e1_mine").auc
        close(found.sel(elo=elo).mean(), alone.mean(), 1e-6)
