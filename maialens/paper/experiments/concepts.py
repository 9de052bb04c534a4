"""Section 4.2 and figures 3 and 7: each concept's best feature, on held-out games."""

from typing import Any

import chess
import numpy as np

import maialens as ml
from maialens.paper.readers import CONCEPTS, PAPERS
from maialens.paper.study import Study
from maialens.reports.numbers import Numbers, floats, paired
from maialens.viz import style
from maialens.viz.boards import draw_squares

N_BINS = 24


def run(study: Study) -> Numbers:
    readers, positions, names = study.readers, study.samples.held_out, CONCEPTS[PAPERS]
    seen, scores, labels = study.held_out_readings
    labels, chosen = labels[:, PAPERS], readers.chosen[PAPERS]
    aucs = {
        reader: ml.auc_result(score[:, PAPERS], labels, positions.game, names, chosen)
        for reader, score in scores.items()
    }
    table = aucs["feature"].summary().drop(columns="n").to_dict("index")
    for name, feature, flags in zip(names, readers.feature[PAPERS], labels.T, strict=True):
        table[name]["n_positive"] = flags.sum()
        if not np.isnan(table[name]["mean"]):
            table[name] |= {"feature": feature} | _histograms(
                seen.features[:, feature].numpy(), flags
            )

    pieces = ml.concepts.PIECE_CONCEPTS
    best = ml.best_features(readers.seen.features, ml.label_concepts(readers.positions, pieces))
    stand = ml.label_concepts(positions, pieces)
    by_piece = ml.auc_result(seen.features[:, best], stand, positions.game, pieces, best >= 0)
    return {
        "n_positions": len(positions),
        "cc_auc": {reader: auc.estimate() for reader, auc in aucs.items()},
        "feature_less": {k: paired(aucs["feature"] - v) for k, v in aucs.items() if k != "feature"},
        "by_concept": table,
        "too_few": [name for name in names if "feature" not in table[name]],
        "pieces": by_piece.estimate() | {"by_concept": by_piece.mean()},
    }


def _histograms(values: np.ndarray, flags: np.ndarray) -> Numbers:
    """Each class's shares, over equal bins from 0 to the largest value."""
    edges = np.linspace(0, max(values.max(), 1e-9), N_BINS + 1)
    shares = (np.histogram(values[rows], edges)[0] / rows.sum() for rows in (flags, ~flags))
    return dict(zip(("positive", "negative"), (s.round(5) for s in shares), strict=True))


def draw(numbers: Numbers) -> dict[str, Any]:
    figure, panels = style.subplots(12, (2.0, 2.15), per_row=6)
    aucs = floats(numbers["pieces"]["by_concept"]).reshape(12, 64)
    titles = [f"{side} {name}" for side in ("my", "their") for name in chess.PIECE_NAMES[1:]]
    for axes, values, title in zip(panels, aucs, titles, strict=True):
        image = draw_squares(axes, values, None, **style.AUC_SCALE)
        axes.set_title(title, fontsize=11)
    figure.colorbar(image, ax=panels, label="AUC", shrink=0.8)
    return {"pieces": figure}
