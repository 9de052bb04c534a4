import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from maialens import Result, auc_result, best_features, cc_auc, roc_auc
from maialens.measure import auc
from tests.helpers import close


@pytest.mark.parametrize("seed", range(5))
def test_equal_to_scikit_learn_with_ties_and_dead_features(seed, monkeypatch):
    monkeypatch.setattr(auc, "_VALUES_AT_ONCE", 700)
    random = np.random.default_rng(seed)
    features = random.normal(size=(301, 7)).round(seed % 3).clip(min=0)
    features[:, 3] = 0
    labels = random.random((301, 4)) + features[:, :4] > [0.5, 1, 1.5, 0.8]
    expected = [[roc_auc_score(label, feature) for label in labels.T] for feature in features.T]
    close(roc_auc(features, labels), expected, 1e-7)
    assert cc_auc(features, labels) == pytest.approx(np.max(expected, axis=0).mean())
    assert auc.auc_contributions(features[:, 0], labels[:, 0]).mean() == pytest.approx(
        expected[0][0]
    )


@pytest.mark.parametrize("lowest", [0, -1])
def test_the_ranks_of_sparse_features_are_scipys(lowest):
    values = np.random.default_rng(0).normal(-1, size=(5, 1200)).round(1).clip(min=0)
    values[0], values[1], values[2, 7] = 0, values[1] + 1, lowest
    assert (auc.centred_ranks(values) == rankdata(values, axis=1) - 600.5).all()


def test_a_rare_concept_is_neither_scored_nor_averaged_in():
    features = np.arange(100.0)[:, None]
    labels = np.column_stack([features >= 50, features < 9, features >= 0])
    close(roc_auc(features, labels), [[1, np.nan, np.nan]])
    assert cc_auc(features, labels) == 1
    with pytest.raises(ValueError, match="No concept has 10"):
        cc_auc(features, labels[:, 1:])
    with pytest.raises(ValueError, match="NaN"):
        roc_auc(features * np.nan, labels)


def test_an_aucs_interval_is_as_wide_as_a_plain_bootstraps():
    random = np.random.default_rng(0)
    labels = random.random(400) < 0.85
    scores = random.normal(labels)
    draws = random.integers(400, size=(500, 400))
    plain = np.quantile(
        [roc_auc_score(labels[rows], scores[rows]) for rows in draws], [0.025, 0.975]
    )
    close(
        Result.of("AUC", auc.auc_contributions(scores, labels), np.arange(400)).interval(),
        plain,
        0.012,
    )


def test_an_aucs_interval_stays_between_0_and_1():
    labels = np.arange(300) < 10
    scores = np.where(np.arange(300) == 0, -1.0, labels)
    assert auc.auc_result(scores, labels, np.arange(300), ["x"]).interval()[1] == 1


def test_a_result_of_aucs_counts_each_concepts_own_rows_and_weighs_concepts_alike():
    random = np.random.default_rng(0)
    labels = random.random((900, 3)) < [0.5, 0.2, 0.002]
    scores = (random.normal(size=(900, 3)) + labels * [0.3, 2, 1]).round(1)
    among = random.random((900, 3)) < [1, 0.2, 1]
    result = auc_result(scores, labels, np.arange(900), list("abc"), among)
    each = [roc_auc_score(labels[rows, c], scores[rows, c]) for c, rows in enumerate(among.T[:2])]
    close(result.mean(), [*each, np.nan], 1e-12)
    close(result.estimate()["mean"], np.mean(each), 1e-12)
    rows = among[:, 1]
    alone = auc_result(scores[rows, 1:2], labels[rows, 1:2], np.arange(rows.sum()), ["b"])
    close(result.sel(concept=["b"]).interval(), alone.interval(), 0.01)
    assert best_features(scores, labels).tolist() == [0, 1, -1]
