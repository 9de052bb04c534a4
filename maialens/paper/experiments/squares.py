"""Figure 8: each square's feature for "no longer attacked", against easy and hard negatives.

Most negatives have no piece on the square, so a detector of pieces scores well against them. Hard
negatives have a threat there that the model's move leaves standing.
"""

import chess
import numpy as np
from jaxtyping import Bool

import maialens as ml
from maialens.paper.concept_detectors import NO_FEATURE
from maialens.paper.study import Study
from maialens.reports import Numbers, draw_squares, floats, paired, style

N_POSITIVES, N_NEGATIVES = 200, 1000


def run(study: Study) -> Numbers:
    """Returns the held-out AUCs of the squares' features and baselines, by kind of negative."""
    drawn_for = study.threat_sample[1]
    game, labels, scores = study.threats.scored()
    for_threat = np.pad(drawn_for, ((0, len(game) - len(drawn_for)), (0, 0)))
    of_all_kinds = (np.arange(len(game)) >= len(drawn_for))[:, None]
    positives = _first(for_threat & labels, N_POSITIVES)
    negatives = {"easy": of_all_kinds & ~labels, "hard": for_threat & ~labels}
    best = study.threats.feature
    numbers: Numbers = {"feature": best, "n_positive": positives.sum(0)}
    for kind, rows in negatives.items():
        among = (positives | _first(rows, N_NEGATIVES)) & (best != NO_FEATURE)
        aucs = {
            detector: ml.auc_result(score, labels, game, chess.SQUARE_NAMES, among)
            for detector, score in scores.items()
        }
        numbers[kind] = {
            "auc": {detector: auc.estimate() for detector, auc in aucs.items()},
            "feature_less": {
                k: paired(aucs["feature"] - v) for k, v in aucs.items() if k != "feature"
            },
            "by_square": aucs["feature"].mean(),
            "n_squares": aucs["feature"].mean().count(),
        }
    return numbers


def _first(flags: Bool[np.ndarray, "row 64"], at_most: int) -> Bool[np.ndarray, "row 64"]:
    return flags & (flags.cumsum(0) <= at_most)


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns figure 8."""
    figure, panels = style.subplots(2, (4.8, 4.4))
    titles = {"easy": "Against any position", "hard": "Against threats left standing"}
    for axes, (kind, title) in zip(panels, titles.items(), strict=True):
        aucs = floats(numbers[kind]["by_square"])
        image = draw_squares(axes, aucs, None, **style.AUC_SCALE)
        style.annotate(axes, image, ".2f")
        axes.set_title(title)
    figure.colorbar(image, ax=panels, label="AUC", shrink=0.8)
    return {"figure": figure}
