"""Installed outside the checkout, `maialens reproduce` runs, and shows the paper's effect."""

import json
import os
import resource
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_default_run_from_an_installed_copy(source, tmp_path):
    if source == "wheel":
        ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
        copy = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin" / "pip", "install", "--quiet", "--no-deps", package)
    # Borrow the dependencies. A path named in a .pth file brings no editable install with it.
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    # Borrowing must not bring the checkout's maialens along.
    where = "import maialens.cli as a, maialens_adapters.maia1 as b; print(a.__file__, b.__file__)"
    found = subprocess.check_output([venv / "bin" / "python", "-c", where], cwd=venv, text=True)
    assert found.count(str(packages)) == 2
    no_engine = os.environ | {"STOCKFISH": "/no/such/program", "CUDA_VISIBLE_DEVICES": ""}
    run(venv / "bin" / "maialens", "reproduce", "--out", "out", cwd=venv, env=no_engine)

    steering = json.loads((venv / "out" / "results.json").read_text())["steering"]
    assert steering["n_positions"] >= 300
    assert steering["feature"]["fixed"] >= 2 * steering["random"]["fixed"]
    assert steering["feature"]["shift"] >= 1
    if sys.platform == "linux":
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 < 4e9
