import argparse

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score

import maialens as ml
from tests.conftest import small_sae, tiny_model
from tests.helpers import close


@pytest.mark.parametrize(
    ("hook", "pooled"), [("blocks.1.hook_resid_post", True), ("cnn.hook_stem", False)]
)
def test_a_scorecard_equals_plain_sums_under_uneven_batches(model, many, hook, pooled):
    model.batch_size = 70
    sae, some = small_sae(model, many[:200], hook, pooled), many[200:501]
    sae.b_enc[:5] = -1e6
    card = ml.scorecard(model, sae, some)
    x = ml.collect(model, some, hook, pooled=pooled)[hook].load()
    features, flat = sae.encode(x), x.flatten(0, -2)
    mean = flat.mean(0)
    close(card.l0.mean(), (features > 0).sum() / len(flat))
    close(
        card.variance_explained.mean(), r2_score((flat - mean).ravel(), (sae(flat) - mean).ravel())
    )
    close(card.dead, (features.flatten(0, -2).amax(0) == 0).float().mean())
    assert card.dead >= 0.25

    clean, spliced = model(some), model.run_with_saes(some, sae)
    close(card.kl.values, ml.metrics.kl(clean)(spliced))
    close(card.move_agreement.values, np.equal(clean.top_move, spliced.top_move))
    largest = features.reshape(len(some), -1, 20).amax(1)
    close(card.cc_auc.estimate()["mean"], ml.cc_auc(largest, ml.label_concepts(some)))
    castled = ml.label_concepts(some, "king_on_e1_mine")[:, 0]
    best = max(roc_auc_score(castled, column) for column in largest.T)
    close(card.cc_auc.mean().sel(concept="king_on_e1_mine"), best)
    assert card.cc_auc.mean().isnull().any()
    assert card.summary().index.tolist() == list(vars(card))
    with pytest.raises(ValueError, match="other weights"):
        ml.scorecard(tiny_model(seed=1), sae, some)


def authors_sae(jump, d_in=32):
    torch.manual_seed(0)
    layers = {"encoder_DF": torch.nn.Linear(d_in, 50), "decoder_FD": torch.nn.Linear(50, d_in)}
    return dict(torch.nn.ModuleDict(layers).state_dict()) | (
        {"threshold": torch.rand(50) / 9} if jump else {}
    )


@pytest.mark.parametrize("jump", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_the_authors_saes_compute_as_in_their_code(model, positions, tmp_path, jump, nested):
    theirs = authors_sae(jump)
    stored = {f"transformer block {i} hidden states": theirs for i in (0, 1)}
    extras = {"cfg": argparse.Namespace(sae_dim=50), "auc": np.float64(0.8)}
    torch.save({"sae_state_dicts": stored} | extras if nested else stored, tmp_path / "sae.pt")
    saes = ml.import_authors_saes(tmp_path / "sae.pt", model)
    assert list(saes) == ["blocks.0.hook_mlp_out", "blocks.1.hook_mlp_out"]

    x = model.run_with_cache(positions)[1]["mlp_out", 1].mean(1)
    pre = x @ theirs["encoder_DF.weight"].T + theirs["encoder_DF.bias"]
    features = pre * (pre >= theirs.get("threshold", 0))
    sae = ml.load_sae(ml.save_sae(saes["blocks.1.hook_mlp_out"], tmp_path / "saved"), "cpu")
    close(ml.feature_activations(model, sae, positions), features)
    close(sae(x), features @ theirs["decoder_FD.weight"].T + theirs["decoder_FD.bias"])
    with pytest.raises(ValueError, match="other weights"):
        tiny_model(seed=1).add_sae(sae)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"transformer block 0 hidden states": authors_sae(False, 1024)}, "reads 1024 numbers"),
        ({"transformer block 0 hidden states": {}}, "not one of their SAEs"),
        (
            {
                "transformer block 0 hidden states": authors_sae(True)
                | {"threshold": -torch.ones(50)}
            },
            "negative",
        ),
        ({"model_state_dict": {}}, "has no entry"),
        ({"code": print}, "more than weights"),
    ],
)
def test_what_is_not_one_of_theirs_is_refused(model, tmp_path, stored, message):
    torch.save(stored, tmp_path / "sae.pt")
    with pytest.raises(ValueError, match=message):
        ml.import_authors_saes(tmp_path / "sae.pt", model)


def test_a_scorecard_is_against_the_model_without_its_sae(model, positions, sae):
    expected = ml.scorecard(model, sae, positions)
    with model.saes(sae):
        close(ml.scorecard(model, sae, positions).kl.values, expected.kl.values, 0)
    assert expected.kl.values.min() > 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.complex64, "float16"])
def test_a_type_that_cannot_hold_activations_is_refused(model, positions, dtype):
    with pytest.raises(ValueError, match="cannot hold activations"):
        ml.collect(model, positions, "pooled", dtype=dtype)
