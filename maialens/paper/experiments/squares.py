"""Figure 8: each square's feature for "no longer attacked", against easy and hard negatives.

Most negatives have no piece on the square, so a detector of pieces scores well against them. Hard
negatives have a threat there that the model's move leaves standing.
"""

from typing import Any

import chess
import numpy as np
import torch
from jaxtyping import Bool

import maialens as ml
from maialens.paper.readers import SQUARES
from maialens.paper.study import Study
from maialens.reports.numbers import Numbers, floats, paired
from maialens.viz import style
from maialens.viz.boards import draw_squares

N_POSITIVES, N_NEGATIVES = 200, 1000


def run(study: Study) -> Numbers:
    readers, (threatened, drawn_for) = study.readers, study.samples.threatened
    parts = readers.read(threatened), study.held_out_readings
    scores = {
        reader: torch.cat([part.scores[reader][:, SQUARES] for part in parts])
        for reader in parts[0].scores
    }
    labels = np.concatenate([part.labels[:, SQUARES] for part in parts])
    game = np.concatenate([threatened.game, study.samples.held_out.game])

    for_threat = np.pad(drawn_for, ((0, len(game) - len(threatened)), (0, 0)))
    of_all_kinds = (np.arange(len(game)) >= len(threatened))[:, None]
    positives = _first(for_threat & labels, N_POSITIVES)
    negatives = {"easy": of_all_kinds & ~labels, "hard": for_threat & ~labels}
    numbers: Numbers = {"feature": readers.feature[SQUARES], "n_positive": positives.sum(0)}
    for kind, rows in negatives.items():
        among = (positives | _first(rows, N_NEGATIVES)) & readers.chosen[SQUARES]
        aucs = {
            reader: ml.auc_result(score, labels, game, chess.SQUARE_NAMES, among)
            for reader, score in scores.items()
        }
        numbers[kind] = {
            "auc": {reader: auc.estimate() for reader, auc in aucs.items()},
            "feature_less": {
                k: paired(aucs["feature"] - v) for k, v in aucs.items() if k != "feature"
            },
            "by_square": aucs["feature"].mean(),
            "n_squares": aucs["feature"].mean().count(),
        }
    return numbers


def _first(flags: Bool[np.ndarray, "row 64"], at_most: int) -> Bool[np.ndarray, "row 64"]:
    return flags & (flags.cumsum(0) <= at_most)


def draw(numbers: Numbers) -> dict[str, Any]:
    figure, panels = style.subplots(2, (4.8, 4.4))
    titles = {"easy": "Against any position", "hard": "Against threats left standing"}
    for axes, (kind, title) in zip(panels, titles.items(), strict=True):
        aucs = floats(numbers[kind]["by_square"])
        image = draw_squares(axes, aucs, None, **style.AUC_SCALE)
        style.annotate(axes, image, ".2f")
        axes.set_title(title)
    figure.colorbar(image, ax=panels, label="AUC", shrink=0.8)
    return {"figure": figure}
