import json
import re
import shutil
from functools import partial

import chess
import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import maialens as ml
from maialens import cli
from maialens.playing_dumb import remedies
from maialens.playing_dumb.cases import least_loss
from maialens.playing_dumb.experiments import EXPERIMENTS
from maialens.playing_dumb.experiments.probes import Probes
from maialens.playing_dumb.reproduce import reproduce
from maialens.playing_dumb.settings import Settings
from maialens.playing_dumb.study import Study
from tests.helpers import close
from tests.naive import from_the_mover

pytestmark = pytest.mark.slow
TOY = Settings(
    choosing_share=0.6,
    n_sae_positions=1100,
    n_held_out=300,
    n_all_levels=40,
    n_cases=45,
    max_positions=24_000,
    sae=ml.SAETraining(width=64, steps=20, check_every=10),
    n_saes=2,
    min_cases=2,
    n_per_concept=22,
    probe_levels=(0, 10),
    head_steps=40,
    n_features=(1, 5),
    factors=(2, 10),
    n_openings=4,
    max_plies=6,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    reproduce(out := tmp_path_factory.mktemp("run"), settings=TOY, device="cpu")
    return out


@pytest.fixture(scope="module")
def study(finished):
    return Study(finished, "mini", (), None, settings=TOY, device="cpu")


def test_the_report_opens_with_its_answer_and_fits_a_phone(finished, page):
    results = json.loads((finished / "results.json").read_text())
    assert tuple(EXPERIMENTS) == cli.EXPERIMENT_NAMES["playing-dumb"]
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((finished / "report.html").as_uri())
    own = results["heads"]["remedies"]["own"]["weakest"]["mean"]
    assert f"head in {own:.0%}" in page.inner_text(".answer")
    assert page.locator(".claims tr").count() == 7
    assert page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.search(r"&lt;|\bNone\b|\bnan\b", page.inner_html("body").split("<svg")[0])


def test_an_interrupted_run_ends_with_the_same_numbers(finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(out / "saes" / "repeat-1")
    (out / "experiments" / "steering.json").unlink()
    reproduce(out, settings=TOY, device="cpu")
    assert (out / "results.json").read_text() == (finished / "results.json").read_text()


def test_cases_are_overlooked_at_level_0_and_split_by_game(study, mini):
    training, held_out = study.cases
    assert not set(training.positions.game) & set(held_out.positions.game)
    rows = np.arange(len(held_out))
    for elo, is_right in ((1000, False), (2000, True)):
        top = mini(held_out.positions, elo=elo).top_index.numpy()
        assert (held_out.best[rows, top] == is_right).all()
        assert (
            ml.concepts.addressed(held_out.positions, top)[rows, held_out.concept] == is_right
        ).all()


def test_a_loss_is_on_lichess_s_scale_and_is_a_lower_bound():
    evaluation = ml.Evaluation({"e2e4": 100, "d2d4": 0}, 20)
    close(
        [least_loss(evaluation, move) for move in ("e2e4", "d2d4", "a2a3")], [0, 0.091, 0.091], 1e-3
    )


def test_the_table_is_that_of_plain_runs(study, finished, mini):
    cases, right = study.cases[1], []
    for elo in (1200, 1300):
        for row, ranked in enumerate(mini(cases.positions, elo=elo).top_moves(None)):
            one = cases.positions[[row] * len(ranked)]
            flags = ml.concepts.addressed(one, list(ranked))[:, cases.concept[row]]
            right.append(cases.best[row, one.move_indices(list(ranked))[flags.argmax()]])
    found = json.loads((finished / "results.json").read_text())["heads"]["remedies"]["confined"]
    close(found["by_band"]["mean"][1], np.mean(right))


def test_steering_multiplies_features_and_its_control_is_as_long(study, mini):
    steering, cases = study.steerings[0], study.cases[1]
    top, others, factors = (
        x[cases.concept] for x in (steering.top, steering.as_active, steering.factors)
    )
    by_hand = [
        ml.scale_feature(steering.sae, ml.Each(f), ml.Each(x))
        for f, x in zip(top.T, factors.T, strict=True)
    ]
    hook, edits = (
        study.streams[-1],
        [steering.edit(chosen, top, factors) for chosen in (top, others)],
    )
    expected = ml.steer(mini, cases.positions, by_hand)
    close(ml.steer(mini, cases.positions, edits[0]).probs, expected.probs)
    assert (steering.own(cases.positions, cases.concept) == expected.top_index.numpy()).all()
    clean = mini.run_with_cache(cases.positions, hook)[1][hook]
    steps = (
        mini.run_with_cache(cases.positions, hook, fwd_hooks=[e])[1][hook] - clean for e in edits
    )
    lengths = torch.stack([step[:, 0].norm(dim=1) for step in steps])
    assert lengths.mean() > 0.1
    close(*lengths, 1e-3)
    assert (others[:, :, None] != top[:, None]).all()


def test_steering_is_tested_against_many_draws_of_its_controls(study, finished):
    found = json.loads((finished / "results.json").read_text())["steering"]
    for name, control in found["against_draws"].items():
        own = found["remedies"]["own"]["weakest"]["mean"]
        close(control["lead"]["mean"], own - control["rate"]["mean"])
        assert control["lead"]["controls"] == 10, name
    rates = study.steerings[0].against_draws(study.cases[1], (0, 1), 4, seed=0)
    assert len(np.unique(rates["matched"].values, axis=1).T) > 1


def test_games_that_were_cut_short_are_counted(finished):
    found = json.loads((finished / "results.json").read_text())["matches"]["players"]["tuned"]
    games = (finished / "games" / "tuned.pgn").read_text()
    assert found["n_adjudicated"] == games.count('[Termination "adjudication"]') > 0


def test_without_a_concept_no_remedy_acts_and_with_one_the_heads_have_learned(study, mini):
    cases, heads = study.cases[0].at_levels([0]), study.heads
    plain, none = mini(cases.positions).top_index.numpy(), np.full(len(cases), remedies.NONE)
    for remedy in (heads.own, heads.bias, partial(remedies.confined, mini), study.steerings[0].own):
        assert (remedy(cases.positions, none) == plain).all()
    own, bias, another = (
        cases.best[range(len(cases)), remedy(cases.positions, cases.concept)].mean()
        for remedy in (heads.own, heads.bias, heads.another)
    )
    assert min(own, bias) > 0.5
    assert another < own


def test_probes_are_scored_by_balanced_accuracy(study):
    probes = Probes(study)
    assert not set(probes.held_out.game) & set(probes.positions[: -len(probes.held_out)].game)
    truth = ml.label_concepts(probes.held_out, "threatened_e4")[:, 0]
    guess = [from_the_mover(board).color_at(chess.E4) is True for board in probes.held_out.boards]
    found = probes.accuracy(probes.occupied).mean().sel(concept="threatened_e4")
    close(found, balanced_accuracy_score(truth, guess))


def test_the_command_finds_each_study(tmp_path, capsys):
    assert cli.main(["reproduce", "playing-dumb", "--protocol", "paper"]) == 1
    assert "not for playing-dumb" in capsys.readouterr().err
    for study, own in (("playing-dumb", "matches"), ("othello", "legality")):
        assert cli.main(["reproduce", study, "--out", str(tmp_path), "--only", "none"]) == 1
        assert own in capsys.readouterr().err
