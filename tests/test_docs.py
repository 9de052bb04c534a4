"""The code in docstrings, in the README and in `docs/` runs. `make docs` runs the tutorials."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

import maialens
import maialens_adapters
from docs import reference
from docs.build import build
from maialens import Positions
from maialens.plumbing.text_files import zstd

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
    text = "".join(page.read_text() for page in PAGES if page.name != "api.md")
    assert all(getattr(maialens, name) for name in maialens.__all__)
    assert [name for name in maialens.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_reference_lists_every_public_name_and_is_up_to_date():
    listed = " ".join(reference.OUTLINE.values()).split()
    assert {name for name in listed if name.isidentifier()} == {*maialens.__all__} - {
        "viz",
        "compare",
    }
    for page, write in reference.PAGES.items():
        assert (ROOT / "docs" / page).read_text() == write(), "Run python -m docs.reference."


@pytest.mark.slow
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


def test_the_manuals_menu_lists_every_page_once() -> None:
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert sorted(listed) == sorted(pages)


def build_toy_manual(root: Path, tutorial: str) -> None:
    """Build a manual of a front page and one tutorial, with nearly all of our settings."""
    settings = (ROOT / "zensical.toml").read_text()
    settings = re.sub(r"(?ms)^nav = .*?^]|^extensions = .*?$", "", settings)
    (root / "zensical.toml").write_text(settings)
    (root / "docs/tutorials").mkdir(parents=True)
    (root / "docs/index.md").write_text("# Front\n")
    (root / "docs/tutorials/toy.md").write_text(f"# Toy\n\n{tutorial}\n")
    build(root, ["toy"])


def test_one_run_of_a_tutorial_fills_its_page_and_its_notebook(tmp_path: Path) -> None:
    cells = ["import os", "print(f'<{os.getpid()}>')", "6 * 7"]
    code = "".join(f"```python\n{cell}\n```\n\n" for cell in cells)
    build_toy_manual(tmp_path, f"{code}[Back](../index.md#front)")

    notebook = nbformat.read(tmp_path / "site/tutorials/toy.ipynb", as_version=4)
    nbformat.validate(notebook)
    _, _, printing, _, back = notebook.cells
    assert back.source == "[Back](../index.html#front)"
    page = (tmp_path / "site/tutorials/toy.html").read_text()
    process = printing.outputs[0].text.strip("<>\n")
    assert re.findall('"output"><pre>([^<]*)', page) == [f"&lt;{process}&gt;\n", "42"]
    assert 'href="toy.ipynb"' in page
    assert not re.search(r'<(script|link)[^>]*"https?:', page)


@pytest.mark.parametrize(
    ("tutorial", "error", "message"),
    [
        ("[No page](missing.md)", SystemExit, "missing.md"),
        ("[No file](missing.pdf)", SystemExit, "missing.pdf"),
        ("[No heading](../index.md#missing)", SystemExit, "anchor"),
        ("::: stale.function", SystemExit, "Parameter 'gone'"),
        ("```python\n1 / 0\n```", CellExecutionError, "ZeroDivisionError"),
    ],
    ids=["page", "file", "anchor", "docstring", "code"],
)
def test_a_fault_fails_the_manuals_build(
    tutorial: str, error: type[BaseException], message: str, tmp_path: Path
) -> None:
    docstring = "Do nothing.\n\nArgs:\n    gone: Not an argument.\n"
    (tmp_path / "stale.py").write_text(f"def function(): {docstring!r}")
    with pytest.raises(error, match=message):
        build_toy_manual(tmp_path, tutorial)
