from itertools import pairwise

import chess
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

from maialens import Positions, Result, concepts, removal_saliency, skill_sweep, viz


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
    assert "<b>" not in result._repr_html_()
    too_many = Result.of(
        "x", np.ones((1, 65, 2, 2)), games[:1], {"a": range(65), "b": [0, 1], "c": [0, 1]}
    )
    with pytest.raises(ValueError, match=r"65 panels.*\.sel"):
        too_many.plot()
    assert "a: 65" in too_many._repr_html_()


def test_a_skill_sweep_draws_its_moves_by_name(model, positions):
    sweep = skill_sweep(model, positions)
    lines = sweep.plot(position=1).axes[0].lines
    for line in lines:
        assert np.allclose(
            line.get_ydata(), [sweep[level][1].prob(line.get_label()).item() for level in range(11)]
        )
    assert len(lines) >= 3


def test_a_map_for_black_is_turned_round_with_its_pieces(model):
    position = Positions.from_fens("4k3/8/2n5/8/8/8/8/4K2R b - - 0 40", 1500)
    axes = removal_saliency(model, position, lambda out: out.value).plot().axes[0]
    assert (axes.xaxis_inverted(), axes.yaxis_inverted()) == (True, True)
    assert {text.get_position() for text in axes.texts if text.get_text() == "♞"} == {(2, 5)}
    assert np.argwhere(~axes.images[0].get_array().mask).tolist() == [[0, 7], [5, 2]]


def test_aucs_of_square_concepts_make_a_board_centred_on_chance():
    values = np.linspace(0.4, 0.9, 64)[None]
    result = Result.of(
        "AUC", values, np.zeros(1, dtype=int), {"concept": concepts.THREATENED_CONCEPTS}, chance=0.5
    )
    (image,) = result.plot().axes[0].images
    assert np.allclose(image.get_array().ravel(), values[0])
    assert np.allclose(image.get_clim(), (0.1, 0.9))


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_figures_save_for_a_paper(model, positions, tmp_path, suffix, start):
    out, path = model(positions), tmp_path / f"figure.{suffix}"
    for draw in (
        out.plot,
        skill_sweep(model, positions).plot,
        lambda to: viz.before_after(out, out, to),
    ):
        draw(path)
        assert path.read_bytes().startswith(start)
        assert b"Type3" not in path.read_bytes()
        path.unlink()


def test_arrows_are_the_likeliest_moves_and_as_wide_as_they_are_likely(mini, positions):
    out = mini(positions[~positions.white_to_move][0])
    arrows = out.plot().axes[0].patches
    for arrow, uci in zip(arrows, out.top_moves(3)[0], strict=True):
        rank, file = divmod(chess.Move.from_uci(uci).to_square, 8)
        assert np.allclose(arrow.get_xy()[0], (file, rank))
    assert arrows[0].get_alpha() > arrows[1].get_alpha() > arrows[2].get_alpha()


def test_everything_shows_itself_in_jupyter(model, positions):
    out, sweep = model(positions), skill_sweep(model, positions)
    for thing in (positions, out, sweep, sweep.value, out.plot(), viz.rating_slider(sweep)):
        shown, _ = DisplayFormatter().format(thing)
        assert "<svg" in shown.get("text/html", shown.get("image/svg+xml"))
        assert len(shown["text/plain"].splitlines()) < 20


@pytest.mark.parametrize("labels", [["found", "whole", "random", "placebo"], range(16), range(4)])
def test_the_labels_of_small_panels_do_not_overlap(labels):
    axes = {"layer": [0, 1], "rank": [1, 4], "subspace": labels}
    figure = Result.of("x", np.ones((2, 2, 2, len(labels))), [0, 1], axes).plot()
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
    assert all(left.x1 <= right.x0 for left, right in pairwise(boxes))
