"""Which of the first dictionary's features matter more, or less, as the rating rises?"""

import chess
import numpy as np

import maialens as ml
from maialens.maia1_study.study import Study
from maialens.maia1_study.trends import NOTABLE, one_of, trends
from maialens.reports import Numbers, board_svg, draw_series, series, style

N_SHOWN, N_BOARDS = 3, 3


def run(study: Study) -> Numbers:
    """Returns how many features have a trend, and those that grow or fade most."""
    dictionary, elos = study.dictionaries[0], list(study.networks)
    positions = study.samples.held_out[: study.settings.n_removals]
    differences = dictionary.compare(study.networks, positions)
    effect = differences.effect.change()
    means = effect.mean().to_numpy()
    found = trends(means, elos)
    # A feature is shown for the size of its trend, but only if other orders rarely fit as well.
    change = np.where(found["p"] < NOTABLE, found["change"], 0)
    order = change.argsort()
    shown = {
        "growing": [int(i) for i in order[::-1][:N_SHOWN] if change[i] > 0],
        "fading": [int(i) for i in order[:N_SHOWN] if change[i] < 0],
    }

    def described(feature: int) -> Numbers:
        elo = elos[-1] if change[feature] > 0 else elos[0]
        (top,) = ml.top_positions(
            study.networks[elo], dictionary[elo], study.samples.held_out, [feature], k=N_BOARDS
        ).values()
        return study.description(feature) | {
            "effect": series(effect.sel(feature=feature), "network"),
            "trend": one_of(found, feature),
            "boards": list(zip(top.positions.fens, top.squares or (), strict=True)),
        }

    recovery = differences.detected.mean().to_pandas()
    return {
        "n_features": means.shape[1],
        "n_positions": len(positions),
        "n_growing": np.sum(change > 0),
        "n_fading": np.sum(change < 0),
        **{key: found[key] for key in ("n_by_chance", "p_of_count")},
        "n_corrected": np.sum(found["p_corrected"] < 0.05),
        "total": {"mean": means.sum(1), "trend": one_of(trends(means.sum(1)[:, None], elos), 0)},
        "median_recovery": recovery.median(axis=1).to_dict(),
        "only_in": {elo: differences.only_in(elo) for elo in elos},
        **{kind: list(map(described, features)) for kind, features in shown.items()},
    }


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns a curve and some boards for each feature that is shown, by its index."""
    pieces: dict[str, object] = {}
    for one in (*numbers["growing"], *numbers["fading"]):
        figure, (axes,) = style.subplots(size=(2.9, 2.5))
        draw_series(axes, {"": one["effect"]}, ylabel="KL when removed")
        axes.set_xticks(one["effect"]["label"][::4])
        boards = [board_svg(chess.Board(fen), {}, [square]) for fen, square in one["boards"]]
        pieces |= {f"curve_{one['feature']}": figure, f"boards_{one['feature']}": boards}
    return pieces
