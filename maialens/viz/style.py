"""What all figures share. Colours are Okabe and Ito's, for colour-blind readers."""

import io

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"
LINE_COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000")


class Picture(Figure):
    """A figure that a notebook shows, although pyplot does not know of it."""

    def _repr_svg_(self) -> str:
        return to_svg(self)


def subplots(
    n_panels: int = 1, size: tuple[float, float] = (4.8, 3.6)
) -> tuple[Figure, list[Axes]]:
    """Panels in rows of up to four."""
    n_columns = min(n_panels, 4)
    n_rows = -(-n_panels // n_columns)
    figure = Picture(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
    panels = [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(n_panels)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def to_svg(figure: Figure) -> str:
    """An `<svg>` element, the same for the same figure."""
    text = io.StringIO()
    with mpl.rc_context({"svg.hashsalt": "maialens"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + text.getvalue().split("<svg", 1)[1]


def plain(label: object) -> str:
    """A label that matplotlib will not take for mathematics."""
    return str(label).replace("$", r"\$")
