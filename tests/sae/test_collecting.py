import resource
import signal
from itertools import islice

import pytest
import torch

from maialens import Activations, collect, edits, open_store
from maialens.sae import activations, collecting
from maialens.sae.activations import Site
from tests.conftest import tiny_model
from tests.helpers import close, in_process

HOOKS = ["blocks.0.hook_resid_post", "cnn.hook_stem"]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(collecting, "ROWS_PER_SHARD", 70)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("stored", [False, True])
def test_collected_activations_are_the_caches(model, many, tmp_path, stored):
    positions = many[:300]
    _, cache = model.run_with_cache(positions, HOOKS)
    pooled = collect(model, positions, HOOKS, store=tmp_path / "a" if stored else None)
    apart = collect(
        model, positions.batches(130), HOOKS, pooled=False, store=tmp_path / "b" if stored else None
    )
    close(pooled[HOOKS[0]].load(), cache[HOOKS[0]].mean(1))
    close(pooled[HOOKS[1]].load(), cache[HOOKS[1]].mean((2, 3)))
    close(apart[HOOKS[1]].load(), cache[HOOKS[1]].permute(0, 2, 3, 1))
    rows = cache[HOOKS[0]].flatten(0, 1)
    mean, spread, _ = apart[HOOKS[0]].summary()
    close(mean, rows.mean(0))
    close(spread, rows.var(0, correction=0).mean().sqrt())


def test_batches_mix_shards_and_lose_no_row(monkeypatch):
    monkeypatch.setattr(activations, "ROWS_PER_SHARD", 10)
    monkeypatch.setattr(activations, "_BYTES_SHUFFLED_TOGETHER", 4 * 30)
    rows = Activations.from_tensor(torch.arange(95.0)[:, None], Site("h", True, "m", "0"))
    drawn = torch.cat(list(islice(rows.batches(8, seed=0), 120)))[:, 0].long()
    assert set(drawn.bincount().tolist()) <= {9, 10, 11}
    assert len(set((drawn[:8] // 10).tolist())) > 1


def test_another_models_or_other_positions_store_is_left_alone(model, many, tmp_path):
    collect(model, many[:140], HOOKS, store=tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="model_fingerprint was"):
        collect(tiny_model(seed=1), many[:140], HOOKS, store=tmp_path)
    for other in (many[1:141], many[:70], many[:210], many[:140].with_elo(1500)):
        with pytest.raises(FileExistsError, match="other positions"):
            collect(model, other, HOOKS, store=tmp_path)
    with model.hooks([edits.zero("embed")]), pytest.raises(ValueError, match="hooks"):
        collect(model, many[:140], HOOKS, store=tmp_path)
    assert files_in(tmp_path) == before
    (tmp_path / "shard-000000.safetensors").unlink()
    with pytest.raises(FileExistsError, match="other positions"):
        collect(model, many[1:141], HOOKS, store=tmp_path)
    collect(model, many[:140], HOOKS, store=tmp_path)
    assert files_in(tmp_path) == before


def collect_to(folder, positions, most_bytes=None):
    collecting.ROWS_PER_SHARD = 20
    stream = iter([positions[:5], positions[5:]])
    if most_bytes:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        with pytest.raises(OSError, match="too large"):
            collect(tiny_model(), stream, HOOKS, store=folder)
    else:
        collect(tiny_model(), stream, HOOKS, store=folder)


def test_killed_or_out_of_room_a_store_resumes_to_the_same_files(many, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert in_process(collect_to, whole, many) == 0
    assert in_process(collect_to, broken, many, 2000) == 0
    assert files_in(broken).keys() == {"made-by.json", "shard-000000.safetensors"}
    assert files_in(broken).items() <= files_in(whole).items()
    (broken / "notes.txt").write_text("mine")
    for moment in ("shard-000003*", ".maialens-partial-*/*", "shard-00003*"):
        assert (
            in_process(collect_to, broken, many, kill_when=lambda m=moment: any(broken.glob(m)))
            == -9
        )
        with pytest.raises(FileNotFoundError, match="not a finished store"):
            open_store(broken)
    assert in_process(collect_to, broken, many) == 0
    assert files_in(broken) == files_in(whole) | {"notes.txt": b"mine"}


def test_nan_overflow_and_damage_are_named(model, positions, tmp_path):
    store = collect(model, positions, HOOKS, store=tmp_path, dtype=torch.float16)
    (tmp_path / "shard-000000.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"shard-000000\.safetensors is damaged"):
        store[HOOKS[0]].load()
    model.pos_embed += 1e5
    with pytest.raises(ValueError, match="too large for float16"):
        collect(model, positions, HOOKS, dtype=torch.float16)
    model.pos_embed *= torch.nan
    with pytest.raises(ValueError, match=r"hook_resid_post are NaN"):
        collect(model, positions, HOOKS)
