"""The paper's own sizes: the full-size network, and `--full`."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

import maialens
from maialens import Positions, SAETraining
from maialens.paper import estimate
from maialens.paper.experiments import EXPERIMENTS
from maialens.paper.reproduce import reproduce
from maialens.paper.settings import Settings
from maialens.paper.study import Study
from maialens.sae.training_run import TrainingRun
from tests.helpers import shared_file
from tests.paper.conftest import TOY


@pytest.mark.slow
def test_all_of_it_runs_on_a_full_size_network_in_the_released_layout(released_layout, tmp_path):
    # Random weights have no skill. These get two kinds of player, and the stronger is "right".
    stored = torch.load(released_layout)
    levels = stored["model_state_dict"]["module.elo_embedding.weight"]
    levels[:] = 30 * levels[(torch.arange(11) > 4).long()]
    for name, weight in stored["model_state_dict"].items():
        weight *= 10 if name.endswith("to_out.0.weight") else 1
    torch.save(stored, path := tmp_path / "rapid_model.pt")

    read = Positions.from_file(maialens.bundled_games(), max_positions=30_000)
    threats = maialens.label_concepts(read, ["threatened_c4", "threatened_f3"]).any(1)
    some = Positions.concat([read[threats][:500], read[::600]])
    some.with_elo(2000).to_frame().to_csv(tmp_path / "positions.csv", index=False)
    strong = maialens.HookedMaia.from_pretrained(path)(some.with_elo(2000))
    with (tmp_path / "evals.jsonl").open("w") as file:
        for board, moves in zip(some.boards, strong.top_moves(2), strict=True):
            side = 1 if board.turn else -1
            lines = [{"cp": -100 * side * i, "line": move} for i, move in enumerate(moves)]
            print(
                json.dumps({"fen": board.epd(), "evals": [{"depth": 1, "pvs": lines}]}), file=file
            )

    sizes = {"n_sae_positions": 3300, "n_held_out": 40, "n_per_square": 2, "n_all_levels": 4}
    settings = replace(TOY, **sizes, protocol="authors", sae=SAETraining(steps=2), strengths=(2,))
    results = reproduce(
        tmp_path / "out",
        path,
        tmp_path / "positions.csv",
        tmp_path / "evals.jsonl",
        settings=settings,
    )
    assert EXPERIMENTS.keys() - results.keys() == {"maia1"}
    assert [(hook, sae["width"]) for hook, sae in results["training"]["saes"].items()] == [
        ("blocks.0.hook_mlp_out", 2048),
        ("blocks.1.hook_mlp_out", 2048),
    ]
    assert "overwrites all tokens" in (tmp_path / "out" / "report.html").read_text()


def test_full_has_the_papers_sizes_and_filter(stockfish, released_layout, tmp_path):
    study = Study(
        tmp_path,
        released_layout,
        shared_file("chess/games-with-clocks.pgn.zst"),
        settings=Settings.full(),
    )
    assert study.sources.read_options == {"filter": "maia2", "balance": True, "speed": "rapid"}
    assert (study.settings.sae.check_every, study.settings.sae.patience) == (500, 10)
    work = estimate.work_left(study, EXPERIMENTS)
    assert work["sae"] == (1 + 3 + 3) * 10_000 * 2048
    assert work["grid"] == 4 * 10_000 * (1024 + 2048 + 4096 + 8192)


def test_it_says_first_how_long_it_will_take_and_counts_only_what_is_left(
    stockfish, tmp_path, monkeypatch, capsys
):
    sizes = {"n_sae_positions": 1100, "sae": TOY.sae, "grid": TOY.grid, "widths": TOY.widths}
    settings, games = Settings.full(**sizes), shared_file("chess/games-with-clocks.pgn.zst")
    study = Study(tmp_path, games=games, settings=settings)
    assert estimate.seconds_per_unit(study).keys() == estimate.work_left(study, EXPERIMENTS).keys()
    planned, done, step = estimate.work_left(study, ["grid"]), Counter(), TrainingRun.step

    def counted(self, batch):
        if self.n_steps == 24 and not done["interrupted"]:
            done["interrupted"] = done["grid"]
            raise KeyboardInterrupt
        done["grid"] += self.cfg.width
        step(self, batch)

    monkeypatch.setattr(TrainingRun, "step", counted)
    monkeypatch.setattr(estimate, "seconds_per_unit", lambda _: Counter(grid=30))
    with pytest.raises(KeyboardInterrupt):
        reproduce(tmp_path, games=games, settings=settings, only=["grid"])
    assert capsys.readouterr().err.startswith("Expected time on this machine alone: about 6.7 days")
    left = estimate.work_left(study, ["grid"])
    assert (left["grid"], left["trunk"]) == (planned["grid"] - done["interrupted"], 0)
    assert "grid" in reproduce(tmp_path, games=games, settings=settings, only=["grid"])
    assert "about 2.7 days" in capsys.readouterr().err
    assert done["grid"] == planned["grid"]
