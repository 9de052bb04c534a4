"""Does an SAE find the board without labels? CC-AUC on "this square is mine, yours or empty"."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool
from matplotlib.figure import Figure

import maialens as ml
from maialens.reports import Numbers, floats, paired, style
from maialens_adapters.othello import SQUARE_NAMES, Games, draw_board, label_boards, rules
from maialens_adapters.othello.labels import NAMES
from maialens_adapters.othello.study.study import Study

CONCEPTS = [f"{square} {side}" for side in NAMES["side"] for square in SQUARE_NAMES]
_N_GAMES = 300
"""The most games on which each concept's feature is chosen, and the most on which it is scored."""


def run(study: Study) -> Numbers:
    """Train an SAE on one stream, and score its features as detectors of the board's concepts.

    Args:
        study: The model, with its games and probes.

    Returns:
        Its scorecard, and its CC-AUC beside those of raw dimensions and of an untrained model's
        SAE.
    """
    layer = (2 * len(study.layers) - 1) // 3
    hook, training = study.hooks[layer], study.games[~study.held_out]
    parts = training[:_N_GAMES], study.test_games[:_N_GAMES]
    choosing, scoring = (_flags_of(games)[_present(games)] for games in parts)
    game = parts[1].game.repeat(parts[1].n_inputs)

    def scored(features: list[torch.Tensor]) -> ml.Result:
        best = ml.best_features(features[0], choosing)
        return ml.auc_result(features[1][:, best], scoring, game, CONCEPTS, best >= 0)

    aucs, cfg = {}, replace(study.settings.sae, seed=study.settings.seed)
    for name, model in (("untrained", study.untrained), ("feature", study.model)):
        activations, *others = (
            ml.collect(model, games, hook, pooled=False)[hook] for games in (training, *parts)
        )
        sae, vectors = (
            ml.train_sae(activations, cfg, device=model.device),
            [one.load() for one in others],
        )
        aucs[name] = scored([ml.position_features(sae, x) for x in vectors])
    aucs["dimension"] = scored([torch.cat([x, -x], dim=1) for x in vectors])

    prefixes = study.prefixes("reported", _N_GAMES, (5, 50))
    card = ml.scorecard(
        study.model,
        sae,
        prefixes,
        dict(zip(CONCEPTS, np.moveaxis(_flags_of(prefixes), -1, 0), strict=True)),
    )
    groups = {
        "all": CONCEPTS,
        "empty": CONCEPTS[:64],
        "centre": [CONCEPTS[side + square] for side in (64, 128) for square in rules.CENTRE],
        "outside": [CONCEPTS[side + square] for side in (64, 128) for square in rules.PLAYABLE],
    }
    return {
        "layer": layer,
        "scorecard": card.summary().to_dict("index"),
        "cc_auc": {
            name: {group: aucs[name].sel(concept=some).estimate() for group, some in groups.items()}
            for name in ("feature", "dimension", "untrained")
        },
        "feature_less": {
            name: paired(aucs["feature"] - aucs[name]) for name in ("dimension", "untrained")
        },
        "by_concept": aucs["feature"].mean(),
    }


def _flags_of(games: Games) -> Bool[np.ndarray, "game token concept"]:
    return np.concatenate([label_boards(games).values == side for side in range(3)], axis=-1)


def _present(games: Games) -> Bool[np.ndarray, "game token"]:
    return np.arange(games.n_inputs.max()) < games.n_inputs[:, None]


def draw(numbers: Numbers) -> dict[str, Figure]:
    """Draw the AUC of each concept's best feature on three boards.

    Args:
        numbers: What `run` gave.

    Returns:
        The figure, as `figure`.
    """
    figure, panels = style.subplots(3, (3.1, 3.0))
    for axes, side, aucs in zip(
        panels, NAMES["side"], floats(numbers["by_concept"]).reshape(3, 64), strict=True
    ):
        image = draw_board(axes, aucs, **style.AUC_SCALE)
        axes.set_title(side)
    figure.colorbar(image, ax=panels, label="AUC", shrink=0.8)
    return {"figure": figure}
