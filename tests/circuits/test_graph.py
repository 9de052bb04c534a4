import copy

import chess
import numpy as np
import pandas as pd
import pytest
import torch

import maialens as ml
from maialens import Each, edits
from tests.circuits.conftest import rated, transcoders_of
from tests.helpers import close, mirrored_move


@pytest.fixture(scope="module")
def transcoders(net, many):
    return transcoders_of(net, many[::40], skip=True, steps=60, lr=0.02)


@pytest.fixture(scope="module")
def position(positions):
    return positions[~positions.white_to_move][0]


@pytest.fixture(scope="module")
def graph(net, transcoders, position):
    return ml.trace(net, transcoders, position, position.moves, keep=0.97, examples=position)


def token_of(place):
    """With Black to move."""
    return (
        int(place[6:])
        if place.startswith("token")
        else chess.square_mirror(chess.parse_square(place))
    )


class FrozenByHooks:
    """The frozen model, from TransformerLens's hooks alone."""

    def __init__(self, model, transcoders, position):
        self.model, self.transcoders, self.position = model, transcoders, position
        self.cache = model.run_with_cache(position, lambda name: True)[1]

    def written(self, node):
        transcoder, x = self.transcoders[node.layer], self.cache["mlp_in", node.layer]
        at, vector = token_of(node.place), torch.zeros_like(x)
        if node.kind == "error":
            vector[0, at] = (self.cache["mlp_out", node.layer] - transcoder(x))[0, at]
        else:
            vector[0, at] = (
                transcoder.encode(x)[0, at, node.feature] * transcoder.W_dec[node.feature]
            )
        return vector

    def run(self, layer, vector, more=()):
        hooks, seen = (
            [
                (
                    lambda n: n.endswith(("pattern", "hook_scale")),
                    lambda x, hook: self.cache[hook.name],
                )
            ],
            {},
        )
        for i, transcoder in enumerate(self.transcoders):

            def write(x, hook, i=i, skip=transcoder.W_skip):
                return (
                    self.cache[hook.name]
                    + (seen[i] - self.cache["mlp_in", i]) @ skip.T
                    + vector * (i == layer)
                )

            hooks += [
                (("mlp_in", i), lambda x, hook, i=i: seen.update({i: x})),
                (("mlp_out", i), write),
            ]
        return self.model.run_with_hooks(self.position, [*hooks, *more]), seen

    def effect(self, target, run):
        """Of the source's part on the target. `run` takes how many times to add that part."""
        (up, seen_up), (down, seen_down) = run(1), run(-1)
        if target.kind == "feature":
            change = (seen_up[target.layer] - seen_down[target.layer])[
                0, token_of(target.place)
            ] / 2
            return change @ self.transcoders[target.layer].W_enc[:, target.feature]
        change, move = (up.policy_logits - down.policy_logits)[0] / 2, self.position.played[0]
        others = up.legal[0].index_fill(0, torch.tensor(move), False)
        # Where the logit is a product of two squares' vectors, each has half.
        return (change[move] - change[others].mean()) / (1 if hasattr(self.model, "cnn") else 2)


@pytest.mark.parametrize("net", ["maia2", "maia3"], indirect=True)
def test_each_edge_is_the_effect_of_scaling_its_source_in_the_frozen_model(
    net, transcoders, position
):
    graph = ml.trace(net, transcoders, position, position.moves, keep=1, max_features=32)
    frozen, nodes = FrozenByHooks(net, transcoders, position), graph.nodes
    inner = graph.edges[nodes.layer[graph.edges.source].to_numpy() >= 0]
    kinds = inner.assign(a=nodes.kind[inner.source].array, b=nodes.kind[inner.target].array)
    assert kinds.groupby(["a", "b"]).ngroups == 4
    for edge in kinds.sort_values("influence").groupby(["a", "b"]).tail(8).itertuples():
        source, target = nodes.loc[edge.source], nodes.loc[edge.target]
        vector = frozen.written(source)
        effect = frozen.effect(target, lambda n, s=source, v=vector: frozen.run(s.layer, n * v))
        close(edge.weight, effect, 1e-5 + 1e-3 * abs(edge.weight))
        for (layer, head), weight in edge.heads.items():

            def through(n, layer=layer, head=head, source=source, vector=vector):
                kept, z = {}, ("z", layer)
                frozen.run(source.layer, n * vector, [(z, lambda x, hook: kept.update(z=x))])
                return frozen.run(0, 0, [edits.replace(z, Each(kept["z"]), head=head)])

            close(weight, frozen.effect(target, through), 1e-5 + 1e-3 * abs(weight))
    assert inner.heads.map(len).any()


def test_without_biases_the_inputs_and_errors_sum_to_every_node(many, position):
    model = rated("maia3")
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.zero_()
    transcoders = transcoders_of(model, many[::40], skip=True)
    for transcoder in transcoders:
        transcoder.b_dec.zero_()
        transcoder.b_enc.zero_()
    graph = ml.trace(model, transcoders, position, position.moves, keep=1, max_features=999)
    arriving = graph.edges.groupby("target").weight.sum()
    assert len(arriving) > 100
    close(arriving, graph.nodes.activation[arriving.index])
    assert graph.scores["traced"] == pytest.approx(1)
    assert {"rating@mover", "rating@opponent"} <= {*graph.nodes.index}


def test_a_colour_mirror_gives_the_mirrored_graph(rated_net, many, position):
    transcoders, move = transcoders_of(rated_net, many[::40]), position.moves[0]
    ours, theirs = (
        ml.trace(rated_net, transcoders, ml.Positions.from_fens(board, 1500), own).edges
        for board, own in (
            (position.boards[0], move),
            (position.boards[0].mirror(), mirrored_move(move)),
        )
    )
    for end in ("source", "target"):
        theirs[end] = theirs[end].str.replace(
            r"@([a-h])([1-8])", lambda m: f"@{m[1]}{9 - int(m[2])}", regex=True
        )
    ours, theirs = (
        edges.set_index(["source", "target"]).weight.sort_index() for edges in (ours, theirs)
    )
    pd.testing.assert_series_equal(ours, theirs, atol=1e-5)


def test_a_planted_circuit_is_found_and_nothing_else(many):
    """d5 feeds feature 0 of layer 0, which head 1.0 carries to feature 1 of layer 1."""
    model, position = rated("maia2"), many[many.white_to_move][50]
    transcoders = transcoders_of(model, many[::40], k=1)
    for name, weight in model.named_parameters():
        if not name.startswith("cnn"):
            weight.fill_(1) if weight.ndim == 1 and name.endswith("weight") else weight.zero_()
    model.cnn.out.norm.weight.zero_()
    model.cnn.out.norm.bias.copy_(torch.eye(8)[2])
    ways = torch.eye(32)[::2] - torch.eye(32)[1::2]
    model.embed.weight[:, chess.D5] = ways[0]
    attn = model.blocks[1].attn
    attn.qkv.weight.view(3, -1, 32)[2, 0], attn.out.weight[:, 0] = ways[1], ways[2]
    model.policy_head.weight[position.played[0]] = ways[3]
    for layer, (block, transcoder) in enumerate(zip(model.blocks, transcoders, strict=True)):
        for weight in transcoder.parameters():
            weight.zero_()
        reads, writes = ways[2 * layer], ways[2 * layer + 1]
        transcoder.W_enc[:, layer], transcoder.W_dec[layer] = reads, writes
        transcoder.cfg.metadata.model_fingerprint, transcoder.cfg.metadata.hook_name = (
            None,
            f"blocks.{layer}.ln2.hook_normalized",
        )
        block.mlp.act_fn = torch.relu
        block.mlp.up.weight[0], block.mlp.down.weight[:, 0] = reads, writes
    graph = ml.trace(model, transcoders, position, position.moves, keep=0.9999)
    last = [f"1/1@token {token}" for token in range(8)]
    assert graph.nodes.index.tolist() == ["input@d5", "0/0@token 2", *last, "logit"]
    edges = graph.to_frame().set_index(["source", "target"])
    assert len(edges) == 17
    assert edges.loc["0/0@token 2", ["layer", "head"]].to_numpy().tolist() == [[1, 0]] * 8
    close(edges.loc["0/0@token 2", "direct"], np.zeros(8))
    close(list(graph.scores.values()), [1, 1, 1])
    tested = graph.faithfulness(model, transcoders, position, position.moves).sel(circuit="traced")
    close(tested.mean(), [0, graph.nodes.activation["logit"]])


def test_an_averaged_graph_is_the_mean_of_its_positions_by_role(
    net, transcoders, positions, monkeypatch
):
    monkeypatch.setattr(net, "batch_size", 4)
    some, roles = positions[:6], {"from": "move_from", "king": "king_mine"}
    graph = ml.trace(net, transcoders, some, some.moves, roles=roles, max_features=12)
    edges = graph.edges.set_index(["source", "target"])
    singles = [
        ml.trace(net, transcoders, one, one.moves, roles=roles, keep=1, max_features=999).edges
        for one in some
    ]
    singles = [one.set_index(["source", "target"]).reindex(edges.index) for one in singles]
    each = np.array([one.weight.fillna(0) for one in singles])
    assert {*graph.nodes.place[graph.nodes.kind == "input"]} <= {"from", "king", "elsewhere"}
    to_logit = edges.index.get_level_values("target") == "logit"
    close(edges.weight[to_logit], each.mean(0)[to_logit], 1e-5)
    close(edges.weight, each.mean(0), 1e-4)
    bounds = ml.Result.of("edge", each, some, {"edge": range(len(edges))}).interval()
    close(edges[["low", "high"]].T, bounds, 1e-3)
    through = np.mean(
        [[sum(h.values()) if isinstance(h, dict) else 0 for h in one.heads] for one in singles], 0
    )
    close([sum(heads.values()) for heads in edges.heads], through, 1e-4)


def test_faithfulness_edits_the_real_model(net, transcoders, position, graph):
    tested = graph.faithfulness(net, transcoders, position, position.moves).change()
    features, removal = graph.nodes[graph.nodes.kind == "feature"], []
    for node in features.itertuples():
        at = {"token": int(node.place[6:])} if hasattr(net, "cnn") else {"square": node.place}
        removal.append(ml.scale_feature(transcoders[node.layer], node.feature, 0, **at))
    change = (ml.steer(net, position, removal).policy_logits - net(position).policy_logits)[0]
    others = torch.tensor(position.legal_mask()[0]).index_fill(
        0, torch.tensor(position.played), False
    )
    close(
        tested.sel(edit="remove", circuit="traced").values,
        [change[position.played[0]] - change[others].mean()],
    )
    assert not tested.sel(edit="remove", circuit="no features").values.any()
    with pytest.raises(ValueError, match="other transcoders"):
        graph.faithfulness(net, transcoders[0], position, position.moves)
    with pytest.raises(ValueError, match="traced without against"):
        graph.faithfulness(net, transcoders, position, position.moves, against=position.moves)


def test_faithfulness_turns_a_graphs_squares_for_the_other_colour(rated_net, many, position):
    net, transcoders = rated_net, transcoders_of(rated_net, many[::40], steps=60, lr=0.02)
    graph = ml.trace(net, transcoders, position, position.moves, keep=0.97)
    board, move = position.boards[0], position.moves[0]
    twins = ml.Positions.from_fens([board, board.mirror()], 1500)
    tested = graph.faithfulness(net, transcoders, twins, [move, mirrored_move(move)]).change()
    assert abs(tested.sel(edit="remove", circuit="traced").values).min() > 0
    close(*tested.values)


def test_faithfulness_tests_against_each_random_circuit(net, transcoders, positions):
    some = positions[positions.legal_mask().sum(1) > 1]
    graph = ml.trace(net, transcoders, some, some.moves, max_features=32, keep=0.95)
    tested = graph.faithfulness(net, transcoders, some, some.moves, n_random=4)
    close(tested.controls.averaged("circuit").values, tested.sel(circuit="random").values, 1e-5)
    table, means = tested.against_random(), tested.controls.mean()
    lead = tested.sel(circuit="traced") - tested.sel(circuit="random")
    close(table["mean"].to_numpy(), lead.mean(), 1e-5)
    assert (table.high - table["mean"] >= 3.18 * means.std("circuit", ddof=1).values).all()


NOT_LISTED = {
    "smooth": lambda x: torch.ops.aten.gelu(x),
    "without a gradient": lambda x: x + x.detach().sign(),
    "a power": lambda x: x**2,
}


@pytest.mark.parametrize("name", NOT_LISTED)
def test_an_operation_that_cannot_be_frozen_is_refused(name, many, position):
    model = rated("maia3")
    model.blocks[0].mlp.act_fn = NOT_LISTED[name]
    with pytest.raises(ValueError, match="cannot be frozen"):
        ml.trace(model, [], position, position.moves)
    # A transcoder takes the place of that MLP.
    assert len(
        ml.trace(model, transcoders_of(model, many[::40])[0], position, position.moves).edges
    )


@pytest.mark.parametrize("net", ["maia3"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_transcoders_may_have_any_precision(net, transcoders, position, graph, dtype):
    others = [copy.deepcopy(one).to(dtype) for one in transcoders]
    with torch.inference_mode():
        found = ml.trace(net, others, position, position.moves, keep=0.97)
    ours, theirs = (g.edges.set_index(["source", "target"]).weight for g in (found, graph))
    # Rounding can change which features are active, and so which edges there are.
    largest = theirs.abs().nlargest(20).index.intersection(ours.index)
    assert len(largest) >= (20 if dtype == torch.float64 else 15)
    close(ours[largest], theirs[largest], 0.03 * theirs.abs().max())
    tested, expected = (
        g.faithfulness(net, own, position, position.moves).change().sel(circuit="no features")
        for g, own in ((found, others), (graph, transcoders))
    )
    close(tested.values, expected.values, 0.03 * abs(expected.values).max())


def test_a_graph_is_saved_and_leaves_other_files_alone(graph, tmp_path):
    loaded = ml.Graph.load(graph.save(tmp_path / "graph.json"))
    pd.testing.assert_frame_equal(loaded.to_frame(), graph.to_frame(), check_dtype=False)
    pd.testing.assert_frame_equal(loaded.nodes, graph.nodes, check_dtype=False)
    assert (loaded.scores, loaded.about) == (pytest.approx(graph.scores), graph.about)
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(FileExistsError):
        graph.save(tmp_path / "notes.json")


def test_what_is_no_mlps_transcoder_is_refused(model, sae, position):
    with pytest.raises(ValueError, match="needs transcoders"):
        ml.trace(model, [sae], position, position.moves)


def test_roles_may_name_squares_as_they_do_in_patch(rated_net, positions):
    def edges(roles):
        graph = ml.trace(rated_net, [], positions, positions.moves, roles=roles, keep=1)
        return graph.edges.set_index("source").weight

    corner = np.tile(np.arange(64) == chess.H1, (len(positions), 1))
    by_flags = edges({"from": "move_from", "corner": corner})
    by_name = edges({"from": Each([move[:2] for move in positions.moves]), "corner": "h1"})
    pd.testing.assert_series_equal(by_name, by_flags)
    assert {"input@from", "input@corner"} <= {*by_name.index}


def test_a_test_keeps_the_graphs_order_of_roles_and_opens_whole(
    net, transcoders, positions, tmp_path
):
    some, roles = positions[:3], ["move_to", "empty"]
    graph = ml.trace(net, transcoders, some, some.moves, roles=roles, keep=1, max_features=12)
    setup = net, transcoders, some, some.moves
    expected = graph.faithfulness(*setup, n_random=2)
    loaded = ml.Result.load(expected.save(tmp_path / "tested.nc"))
    assert loaded.against_random().to_dict() == expected.against_random().to_dict()
    for _ in ("as made today", "as an earlier release stored it"):
        found = graph.faithfulness(*setup, roles=roles[::-1], n_random=0)
        close(found.values, expected.sel(circuit=["traced", "no features"]).values)
        graph.about.pop("places", None)


def test_the_heads_of_edges_go_into_groups(net, position, graph):
    edges = graph.to_frame().dropna(subset="head").head(1)
    layer, head = edges.iloc[0][["layer", "head"]]
    found = ml.ablate(net, position, how="zero", groups={"main": edges})
    each = ml.ablate(net, position, how="zero").sel(layer=layer, head=head)
    close(found.values[:, 0], each.values)
