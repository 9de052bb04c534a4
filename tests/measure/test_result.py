import numpy as np
import pytest
from scipy import stats

from maialens import Result
from tests.helpers import close

VALUES = np.random.default_rng(0).normal(size=(200, 2, 3)) + np.array([[0, 1, -5], [3, 0.5, 2]])
AXES = {"layer": [0, 1], "head": ["a", "b", "c"]}


def test_the_interval_is_scipys_bootstrap():
    expected = stats.bootstrap(
        (VALUES,), np.mean, method="percentile", axis=0, rng=0
    ).confidence_interval
    close(Result.of("x", VALUES, np.arange(200), AXES).interval(), np.array(expected), 0.02)


def test_repeating_positions_within_a_game_buys_no_confidence():
    once = Result.of("x", VALUES, np.arange(200), AXES)
    repeated = Result.of("x", VALUES.repeat(9, axis=0), np.arange(200).repeat(9), AXES)
    close(repeated.interval(), once.interval(), 1e-6)
    assert Result.of("x", VALUES, np.zeros(200, dtype=int), AXES).interval().isnull().all()


def test_undefined_numbers_are_left_out_and_said_to_be():
    values = np.where(VALUES > 1, np.nan, VALUES)
    result = Result.of("x", values, np.arange(200), AXES)
    close(result.mean("layer"), np.nanmean(values, axis=(0, 1)), 1e-6)
    low, high = result.interval("layer")
    assert ((low < result.mean("layer")) & (result.mean("layer") < high)).all()
    assert f"{np.isnan(values).sum()} of 1,200 numbers are undefined" in repr(result)
    assert result.summary()["n"].sum() == (~np.isnan(values)).sum()


def test_changes_shares_and_rankings():
    unedited = np.linspace(0, 2, 200)
    result = Result.of(
        "x",
        VALUES + unedited[:, None, None],
        np.arange(200),
        AXES,
        unedited=unedited,
        source=unedited + 4,
    )
    close(result.change().values, VALUES)
    close(result.normalized().values, VALUES / 4)
    top = result.top(3)
    assert top.index.tolist() == [(0, "c"), (1, "a"), (1, "c")]
    close(top["mean"].to_numpy(), VALUES.mean(0)[[0, 1, 1], [2, 0, 2]])
    frame = result.sel(layer=1).to_frame()
    assert {"position", "game", "head", "unedited", "x"} <= set(frame)
    assert len(frame) == 600


def test_no_gap_is_a_clear_error():
    result = Result.of(
        "x", VALUES, np.arange(200), AXES, unedited=np.ones(200), source=np.ones(200)
    )
    with pytest.raises(ValueError, match="same mean x"):
        result.normalized()


def test_a_difference_is_paired_and_its_test_is_by_game():
    random, game = np.random.default_rng(0), np.arange(60) // 2
    before = 10 * random.normal(size=60)
    after = before + random.normal(0.5, 1, 60)
    difference = Result.of("x", after, game) - Result.of("x", before, game)
    assert 0 < difference.estimate()["low"] < difference.estimate()["high"] < 1
    by_game = (values.reshape(30, 2).mean(1) for values in (after, before))
    close(difference.p_value(), stats.wilcoxon(*by_game).pvalue, 1e-12)
    close(difference.where(game < 4).mean(), (after - before)[:8].mean())
    with pytest.raises(ValueError, match="same positions"):
        Result.of("x", after, game) - Result.of("x", before, game[::-1])
    share = Result.ratio("share", np.array([1.0, 9]), np.array([10.0, 10]) * [1, 3], np.arange(2))
    close(share.mean(), 0.25)


def test_a_tiny_p_value_is_not_rounded_to_zero():
    values = np.arange(1, 501, dtype=np.float32)
    found = Result.of("x", values, np.arange(500)).p_value()
    close(np.log(found), np.log(stats.wilcoxon(values.astype(float)).pvalue))
