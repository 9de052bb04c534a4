import runpy
import sys
from pathlib import Path

import pytest

STUDY = Path(__file__).parents[2] / "examples" / "subspaces.py"


@pytest.mark.slow
def test_one_direction_carries_a_capture_and_beats_its_controls(monkeypatch):
    words = "capture maia3-mini --hook blocks.0.hook_resid_post --steps 10"
    monkeypatch.setattr(sys, "argv", [str(STUDY), *words.split()])
    found, whole, random, placebo = runpy.run_path(str(STUDY))["report"].mean().values.ravel()
    assert abs(found - whole) < 0.15
    assert found > 2 * placebo > 2 * random
