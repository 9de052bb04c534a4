import re
import shutil
from dataclasses import replace

import pytest
import torch

import maialens
from maialens import cli
from maialens.paper.experiments import EXPERIMENTS, controls
from maialens.paper.reproduce import reproduce
from maialens.paper.study import Study
from maialens.plumbing.files import read_json, write_json
from tests.helpers import in_process, pgn_of, random_game, shared_file
from tests.paper.conftest import TOY, toy_run


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_run_writes_its_report_results_and_saes(finished, results, mini):
    page, boosting = (finished / "report.html").read_text(), results["boosting"]
    assert EXPERIMENTS.keys() - results.keys() == {"maia1"}
    assert tuple(EXPERIMENTS) == cli.EXPERIMENT_NAMES["paper"]
    assert boosting["n_positions"] >= 5
    assert "from a single SAE" in page
    assert f"<b>{boosting['feature']['fixed']['mean']:.0%}</b>" in page
    assert all(f"Figure {number}" in page for number in range(2, 10))
    notes = (
        "lead over a random",
        "<svg",
        "not a finding on Maia-2",
        "survive",
        "Contents",
        "models differ",
    )
    assert sorted(notes, key=page.index) == list(notes)
    assert re.findall(r"""(?:src|href)=["'](?!#|data:)|url\((?!#)|<script""", page) == []
    counts = boosting["search"]
    used = boosting["n_positions"] + boosting["n_choosing_positions"]
    assert counts["searched"] > counts["threatened"] > counts["candidates"]
    assert counts["candidates"] == sum(counts["left_out"].values()) + used
    for hook in ("blocks.0.hook_resid_post", "blocks.1.hook_resid_post"):
        with mini.saes(maialens.load_sae(finished / "saes" / hook)):
            assert list(mini.acts_to_saes) == [hook]


def test_the_headline_comes_first_and_the_report_fills_in(finished, tmp_path, monkeypatch, capsys):
    out, seen = shutil.copytree(finished, tmp_path / "run"), {}
    for name in ("levels", "controls", "boosting"):
        (out / "experiments" / f"{name}.json").unlink()

    def watched(study, run=controls.run):
        seen.update(printed=capsys.readouterr().out, page=(out / "report.html").read_text())
        return run(study)

    monkeypatch.setattr(controls, "run", watched)
    toy_run(out)
    shift = read_json(out / "results.json")["boosting"]["feature"]["shift"]
    figures = "{mean:+.2f} ({low:+.2f} to {high:+.2f}) levels earlier".format(**shift)
    assert figures in " ".join(seen["printed"].split())
    assert "Still to run: controls, levels." in seen["page"]
    assert f"<b>{shift['mean']:+.2f}</b>" in seen["page"]
    assert capsys.readouterr().out.strip().startswith("At equal length, the feature steers")
    assert files_in(out) == files_in(finished)


def test_the_report_shows_in_a_browser(finished, page):
    page.goto((finished / "report.html").as_uri())
    assert page.locator("figure > svg").first.bounding_box()["width"] > 600
    assert "Wrong moves fixed" in page.inner_text("body")


@pytest.mark.parametrize(("sign", "words"), [(1, "better"), (-1, "worse"), (0, "not measurably")])
def test_a_conclusion_follows_its_numbers(finished, tmp_path, sign, words):
    out = shutil.copytree(finished, tmp_path / "run")
    stored = read_json(out / "experiments" / "controls.json")
    stored["directions"]["mean_difference"]["feature_less"]["sign"] = sign
    write_json(out / "experiments" / "controls.json", stored)
    toy_run(out)
    assert re.search(rf"the feature steers\s+{words}", (out / "report.html").read_text())


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_files(finished, tmp_path):
    for moment in ("search.json", "saes/blocks.0*", "checkpoints/grid/1/step-*"):
        assert in_process(toy_run, tmp_path, kill_when=lambda m=moment: any(tmp_path.glob(m))) == -9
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


def test_only_adds_experiments_and_real_games_keep_their_name_as_text(stockfish, tmp_path):
    games = tmp_path / "<img src=x>.pgn.zst"
    games.symlink_to(shared_file("chess/games-train.pgn.zst"))
    options = {"out": tmp_path / "out", "games": games, "settings": TOY}
    assert reproduce(only=["levels"], **options)["data"]["best_moves"] == str(stockfish)
    with pytest.raises(FileNotFoundError, match="--maia1"):
        reproduce(only=["maia1"], **options)
    results = reproduce(only=["maia1"], maia1=shared_file("maia1"), **options)
    assert results.keys() & EXPERIMENTS.keys() == {"levels", "maia1"}
    assert results["maia1"]["shares"]["monotonic"]["n"] == results["levels"]["n_positions"] == 40
    assert not (tmp_path / "out" / "saes").exists()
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
    for options, message in (("--full", "--games"), ("--only figure-4", "They are: boosting")):
        assert cli.main(["reproduce", "--out", str(tmp_path / "out"), *options.split()]) == 1
        assert message in capsys.readouterr().err


def test_saes_from_another_split_are_not_resumed_with(finished):
    with pytest.raises(FileExistsError, match="another split"):
        _ = Study(finished, settings=replace(TOY, n_sae_positions=900)).sae


def test_a_model_without_ratings_is_refused(tmp_path):
    with pytest.raises(ValueError, match="takes none"):
        reproduce(tmp_path, "othello-mini")


@pytest.mark.parametrize(("protocol", "n_sweeps"), [("default", 1), ("paper", 2)])
def test_a_control_is_run_once_where_the_sae_makes_no_difference(
    finished, tmp_path, protocol, n_sweeps
):
    out = shutil.copytree(finished, tmp_path / "run")
    study = Study(out, settings=replace(TOY, n_saes=2, protocol=protocol), device="cpu")
    directions = torch.randn(1, 64, 400, generator=torch.Generator().manual_seed(0))
    found = [one.steer_along(directions, [2]) for one in study.repeats]
    assert len(set(map(id, found))) == n_sweeps
    plain = study.repeats[1].steering.by_directions(study.cases.held_out, [2], directions)
    assert (found[1].values == plain.values).all()


def test_each_further_sae_has_its_own_seed_and_widens_the_interval(finished, results, tmp_path):
    for shared in ("saes", "activations"):
        shutil.copytree(finished / shared, tmp_path / shared)
    shutil.copy(finished / "search.json", tmp_path)
    study = Study(tmp_path, settings=replace(TOY, n_saes=2), device="cpu")
    study.strength = results["boosting"]["strength"]
    merged, first = EXPERIMENTS["boosting"].run(study), results["boosting"]["random"]["shift"]
    assert not study.sae.W_dec.equal(study.repeats[1].sae.W_dec)
    shift = merged["random"]["shift"]
    assert (merged["n_saes"], shift["repeats"][0]) == (2, pytest.approx(first["mean"]))
    assert shift["high"] - shift["low"] > 12 * abs(shift["repeats"][0] - shift["repeats"][1]) > 0
