"""Drawing the numbers of a report."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from maialens.reports.numbers import Numbers, floats
from maialens.viz import style


def draw_series(
    axes: Axes, lines: Mapping[str, Numbers], percent: bool = False, **labels: object
) -> None:
    """Draw several lines, each with the band of its interval if it has one.

    Args:
        axes: The Matplotlib axes to draw on.
        lines: What `series` gives, by the name that the legend shows.
        percent: Whether the values are shares, to be labelled as percentages.
        **labels: Arguments for `Axes.set`, such as `xlabel`.
    """
    for (name, line), colour in zip(lines.items(), cycle(style.LINE_COLOURS)):
        x, marker = line["label"], "o-" if len(line["label"]) < 25 else "-"
        axes.plot(x, floats(line["mean"]), marker, color=colour, label=name, markersize=4)
        if "low" in line:
            bounds = floats([line["low"], line["high"]])
            axes.fill_between(x, *bounds, color=colour, alpha=0.18, linewidth=0)
    axes.set(**labels)
    if labels.get("xscale") == "log" or len(x) <= 11:
        axes.set_xticks(x, [label if isinstance(label, str) else f"{label:g}" for label in x])
        axes.tick_params("x", which="minor", bottom=False, labelbottom=False)
    if percent:
        axes.yaxis.set_major_formatter(
            PercentFormatter(1, decimals=None if np.ptp(axes.get_ylim()) < 0.1 else 0)
        )
    if len(lines) > 1:
        axes.legend(frameon=False, fontsize=9)


def draw_bars(axes: Axes, estimates: Mapping[str, Numbers], **labels: object) -> None:
    """Draw a horizontal bar for each estimate, with its interval. The first one stands out.

    Args:
        axes: The Matplotlib axes to draw on.
        estimates: What `Result.estimate` gives, by the name that stands beside its bar.
        **labels: Arguments for `Axes.set`, such as `xlabel`.
    """
    mean, low, high = (
        floats([one[key] for one in estimates.values()]) for key in ("mean", "low", "high")
    )
    colours = [style.BLUE, *["#aaaaaa"] * (len(estimates) - 1)]
    axes.barh(list(estimates), mean, color=colours)
    axes.hlines(list(estimates), low, high, color="black")
    axes.axvline(0, color=style.GREY, linewidth=1)
    axes.invert_yaxis()
    axes.set(**labels)


def draw_baseline(axes: Axes, value: float, label: str) -> None:
    """Draw a dashed horizontal line.

    Args:
        axes: The Matplotlib axes to draw on.
        value: The line's height.
        label: Its name in the legend.
    """
    axes.axhline(value, color=style.GREY, linestyle="--", linewidth=1, label=label)
    axes.legend(frameon=False, fontsize=9)
