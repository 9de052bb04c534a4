import chess
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import maialens
from maialens.analysis import catalogue
from tests.conftest import small_sae
from tests.helpers import close


@pytest.mark.parametrize("pooled", [True, False])
def test_a_summary_agrees_with_the_analyses_of_one_feature(model, many, monkeypatch, pooled):
    monkeypatch.setattr(catalogue, "_FEATURES_AT_ONCE", 7)
    positions = many[::3]
    sae = small_sae(model, positions, pooled=pooled)
    values = maialens.feature_activations(model, sae, positions).numpy()
    feature = 7 + int(values[:, 7:].std(0).argmax())
    summary, column = (
        maialens.feature_catalogue(model, sae, positions).features[feature],
        values[:, feature],
    )

    top = maialens.top_positions(model, sae, positions, [feature], k=8)[feature].positions
    assert [fen for fen, _, _ in summary.top] == top.fens
    assert sum(summary.histogram) == (column > 0).sum() == round(summary.density * len(positions))
    assert (np.diff([value for _, _, value in summary.across]) < 0).all()
    close(
        summary.by_level[3],
        maialens.feature_activations(model, sae, positions.with_elo(1300))[:, feature].mean(),
        2e-3,
    )

    concept, auc = summary.concepts[0]
    labels = maialens.label_concepts(positions, concept, moves=model(positions).top_move)
    close(auc, roc_auc_score(labels[:, 0], column))
    symbol, correlation = summary.squares[chess.E4]
    name = f"{chess.piece_name(chess.Piece.from_symbol(symbol).piece_type)}_on_e4_"
    there = maialens.label_concepts(positions, name + ("mine" if symbol.isupper() else "opponent"))
    close(correlation, np.corrcoef(there[:, 0], column)[0, 1], 0.006)

    owed = maialens.promoted_moves(model, sae, feature, top).data.sum("position") / 8
    for (move, probability), pick in (
        (summary.promotes[0], owed.idxmax()),
        (summary.suppresses[0], owed.idxmin()),
    ):
        assert move == pick.item()
        close(probability, owed.sel(move=move))


@pytest.mark.parametrize("hook", ["cnn.hook_out", "blocks.0.mlp.hook_post"])
def test_effects_do_not_depend_on_the_sample_or_on_the_chunks(model, many, monkeypatch, hook):
    positions = many[::40]
    whole = maialens.feature_catalogue(model, hook, positions).features
    monkeypatch.setattr(catalogue, "N_SAMPLED", 5)
    monkeypatch.setattr(catalogue, "_ABLATIONS_AT_ONCE", 11)
    model.batch_size = 7
    in_parts = maialens.feature_catalogue(model, hook, positions).features
    assert any(summary.promotes for summary in whole)
    for ours, theirs in zip(in_parts, whole, strict=True):
        assert dict(ours.promotes) == pytest.approx(dict(theirs.promotes), rel=2e-3)
