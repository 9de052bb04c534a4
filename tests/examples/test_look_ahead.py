import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import shared_file

STUDY = Path(__file__).parents[2] / "examples" / "look_ahead.py"


@pytest.mark.slow
def test_the_effect_moves_from_the_corrupted_square_to_the_first_target(monkeypatch, tmp_path):
    puzzles, figure = shared_file("chess/puzzles.csv.zst"), tmp_path / "figure.png"
    options = ["--read", "1000", "--patch", "16", "--out", str(figure)]
    monkeypatch.setattr(sys, "argv", [str(STUDY), "maia3-mini", str(puzzles), *options])
    study = runpy.run_path(str(STUDY))
    squares, _, _ = study["panels"]
    lines = {line.get_label(): line.get_ydata() for line in squares.lines}
    assert lines["corrupted"][0] > 1 > lines["1st target"][0]
    assert lines["corrupted"][-1] < 1 < lines["1st target"][-1]
    assert figure.stat().st_size > 10_000
    assert len(STUDY.read_text().splitlines()) < 80
