"""The code in docstrings, in the README and in `docs/` runs. `make docs` runs the tutorials."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import maialens
import maialens_adapters
from maialens import Positions
from maialens.text_files import zstd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_docstring_examples(mini):
    names = {
        "ml": maialens,
        "model": mini,
        "sae": maialens.load_sae("mini", "cpu"),
        "positions": Positions.from_file(maialens.bundled_games(), max_positions=20),
    }
    modules = (
        found.name
        for package in (maialens, maialens_adapters)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    )
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs=names)
        for name in modules
        if not name.endswith("__main__")
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10


def test_every_public_name_loads_and_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    assert all(getattr(maialens, name) for name in maialens.__all__)
    assert [name for name in maialens.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("source", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_code_runs(source, tmp_path, monkeypatch):
    text = source.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (source.parent / target).exists(), target
    games = zstd.decompress(maialens.bundled_games().read_bytes()).split(b"[Event ")[:41]
    (tmp_path / "games.pgn.zst").write_bytes(zstd.compress(b"[Event ".join(games)))
    monkeypatch.chdir(tmp_path)
    # Blocks marked `py` need a download or a file of the reader's.
    exec("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", text)), {})
