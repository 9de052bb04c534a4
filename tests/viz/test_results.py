import chess
import numpy as np
import pytest

from maialens import Result, skill_sweep


def test_a_square_lands_where_it_is_named():
    result = Result.of(
        "x", np.array([[1.0, -3.0]]), np.zeros(1, dtype=int), {"square": ["g2", "b7"]}
    )
    axes = result.plot(board=chess.Board()).axes[0]
    (image,) = axes.images
    assert (image.get_array()[1, 6], image.get_array()[6, 1], image.origin) == (1, -3, "lower")
    assert (axes.get_xticklabels()[6].get_text(), axes.get_yticklabels()[1].get_text()) == (
        "g",
        "2",
    )
    assert image.get_clim() == (-3, 3)


def test_labels_stay_text_and_too_many_axes_are_refused():
    values, games = np.ones((4, 2, 2, 2)), np.arange(4)
    result = Result.of("$x^$", values, games, {"a": ["$\\oops$", "<b>"], "b": [0, 1], "c": [0, 1]})
    assert "<b>" not in result.sel(c=0).plot()._repr_svg_()
    with pytest.raises(ValueError, match=r"\.sel"):
        result.plot()


def test_a_skill_sweep_draws_its_moves_by_name(model, positions):
    sweep = skill_sweep(model, positions)
    lines = sweep.plot(position=1).axes[0].lines
    for line in lines:
        assert np.allclose(
            line.get_ydata(), [sweep[level][1].prob(line.get_label()).item() for level in range(11)]
        )
    assert len(lines) >= 3
