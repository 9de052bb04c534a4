"""Sparsity by asking, the board's measures, matching between seeds, names and the hub."""

import copy
from typing import get_args

import numpy as np
import pytest
import sae_lens
import torch
from huggingface_hub.errors import EntryNotFoundError
from sae_lens.loading import pretrained_sae_loaders
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import f1_score, precision_score, recall_score

import maialens as ml
from maialens import SAETraining
from maialens.board.splits import split_by_game
from maialens.sae import training_run
from maialens.sae.config import Architecture
from tests.conftest import small_sae
from tests.helpers import close


@pytest.fixture(scope="module")
def streams(mini):
    positions = ml.Positions.from_file(ml.bundled_games(), max_positions=3000)[::3]
    hook = "blocks.1.hook_resid_post"
    return [ml.collect(mini, part, hook, pooled=False)[hook] for part in positions.split(0.7, 0.3)]


def l0_of(sae, activations):
    return (sae.encode(activations.load()) > 0).sum(-1).float().mean().item()


@pytest.mark.parametrize("architecture", get_args(Architecture))
@pytest.mark.parametrize("target", [6, 24])
def test_every_architecture_reaches_its_l0_on_held_out_games(streams, architecture, target):
    cfg = SAETraining(architecture, 96, steps=40, batch_size=128, target_l0=target)
    assert l0_of(ml.train_sae(streams[0], cfg), streams[1]) == pytest.approx(target, rel=0.15)


def test_batchtopk_keeps_its_k_after_a_short_training(streams):
    sae = ml.train_sae(streams[0], SAETraining("batchtopk", 96, k=8, steps=40, batch_size=128))
    assert l0_of(sae, streams[1]) == pytest.approx(8, rel=0.15)


def test_the_penalty_itself_finds_the_l0_and_resumes_exactly(streams, tmp_path, monkeypatch):
    cfg = SAETraining("jumprelu", 96, steps=300, batch_size=128, check_every=100, target_l0=8)
    whole = ml.train_sae(streams[0], cfg, validation=streams[1])
    assert whole.cfg.metadata.history[-1]["l0"] == pytest.approx(8, rel=0.15)
    step, calls = training_run.TrainingRun.step, iter(range(150, -999, -1))
    monkeypatch.setattr(training_run.TrainingRun, "step", lambda *a: 1 / next(calls) and step(*a))
    with pytest.raises(ZeroDivisionError):
        ml.train_sae(streams[0], cfg, validation=streams[1], checkpoints=tmp_path)
    resumed = ml.train_sae(streams[0], cfg, validation=streams[1], checkpoints=tmp_path)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["paper", "gated", "jumprelu", "topk"])
def test_validation_needs_no_labels_and_stops_an_sae_that_overfits(streams, architecture):
    few = ml.Activations.from_tensor(streams[0].load(3), streams[0].site)
    cfg = SAETraining(architecture, 96, steps=2000, batch_size=32, check_every=20, patience=2)
    metadata = ml.train_sae(few, cfg, validation=streams[1]).cfg.metadata
    losses = {check["step"]: check["validation_loss"] for check in metadata.history}
    assert metadata.step == min(losses, key=losses.get) == max(losses) - 40 < 1900


def test_two_ways_to_set_the_sparsity_are_refused():
    for options in ({"alpha": 1}, {"architecture": "topk", "k": 3}, {"width": 2}):
        with pytest.raises(ValueError, match="target_l0"):
            SAETraining(target_l0=4, **options)


def planted(model, planes):
    """An SAE on the input whose features are some of its planes."""
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name="hook_board", pooled=False)
    width = model.point("hook_board").width
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(width, len(planes), metadata=metadata))
    sae.requires_grad_(False).W_enc.copy_(torch.eye(width)[:, planes])
    sae.W_dec.copy_(sae.W_enc.T)
    return sae


def test_the_board_is_read_whole_from_its_own_planes_and_in_part_from_some(model, many):
    whole = ml.board_scores(model, planted(model, [*range(12)]), many).mean()
    close(whole.sel(dictionary="trained"), [1, 1])
    assert whole.sel(dictionary="untrained").max() < 0.7
    tested = many[split_by_game(many.game, (1, 1), ~0) == 1]
    away = [
        piece.color == board.turn
        for board in tested.boards
        for square, piece in board.piece_map().items()
        if piece != type(board)().piece_at(square)
    ]
    half = ml.board_scores(model, planted(model, [*range(6)]), many).sel(dictionary="trained")
    close(half.mean(), [0.5, f1_score(np.ones(len(away)), away)])
    low, high = half.sel(score="reconstruction").interval()
    assert 0 < high - low < 0.1


def test_coverage_and_names_are_scored_on_held_out_games(model, many, sae):
    sae, concepts = copy.deepcopy(sae), {"late": many.ply > 60}
    values = ml.feature_activations(model, sae, many).numpy()
    held, late = split_by_game(many.game, (1, 1), ~0) == 1, many.ply > 60
    cuts = {
        (f, t): values[:, f] > t / 10 * values[~held, f].max() for t in range(10) for f in range(20)
    }
    (feature, _), on = max(cuts.items(), key=lambda cut: f1_score(late[~held], cut[1][~held]))
    coverage = ml.board_scores(model, sae, many, concepts).sel(
        score="coverage", dictionary="trained"
    )
    close(coverage.mean(), f1_score(late[held], on[held]))
    ml.feature_names(sae)[np.int64((feature + 1) % 20)] = "mine"
    best = ml.name_features(model, sae, many, concepts, min_f1=0.01).iloc[0]
    assert best.name == feature
    close(
        [best.precision, best.recall],
        [f(late[held], on[held]) for f in (precision_score, recall_score)],
    )
    assert [ml.feature_names(sae)[f] for f in (feature, (feature + 1) % 20)] == ["late", "mine"]


def test_features_are_matched_as_sae_lens_scores_them(model, many, sae):
    other, order = copy.deepcopy(sae), torch.randperm(20, generator=torch.manual_seed(0))
    other.W_dec.copy_(sae.W_dec[order] + 0.05 * sae.W_dec.std() * torch.randn_like(sae.W_dec))
    other.W_enc.copy_(sae.W_enc[:, order])
    table = ml.match_features(other, sae)
    assert table.match.tolist() == order.tolist()
    assert table.shared.all()
    assert table.untrained.mean() < 0.5
    from sae_lens.synthetic import mean_correlation_coefficient

    close(table.cosine.mean(), mean_correlation_coefficient(other.W_dec, sae.W_dec))
    assert not ml.match_features(sae, small_sae(model, many, seed=1, steps=1)).shared.any()
    with pytest.raises(ValueError, match="different hook points"):
        ml.match_features(sae, small_sae(model, many, "hook_pooled", steps=1))


def test_names_are_saved_and_shown(model, positions, sae, tmp_path):
    ml.feature_names(named := copy.deepcopy(sae))[3] = "a $fork$"
    named = ml.load_sae(ml.save_sae(named, tmp_path / "sae"), "cpu")
    assert ml.feature_names(named) == {3: "a $fork$"}
    result = ml.ablate(model, positions, named, {"feature": [0, "a $fork$"]}, how="zero")
    result = ml.Result.load(result.save(tmp_path / "result.nc"))
    assert result.top().name.to_dict() == result.summary().name.to_dict() == {0: "", 3: "a $fork$"}
    assert r"3 a \$fork\$" in [text.get_text() for text in result.plot().axes[0].get_yticklabels()]
    assert ml.feature_catalogue(model, named, positions).to_frame().name[3] == "a $fork$"
    assert ml.scale_feature(named, "a $fork$", 0).index == {"feature": [3]}
    with pytest.raises(ValueError, match="0 features are called 'pin'"):
        ml.add_feature(named, "pin")


def test_an_sae_loads_from_the_hub_by_sae_lenss_route(model, positions, sae, tmp_path, monkeypatch):
    ml.feature_names(sae := copy.deepcopy(sae))[3] = "fork"
    ml.save_sae(sae, tmp_path / "someone/saes/last")

    def download(repo_id, filename, **_):
        if not (path := tmp_path / repo_id / filename).exists():
            raise EntryNotFoundError(filename)
        return str(path)

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)
    loaded = ml.load_sae("someone/saes", "cpu", sae_id="last")
    close(*(ml.feature_activations(model, one, positions) for one in (loaded, sae)))
    assert ml.feature_names(loaded) == {3: "fork"}
    assert loaded.cfg.metadata.model_fingerprint == model.fingerprint


@pytest.mark.parametrize("by_square", [True, False])
def test_features_of_two_networks_are_matched_as_by_numpy(maia1, mini, real_positions, by_square):
    positions = real_positions[::25]
    ours = small_sae(maia1, positions, "cnn.hook_stem", pooled=False)
    theirs = small_sae(mini, positions, "cnn.hook_stem", pooled=not by_square, width=14)
    table = ml.match_features(ours, theirs, positions=positions, models=[maia1, mini])
    picking = split_by_game(positions.game, (1, 1), ~0) == 0

    def correlations(some):
        x, y = (
            ml.feature_activations(model, sae, some, by_place=by_square).flatten(0, -2).numpy()
            for model, sae in ((maia1, ours), (mini, theirs))
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.corrcoef(x.T, y.T)[:20, 20:]

    picked = np.nan_to_num(correlations(positions[picking]))
    best = picked[linear_sum_assignment(picked, maximize=True)].sum()
    close(picked[table.index, table.match].sum(), best, 1e-4)
    scored = correlations(positions[~picking])[table.index, table.match]
    close(table.correlation.fillna(0), np.nan_to_num(scored), 1e-4)
    assert table.match.is_unique
    with pytest.raises(ValueError, match="other weights"):
        ml.match_features(ours, theirs, positions=positions, models=[mini, maia1])


def test_shuffled_features_are_found_by_their_activations(mini):
    sae, positions = ml.load_sae("mini", "cpu"), mini.example_inputs(150)
    other, order = copy.deepcopy(sae), torch.randperm(sae.cfg.d_sae, generator=torch.manual_seed(0))
    other.W_enc.copy_(sae.W_enc[:, order])
    other.b_enc.copy_(sae.b_enc[order])
    other.W_dec.copy_(sae.W_dec[order])
    often = (ml.feature_activations(mini, other, positions) > 0).sum(0).numpy() > 20
    table = ml.match_features(other, sae, positions=positions, models=mini)[often]
    assert table.match.tolist() == order[often].tolist()
    assert table.shared.all()
    assert table.untrained.mean() < 0.7
