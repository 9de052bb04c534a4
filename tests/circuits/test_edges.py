"""`find_circuit`, against TransformerLens and the other kinds of patching."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import maialens as ml
from maialens import edits, metrics
from maialens.circuits import edge_study
from maialens_adapters.othello import Games
from tests.circuits.lens_edges import LABELS, in_transformer_lens, lens, lens_scores
from tests.helpers import close
from tests.laws.subjects import FAMILIES, subject_of

KEY, STEPS = [*LABELS, "place"], 8


def pair_of(s):
    return s.model, s.clean, s.corrupt, s.metric


@cache
def graph_of(family):
    return ml.find_circuit(*pair_of(subject_of(family)), steps=STEPS)


def weights(graph):
    return graph.edges.set_index(KEY).weight.sort_index()


def patched(family, query):
    """The real effects of some edges."""
    graph = graph_of(family)
    some = replace(graph, edges=graph.edges.query(query))
    return some.verify(*pair_of(subject_of(family)), k=len(some.edges)).sort_index()


def both_ways(analysis, s, *args):
    gained, lost = (
        analysis(s.model, s.clean, s.corrupt, *args, s.metric, direction=way).change().mean()
        for way in ("denoise", "noise")
    )
    return (gained - lost) / 2


def test_scores_and_patched_circuits_are_transformer_lenses():
    s = subject_of("othello").with_model()
    torch.manual_seed(0)
    for name, weight in s.model.named_parameters():
        weight += 0.3 * torch.randn_like(weight) * ("ln" in name or "bias" in name)
    clean, corrupt = (Games.random(2, seed).prefix(5) for seed in (3, 4))
    theirs, tokens = (
        in_transformer_lens(s.model),
        [torch.tensor(g.inputs) for g in (clean, corrupt)],
    )

    def logit(logits):
        return logits[0, -1, 10]

    expected = lens_scores(theirs, *tokens, logit)
    expected["place"] = np.where(expected.token == 4, "last", "elsewhere")
    roles = {"last": {4}}
    graph = ml.find_circuit(s.model, clean, corrupt, s.metric, roles=roles, steps=None)
    pd.testing.assert_series_equal(weights(graph), expected.groupby(KEY).weight.sum(), atol=1e-4)

    sizes = [25, 60]
    curve = graph.faithfulness(s.model, clean[:1], corrupt[:1], s.metric, roles=roles, sizes=sizes)
    for size in sizes:
        circuit = expected.merge(graph.top(size).edges[KEY]).edge.tolist()
        recovered = lens.faithfulness(theirs, *(x[:1] for x in tokens), logit, circuit).recovered
        assert abs(recovered - 1) > 0.01 < abs(recovered)
        close(curve.normalized().sel(edges=size, circuit="found").mean(), recovered, 1e-3)


@pytest.mark.parametrize("family", ["maia1", "maia2"])
def test_the_edges_from_the_inputs_sum_to_the_gap_in_a_plain_stream(family):
    s, graph = subject_of(family), graph_of(family)
    whole = ml.patch(s.model, s.clean, s.corrupt, s.model.residual_streams[-1], (), s.metric)
    from_inputs = graph.edges.weight[graph.edges.source.isin(["input", "rating"])].sum()
    close(graph.scores["gap"], whole.change().mean())
    close([from_inputs / graph.scores["gap"], graph.scores["attributed"]], [1, 1], 0.02)


def test_the_inputs_edges_sum_to_its_integrated_gradient_through_each_runs_own_norms():
    s = subject_of("othello")
    whole = ml.attribution_patch(
        s.model, s.clean, s.corrupt, "hook_embed", (), s.metric, steps=STEPS
    )
    close(graph_of("othello").nodes.weight["input"] / whole.change().mean().item(), 1, 1e-3)


@pytest.mark.parametrize("family", ["maia3", "leela"])
def test_the_edges_into_a_reader_sum_to_its_whole_change_through_the_post_norms(family):
    s = subject_of(family)
    edges = ml.find_circuit(*pair_of(s), steps=None).edges
    for hook, over, query in [
        (("mlp_in", 1), (), "target == '1/mlp'"),
        (("k_input", 1), {"head": [1]}, "target == '1/head1' and into == 'k'"),
        (("geometry", 1), (), "source == '1/geometry'"),
    ]:
        expected = ml.attribution_patch(s.model, s.clean, s.corrupt, hook, over, s.metric)
        # That estimate is added to the metric, and so has the metric's rounding.
        close(edges.query(query).weight.sum(), change := expected.change().mean().item(), 3e-7)
        assert abs(change) > 3e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_all_edges_give_the_clean_run_and_none_the_corrupt(family):
    s, graph = subject_of(family), graph_of(family)
    sizes, logits = [0, len(graph.edges)], s.model(s.clean).policy_logits
    distance = metrics.per_position(lambda out, x: (out.policy_logits - x).abs().amax(1), logits)
    found = graph.faithfulness(s.model, s.clean, s.corrupt, distance, sizes=sizes, n_random=1)
    expected = (s.model(s.corrupt).policy_logits - logits).abs().amax(1)
    assert expected.min() > 1e-3
    close(found.sel(edges=0).values, expected[:, None].expand(-1, 2))
    close(found.sel(edges=sizes[1]).values, np.zeros((4, 2)))


def test_which_moves_are_legal_is_no_part_of_the_gap():
    s, graph = subject_of("othello"), graph_of("othello")
    odds = metrics.log_odds()
    curve = graph.faithfulness(
        s.model, s.clean, s.corrupt, odds, sizes=[len(graph.edges)], n_random=0
    )
    close(curve.sel(circuit="found").values[:, 0], odds(s.model(s.clean)), 1e-3)


@pytest.mark.parametrize("family", ["maia2", "maia3", "leela", "othello"])
def test_one_patched_edge_is_a_path_patch(family):
    expected = both_ways(ml.path_patch, subject_of(family), "v").sel(layer=0, to_layer=1, to_head=0)
    found = patched(
        family, "source.str.startswith('0/head') and target == '1/head0' and into == 'v'"
    )
    assert abs(expected).max() > 1e-4
    close(found.patched, expected, 1e-5)


@pytest.mark.parametrize(
    ("family", "hook", "source"),
    [("maia2", "q_skill", "rating"), ("maia3", "geometry", "1/geometry")],
)
def test_an_edge_from_outside_the_stream_is_a_patch_of_that_head(family, hook, source):
    expected = both_ways(ml.patch, subject_of(family), (hook, 1), "head")
    found = patched(family, f"source == '{source}' and target.str.startswith('1/head')")
    assert abs(expected).max() > 1e-5
    close(found.patched, expected, 2e-6)


@pytest.mark.parametrize(
    ("family", "query"),
    [
        ("maia1", "weight != 0"),
        ("maia3", "source == 'rating'"),
        ("leela", "target == '1/geometry'"),
    ],
)
def test_scores_are_close_to_real_effects(family, query):
    found = patched(family, query)
    assert np.linalg.norm(found.estimate - found.patched) < 0.3 * np.linalg.norm(found.patched)


@pytest.mark.parametrize("family", ["maia2", "maia3"])
def test_a_board_and_a_rating_each_have_their_own_edges(family):
    s = subject_of(family)
    rerated = ml.find_circuit(s.model, s.clean, s.clean.with_elo(900)).nodes.influence
    altered = ml.find_circuit(s.model, s.clean.with_elo(1000), s.corrupt, s.metric).nodes.influence
    assert (
        max(rerated["input"], altered["rating"]) < 1e-4 < min(rerated["rating"], altered["input"])
    )


@pytest.mark.parametrize("family", ["maia1", "maia3"])
def test_roles_split_each_edge_and_are_on_the_real_board(family):
    s = subject_of(family)
    roles = {"pawns": "pawn_opponent", "corner": {"a1", "b2"}}
    split, whole = (ml.find_circuit(*pair_of(s), roles=r, steps=None) for r in (roles, None))
    close(weights(split).groupby(LABELS).sum(), weights(whole), 1e-6)
    ends = {"source == 'input'": ("cnn.hook_stem", "square")}
    if family == "maia3":
        ends = {"target == '0/mlp'": (("mlp_in", 0), "square")}
        ends |= {"source == '0/geometry'": (("geometry", 0), "query")}
    for query, (hook, axis) in ends.items():
        over = {axis: {"pawns": "pawn_opponent"}}
        expected = ml.attribution_patch(s.model, s.clean, s.corrupt, hook, over, s.metric)
        found = split.edges.query(f"{query} and place == 'pawns'").weight.sum()
        close(found, change := expected.change().mean().item(), 3e-7)
        assert abs(change) > 3e-6
    with pytest.raises(ValueError, match="roles of your own"):
        split.faithfulness(*pair_of(s))
    with pytest.raises(ValueError, match="Pass the roles that it was found with"):
        split.faithfulness(*pair_of(s), roles=["move_to"])


def test_overlapping_roles_keep_the_graphs_order():
    s, roles = subject_of("maia3"), {"to": "move_to", "empty": "empty"}
    graph = ml.find_circuit(*pair_of(s), roles=roles, steps=1)
    graph = replace(graph, edges=graph.edges.query("place == 'to'"))
    flags = {name: ml.label_concepts(s.clean, roles[name]) for name in reversed(roles)}

    def tested(roles):
        curve = graph.faithfulness(*pair_of(s), sizes=[len(graph.edges)], roles=roles, n_random=0)
        return curve.change().values, graph.verify(*pair_of(s), k=1, roles=roles).patched

    for given in (dict(reversed(roles.items())), flags):
        for ours, expected in zip(tested(given), tested(None), strict=True):
            close(ours, expected, 0)
    for others in ({"to": "move_to"}, roles | {"king": "king_mine"}, roles | {"to": "move_from"}):
        with pytest.raises(ValueError, match="Pass the roles"):
            tested(others)


def test_a_graph_knows_what_it_scored(tmp_path):
    s = subject_of("maia2")
    model, *pair = s.model, s.clean.with_elo(2000), s.clean.with_elo(1000)
    first, last = ([str(list(b.legal_moves)[i]) for b in s.clean.boards] for i in (0, -1))
    named, of_value, default = (
        ml.Graph.load(ml.find_circuit(model, *pair, metric).save(tmp_path / "graph.json"))
        for metric in (metrics.log_odds(first), metrics.value(), None)
    )
    for call in (
        lambda: named.verify(model, *pair, k=1),
        lambda: named.verify(model, *pair, metrics.log_odds(last), k=1),
        lambda: named.faithfulness(model, *pair),
        lambda: of_value.faithfulness(model, *pair),
        lambda: default.verify(model, *pair, metrics.log_odds(first), k=1),
    ):
        with pytest.raises(ValueError, match="Pass the metric"):
            call()
    some = named.verify(model, *(x[2:] for x in pair), metrics.log_odds(first[2:]), k=1)
    meant = of_value.faithfulness(model, *pair, metrics.log_odds(), sizes=[1], n_random=0)
    assert (some.n.item(), meant.name) == (2, "log-odds")


def test_rounds_and_plain_functions_change_nothing_and_undefined_positions_do_not_count(
    monkeypatch,
):
    s = subject_of("maia3")
    expected = ml.find_circuit(s.model, s.clean[:3], s.corrupt[:3], metrics.value())
    monkeypatch.setattr(edge_study, "_SCORES_AT_ONCE", 1)
    small, counted = s.with_model(batch_size=1).model, torch.tensor([1, 1, 1, 0]).bool()

    def value(out, counted=counted):
        return out.value.where(counted, torch.nan)

    for metric in (value, metrics.per_position(value, counted)):
        found = ml.find_circuit(small, s.clean, s.corrupt, metric)
        close(weights(found), weights(expected), 1e-6)
        close(found.scores["gap"], expected.scores["gap"], 1e-6)


def test_an_interval_is_that_of_a_result_of_the_same_numbers():
    s, metric = subject_of("maia2"), metrics.value()
    clean, corrupt = s.many[:8].with_elo(2000), s.many[:8].with_elo(1000)
    edge = (graph := ml.find_circuit(s.model, clean, corrupt, metric, steps=1)).edges.iloc[0]
    each = [
        weights(ml.find_circuit(s.model, *one, metric, steps=1))[*edge[KEY]]
        for one in zip(clean, corrupt, strict=True)
    ]
    expected = ml.Result.of("weight", each, clean).estimate()
    found = [edge.weight, edge.low, edge.high]
    np.testing.assert_allclose(found, [expected[x] for x in ("mean", "low", "high")], rtol=1e-3)
    assert graph.edges.query("source == 'input'").high.eq(0).all()


def test_a_real_circuit_beats_random_ones_on_other_games(mini, many, tmp_path):
    some = many[many.legal_mask().sum(1) > 1][::8]
    finding, held_out = ((p.with_elo(2000), p.with_elo(1000)) for p in some.split(0.5, 0.5))
    graph = ml.find_circuit(mini, *finding)
    curve = graph.faithfulness(mini, *held_out, sizes=[1, 20], n_random=3)
    assert (curve.fewest_edges(0.8), curve.against_random().beaten[20]) == (20, 3)
    close(curve.sel(circuit="random").values, curve.controls.values.mean(-1))
    with pytest.raises(ValueError, match="Test larger ones"):
        curve.fewest_edges(2)
    loaded = ml.Result.load(curve.save(tmp_path / "curve.nc"))
    assert (loaded.fewest_edges(0.8), loaded.about) == (20, curve.about)
    pd.testing.assert_frame_equal(loaded.against_random(), curve.against_random())
    alone = graph.faithfulness(mini, *held_out, sizes=[1, 20], n_random=0)
    alone = ml.Result.load(alone.save(tmp_path / "curve.nc"))
    close(alone.values, curve.sel(circuit=["found"]).values)
    with pytest.raises(ValueError, match="No random circuits"):
        alone.against_random()
    (axes,) = loaded.normalized().plot().axes
    close(axes.lines[0].get_ydata(), curve.normalized().sel(circuit="found").mean())


@pytest.mark.parametrize("family", ["leela", "othello"])
def test_a_graph_opens_whole_and_can_still_be_tested(family, tmp_path):
    graph = graph_of(family).top(12)
    loaded = ml.Graph.load(graph.save(tmp_path / "graph.json"))
    assert (type(loaded), loaded.about) == (type(graph), graph.about)
    pd.testing.assert_frame_equal(loaded.nodes, graph.nodes)
    pd.testing.assert_frame_equal(loaded.to_frame(), graph.edges)
    assert {*graph.nodes.index} == {*graph.edges.source, *graph.edges.target, "logit"}
    ours, theirs = (
        g.faithfulness(*pair_of(subject_of(family)), n_random=1) for g in (graph, loaded)
    )
    assert ours.data.edges.values.tolist() == [0, 1, 2, 5, 10, 12]
    close(ours.values, theirs.values, 0)


def test_what_would_give_a_wrong_number_is_refused():
    s, graph = subject_of("maia2"), graph_of("maia2")
    model, *pair = pair_of(s)[:3]
    inner = metrics.activation(s.direction)
    for message, call in {
        "must differ in something": lambda: ml.find_circuit(model, s.clean, s.clean),
        "must be 1 or more": lambda: ml.find_circuit(*pair_of(s), steps=0),
        "ends at the model's output": lambda: ml.find_circuit(model, *pair, inner),
        "no gradient": lambda: ml.find_circuit(model, *pair, metrics.best_move_rate(s.clean.moves)),
        "not on squares": lambda: ml.find_circuit(*pair_of(s), roles={"to": "move_to"}),
        "from 0 to 81": lambda: graph.faithfulness(*pair_of(s), sizes=[82]),
        "whole numbers": lambda: graph.faithfulness(*pair_of(s), sizes=[0.5]),
        "other weights": lambda: graph.faithfulness(*pair_of(subject_of("maia3"))),
        "exchanged": lambda: graph.verify(model, *pair[::-1], pair_of(s)[3]),
        "Pass the metric": lambda: graph.verify(model, *pair, metrics.value()),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with model.hooks([edits.scale(("resid_mid", 0), 2)]), pytest.raises(ValueError, match="hooks"):
        ml.find_circuit(*pair_of(s))


def test_a_stream_that_is_not_the_sum_of_its_parts_is_refused():
    s = subject_of("maia2").with_model()
    stages = s.model.blocks[0].stages
    s.model.blocks[0].stages = lambda context: [*stages(context), lambda x: 2 * x]
    with pytest.raises(ValueError, match="would not account for it"):
        ml.find_circuit(*pair_of(s))
