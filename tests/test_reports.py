"""Intervals that cover both other games and other seeds."""

import numpy as np
import pytest

from maialens import Result
from maialens.reports import across_repeats, paired


@pytest.mark.parametrize("between_seeds", [0, 0.1, 1])
def test_a_merged_interval_holds_the_true_mean_however_much_seeds_differ(between_seeds):
    random, n_games, found = np.random.default_rng(0), 100, []
    for _ in range(400):
        games = random.normal(size=n_games)
        runs = games + random.normal(0, between_seeds, (3, 1)) + random.normal(0, 0.3, (3, n_games))
        margins = 1.98 * runs.std(1, ddof=1) / n_games**0.5
        each = [
            {"mean": x, "low": x - h, "high": x + h}
            for x, h in zip(runs.mean(1), margins, strict=True)
        ]
        merged = across_repeats(each)
        found.append((merged["low"] < 0 < merged["high"], each[0]["low"] < 0 < each[0]["high"]))
    covered, by_one_seed = np.mean(found, axis=0)
    assert covered > 0.93
    assert (by_one_seed > 0.93) == (between_seeds == 0)


def test_a_conclusion_that_the_seeds_disagree_on_is_dropped_and_the_rest_is_the_firsts():
    noise = np.random.default_rng(0).normal(0, 0.1, 50)
    repeats = [
        {"lead": paired(Result.of("lead", noise + x, range(50))), "id": x} for x in (3, 0.2, 1)
    ]
    assert [one["lead"]["sign"] for one in repeats] == [1, 1, 1]
    merged = across_repeats(repeats)
    assert (merged["lead"]["sign"], merged["id"], merged["lead"]["n"]) == (0, 3, 50)
    assert merged["lead"]["mean"] == pytest.approx(1.4 + noise.mean())


def test_only_shares_are_kept_between_0_and_1():
    each = [{"mean": x, "low": x - 0.05, "high": x + 0.05} for x in (0.1, 0.5, 0.9)]
    merged = across_repeats([{"auc": {"a": one}, "shift": one} for one in each], ["auc"])
    assert (merged["auc"]["a"]["low"], merged["auc"]["a"]["high"]) == (0, 1)
    assert merged["shift"]["low"] < 0 < 1 < merged["shift"]["high"]
