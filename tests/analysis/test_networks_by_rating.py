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
