import pytest
import sae_lens
import torch

import maialens as ml
from maialens import Activations, SAETraining, Site
from maialens.sae import training_run
from tests.circuits.conftest import transcoders_of
from tests.helpers import close


def planted(seed, linear=0.0):
    """The target is a few sparse features of the input, off-centre and on another scale."""
    random = torch.Generator().manual_seed(0)
    reads, writes, skip = (
        torch.randn(*shape, generator=random) for shape in ((16, 6), (6, 10), (16, 10))
    )
    x = torch.randn(4000, 16, generator=torch.Generator().manual_seed(seed))
    y = 50 * ((x @ reads - 4).relu() @ writes + linear * x @ skip) - 7
    return [
        Activations.from_tensor(v, Site(h, True, "planted", "0"))
        for h, v in (("a", 3 * x + 5), ("b", y))
    ]


def explained(transcoder, pair):
    x, y = (one.load() for one in pair)
    return 1 - (transcoder(x) - y).square().sum() / (y - y.mean(0)).square().sum()


@pytest.mark.parametrize("architecture", ["topk", "jumprelu"])
def test_it_learns_a_planted_map_and_loads_in_stock_sae_lens(architecture, tmp_path):
    (x, y), held_out, found = planted(1, 0.5), planted(2, 0.5), {}
    for skip in (False, True):
        cfg = SAETraining(
            architecture, 32, steps=400, batch_size=128, lr=0.02, target_l0=3, skip=skip
        )
        ml.save_sae(
            ml.train_sae(x, cfg, target=y, validation=tuple(held_out)), tmp_path / str(skip)
        )
        stock = sae_lens.SAE.load_from_disk(tmp_path / str(skip))
        assert stock.cfg.architecture() == f"{architecture}{'_skip' * skip}_transcoder"
        assert (stock.cfg.metadata.hook_name, stock.cfg.metadata.hook_name_out) == ("a", "b")
        assert (stock.encode(held_out[0].load()) > 0).sum(1).float().mean().item() == pytest.approx(
            3, rel=0.15
        )
        found[skip] = explained(stock, held_out)
    assert 0.5 < found[False] < found[True] > 0.9


def test_training_from_a_store_resumes_exactly(model, many, tmp_path, monkeypatch):
    hooks = ["blocks.0.hook_mlp_in", "blocks.0.hook_mlp_out"]
    x, y = ml.collect(model, many[:200], hooks, pooled=False).values()
    cfg = SAETraining("jumprelu", 24, steps=40, check_every=10, target_l0=4, skip=True)
    whole = ml.train_sae(x, cfg, target=y)
    ml.collect(model, many[:200], hooks, pooled=False, store=tmp_path / "store")
    x, y = map(ml.open_store(tmp_path / "store").get, hooks)
    step, calls = training_run.TrainingRun.step, iter(range(25, -99, -1))
    monkeypatch.setattr(training_run.TrainingRun, "step", lambda *a: 1 / next(calls) and step(*a))
    with pytest.raises(ZeroDivisionError):
        ml.train_sae(x, cfg, target=y, checkpoints=tmp_path / "run")
    resumed = ml.train_sae(x, cfg, target=y, checkpoints=tmp_path / "run")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_it_is_scored_steered_and_browsed_like_an_sae(model, many, positions):
    transcoder, _ = transcoders_of(model, many[::9], skip=True, steps=100)
    x, y = ml.collect(model, many[1::9], [("mlp_in", 0), ("mlp_out", 0)], pooled=False).values()
    flat = [Activations.from_tensor(one.load().flatten(0, 1), one.site) for one in (x, y)]
    close(
        ml.scorecard(model, transcoder, many[1::9]).variance_explained.mean(),
        explained(transcoder, flat),
    )
    steered = ml.steer(model, positions, ml.add_feature(transcoder, 3, 2.0))
    close(
        steered.value,
        ml.steer(model, positions, ml.feature_direction(transcoder, 3).add(2.0)).value,
    )
    assert len(ml.feature_catalogue(model, transcoder, positions).features) == 12


def test_what_is_no_transcoder_is_refused():
    (x, y), topk = planted(1), SAETraining("topk", k=2, steps=1)
    short = Activations.from_tensor(y.load(50), y.site)
    for cfg, options, message in (
        (SAETraining(), {"target": y}, "'topk' or 'jumprelu'"),
        (SAETraining(skip=True), {}, "Pass target="),
        (topk, {"target": short}, "other positions"),
        (topk, {"target": x}, "writes another"),
        (topk, {"target": y, "validation": x}, "pair of its input and its target"),
    ):
        with pytest.raises(ValueError, match=message):
            ml.train_sae(x, cfg, **options)


def test_a_target_from_as_many_other_positions_or_ratings_is_refused(model, many, tmp_path):
    ours, cfg = many[:20], SAETraining("topk", width=8, k=2, steps=1)
    (reads,) = ml.collect(model, ours, "blocks.0.hook_mlp_in").values()
    for other, store in ((many[20:40], None), (ours.with_elo(700), tmp_path)):
        (writes,) = ml.collect(model, other, "blocks.0.hook_mlp_out", store=store).values()
        with pytest.raises(ValueError, match="other positions"):
            ml.train_sae(reads, cfg, target=writes)
