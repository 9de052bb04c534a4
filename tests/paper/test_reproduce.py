import json
import re
from collections import Counter
from dataclasses import replace

import chess
import numpy as np
import pytest
import torch

import maialens
from maialens import LEVEL_ELOS, Evaluation, Positions, Result, SAETraining, cli
from maialens.paper import boosting, cases
from maialens.paper.corpus import Corpus
from maialens.paper.reproduce import reproduce
from maialens.paper.settings import Settings
from maialens.paper.sources import Sources
from maialens.paper.threat_features import find_threat_features
from tests.helpers import close, in_process, mirrored_move, pgn_of, random_game, shared_file
from tests.naive import threatened

TOY = Settings(
    n_sae_positions=2500,
    n_cases=20,
    max_positions=8000,
    choosing_share=0.5,
    sae=SAETraining(width=128, steps=40, check_every=20),
    strengths=(0, 2),
    n_random_runs=2,
)


def toy_run(out):
    reproduce(out, settings=TOY, device="cpu")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert in_process(toy_run, out) == 0
    return out


@pytest.fixture(scope="module")
def corpus(mini):
    return Corpus(mini, Sources((), None, {}), TOY)


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_run_writes_its_report_results_and_saes(finished, mini):
    results, page = (
        json.loads((finished / "results.json").read_text()),
        (finished / "report.html").read_text(),
    )
    steering = results["steering"]
    assert steering["n_positions"] >= 5
    assert f"<b>{steering['feature']['fixed']:.0%}</b>" in page
    assert (
        page.index("mini played against itself")
        < page.index("not a finding on Maia-2")
        < page.index("<svg")
    )
    assert re.findall(r"""(?:src|href)=["'](?!#|data:)|url\((?!#)|<script""", page) == []
    counts = results["data"]["positions"]
    accounted = (
        sum(results["data"]["left_out"].values())
        + steering["n_positions"]
        + steering["n_choosing_positions"]
    )
    assert counts["searched"] > counts["threatened"] > counts["candidates"] == accounted
    for hook in ("blocks.0.hook_resid_post", "blocks.1.hook_resid_post"):
        assert mini.sae_point(maialens.load_sae(finished / "saes" / hook)).name == hook


def test_strength_0_is_the_clean_model(finished):
    at_0 = json.loads((finished / "results.json").read_text())["steering"]["by_strength"][0]
    for effect in (at_0["feature"], at_0["random"]):
        assert (effect["fixed"], effect["kept"], effect["shift"]) == (0, 1, 0)


def test_a_killed_run_resumes_to_the_same_files(finished, tmp_path):
    assert (
        in_process(toy_run, tmp_path, kill_when=lambda: any(tmp_path.glob("saes/blocks.0*"))) == -9
    )
    assert in_process(toy_run, tmp_path) == 0
    assert files_in(tmp_path) == files_in(finished)


def test_other_peoples_folders_are_refused_untouched(finished, tmp_path):
    before = files_in(finished)
    with pytest.raises(FileExistsError, match="seed was 0, and is now 1"):
        reproduce(finished, settings=replace(TOY, seed=1))
    assert files_in(finished) == before
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"already has results\.json"):
        reproduce(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_real_games_run_with_stockfish_and_their_name_stays_text(
    stockfish, tmp_path, private_cache
):
    games = tmp_path / "<img src=x>.pgn.zst"
    games.symlink_to(shared_file("chess/games-train.pgn.zst"))
    results = reproduce(tmp_path / "out", games=games, settings=TOY)
    asked = sum(
        len(json.loads(path.read_text())["records"]) for path in private_cache.rglob("*.json")
    )
    assert 0 < asked <= results["data"]["positions"]["candidates"]
    assert results["data"]["best_moves"] == str(stockfish)
    assert "<b>&lt;img src=x&gt;.pgn.zst</b>" in (tmp_path / "out" / "report.html").read_text()


def test_the_command_says_what_is_missing_before_any_work(tmp_path, monkeypatch, capsys):
    (games := tmp_path / "games.pgn").write_text(pgn_of(random_game(0)))
    command = ["reproduce", "--games", str(games), "--out", str(tmp_path / "out")]
    monkeypatch.setenv("STOCKFISH", "/no/such/program")
    assert cli.main([*command, "--model", "no such model"]) == 1
    assert re.search(
        r"need --evals or an engine.*apt-get install stockfish", capsys.readouterr().err
    )
    assert cli.main([*command, "--evals", str(maialens.bundled_evaluations())]) == 1
    assert "too few to choose on and to report" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_no_game_is_both_chosen_on_and_reported(corpus):
    held_out = set(corpus.held_out_cases.positions.game)
    assert held_out
    assert not set(corpus.held_out_cases.positions.epds) & set(corpus.choosing.epds)
    assert not held_out & {*corpus.choosing.game, *corpus.choosing_cases.positions.game}


def resolves(board, move, square):
    if not board.turn:
        board, move = board.mirror(), mirrored_move(move)
    after = board.copy()
    after.push_uci(move)
    return threatened(board, square) and not threatened(after, square)


def test_the_cases_are_exactly_those_of_the_definition(mini):
    positions = cases.with_threats(
        Positions.from_file(maialens.bundled_games(), max_positions=2500)
    )
    evaluations = maialens.read_evaluations(maialens.bundled_evaluations(), positions)
    top_moves, expected = maialens.skill_sweep(mini, positions).top_move.values.tolist(), {}
    for board, moves, evaluation in zip(positions.boards, top_moves, evaluations, strict=True):
        best, *_, last = [*evaluation.scores.values()] * 2
        wrong = [move for move in moves if best - evaluation.scores.get(move, last) > 30]
        right = [move for move in moves if best - evaluation.scores.get(move, -np.inf) <= 30]
        if wrong and right and moves == wrong + right:
            squares = [
                square
                for square in chess.SQUARES
                if all(resolves(board, move, square) for move in (evaluation.best_move, moves[-1]))
                and not any(resolves(board, move, square) for move in wrong)
            ]
            if squares:
                expected[board.fen()] = squares
    candidates = cases.candidates(mini, positions)
    found = cases.select_cases(
        mini,
        candidates,
        maialens.read_evaluations(maialens.bundled_evaluations(), candidates),
        Counter(),
    )
    assert set(found.positions.fens) == expected.keys()
    assert all(
        square in expected[fen]
        for fen, square in zip(found.positions.fens, found.square, strict=True)
    )
    assert len(expected) >= 5


def test_positions_that_an_engine_cannot_decide_are_counted(mini, corpus):
    positions, left_out = corpus.held_out_cases.positions[:3], Counter()
    one_line = [Evaluation({move: 0}, 30) for move in mini(positions.with_elo(2000)).top_move]
    assert len(cases.select_cases(mini, positions, [None, *one_line[1:]], left_out)) == 0
    assert left_out["no evaluation"] == 1
    assert left_out["too few engine lines to show a mistake"] >= 1


def test_boosting_is_equations_10_to_13_with_the_error_kept(mini, corpus, finished):
    sae, some = (
        maialens.load_sae(finished / "saes" / "blocks.1.hook_resid_post", "cpu"),
        corpus.held_out_cases,
    )
    by_square = np.arange(64)[None]
    rates = boosting.best_move_rates(mini, sae, some, by_square, (8.0,))

    def by_hand(x, hook):
        c = sae.encode(x.mean(1))
        change = sae.decode(c + 8 * torch.eye(sae.cfg.d_sae)[some.square]) - sae.decode(c)
        close(change.norm(dim=1), np.full(len(x), 8 * sae.cfg.metadata.spread), 1e-3)
        return x + change[:, None]

    for level in (0, 6):
        out = mini.run_with_hooks(
            some.positions.with_elo(LEVEL_ELOS[level]), [(("resid_post", 1), by_hand)]
        )
        close(
            rates.sel(level=level).values.ravel(),
            some.best[range(len(some)), out.top_index.numpy()],
        )


def test_fixed_kept_and_shift_on_a_worked_case():
    def levels(*rows):
        return np.array([[int(c) for c in row] for row in rows], dtype=float)

    before, after = levels("00001111111", "00000000011"), levels("01011111111", "00000001110")
    rates = {
        level: Result.of(
            "rate",
            after[:, level, None],
            np.arange(2),
            {"strength": [1]},
            unedited=before[:, level],
        )
        for level in range(11)
    }
    numbers = boosting.Effects.of(Result.stack("level", rates)).headline(1)
    close([numbers[name] for name in ("fixed", "kept", "shift")], [4 / 13, 8 / 9, (1 - 2) / 2])


def test_the_report_shows_in_a_browser(finished, page):
    page.goto((finished / "report.html").as_uri())
    assert page.locator("figure > svg").first.bounding_box()["width"] > 600
    assert "Wrong moves fixed" in page.inner_text("table")


def test_saes_from_another_split_are_not_resumed_with(finished, corpus, mini):
    with pytest.raises(FileExistsError, match="another split"):
        find_threat_features(mini, corpus.choosing[:900], TOY, finished)


def test_the_strength_is_the_gentlest_that_is_as_good_as_the_best():
    noise = np.tile([-1.0, 1.0], 50)[:, None]
    shift = Result.of(
        "shift", noise + np.array([1.5, 1.95, 2, 0]), np.arange(100), {"strength": [0.5, 1, 2, 5]}
    )
    assert boosting.gentlest_of_the_best(shift) == 1
