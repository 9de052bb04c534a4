"""Every public call, as the laws run it. A new call joins the suite by one row.

A row's function takes a `Subject`, and returns a `Result`, a tensor or an array. Unless the row
says otherwise, that has an entry for each of the subject's `clean` positions.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import maialens as ml
from maialens import Each, edits, metrics
from tests.laws.subjects import FAMILIES

FEW = {"feature": [0, 1, "error"]}


@dataclass(frozen=True)
class Row:
    run: Callable
    needs: str = ""
    """What a model must have, by the names in `FAMILIES`, with commas between."""
    by_position: bool = True
    """False for what is fitted to many positions, or draws at random by their order."""
    tolerance: float = 2e-4
    is_refused_otherwise: bool = True
    """False if it is the row itself, and not the call, that has those needs."""

    def suits(self, family):
        return set(filter(None, self.needs.split(", "))) <= FAMILIES[family]


def on_own_places(s):
    return {s.place: {"own": s.own_places}}


def steered(s, edit):
    return ml.steer(s.model, s.clean, edit).probs


def plane(s):
    return ml.Direction.spanning([s.direction, s.direction.random(0)])


def searched(s):
    where = {"token": Each(s.own_places)} if s.family == "othello" else {"square": "pawn_opponent"}
    options = where | {"steps": 2, "n_random": 1, "test_share": 0.5}
    return ml.find_subspace(s.model, s.clean, s.corrupt, s.hook, 2, s.metric, **options).report


def most_active(s):
    return int(ml.feature_activations(s.model, s.sae, s.many).gt(0).sum(0).argmax())


def features_and_labels(s):
    features = ml.feature_activations(s.model, s.sae, s.many, by_place=True)
    return features, ml.label_concepts(s.many, s.concept)


def collected(s):
    return ml.collect(s.model, s.many, s.hook, pooled=False)[s.hook]


def trained(s):
    cfg = ml.SAETraining(width=6, steps=3, batch_size=16)
    (first,) = ml.train_saes(collected(s), [cfg], device="cpu")
    return torch.stack([first.W_dec, ml.train_sae(collected(s), cfg, device="cpu").W_dec])


def crosscoded(s):
    cfg = ml.SAETraining("standard", width=6, steps=3, batch_size=16)
    crosscoder = ml.train_crosscoder(dict.fromkeys("ab", collected(s)), cfg, device=s.model.device)
    return crosscoder.compare(s.model, s.clean).to_frame().fillna(0)


def tuned(s):
    moves = s.model(s.many).top_index
    return ml.fine_tune(s.model, s.many, moves, steps=2)(s.clean).probs


def gains(s):
    teacher = ml.steer(s.model, s.many, edits.scale(s.hook, 0.5))
    return ml.fine_tune(s.model, s.many, teacher=teacher, parts=s.sae, steps=2).vector


def turned(s):
    _, cache = s.model.run_with_cache(s.clean, s.hook, incl_bwd=True, metric=lambda out: out.value)
    on_board = s.model.to_real_board(cache[f"{s.hook}_grad"], s.clean, s.hook)
    return s.model.from_real_board(on_board, s.clean, s.hook)


def traced(s):
    graph = ml.trace(s.model, s.transcoders, s.clean, s.clean.moves, max_features=4)
    return np.sort(graph.edges["weight"].to_numpy())


def edges_by_role(s):
    # Maia-2's heads work on tokens, of which every position has the same.
    roles = {"own": {0, 1} if s.family == "maia2" else s.own_places}
    return ml.find_circuit(s.model, s.clean, s.corrupt, s.metric, roles=roles, steps=2), roles


def edge_scores(s):
    edges = edges_by_role(s)[0].edges.sort_values(["source", "target", "into", "place"])
    return edges.weight.to_numpy()


def curve_of_edges(s):
    graph, roles = edges_by_role(s)
    return graph.faithfulness(
        s.model, s.clean, s.corrupt, s.metric, roles=roles, sizes=[0, 6], n_random=1
    ).sel(circuit="found")


def explained(s):
    return ml.explain(s.model, s.clean, s.corrupt, s.clean.moves)


def corrupted(s):
    out = s.model(s.clean)
    below = 0.99 * out.probs.amax(1).min().item()
    return s.model(ml.corrupt(s.model, s.clean, out.top_move, below=below, kinds=["remove"])).value


def with_lines(positions):
    """Each position's played move, and then the first reply, from the mover's side."""
    after = positions.push()
    replies = after.move_names(after.legal_mask().argmax(1))
    return positions.with_solutions(zip(positions.moves, replies, strict=True))


def corrupted_around_a_line(s):
    puzzles = with_lines(s.clean)
    below = 0.999 * s.model(puzzles).prob(puzzles.moves).min().item()
    options = {"protect": "solution", "keep_solution": True, "judge": s.model, "tries": 6}
    return s.model(ml.corrupt(s.model, puzzles, below=below, kinds=["move"], **options)).value


def picked_square(s, anchor):
    cfg = ml.ProbeTraining(C=0.5)
    probe = ml.train_probe(
        s.model, s.many, "move_to", s.hook, cfg, which_square=True, anchor=anchor
    )
    return probe.predict(s.model, s.clean)


def pieces_left(s):
    edited = ml.Player(s.model, 1000, edits.scale(s.hook, 0.5))
    match = ml.play_match(edited, ml.Player(s.model, 2000), s.clean, max_plies=4)
    return np.sort([len(game.end().board().piece_map()) for game in match.games])


def stitched(s, steps=0):
    return ml.compare.stitch(s.model, s.model, s.many, s.hook, ridge=1.0, steps=steps)


TABLE = {
    "patch": Row(lambda s: ml.patch(s.model, s.clean, s.corrupt, s.hook, s.place, s.metric)),
    "patch features": Row(lambda s: ml.patch(s.model, s.clean, s.corrupt, s.sae, FEW, s.metric)),
    "patch a direction": Row(
        lambda s: ml.patch(s.model, s.clean, s.corrupt, s.direction, on_own_places(s), s.metric)
    ),
    "patch a subspace": Row(
        lambda s: ml.patch(s.model, s.clean, s.corrupt, plane(s), on_own_places(s), s.metric)
    ),
    "search for a subspace": Row(searched, by_position=False, tolerance=5e-3),
    "patch ratings": Row(lambda s: ml.patch_ratings(s.model, s.clean), "ratings"),
    "paths": Row(lambda s: ml.path_patch(s.model, s.clean, s.corrupt, "k", s.metric), "heads"),
    "attribution": Row(
        lambda s: ml.attribution_patch(s.model, s.clean, s.corrupt, s.hook, s.place, s.metric)
    ),
    "attribution of attention": Row(
        lambda s: ml.attribution_patch(
            s.model, s.clean, s.corrupt, "pattern", ("query", "key"), s.metric
        ),
        "heads",
    ),
    "integrated gradients": Row(
        lambda s: ml.attribution_patch(s.model, s.clean, s.corrupt, s.sae, FEW, s.metric, steps=2)
    ),
    "zero features": Row(lambda s: ml.ablate(s.model, s.clean, s.sae, how="zero")),
    "mean of a role": Row(
        lambda s: ml.ablate(s.model, s.clean, s.hook, on_own_places(s)), "squares"
    ),
    "mean of a direction": Row(lambda s: ml.ablate(s.model, s.even, s.direction)),
    "resample": Row(
        lambda s: ml.ablate(s.model, s.even, s.sae, FEW, how="resample"), by_position=False
    ),
    "a unit as the metric": Row(
        lambda s: ml.ablate(
            s.model,
            s.clean,
            s.sae,
            FEW,
            metrics.activation(s.probe, **{s.place: Each(s.own_places)}),
            how="zero",
        )
    ),
    "sweep": Row(
        lambda s: ml.sweep(
            s.model,
            s.clean,
            lambda amount: ml.add_feature(s.sae, 1, amount, **{s.place: Each(s.own_places)}),
            {"amount": [0, 2]},
        )
    ),
    "steer": Row(
        lambda s: steered(
            s,
            [
                ml.feature_direction(s.sae, 2).add(),
                ml.reconstruction(s.sae),
                ml.scale_feature(s.sae, 0, 3),
                ml.clamp_feature(s.sae, 1, 2.0),
            ],
        )
    ),
    "descend": Row(
        lambda s: steered(
            s, s.probe.descend(Each(s.own_places), *[Each([0] * len(s.clean))] * 2, steps=2)
        )
    ),
    "policy direction": Row(
        lambda s: steered(s, ml.move_direction(s.model, "e2").add()), "linear head"
    ),
    "plays like": Row(
        lambda s: ml.plays_like(
            s.model, s.clean, ml.skill_vector(s.model, s.many).add(), elos=[1000, 2000]
        ),
        "ratings",
    ),
    "lens": Row(lambda s: ml.logit_lens(s.model, s.clean)),
    "logits": Row(lambda s: ml.logit_attribution(s.model, s.clean), "parts"),
    "logits of heads": Row(lambda s: ml.logit_attribution(s.model, s.clean, by="head"), "parts"),
    "logits of features": Row(
        lambda s: ml.logit_attribution(s.model, s.clean, by=s.sae), "square tokens"
    ),
    "removal": Row(lambda s: ml.removal_saliency(s.model, s.clean), "chess"),
    "gradient": Row(lambda s: ml.gradient_saliency(s.model, s.clean), "chess"),
    "gradient of features": Row(
        lambda s: ml.gradient_saliency(s.model, s.clean, hook=s.sae), "chess"
    ),
    "a cached gradient": Row(turned, "chess", is_refused_otherwise=False),
    "attention": Row(lambda s: ml.attention_by_source(s.model, s.clean), "parts"),
    "skill": Row(lambda s: ml.skill_sweep(s.model, s.clean, [0, 10]).prob(), "ratings"),
    "transitions": Row(
        lambda s: ml.transition_points(
            ml.skill_sweep(s.model, s.clean).measure(metrics.best_move_rate())
        ),
        "ratings",
    ),
    "rating grid": Row(lambda s: ml.rating_grid(s.model, s.clean, elos=[900, 2100]), "ratings"),
    "interpolation": Row(lambda s: ml.interpolate_skill(s.model, s.clean, levels=[0.5]), "ratings"),
    "slopes": Row(lambda s: ml.rating_slopes(s.model, s.clean, ("resid_post", 0)), "ratings"),
    "heads' shares": Row(lambda s: explained(s).by("head"), "chess"),
    "squares' shares": Row(lambda s: explained(s).by("square"), "chess"),
    "features' shares": Row(lambda s: explained(s).by("feature", s.sae), "chess"),
    "a rating's shares": Row(
        lambda s: ml.explain_rating(s.model, s.clean, s.clean.moves).by("square"), "ratings"
    ),
    "graph": Row(traced, "circuits", by_position=False),
    "edges": Row(edge_scores, by_position=False),
    "circuits of edges": Row(curve_of_edges, by_position=False),
    "features": Row(lambda s: ml.feature_activations(s.model, s.sae, s.clean, by_place=True)),
    "component": Row(lambda s: ml.feature_activations(s.model, s.direction, s.clean)),
    "prediction": Row(lambda s: s.probe.predict(s.model, s.clean)),
    "promoted moves": Row(
        lambda s: ml.promoted_moves(s.model, s.sae, most_active(s), s.clean), "chess"
    ),
    "top positions": Row(
        lambda s: ml.top_positions(s.model, s.sae, s.many, k=3)[most_active(s)].activations,
        "chess",
        by_position=False,
    ),
    "catalogue": Row(
        lambda s: (
            ml.feature_catalogue(s.model, s.sae, s.many[:6])
            .to_frame()[["density", "auc"]]
            .fillna(0)
        ),
        "chess",
        tolerance=2e-3,
        by_position=False,
    ),
    "matching concepts": Row(
        lambda s: ml.matching_concepts(s.model, s.sae, most_active(s), s.many, s.concept).mean(),
        by_position=False,
        tolerance=2e-3,
    ),
    "AUCs": Row(
        lambda s: np.r_[
            ml.roc_auc(*(pair := features_and_labels(s)))[:, 0],
            ml.best_features(*pair),
            ml.cc_auc(*pair),
            ml.auc_result(pair[0][..., :1], pair[1], s.many, ["a"]).mean(),
        ],
        "chess",
        by_position=False,
        tolerance=2e-3,
    ),
    "mean difference": Row(
        lambda s: ml.mean_difference(s.model, s.many, s.concept, s.hook).vector, by_position=False
    ),
    "probe": Row(
        lambda s: ml.train_probe(s.model, s.many, s.concept, s.hook).direction().vector,
        by_position=False,
        tolerance=2e-2,
    ),
    "probes by level": Row(
        lambda s: ml.probe_levels(s.model, s.many, s.concept, s.hook, levels=[3]).mean()[..., 0],
        "ratings",
        by_position=False,
        tolerance=2e-2,
    ),
    "fitted probe": Row(
        lambda s: (
            ml.fit_probe(*(x.reshape(64 * len(x), -1) for x in features_and_labels(s)))[0].weight
        ),
        "chess",
        by_position=False,
        tolerance=5e-2,
        is_refused_otherwise=False,
    ),
    "encoding": Row(lambda s: ml.position_features(s.sae, collected(s).load()), by_position=False),
    "training": Row(trained, by_position=False, tolerance=2e-3),
    "crosscoder": Row(crosscoded, by_position=False, tolerance=2e-2),
    "scorecard": Row(
        lambda s: ml.scorecard(s.model, s.sae, s.many, s.concept).summary()["mean"],
        by_position=False,
        tolerance=2e-3,
    ),
    "board scores": Row(
        lambda s: ml.board_scores(s.model, s.sae, s.many, s.concept).mean(), by_position=False
    ),
    "names": Row(
        lambda s: ml.name_features(s.model, s.sae, s.many, s.concept, min_f1=2)["f1"],
        by_position=False,
    ),
    "matched features": Row(
        lambda s: ml.match_features(s.sae, s.sae, positions=s.many, models=s.model)[
            "untrained"
        ].fillna(0),
        by_position=False,
        tolerance=2e-3,
    ),
    "a network for each rating": Row(
        lambda s: ml.plays_like(
            {1100: s.model, 1900: s.model}, s.clean.with_elo(1100), edits.scale(s.hook, 0.5)
        ),
        "chess",
        is_refused_otherwise=False,
    ),
    "tuning": Row(tuned, by_position=False, tolerance=2e-3),
    "gains": Row(gains, by_position=False, tolerance=2e-3),
    "CKA": Row(lambda s: ml.compare.similarity(s.model, s.model, s.many), by_position=False),
    "variance explained": Row(
        lambda s: ml.compare.similarity(s.model, s.model, s.many, measure="linear", ridge=0.1),
        by_position=False,
    ),
    "stitch": Row(lambda s: stitched(s, steps=2)(s.clean).probs, by_position=False, tolerance=2e-3),
    "patch through a stitch": Row(
        lambda s: stitched(s).patch(s.clean, s.place, s.metric), by_position=False
    ),
    "corruption": Row(corrupted, "chess", by_position=False),
    "corruption around a line": Row(
        corrupted_around_a_line, "chess", by_position=False, is_refused_otherwise=False
    ),
    "roles of moves": Row(
        lambda s: ml.patch(
            s.model,
            with_lines(s.clean),
            s.corrupt,
            s.hook,
            {"square": {"reply": "solution_2_to", "last": "last_move_to"}},
            s.metric,
        ),
        "chess",
        is_refused_otherwise=False,
    ),
    "which square": Row(
        lambda s: picked_square(s, None), "chess", by_position=False, tolerance=5e-3
    ),
    "which square from an anchor": Row(
        lambda s: picked_square(s, "move_from"), "chess", by_position=False, tolerance=2e-2
    ),
    "counterfactuals": Row(
        lambda s: s.model(ml.counterfactuals(s.clean[0], kinds=["remove"])[0]).value.sort().values,
        "chess",
        is_refused_otherwise=False,
        by_position=False,
    ),
    "match": Row(pieces_left, "chess", by_position=False),
}

EXCEPTIONS = {
    "add_piece": "It runs no model. tests/board/ compares it with python-chess, for both colours.",
    "move_piece": "As for add_piece.",
    "threat_responses": "As for add_piece.",
    "bundled_evaluations": "It gives a path.",
    "bundled_games": "It gives a path.",
    "explore": "It draws what the calls here compute, and is tested in a browser.",
    "feature_names": "It gives the SAE's own dict.",
    "import_authors_saes": "It reads a file.",
    "open_store": "It reads files.",
    "read_evaluations": "It reads a file.",
    "ray_cluster": "tests/test_cluster.py compares runs with it and without.",
    "verify": "It is a set of checks itself.",
}
"""The public functions that neither a row nor a subject calls, and why."""
