import warnings

import chess
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from maialens import (
    Classes,
    ProbeTraining,
    concepts,
    fit_probe,
    label_concepts,
    probe_levels,
    train_probe,
)
from maialens.analysis.probe_fitting import ConvergenceWarning
from tests.helpers import close

CONCEPT = "has_bishop_pair_mine"


def test_a_linear_probe_is_scikit_learns_on_held_out_games(model, many):
    probe = train_probe(model, many, [CONCEPT, "pawn_on_a1_mine"], "hook_pooled")
    test = np.isin(many.game, probe.auc.data["game"])
    assert test.sum() == len(probe.auc.values) < len(many) / 2
    x, y = (
        model.run_with_cache(many, "pooled")[1]["pooled"].double().numpy(),
        label_concepts(many, CONCEPT)[:, 0],
    )
    spread = x[~test].var(0, ddof=1).mean() ** 0.5
    theirs = LogisticRegression(C=0.1, tol=1e-8, max_iter=2000).fit(x[~test] / spread, y[~test])
    close(
        probe.auc.mean().sel(concept=CONCEPT, labels="true"),
        roc_auc_score(y[test], theirs.decision_function(x[test] / spread)),
        2e-3,
    )
    close(probe.direction(CONCEPT).vector, theirs.coef_[0] / np.linalg.norm(theirs.coef_), 1e-2)
    assert probe.auc.mean().sel(concept="pawn_on_a1_mine").isnull().all()
    with pytest.raises(ValueError, match="too few examples"):
        probe.direction("pawn_on_a1_mine")


def test_the_control_is_at_chance_and_the_direction_steers(model, many):
    probe = train_probe(model, many, "king_on_e1_mine", "hook_board")
    true, shuffled = probe.auc.mean()[0]
    assert true > 0.999
    assert abs(shuffled - 0.5) < 0.1
    assert np.unravel_index(int(probe.direction().vector.argmax()), (8, 8, 18)) == (0, 4, 5)

    def belief(hooks):
        planes = model.run_with_cache(many[:5], "hook_board", fwd_hooks=hooks)[1]["hook_board"]
        return probe.network(planes.permute(0, 2, 3, 1).flatten(1))

    close(
        belief([probe.direction().add(2)]) - belief([]),
        torch.full((5, 1), 2 * probe.network[0].weight.norm()),
        1e-3,
    )


def test_only_an_mlp_reads_a_parity(model, many):
    model.skill_embed.weight.copy_(torch.linspace(-1, 1, 11)[:, None])
    middling = {"middling": abs(many.level - 5) < 3}
    linear, mlp = (
        train_probe(model, many, middling, "skill_self", ProbeTraining(hidden, C=10))
        for hidden in (None, 8)
    )
    assert linear.auc.mean()[0, 0] < 0.7 < 0.99 < mlp.auc.mean()[0, 0]
    with pytest.raises(ValueError, match="no single direction"):
        mlp.direction()


def test_probes_across_levels(model, many):
    result = probe_levels(model, many, CONCEPT, levels=[0, 10])
    close(result.sel(level=10).values, train_probe(model, many.with_elo(2000), CONCEPT).auc.values)
    assert result.axes == ("level", "concept", "labels")


def test_a_part_of_a_split_is_split_afresh(model, many):
    training, _ = many.split(0.75, 0.25)
    assert 0.1 < len(train_probe(model, training, CONCEPT).auc.values) / len(training) < 0.45
    assert min(map(len, training.split(0.7, 0.3))) > 0.1 * len(training)
    with pytest.raises(ValueError, match="another seed"):
        many.split(0.5, 0.5)[0].split(0.5, 0.5)


def test_by_default_a_probe_converges_on_ill_conditioned_activations_and_rare_concepts():
    random = np.random.default_rng(0)
    hidden = random.normal(size=(3000, 40))
    x = 50 + hidden * np.geomspace(1, 0.003, 40)
    y = hidden[:, [0, 20, 30]] + 0.3 * random.normal(size=(3000, 3)) > [0, 2, 0]
    ours, spread = fit_probe(x, y, ProbeTraining(C=100))[0].weight, x.var(0, ddof=1).mean() ** 0.5
    for weights, flags in zip(ours, y.T, strict=True):
        theirs = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-10).fit(
            x / spread, flags
        )
        close(weights * spread, theirs.coef_[0], 0.02 * abs(theirs.coef_).max())
    for cfg in (
        ProbeTraining(max_iterations=3),
        ProbeTraining(batch_size=512, max_iterations=100, lr=0.002),
    ):
        with pytest.warns(ConvergenceWarning, match="max_iterations"):
            fit_probe(x, y[:, :1], cfg)
    with warnings.catch_warnings(action="error"):
        fit_probe(x, y[:, :1], ProbeTraining(batch_size=512, lr=0.1))


def test_two_classes_read_as_flags_do_and_a_cache_as_its_positions(model, many):
    flags = train_probe(model, many, CONCEPT, "pooled")
    labels = Classes(label_concepts(many, CONCEPT).astype(int), [CONCEPT], ["no", "yes"])
    # Two classes share the weights between them, which halves their penalty.
    cache = model.run_with_cache(many, "pooled")[1]
    classes = train_probe(model, cache, labels, "pooled", ProbeTraining(C=0.05))
    close(classes.direction(name="yes").vector, flags.direction().vector, 0.01)
    close(classes.accuracy.mean(), flags.accuracy.mean(), 0.01)
    right = flags.read(cache["pooled"][flags.held_out]).numpy() == labels.values[flags.held_out]
    close(flags.accuracy.values, right, 0)
    with pytest.raises(ValueError, match="An AUC is for flags"):
        _ = classes.auc


def test_a_label_for_each_square_is_of_the_real_board(model, many):
    some = many[::4]
    own_pawns = [
        [b.piece_at(s) == chess.Piece(chess.PAWN, b.turn) for s in chess.SQUARES]
        for b in some.boards
    ]
    probe = train_probe(model, some, {"my pawn": own_pawns}, "hook_board")
    assert probe.accuracy.axes == ("square", "concept")
    assert probe.accuracy.mean().min() == probe.auc.mean().sel(labels="true") == 1
    assert probe.direction().vector.argmax() == 0
    from_the_mover = label_concepts(some, concepts.PIECE_CONCEPTS[:64])
    assert train_probe(model, some, {"x": from_the_mover}, "hook_board").accuracy.mean().min() < 0.9


def test_settings_that_would_be_ignored_or_misread_are_refused():
    for settings in ({"lr": 0.1}, {"hidden": True}, {"C": 0}, {"max_iterations": 0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            ProbeTraining(**settings)
