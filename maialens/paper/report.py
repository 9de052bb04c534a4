"""The report: one page that needs nothing else to be read."""

from pathlib import Path
from typing import Any

import chess
import xarray as xr
from markupsafe import Markup
from matplotlib.figure import Figure
from scipy import stats

from maialens.paper.boosting import Boosting
from maialens.viz import style
from maialens.viz.html import board_svg, render, write_text
from maialens.viz.results import draw_line


def write_report(path: Path, results: dict[str, Any], boosting: Boosting) -> None:
    pictures = {
        "figure_4": Markup(style.to_svg(figure_4(boosting))),
        "boards": _boards(results["example"]),
    }
    write_text(path, render(Path(__file__).with_name("report.html.jinja"), **results, **pictures))


def figure_4(boosting: Boosting) -> Figure:
    figure, (left, right) = style.subplots(2)
    panels = {
        left: [
            effects.fixed.sel(strength=boosting.strength, level=slice(0, 9))
            for effects in (boosting.feature, boosting.random)
        ],
        right: [boosting.feature.shift, boosting.random.shift],
    }
    for axes, (feature, random) in panels.items():
        draw_line(
            axes, feature.mean("run"), feature.interval("run"), "the square's feature", style.BLUE
        )
        draw_line(
            axes, random.mean("run"), _over_runs(random.mean()), "random features", style.ORANGE
        )
        axes.axhline(0, color=style.GREY, linestyle="--", label="unedited")
    left.set(
        xlabel="level (0: below 1100, 9: 1900-1999)",
        ylabel="wrong moves fixed",
        xticks=range(10),
        ylim=(-0.03, 1),
    )
    left.set_title(f"Best-move rate at strength {boosting.strength:g}")
    left.yaxis.set_major_formatter("{x:.0%}")
    left.legend(loc="upper left")
    strengths = boosting.feature.shift.data["strength"].to_numpy()
    right.set(
        xscale="log",
        xlabel="strength",
        ylabel="levels earlier",
        title="Shift of the transition point",
    )
    right.set_xticks(strengths, [f"{strength:g}" for strength in strengths])
    right.minorticks_off()
    return figure


def _over_runs(means: xr.DataArray) -> xr.DataArray:
    """Student's 95% interval for the mean over runs."""
    n_runs = means.sizes["run"]
    margin = stats.t.ppf(0.975, n_runs - 1) * means.std("run", ddof=1) / n_runs**0.5
    return xr.concat([means.mean("run") - margin, means.mean("run") + margin], "bound")


def _boards(example: dict[str, Any] | None) -> list[dict[str, Any]]:
    if example is None:
        return []
    board = chess.Board(example["fen"])
    return [
        {
            "title": title,
            "svg": board_svg(board, example[key], marked=[example["square"]]),
            "moves": {board.san(chess.Move.from_uci(move)): p for move, p in example[key].items()},
        }
        for title, key in (("Unedited", "before"), ("Steered", "after"))
    ]
