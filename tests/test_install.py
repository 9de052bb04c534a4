"""Installed outside the checkout, `maialens reproduce` runs, and shows the paper's effect."""

import json
import os
import re
import resource
import site
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def install(package, venv):
    """Into a new environment that borrows the dependencies. Returns its site-packages."""
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin" / "pip", "install", "--quiet", "--no-deps", "--no-compile", package)
    (packages,) = venv.glob("lib/python*/site-packages")
    # A path named in a .pth file brings no editable install with it.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def installed_files(packages):
    paths = [*packages.glob("maialens/**/*"), *packages.glob("maialens_adapters/**/*")]
    return {path.relative_to(packages): path.read_bytes() for path in paths if path.is_file()}


def test_the_default_run_from_a_wheel_and_from_git(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "source")
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "source")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    venv = tmp_path / "from-wheel"
    packages = install(wheel, venv)
    files = installed_files(packages)
    # The same files give the same run, so one run serves both.
    assert installed_files(install(f"git+{ROOT.as_uri()}", tmp_path / "from-git")) == files
    in_source = [
        *(tmp_path / "source").glob("maialens/**/*"),
        *(tmp_path / "source").glob("adapters/**/*"),
    ]
    assert {path.name for path in in_source if path.is_file()} <= {path.name for path in files}

    where = "import maialens.cli as a, maialens_adapters as b; print(a.__file__, b.__file__)"
    found = subprocess.check_output([venv / "bin" / "python", "-c", where], cwd=venv, text=True)
    assert found.count(str(packages)) == 2
    no_engine = os.environ | {"STOCKFISH": "/no/such/program", "CUDA_VISIBLE_DEVICES": ""}
    # At their real size. The other experiments run at toy size, in `tests/paper`.
    only = ["--only", "boosting", "suppression"]
    run(venv / "bin" / "maialens", "reproduce", "--out", "out", *only, cwd=venv, env=no_engine)

    results = json.loads((venv / "out" / "results.json").read_text())
    feature, random = (results["boosting"][name] for name in ("feature", "random"))
    assert results["boosting"]["n_positions"] >= 300
    assert feature["fixed"]["mean"] >= 2 * random["fixed"]["mean"]
    assert feature["shift"]["mean"] >= 1
    assert results["suppression"]["feature_less_random"]["sign"] == -1
    othello = ["reproduce", "othello", "--out", "othello", "--only", "legality"]
    run(venv / "bin" / "maialens", *othello, cwd=venv)
    run(venv / "bin" / "python", "-c", "import maialens as ml; ml.explore().position", cwd=venv)
    explore = [venv / "bin" / "maialens", "explore", "--no-browser"]
    with subprocess.Popen(explore, cwd=venv, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = re.search(r"http://127\.0\.0\.1:\S+", server.stdout.readline())[0]
            with build_opener(ProxyHandler({})).open(link, timeout=60) as page:
                assert b"<script" in page.read()
        finally:
            server.terminate()
    if sys.platform == "linux":
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 < 4e9
