"""MkDocs hooks: run the tutorials as a notebook would, and write what comes from the code."""

import ast
import contextlib
import html
import io
import logging
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import griffe

import maialens

log = logging.getLogger("mkdocs.maialens")
_outputs: dict[str, str] = {}
PUZZLES = "lichess_db_puzzle.csv.zst"
SHARED_PUZZLES = Path(__file__).resolve().parents[2] / "shared/data/chess/puzzles.csv.zst"


class FencedExamples(griffe.Extension):
    """Shows a docstring's examples as code. Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = r"(?m)^>>> .*(?:\n.+)*"
            obj.docstring.value = re.sub(example, r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("tutorials/"):
        names: dict[str, Any] = {}
        start = time.perf_counter()
        if PUZZLES in markdown and not SHARED_PUZZLES.exists():
            # A warning fails the strict build.
            say = log.warning if os.environ.get("CI") else log.info
            say("%s is shown without its output: it needs %s.", page.file.src_uri, SHARED_PUZZLES)
            return markdown
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if PUZZLES in markdown:
                Path(PUZZLES).symlink_to(SHARED_PUZZLES)
            markdown = re.sub(
                r"(?ms)^```python\n(.*?)^```", lambda block: _run(block, names), markdown
            )
        log.info("Ran %s in %.0f s", page.file.src_uri, time.perf_counter() - start)
    for marker, write in (("<!-- hook table -->", hook_table), ("<!-- public names -->", api)):
        if marker in markdown:
            markdown = markdown.replace(marker, write())
    return markdown


def on_page_content(content: str, **_: Any) -> str:
    # Only now, so that Markdown does not touch them.
    return re.sub(r"<!-- output \d+ -->", lambda marker: _outputs.pop(marker[0]), content)


def hook_table() -> str:
    mini = maialens.HookedMaia.from_pretrained("mini")
    released = maialens.HookedMaia(maialens.MaiaConfig())
    rows = {}
    for name, point in mini.hook_dict.items():
        shapes = (
            " x ".join(map(str, model.hook_dict[name].sizes.values())) for model in (released, mini)
        )
        general = re.sub(r"\.\d+\.", ".N.", name)
        rows[general] = f"| `{general}` | {', '.join(point.sizes)} | {' | '.join(shapes)} |"
    return "\n".join(["| name | axes | released | `mini` |", "|---|---|---|---|", *rows.values()])


def api() -> str:
    things = [getattr(maialens, name) for name in sorted(maialens.__all__, key=str.lower)]
    things += [getattr(maialens.viz, name) for name in maialens.viz.__all__]
    entries = []
    for thing in things:
        if hasattr(thing, "__qualname__"):
            entries.append(f"::: {thing.__module__}.{thing.__qualname__}")
        elif hasattr(thing, "__file__") and thing is not maialens.viz:
            entries.append(f"::: {thing.__name__}")
    return "\n\n".join(dict.fromkeys(entries))


def _run(block: re.Match[str], names: dict[str, Any]) -> str:
    """A block of code, followed by what it prints and by its last expression."""
    tree, printed = ast.parse(block[1]), io.StringIO()
    last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
    with contextlib.redirect_stdout(printed):
        exec(compile(tree, "tutorial", "exec"), names)
        value = eval(ast.unparse(last), names) if last else None
    output = f"<pre>{html.escape(printed.getvalue())}</pre>" if printed.getvalue() else ""
    if value is not None:
        forms = (getattr(value, name, str)() for name in ("_repr_html_", "_repr_svg_"))
        output += next(filter(None, forms), f"<pre>{html.escape(repr(value))}</pre>")
    marker = f"<!-- output {len(_outputs)} -->"
    _outputs[marker] = f'<div class="output">{output}</div>' if output else ""
    return f"{block[0]}\n\n{marker}\n"
