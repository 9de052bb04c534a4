import chess
import numpy as np
import pytest
from scipy import stats

import maialens as ml
from maialens import cli
from maialens.maia1_study.concepts import CONCEPTS, Examples, moves_at
from maialens.maia1_study.experiments import EXPERIMENTS
from maialens.maia1_study.reproduce import reproduce
from maialens.maia1_study.settings import Settings
from maialens.maia1_study.trends import trends
from maialens.reports import read_json
from tests.helpers import shared_file

ELOS = range(1100, 2000, 100)
HOOK = Settings().hook
TOY = Settings(
    sae=ml.SAETraining("topk", width=64, k=6, steps=160, batch_size=256, lr=1e-2),
    n_saes=2,
    n_sae_positions=1100,
    n_dictionary_positions=300,
    n_choosing_positions=300,
    n_held_out=200,
    n_cases=20,
    strengths=(8, 16),
    n_random_runs=2,
    n_for_use=16,
    n_removals=16,
    tuning_steps=4,
    n_openings=6,
)


def test_a_trend_is_scipys_line_and_permutation_test():
    random = np.random.default_rng(0)
    values = random.normal(size=(9, 3)) + np.outer(np.arange(9), [0, 0.15, -0.5])
    found = trends(values, ELOS)
    for index, column in enumerate(values.T):
        line = stats.linregress(ELOS, column)
        assert found["change"][index] == pytest.approx(800 * line.slope)
        assert found["r"][index] == pytest.approx(line.rvalue)
        method = stats.PermutationMethod(20_000, rng=0)
        expected = stats.pearsonr(ELOS, column, method=method).pvalue
        assert found["p"][index] == pytest.approx(expected, abs=0.03)


def test_noise_that_networks_share_across_measures_gives_few_trends():
    random = np.random.default_rng(0)
    noise = (3 * random.normal(size=(9, 1)) + random.normal(size=(9, 8)) for _ in range(200))
    found = [trends(values, ELOS) for values in noise]
    assert np.mean([one["p_corrected"].min() < 0.05 for one in found]) < 0.09
    assert np.mean([one["p_of_count"] < 0.05 for one in found]) < 0.09


def test_examples_are_the_squares_that_python_chess_names(maia1, real_positions):
    positions = real_positions[::21]
    squares = Examples({1500: maia1}, HOOK, positions)[CONCEPTS["check"]]
    assert 0 < squares.positions.white_to_move.mean() < 1
    has_choice, moves = moves_at(squares.positions, squares.square, "to_square")
    for board, own, holds in zip(
        squares.positions[has_choice].boards, moves, squares.holds[has_choice], strict=True
    ):
        assert any(board.gives_check(chess.Move.from_uci(move)) for move in own) == holds
    row = int(squares.positions.white_to_move.argmin())
    rank, file = divmod(chess.square_mirror(squares.square[row]), 8)
    cached = maia1.run_with_cache(squares.positions[[row]], HOOK)[1][HOOK]
    np.testing.assert_allclose(squares.vectors[1500][row], cached[0, :, rank, file], atol=1e-4)


def test_the_command_knows_the_experiments_and_refuses_other_studies_options(capsys, tmp_path):
    assert cli.EXPERIMENT_NAMES["maia1"] == tuple(EXPERIMENTS)
    for options, message in (
        (["--model", "mini"], "no --model"),
        (["--maia1", tmp_path], "no file"),
    ):
        assert cli.main(["reproduce", "maia1", *map(str, options)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("elo", [1100, 1900])
def test_the_bundled_dictionary_reads_the_released_networks(elo, real_positions):
    network, sae = ml.load_model(shared_file(f"maia1/maia-{elo}.pb.gz")), ml.load_sae(f"maia-{elo}")
    positions = real_positions[::9]
    assert ml.compare.Crosscoder.load("maia1")[elo].W_dec.equal(sae.W_dec)
    assert ml.scorecard(network, sae, positions).variance_explained.mean() > 0.75
    auc = ml.matching_concepts(network, sae, "threatened_mine", positions, "threatened_mine")
    assert auc.mean().item() > 0.8


@pytest.mark.slow
def test_the_whole_study_runs_at_toy_size_and_resumes(tmp_path, capsys):
    folder = shared_file("maia1/maia-1100.pb.gz").parent
    first = reproduce(tmp_path, folder, only=["boosting"], settings=TOY)
    results = reproduce(tmp_path, folder, settings=TOY)
    assert capsys.readouterr().err.count("Experiment: boosting") == 1
    assert results["boosting"] == first["boosting"]
    assert read_json(tmp_path / "results.json").items() >= results.items()

    directions = results["boosting"]["controls"]["directions"]
    assert (
        directions["mean_difference"]["fixed"]["mean"] > 2 * directions["random"]["fixed"]["mean"]
    )
    assert results["boosting"]["fixed_by_level"]["feature"]["label"] == list(ELOS[:-1])
    assert min(results["knowledge"]["concepts"]["threat"]["probe"]["mean"]) > 0.7
    rungs = results["ladder"]["rungs"]
    assert rungs["head"]["control"] == {"unchanged": True}
    assert rungs["all_features"]["kl_share"]["mean"] > 0
    page = (tmp_path / "report.html").read_text()
    assert "None" not in page.split("</style>", 1)[1]
    assert "Where is the gap in strength?" in page
