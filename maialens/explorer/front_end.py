"""The explorer's script and styles, which are the same in a browser and in a notebook."""

import json
from pathlib import Path

from maialens.viz.html import TEMPLATES, scripts

_STATIC = Path(__file__).parent / "static"


def script() -> str:
    """It defines `mount(element, link)`, where `link` carries the questions and keeps the view."""
    shared = scripts("card.js")
    styles = [TEMPLATES / "card.css", _STATIC / "explorer.css"]
    own = [_STATIC / f"{name}.js" for name in ("board", "panels", "explorer")]
    constants = {"SHAPES": shared["pieces"], "STYLES": "\n".join(map(_read, styles))}
    # "<" is escaped, so that the text cannot end a page's script.
    lines = [f"const {k} = {json.dumps(v)};".replace("<", r"\u003c") for k, v in constants.items()]
    return "\n".join([str(shared["script"]), *lines, *map(_read, own)])


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")
