"""The recipe for `maia3-mini`, and what is promised of the files that it made."""

import sys

import pytest
import torch

import maialens as ml
from examples.maia3_mini import label, train
from examples.mini import score
from maialens import data
from maialens_adapters.maia3 import checkpoints
from tests.helpers import close, shared_file


def test_the_recipe_runs_and_its_labels_are_what_the_model_reads(
    tmp_path, monkeypatch, positions, maia1
):
    labels = label.label(positions, [maia1])
    torch.manual_seed(0)
    model = train.untrained(train.CONFIG)
    for hidden, seen in ((False, positions), (True, positions.without_history())):
        given = train.unpacked(labels, torch.full([len(positions)], hidden))
        people = -model(seen).log_probs[range(len(positions)), positions.played].mean()
        close(train.losses(model, positions[:0], given)["people"], people)

    (tmp_path / "labels").mkdir()
    for shard in range(2):
        label.save_file(
            label.label(positions[[0, 1] * 64], [maia1]), tmp_path / f"labels/{shard}.safetensors"
        )
    monkeypatch.setattr(train, "VALIDATION_SHARDS", 1)
    monkeypatch.setattr(sys, "argv", ["train", "--out", str(tmp_path), "--steps", "2"])
    train.main()
    assert ml.load_model(tmp_path / "model").cfg == ml.load_model("maia3-mini").cfg


def test_the_bundled_files_are_small_and_belong_together(positions):
    dictionaries = list(data.FOLDER.glob("maia3-mini*-sae"))
    assert checkpoints.MINI.stat().st_size < 5e6
    assert sum(file.stat().st_size for one in dictionaries for file in one.iterdir()) < 3e6
    model = ml.load_model("maia3-mini")
    saes = [ml.load_sae(one.name.removesuffix("-sae")) for one in dictionaries]
    assert [sae.cfg.metadata.model_fingerprint for sae in saes] == [model.fingerprint] * 5


@pytest.mark.slow
def test_it_predicts_people_and_uses_its_ratings_and_every_layer():
    model = ml.load_model("maia3-mini")
    positions = ml.Positions.from_file(shared_file("chess/games-test.pgn.zst"))[::15]
    matched, differ, *gains = score.score(model, positions, (1100, 1900)).values()
    assert matched.mean() >= 0.45
    assert differ.mean() >= 0.12
    assert min(gain.interval()[0] for gain in gains) > 0
    assert score.cost_of_layers(model, positions[::20]).mean().min() >= 0.02
