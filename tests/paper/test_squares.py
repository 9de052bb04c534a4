"""The method square by square, for a model whose tokens are squares."""

from dataclasses import replace

import chess
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import maialens
from maialens import LEVEL_ELOS, Positions
from maialens.paper import protocols
from maialens.paper.experiments import EXPERIMENTS, boosting, controls
from maialens.paper.reproduce import reproduce
from maialens.paper.steering import Steering
from maialens.paper.study import Study
from maialens.reports import LevelRuns, level_runs
from maialens.reports.chess_study.intervention_set import InterventionSet, piece_types
from tests.helpers import close
from tests.paper.conftest import TOY

HOOK = "blocks.2.hook_resid_post"
SETTINGS = replace(TOY, n_sae_positions=2200, n_cases=10, max_positions=20_000)


@pytest.fixture(scope="module")
def maia3():
    return maialens.load_model("maia3-mini", "cpu")


@pytest.fixture(scope="module")
def cases():
    """Positions of both colours, each with the square of one of the mover's pawns."""
    positions = Positions.from_file(maialens.bundled_games(), max_positions=30)[::5]
    assert set(positions.white_to_move) == {True, False}
    best = np.eye(1880, dtype=bool)[positions.played]
    return InterventionSet(positions, (piece_types(positions) == chess.PAWN).argmax(1), best)


def steered_by_hand(model, positions, squares, step):
    def add(x, hook):
        x[range(len(x)), squares] += step

    return model.run_with_hooks(positions, [(HOOK, add)])


def test_the_protocol_follows_the_model_unless_it_is_given(mini, maia3, tmp_path):
    assert [protocols.for_model(model, None) for model in (mini, maia3)] == ["default", "squares"]
    pooled = Study(tmp_path, "maia3-mini", settings=replace(TOY, protocol="default"))
    assert pooled.made_by["protocol"] == "default"
    assert Study(tmp_path, "maia3-mini").made_by["protocol"] == "squares"
    with pytest.raises(ValueError, match="tokens are squares"):
        Study(tmp_path, settings=replace(TOY, protocol="squares"))


def test_only_the_cases_square_is_steered_with_either_side_to_move(maia3, cases):
    sae = maialens.load_sae("maia3-mini", "cpu")
    steering = Steering(maia3, sae, "squares", np.full(64, 39))
    step = 5 * sae.cfg.metadata.spread * sae.W_dec[39] / sae.W_dec[39].norm()
    metric, others = maialens.metrics.log_odds(cases.best), controls.other_pieces(cases, 2, seed=0)
    own = steering.by_directions(cases, [5], steering.rows, metric)
    elsewhere = steering.by_directions(cases, [5], steering.rows.repeat(2, 1, 1), metric, others)
    weak = cases.positions.with_elo(LEVEL_ELOS[3])
    for found, run, squares in ((own, 0, cases.square), (elsewhere, 1, others[1])):
        expected = metric(steered_by_hand(maia3, weak, squares, step))
        close(found.sel(level=3, run=run, strength=5).values, expected, 1e-3)
    part = protocols.where("squares", weak, cases.square)
    edits = protocols.raised(sae, "squares", np.full(len(cases), 39), 5, **part)
    expected = metric(steered_by_hand(maia3, weak, cases.square, step))
    close(metric(maialens.steer(maia3, weak, edits)), expected, 1e-3)

    assert (others != cases.square).all()
    assert set(piece_types(weak)[range(len(cases)), others].ravel()) <= {1, 2, 3, 4, 5}


@pytest.mark.parametrize("n_bytes_kept", [0, 2**30])
def test_level_runs_are_a_sweep_whatever_is_kept(maia3, cases, monkeypatch, n_bytes_kept):
    monkeypatch.setattr(level_runs, "MOST_BYTES_KEPT", n_bytes_kept)
    monkeypatch.setattr(maia3, "batch_size", 4)
    factors, grid = torch.linspace(0, 2, len(cases)), {"head": [0, 3]}

    def edit(head, level=None):
        return maialens.edits.scale("blocks.2.attn.hook_z", maialens.Each(factors), head=head)

    metrics = {"odds": maialens.metrics.log_odds(cases.best), "value": maialens.metrics.value()}
    levels = {i: (maia3, cases.positions.with_elo(LEVEL_ELOS[i])) for i in (0, 7)}
    runs = LevelRuns(levels, "blocks.2.attn.hook_z")
    runs.sweep(edit, {"head": [1]}, metrics["value"])
    for name, found in runs.sweep_each(edit, grid, metrics).items():
        expected = maialens.sweep(maia3, cases.positions, edit, grid, metrics[name], levels=levels)
        assert found.axes == expected.axes
        close(found.values, expected.values, 1e-3)
        close(found.baseline().values, expected.baseline().values, 1e-3)
    with pytest.raises(ValueError, match="resume at"):
        runs.sweep(lambda level: maialens.edits.zero(("z", 0)), {}, metrics["value"])


@pytest.mark.slow
def test_the_paper_runs_on_maia3_square_by_square(maia3, tmp_path):
    results = reproduce(tmp_path, "maia3-mini", settings=SETTINGS, device="cpu")
    assert EXPERIMENTS.keys() - results.keys() == {"maia1"}
    directions = ["feature", "mean_difference", "probe", "other_square", "random"]
    assert [*results["controls"]["directions"]] == directions
    page = (tmp_path / "report.html").read_text()
    notes = ("not a finding on Maia-3", "without history", "threatened square alone", "On squares")
    assert all(note in page for note in (*notes, "Candidate, on the", "on another piece"))

    study = Study(tmp_path, "maia3-mini", settings=SETTINGS, device="cpu")
    training, held_out, _ = study.cases
    assert (
        maialens.skill_sweep(maia3, held_out.positions).is_transitional(held_out.best).values.all()
    )
    assert [len(set(run)) for run in boosting.random_features(study)] == [1, 1]

    # The feature is the candidate that steers the training cases best, by plain runs.
    sae, picked = study.threats.sae, results["boosting"]["picked"]
    assert (sae.cfg.metadata.hook_name, sae.cfg.metadata.pooled) == (HOOK, False)

    def first_right_level(step):
        at_levels = (training.positions.with_elo(elo) for elo in LEVEL_ELOS)
        tops = [steered_by_hand(maia3, one, training.square, step).top_index for one in at_levels]
        wrong = ~np.take_along_axis(training.best, np.transpose(tops), axis=1)
        return (wrong * np.arange(1, 12)).max(1).mean()

    features, shifts = picked["candidates"]["feature"], picked["candidates"]["shift"]
    step = sae.cfg.metadata.spread * torch.nn.functional.normalize(sae.W_dec)[picked["feature"]]
    shift = max(first_right_level(0) - first_right_level(s * step) for s in SETTINGS.strengths)
    close([shifts[features.index(picked["feature"])], max(shifts)], [shift, shift])

    # Its held-out AUC against hard negatives, with activations that are read on the real board.
    positions, drawn_for = study.threat_sample
    on_board = maialens.feature_activations(
        maia3, sae, positions, [picked["feature"]], by_place=True
    )
    _, labels, scores = study.threats.scored()
    rows, squares = drawn_for.nonzero()
    expected = np.asarray(on_board)[rows, positions[rows].real_squares(squares), 0]
    close(scores["feature"][rows, squares], expected, 1e-3)
    assert roc_auc_score(labels[rows, squares], scores["probe"][rows, squares]) > 0.5
