"""Does a stronger network know more, or use more?

A concept's *features* are its best few detectors, which are picked on the training games by their
mean AUC over all the networks. Each network is then measured in four ways on held-out games.
"""

import numpy as np

import maialens as ml
from maialens.maia1_study.concepts import CONCEPTS, Concept, Examples, Squares, moves_at, on_each
from maialens.maia1_study.study import Study
from maialens.maia1_study.trends import one_of, trends
from maialens.reports import Numbers, across_repeats, draw_series, floats, series, style

N_FEATURES = 5
MEASURES = {
    "probe": "AUC of a linear probe",
    "detected": "AUC of its features",
    "used": "log-odds owed to its features",
    "played": "log-odds of its moves",
}


def run(study: Study) -> Numbers:
    """Returns each measure of each concept by network, and their trends."""
    held_out = Examples(study.networks, study.settings.hook, study.samples.held_out)
    found = {name: _measures(study, one, held_out[one]) for name, one in CONCEPTS.items()}
    lines = [measures[measure] for measures in found.values() for measure in MEASURES]
    tested = trends(floats([line["mean"] for line in lines]).T, list(study.networks))
    for index, line in enumerate(lines):
        line["trend"] = one_of(tested, index)
    return {"concepts": found, "n_features": N_FEATURES}


def _measures(study: Study, concept: Concept, held_out: Squares) -> Numbers:
    training, dictionaries = study.training_examples[concept], study.dictionaries
    features = [list(training.best_features(one, N_FEATURES)) for one in dictionaries]

    def aucs(scores: dict[int, object]) -> Numbers:
        flags, games = held_out.holds[:, None], held_out.positions.game
        found = {elo: ml.auc_result(x, flags, games, [concept.holds]) for elo, x in scores.items()}
        return series(ml.Result.stack("elo", found), "elo")

    detected = [
        aucs({elo: one[elo].encode(x)[:, own].sum(1, True) for elo, x in held_out.vectors.items()})
        for one, own in zip(dictionaries, features, strict=True)
    ]
    removed = _with_features_removed(study, concept, held_out, features)
    owed = removed.change().map(lambda x: -concept.sign * x, "log-odds owed")
    played = removed.baseline().map(lambda x: concept.sign * x, "log-odds")
    used = [series(owed.sel(dictionary=index), "elo") for index in range(len(dictionaries))]
    return {
        "title": concept.title,
        "features": features[0],
        "probe": aucs({elo: training.probes[elo](x) for elo, x in held_out.vectors.items()}),
        "detected": across_repeats(detected, shares=True),
        "used": across_repeats(used),
        "played": series(played, "elo"),
    }


def _with_features_removed(
    study: Study, concept: Concept, held_out: Squares, features: list[list[int]]
) -> ml.Result:
    """The log-odds of the concept's moves where it holds, without its features on that square."""
    rows = np.flatnonzero(held_out.holds)[: study.settings.n_for_use]
    has_choice, moves = moves_at(held_out.positions[rows], held_out.square[rows], concept.end)
    positions, squares = held_out.positions[rows[has_choice]], held_out.square[rows[has_choice]]

    def in_network(elo: int) -> ml.Result:
        def removal(dictionary: int) -> ml.Edit:
            sae = study.dictionaries[dictionary][elo]
            return ml.scale_feature(sae, features[dictionary], 0, square=on_each(squares))

        grid = {"dictionary": range(len(features))}
        return ml.sweep(study.networks[elo], positions, removal, grid, ml.metrics.log_odds(moves))

    return ml.Result.stack("elo", {elo: in_network(elo) for elo in study.networks})


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns a figure with a panel for each measure, and a line for each concept."""
    figure, panels = style.subplots(len(MEASURES), per_row=2)
    for axes, (measure, title) in zip(panels, MEASURES.items(), strict=True):
        lines = {one["title"]: one[measure] for one in numbers["concepts"].values()}
        draw_series(axes, lines, xlabel="the network's rating", title=title)
        axes.legend().remove()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return {"figure": figure}
