"""Build the manual into `site/`: `python -m docs.build [TUTORIAL ...]`.

1. Copy the pages to `build/manual/`, adding the API's docstrings and the notebooks.
2. Let Zensical render that copy. A broken link stops the build here, before anything slow runs.
3. Run each tutorial's notebook once, and put its outputs into both the notebook and the page.

Name some tutorials, such as `hooks`, to run only those.
"""

import argparse
import html
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import ChainMap
from pathlib import Path
from typing import Any

import griffe
import jupytext
import nbclient
import nbformat
from nbformat import NotebookNode
from traitlets.config import Config

from docs import reference

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared/data"
DOWNLOADS = {
    "lichess_db_puzzle.csv.zst": {"lichess_db_puzzle.csv.zst": "chess/puzzles.csv.zst"},
    '"maia-1100"': {f"cache/models/maia-{n}.pb.gz": f"maia1/maia-{n}.pb.gz" for n in (1100, 1900)},
}
"""What a reader would download for a tutorial whose code has these words: where each file goes in
the tutorial's folder, and which file in `SHARED` stands in for it."""
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
OUTPUT = "<!-- output -->"
PROGRESS_BAR = "application/vnd.jupyter.widget-view+json"


class FencedExamples(griffe.Extension):
    """Shows a docstring's examples as code. Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = r"(?m)^>>> .*(?:\n.+)*"
            obj.docstring.value = re.sub(example, r"```pycon\n\g<0>\n```", obj.docstring.value)


def copy_pages(source: Path, copy: Path) -> None:
    """Copy the manual's sources, and add to them what comes from the code."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    for page in copy.rglob("*.md"):
        text = page.read_text(encoding="utf-8")
        if page.name == "api.md":
            text = reference.api(with_docstrings=True)
        if page.parent.name == "tutorials":
            nbformat.write(notebook_of(text), page.with_suffix(".ipynb"))
            link = f"[Download this tutorial as a notebook]({page.stem}.ipynb){{ download }}"
            text = text.replace("\n", f"\n\n{link}\n", 1)
            text = re.sub(r"(?ms)^```python\n.*?^```", rf"\g<0>\n\n{OUTPUT}\n", text)
        page.write_text(text, encoding="utf-8")


def render(root: Path) -> None:
    """Run Zensical, and fail too on the faults that its strict mode lets pass."""
    for page in root.glob("build/manual/**/*.md"):
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
        for target in re.findall(r"\]\((?!\w+:)([^)#]+)", prose):
            if not (page.parent / target).exists():
                sys.exit(f"{page.relative_to(root)} links to {target}, which is not in the manual.")
    zensical = [sys.executable, "-m", "zensical", "build", "--strict", "--clean"]
    done = subprocess.run(zensical, cwd=root, stderr=subprocess.PIPE, encoding="utf-8")
    # Griffe warns of a docstring that disagrees with its function's signature.
    if done.returncode or "griffe:" in done.stderr:
        sys.exit(done.stderr)


def notebook_of(markdown: str) -> NotebookNode:
    """A tutorial as a notebook, whose links lead to the built pages."""
    linked = re.sub(r"(\]\([\w./-]+)\.md\b", r"\1.html", markdown)
    notebook = jupytext.reads(linked, "md:markdown")
    notebook.metadata = NotebookNode(kernelspec=KERNEL)
    return notebook


def run_tutorial(path: Path) -> None:
    """Run a built notebook in a fresh kernel, and save its outputs in it and in its page."""
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    with tempfile.TemporaryDirectory() as folder:
        needed = (
            files for word, files in DOWNLOADS.items() if any(word in c.source for c in cells)
        )
        for name, source in ChainMap(*needed).items():
            if not (SHARED / source).exists() and not os.environ.get("CI"):
                print(f"{path.stem} is shown without its outputs: it needs {SHARED / source}.")
                return
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(SHARED / source, Path(folder, name))
        config = Config(
            KernelManager={"transport_encryption": "auto"},
            NotebookClient={"record_timing": False, "store_widget_state": False},
        )
        environment = os.environ | {"MAIALENS_CACHE": str(Path(folder, "cache"))}
        nbclient.NotebookClient(notebook, config=config).execute(cwd=folder, env=environment)

    page = path.with_suffix(".html")
    text, *after_cells = page.read_text(encoding="utf-8").split(OUTPUT)
    for cell, after in zip(cells, after_cells, strict=True):
        cell.outputs = [out for out in cell.outputs if PROGRESS_BAR not in out.get("data", {})]
        text += "".join(f'<div class="output">{html_of(out)}</div>' for out in cell.outputs) + after
    page.write_text(text, encoding="utf-8")
    nbformat.write(notebook, path)


def html_of(output: NotebookNode) -> str:
    """One output of a cell, in the richest form that it has."""
    data = output.get("data") or {"text/plain": output.text}
    if markup := data.get("text/html") or data.get("image/svg+xml"):
        return markup
    if "image/png" in data:
        return f'<img alt="The figure drawn above" src="data:image/png;base64,{data["image/png"]}">'
    return f"<pre>{html.escape(data['text/plain'])}</pre>"


def build(root: Path, tutorials: list[str]) -> None:
    """Build `root/docs` into `root/site`, running the named tutorials."""
    copy_pages(root / "docs", root / "build/manual")
    render(root)
    for name in tutorials:
        print(f"Running the tutorial {name}", end=": ", flush=True)
        start = time.perf_counter()
        run_tutorial(root / f"site/tutorials/{name}.ipynb")
        print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    names = sorted(page.stem for page in ROOT.glob("docs/tutorials/*.md"))
    parser = argparse.ArgumentParser(description="Build the manual into site/.")
    parser.add_argument("tutorials", nargs="*", default=names, help="those to run (default: all)")
    chosen = parser.parse_args().tutorials
    if unknown := set(chosen) - set(names):
        parser.error(f"no tutorial is named {min(unknown)}; choose from {', '.join(names)}")
    build(ROOT, chosen)
