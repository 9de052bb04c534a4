import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from sae_lens.saes.sae import TrainStepInput
from safetensors.torch import save_file

from maialens import (
    Activations,
    SAETraining,
    cc_auc,
    load_sae,
    position_features,
    save_sae,
    train_sae,
    train_saes,
)
from maialens.sae import training_run
from maialens.sae.activations import Site
from maialens.sae.architectures import untrained_sae
from maialens.sae.config import TOPK_FAMILY, Architecture
from tests.helpers import close, in_process

SITE = Site("hook_pooled", True, "planted", "0")


def planted(n_rows=2000, seed=0):
    """Sparse sums of 12 directions, far from the origin and far from unit scale."""
    directions = torch.nn.functional.normalize(
        torch.randn(12, 16, generator=torch.Generator().manual_seed(99))
    )
    present = torch.rand(n_rows, 12, generator=torch.Generator().manual_seed(seed)) < 0.1
    return Activations.from_tensor(500 + 40 * present.float() @ directions, SITE), present.numpy()


@pytest.fixture(scope="module")
def trained():
    settings = {"width": 32, "steps": 300, "batch_size": 128, "lr": 2e-2}
    return {
        kind: train_sae(planted()[0], SAETraining(kind, **settings, **sparsity), device="cpu")
        for kind in get_args(Architecture)
        for sparsity in [{"k": 3} if kind in TOPK_FAMILY else {"alpha": 0.5}]
    }


@pytest.mark.parametrize("architecture", get_args(Architecture))
def test_every_architecture_finds_planted_features_in_raw_activations(trained, architecture):
    held_out, present = planted(seed=1)
    sae, x = trained[architecture], held_out.load()
    assert (sae(x) - x).square().sum() < 0.15 * (x - x.mean(0)).square().sum()
    assert cc_auc(sae.encode(x), present) > 0.95
    close(sae.encode(x[:1]), sae.encode(x)[:1], 1e-3)


def test_saved_saes_work_in_sae_lens_alone(trained, tmp_path):
    x = planted(50, seed=1)[0].load()
    for kind, sae in trained.items():
        save_sae(sae, tmp_path / kind)
        save_file(
            {"x": x, "features": sae.encode(x), "reconstruction": sae(x)},
            tmp_path / f"{kind}.safetensors",
        )
    script = """
import pathlib, sys, sae_lens, torch, safetensors.torch
for path in pathlib.Path().glob("*.safetensors"):
    sae, expected = sae_lens.SAE.load_from_disk(path.stem), safetensors.torch.load_file(path)
    torch.testing.assert_close(sae.encode(expected["x"]), expected["features"])
    torch.testing.assert_close(sae(expected["x"]), expected["reconstruction"])
    print(sae.cfg.metadata.hook_name, sae.cfg.metadata.pooled)
assert "maialens" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["hook_pooled True"] * 7


def test_the_papers_sae_is_equations_6_to_8(trained):
    sae, x = untrained_sae(SAETraining(alpha=0.3), 16, {}), torch.randn(50, 16)
    close(sae.W_enc.norm(dim=0), torch.ones(32))
    assert not torch.cat([sae.b_enc, sae.b_dec]).any()
    with torch.no_grad():
        sae.b_enc.normal_(), sae.b_dec.normal_(), sae.W_dec.mul_(3)
    c = torch.relu(x @ sae.W_enc + sae.b_enc)
    expected = (x - (c @ sae.W_dec + sae.b_dec)).square().sum(1) + 0.3 * c.abs().sum(1)
    close(
        sae.training_forward_pass(TrainStepInput(x, {"l1": 0.3}, None, 0, False)).loss,
        expected.mean(),
    )
    exported = trained["paper"]
    assert (type(exported).__name__, exported.cfg.apply_b_dec_to_input) == ("StandardSAE", False)
    close(exported.W_dec.norm(dim=1) / exported.cfg.metadata.spread, torch.ones(32))


def test_our_loop_is_sae_lenss_fit():
    cfg, activations = (
        SAETraining("topk", k=3, steps=30, batch_size=32, check_every=7),
        planted()[0],
    )
    mean, spread, _ = activations.summary()
    trainer = training_run.trainer_for(untrained_sae(cfg, 16, {}), cfg)
    trainer.data_provider = ((batch - mean) / spread for batch in activations.batches(32, cfg.seed))
    close(
        train_sae(activations, cfg, device="cpu").W_dec,
        training_run.export(trainer.fit(), mean, spread).W_dec,
        0,
    )


def test_training_stops_after_its_patience_and_keeps_the_best(monkeypatch):
    scores, seen = iter([0.6, 0.7, 0.65, 0.9, 0.9, 0.8, 0.85, 0.99]), []
    monkeypatch.setattr(
        training_run, "cc_auc", lambda features, _: seen.append(features) or next(scores)
    )
    validation = planted(100, seed=1)
    sae = train_sae(
        planted()[0], SAETraining(steps=100, check_every=2, patience=3), validation=validation
    )
    assert (sae.cfg.metadata.step, len(sae.cfg.metadata.history)) == (8, 7)
    close(position_features(sae, validation[0].load()), seen[3], 0)


def train_and_save(folder):
    cfg = SAETraining("batchtopk", k=3, steps=240, batch_size=300, check_every=20)
    sae = train_sae(
        planted()[0], cfg, validation=planted(300, seed=1), checkpoints=folder / "checkpoints"
    )
    save_sae(sae, folder / "sae")


def test_killed_training_resumes_to_the_same_sae(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert in_process(train_and_save, whole) == 0
    for moment in ("step-000000040", ".maialens-partial-*/step-0000001*", "step-0000002*"):
        assert (
            in_process(
                train_and_save,
                killed,
                kill_when=lambda m=moment: any(killed.glob(f"checkpoints/{m}")),
            )
            == -9
        )
    assert in_process(train_and_save, killed) == 0
    for name in ("cfg.json", "sae_weights.safetensors"):
        assert (killed / "sae" / name).read_bytes() == (whole / "sae" / name).read_bytes()
    assert [path.name for path in sorted(killed.glob("checkpoints/*"))] == [
        "made-by.json",
        "step-000000240",
    ]
    with pytest.raises(FileExistsError, match="other settings"):
        train_sae(planted(seed=5)[0], checkpoints=killed / "checkpoints")


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN or infinite"), (3.0, "do not vary")])
def test_useless_activations_are_refused(value, message):
    with pytest.raises(ValueError, match=message):
        train_sae(Activations.from_tensor(torch.full((50, 4), value), SITE))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_an_sae_keeps_its_dtype_and_loads_without_the_device_it_names(
    sae, model, positions, tmp_path, dtype
):
    other = load_sae(save_sae(sae, tmp_path / "first"), "cpu").to(dtype)
    other.cfg.device = "cuda"
    loaded = load_sae(save_sae(other, tmp_path / "second"), "cpu")
    assert (loaded.W_dec.dtype, loaded.W_dec.device.type) == (dtype, "cpu")
    close(
        model.run_with_saes(positions, loaded).probs,
        model.run_with_saes(positions, sae).probs,
        0.02,
    )


def test_saving_overwrites_nothing_and_damage_is_named(sae, tmp_path):
    folder = save_sae(sae, tmp_path / "sae")
    with pytest.raises(FileExistsError):
        save_sae(sae, folder)
    (folder / "checksums.json").unlink()  # As in a folder from SAE-Lens itself.
    config = (folder / "cfg.json").read_text()
    (folder / "cfg.json").write_text(config.replace('"d_sae": 20', '"d_sae": 21'))
    with pytest.raises(ValueError, match=r"(?s)damaged.*size mismatch"):
        load_sae(folder)
    (folder / "cfg.json").write_text(config)
    (folder / "sae_weights.safetensors").write_bytes(b"\x10")
    with pytest.raises(ValueError, match="cut off"):
        load_sae(folder)


@pytest.mark.parametrize("architecture", get_args(Architecture))
def test_the_sparsity_setting_that_is_accepted_is_used_and_the_other_refused(architecture):
    is_topk = "k" in untrained_sae(SAETraining(architecture), 16, {}).cfg.to_dict()
    used, default, unused = ("k", 32, "alpha") if is_topk else ("alpha", 1, "k")
    for value in (1, 24, 32):
        with pytest.raises(ValueError, match=f"does not use {unused}.* set by {used}"):
            SAETraining(architecture, **{unused: value})
    left_out, same, other = (
        train_sae(planted(200)[0], SAETraining(architecture, steps=3, batch_size=50, **given))
        for given in ({}, {used: default}, {used: 3})
    )
    close(left_out.W_enc, same.W_enc, 0)
    assert not torch.equal(left_out.W_enc, other.W_enc)
    recorded = left_out.cfg.metadata.training
    assert (recorded[used], recorded[unused]) == (default, None)


@pytest.mark.parametrize(
    "name", ["width", "k", "steps", "batch_size", "check_every", "patience", "seed", "lr", "alpha"]
)
def test_a_setting_must_be_a_number_of_its_kind(name):
    kind = "topk" if name == "k" else "paper"
    wrong = [True, np.True_, "8", -1, np.nan, np.inf]
    wrong += [] if name in ("lr", "alpha") else [2.5, 8.0]
    wrong += [] if name in ("seed", "alpha") else [0]
    wrong += [] if name in ("width", "k", "alpha") else [None]
    for value in wrong:
        with pytest.raises(ValueError, match=f"^{name}=.* must be"):
            SAETraining(kind, **{name: value})
    assert json.loads(json.dumps(asdict(SAETraining(kind, **{name: np.int64(8)}))))[name] == 8


@pytest.mark.parametrize("architecture", TOPK_FAMILY)
def test_no_more_features_are_active_than_there_are(architecture):
    for given in ({"width": 8, "k": 9}, {"width": 31}):
        with pytest.raises(ValueError, match="is more than the SAE's"):
            SAETraining(architecture, **given)
    with pytest.raises(ValueError, match="k=33 is more than the SAE's 32 features"):
        train_sae(planted()[0], SAETraining(architecture, k=33))


def test_a_device_is_no_concern_of_the_files(sae, tmp_path):
    folder = save_sae(sae, tmp_path / "sae")
    # safetensors refuses these two names, as it does "mps:0".
    for device in ("meta", "cpu:0"):
        assert load_sae(folder, device).W_dec.device.type == torch.device(device).type
    with pytest.raises((RuntimeError, AssertionError)) as caught:
        load_sae(folder, "cuda:99")
    assert "damaged" not in str(caught.value)


def test_an_empty_folder_is_filled_under_windows_rules_for_renaming(sae, tmp_path, monkeypatch):
    def replace(source, target, real=Path.replace):
        if target.is_dir():
            raise PermissionError("[WinError 5] Access is denied")
        return real(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    close(load_sae(save_sae(sae, tmp_path), "cpu").W_dec, sae.W_dec, 0)


def test_several_saes_share_one_pass_and_are_those_trained_alone():
    plain, reads = planted()[0], []
    counted = Activations(SITE, [lambda shard=s: reads.append(1) or shard() for s in plain.shards])
    common = {"batch_size": 100, "check_every": 5}
    cfgs = [SAETraining(steps=40, **common), SAETraining("topk", k=3, steps=15, **common)]
    train_sae(counted, cfgs[0])
    n_alone = len(reads)
    train_saes(counted, cfgs)
    assert len(reads) == 2 * n_alone
    cfgs.append(SAETraining(steps=9, seed=1, **common))
    for cfg, sae in zip(cfgs, train_saes(plain, cfgs), strict=True):
        close(sae.W_dec, train_sae(plain, cfg).W_dec, 0)
