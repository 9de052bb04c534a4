import subprocess
import sys

import torch

from maialens import Positions, bundled_games, cli, open_store
from tests.helpers import close, pgn_of, random_game


def test_read_counts_and_lists(tmp_path, capsys):
    (path := tmp_path / "games.txt").write_text(pgn_of(random_game(0, 14), BlackElo="?"))
    command = ["read", str(path), "--format", "pgn"]
    assert cli.main(command) == 1
    assert "--elo" in capsys.readouterr().err
    assert cli.main([*command, "--elo", "1200"]) == 0
    assert (
        capsys.readouterr().out == "Kept 4 positions of 1 games.\nSkipped positions: 10 opening.\n"
    )
    assert cli.main([*command, "--elo", "1200", "--filter", "none", "--list"]) == 0
    (tmp_path / "listed.csv").write_text(capsys.readouterr().out)
    assert Positions.from_file(tmp_path / "listed.csv").moves == list(
        map(str, random_game(0, 14).move_stack)
    )


def test_reading_positions_loads_no_network_library():
    script = "import sys, maialens.cli; maialens.Positions"
    script += "; print({'torch', 'sae_lens'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_submodules_among_the_public_names_load_by_themselves():
    subprocess.run(
        [sys.executable, "-c", "from maialens import concepts, edits, metrics, viz"], check=True
    )


def test_collect_streams_several_files_into_a_store(tmp_path, mini):
    files = [tmp_path / f"{seed}.pgn" for seed in range(2)]
    for seed, path in enumerate(files):
        path.write_text(pgn_of(random_game(seed, 30)) + pgn_of(random_game(seed + 2, 30)))
    options = ["--hooks", "pooled", "--fp16", "--positions", "40", "--out", str(tmp_path / "store")]
    assert cli.main(["collect", "--games", *map(str, files), *options]) == 0
    stored = open_store(tmp_path / "store")["hook_pooled"]
    first_of_each = Positions.concat(Positions.from_file(path)[:20] for path in files)
    assert stored.shards[0]().dtype == torch.float16
    close(stored.load(), mini.run_with_cache(first_of_each)[1]["pooled"], 5e-3)


def test_help_loads_no_numerical_library():
    script = "import sys, maialens.cli; print({'numpy', 'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_read_takes_the_meaning_of_columns_and_a_stopped_download(tmp_path, capsys):
    fen = "4k3/8/8/8/8/8/4P3/4K3 w - - 0 1"
    (table := tmp_path / "a.csv").write_text(f"fen,elo,opp_rating_before\n{fen},1500,1234\n")
    assert cli.main(["read", str(table), "--list"]) == 1
    assert "opp_rating_before" in capsys.readouterr().err
    named = ["--columns", "opponent_elo=opp_rating_before"]
    assert cli.main(["read", str(table), "--list", *named]) == 0
    assert "1234" in capsys.readouterr().out

    (dump := tmp_path / "a.pgn.zst").write_bytes(bundled_games().read_bytes()[:100_000])
    assert cli.main(["read", str(dump)]) == 1
    assert "--allow-cut-off" in capsys.readouterr().err
    assert cli.main(["read", str(dump), "--allow-cut-off"]) == 0
    assert capsys.readouterr().out.startswith("Kept ")
