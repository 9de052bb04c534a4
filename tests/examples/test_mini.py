"""The recipe for `mini`, and what is promised of the files that it made."""

import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from examples.mini import bundle, label, score, train
from maialens import (
    HookedMaia,
    Positions,
    bundled_evaluations,
    bundled_games,
    data,
    read_evaluations,
)
from maialens.paper.cases import with_threats
from tests.helpers import shared_file


def test_the_recipe_trains_all_heads(tmp_path, monkeypatch):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["recipe", "--out", *map(str, (tmp_path, *arguments))])
        module.main()

    run(label, bundled_games(), "--teachers", shared_file("maia1"), "--positions", 100)
    run(train, "--steps", 2, "--batch-size", 16, "--device", "cpu")
    trained, start = HookedMaia.from_pretrained(tmp_path / "model", "cpu"), train.untrained().half()
    for name, weight in start.named_parameters():
        assert weight.ndim == 1 or (trained.get_parameter(name) != weight).any(), name


def test_sampled_games_are_legal_and_of_all_levels(mini):
    games = bundle.play(mini, 11, seed=0)
    assert [game.headers["WhiteElo"] for game in games] == [
        str(elo) for elo in range(1050, 2051, 100)
    ]
    assert all(game.end().board().is_valid() and game.end().ply() > 10 for game in games)


def test_the_bundled_files_are_as_promised():
    sizes = {path.name: path.stat().st_size for path in data.FOLDER.iterdir()}
    assert sizes["mini.safetensors"] <= 8e6
    assert sum(size for name, size in sizes.items() if name.endswith(".zst")) <= 5e6
    stored = load_file(data.FOLDER / "mini.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16, torch.int64}
    positions = Positions.from_file(bundled_games(), max_positions=3000)
    assert len(Counter(positions.level)) == 11
    assert all(read_evaluations(bundled_evaluations(), with_threats(positions)))


def test_minis_other_heads_know_something(mini, real_positions):
    out, played = mini(real_positions[:500]), real_positions[:500]
    legal_logits = out.aux_logits[:, -1880:]
    assert legal_logits[out.legal].mean() > legal_logits[~out.legal].mean() + 2
    material = torch.tensor(
        [len(b.pieces(5, b.turn)) - len(b.pieces(5, not b.turn)) for b in played.boards]
    )
    assert out.value[material > 0].mean() > out.value[material < 0].mean() + 0.5


@pytest.mark.slow
def test_mini_predicts_people_and_its_levels_mean_what_they_say(mini):
    figures = score.score(mini, Positions.from_file(shared_file("chess/games-test.pgn.zst")))
    matched, differ, weak_gain, strong_gain = figures.values()
    assert matched.mean() >= 0.46
    assert differ.mean() >= 0.15
    assert min(weak_gain.interval()[0], strong_gain.interval()[0]) > 0
