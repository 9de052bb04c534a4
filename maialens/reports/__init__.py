"""What studies share: resumable runs, numbers with intervals, figures, and a page.

A study imports only these names and those of `maialens` itself. `RunFolder.complete` runs it.
Studies of chess networks also share the games, cases and SAEs in `chess_study/`.
"""

from maialens.plumbing.files import (
    PathLike,
    cache_folder,
    printable,
    read_json,
    sample_digest,
    write_json,
)
from maialens.plumbing.folders import check_folder, claim_folder
from maialens.plumbing.older_formats import without_later_defaults
from maialens.plumbing.progress import progress_bar
from maialens.reports.figures import draw_bars, draw_baseline, draw_series
from maialens.reports.level_runs import LevelRuns
from maialens.reports.numbers import (
    Numbers,
    across_repeats,
    floats,
    over_controls,
    over_runs,
    paired,
    series,
)
from maialens.reports.running import Experiment, Experiments, RunFolder
from maialens.viz import style
from maialens.viz.boards import draw_squares
from maialens.viz.html import board_svg

__all__ = [
    "Experiment",
    "Experiments",
    "LevelRuns",
    "Numbers",
    "PathLike",
    "RunFolder",
    "across_repeats",
    "board_svg",
    "cache_folder",
    "check_folder",
    "claim_folder",
    "draw_bars",
    "draw_baseline",
    "draw_series",
    "draw_squares",
    "floats",
    "over_controls",
    "over_runs",
    "paired",
    "printable",
    "progress_bar",
    "read_json",
    "sample_digest",
    "series",
    "style",
    "without_later_defaults",
    "write_json",
]
