"""The habits of TransformerLens's users, and all that the docs say works as it does there."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from transformer_lens import ActivationCache, patching

import maialens as ml
from maialens import edits
from maialens_adapters.othello import Games, HookedOthello, OthelloConfig
from tests.helpers import close


@pytest.fixture(params=["maia", "othello"])
def model_and_inputs(request, model, positions):
    if request.param == "maia":
        return model, model.to_tokens(positions)
    torch.manual_seed(0)
    othello = HookedOthello(OthelloConfig(n_layers=2, d_model=16, n_heads=2, d_head=8, d_mlp=12))
    return othello, torch.tensor(Games.random(4).tokens[:, :9].astype(int))


def test_return_types(model, positions):
    out = model(positions)
    loss = -out.prob(positions.moves).log().mean()
    close(model(positions, return_type="logits"), out.policy_logits, 0)
    close(model.run_with_hooks(positions, [], return_type="loss"), loss)
    (logits, both), cache = model.run_with_cache(positions, return_type="both")
    close(logits, out.policy_logits, 0)
    close(both, loss)
    assert model.run_with_cache(positions, return_type=None)[0] is None
    assert model.run_with_cache(positions, return_cache_object=False)[1].keys() == cache.keys()
    for options, message in (
        ({"return_type": "probs"}, "not one of"),
        ({"start_at_layer": 1}, r"start_at=\('resid_pre', n\)"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model(positions, **options)
    with pytest.raises(ValueError, match="no played move"):
        model(positions.fens, elo=1500, return_type="loss")


def test_othellos_loss_is_of_the_next_move_and_leaves_out_padding():
    othello, games = ml.load_model("othello-mini", "cpu"), Games.random(2).prefix([4, 9])
    logits, tokens = othello(games, return_type="logits"), torch.tensor(games.tokens).long()
    terms = [
        F.cross_entropy(logits[row, : n - 1], tokens[row, 1:n], reduction="none")
        for row, n in enumerate((4, 9))
    ]
    close(othello(games, return_type="loss"), torch.cat(terms).mean())


def test_stop_at_layer_gives_the_stream_after_so_many_blocks_and_their_hooks(model_and_inputs):
    model, inputs = model_and_inputs
    with model.hooks([edits.scale(("resid_post", layer), 2) for layer in (0, 1)]):
        _, cache = model.run_with_cache(inputs)
        streams = {0: ("resid_pre", 0), 1: ("resid_post", 0), -1: ("resid_post", 0)}
        for n_blocks, name in (streams | {2: ("resid_post", 1)}).items():
            close(model(inputs, stop_at_layer=n_blocks), cache[name], 0)
    _, early = model.run_with_cache(inputs, stop_at_layer=1)
    assert list(early)[-1] == "blocks.0.hook_resid_post"


def test_the_weights_and_biases_give_the_activations(model_and_inputs):
    model, inputs = model_and_inputs
    _, cache = model.run_with_cache(inputs)
    block = model.blocks[1]
    read = block.ln1(cache["resid_pre", 1])
    q = cache["q_board", 1] if model.takes_ratings else cache["q", 1]
    for found, kind in ((q, "Q"), (cache["k", 1], "K"), (cache["v", 1], "V")):
        weight, bias = getattr(model, f"W_{kind}")[1], getattr(model, f"b_{kind}")[1]
        close(torch.einsum("btm,hmd->bthd", read, weight) + bias, found)
    written = torch.einsum("bthd,hdm->btm", cache["z", 1], model.W_O[1])
    close(written + model.b_O[1], cache["attn_out", 1])
    close(block.ln2(cache["resid_mid", 1]) @ model.W_in[1] + model.b_in[1], cache["pre", 1])
    close(cache["post", 1] @ model.W_out[1] + model.b_out[1], cache["mlp_out", 1])
    close(model.W_pos[: cache["embed"].shape[1]], cache["pos_embed"][0])
    close(model.QK.AB[1, 0], model.W_Q[1, 0] @ model.W_K[1, 0].T)
    close(model.OV.AB[1, 0], model.W_V[1, 0] @ model.W_O[1, 0])
    if model.takes_ratings:
        embedded = cache["cnn.hook_out"].flatten(2) @ model.W_E + model.embed.bias
        close(model.ln_embed(embedded), cache["embed"])


def test_a_write_to_a_copy_of_the_weights_is_refused_and_one_to_a_block_counts(model):
    def scale_in_place():
        model.W_O[0] *= 0

    for write in (
        lambda: model.W_O.__setitem__((0, 1), 0),
        lambda: model.W_in[0][:, 3].zero_(),
        lambda: model.b_out.data.__setitem__(0, 0),
        scale_in_place,
    ):
        with pytest.raises(ValueError, match=r"Edit model.blocks\[layer\]"):
            write()
    with pytest.raises(ValueError, match="no such bias"):
        model.blocks[0].attn.b_Q[0] = 1
    assert type(model.W_O * 2) is type(model.W_O.clone().zero_()) is torch.Tensor
    model.blocks[0].attn.W_O[1] = 0
    assert not model.W_O[0, 1].any()


@pytest.mark.parametrize("kind", ["q", "k", "v"])
def test_a_heads_input_reaches_that_head_alone(model_and_inputs, kind):
    model, inputs = model_and_inputs
    _, clean = model.run_with_cache(inputs)
    shift = torch.linspace(-1, 1, model.cfg.d_model)
    _, shifted = model.run_with_cache(inputs, fwd_hooks=[edits.add(("resid_pre", 1), shift)])

    def add(x, hook):
        x[:, :, 1] += shift

    for name in (f"blocks.1.hook_{kind}_input", f"blocks.1.attn.hook_{kind}_input"):
        _, cache = model.run_with_cache(inputs, fwd_hooks=[(name, add)])
        for other in "qkv":
            close(cache[other, 1][:, :, 0], clean[other, 1][:, :, 0], 0)
            close(
                cache[other, 1][:, :, 1], (shifted if other == kind else clean)[other, 1][:, :, 1]
            )
    _, cache = model.run_with_cache(inputs, fwd_hooks=[("blocks.1.hook_attn_in", add)])
    close(cache["z", 1][:, :, 1], shifted["z", 1][:, :, 1])


def test_the_mlps_input_reaches_the_mlp_alone(model_and_inputs):
    model, inputs = model_and_inputs
    shift = torch.linspace(-1, 1, model.cfg.d_model)
    clean, own, whole = (
        model.run_with_cache(inputs, fwd_hooks=hooks)[1]
        for hooks in ([], [edits.add(("mlp_in", 0), shift)], [edits.add(("resid_mid", 0), shift)])
    )
    close(own["resid_post", 0], clean["resid_mid", 0] + whole["mlp_out", 0])


def test_the_switches_say_what_an_unfiltered_cache_holds(model, positions):
    switches = {"q_input": model.set_use_split_qkv_input, "mlp_in": model.set_use_hook_mlp_in}
    switches |= {"attn_in": model.set_use_attn_in, "result": model.set_use_attn_result}
    for kind, switch in switches.items():
        switch(False)
        with pytest.raises(KeyError, match="names_filter"):
            model.run_with_cache(positions)[1][kind, 0]
        switch(True)
        assert model.run_with_cache(positions)[1][kind, 0].any()


@pytest.mark.parametrize("name", [name for name in dir(patching) if name.startswith("get_act_p")])
def test_every_patching_function_runs(model, pair, name):
    clean, corrupt = (model.to_tokens(some[:1]) for some in pair)
    caches = [model.run_with_cache(batch)[1] for batch in (clean, corrupt)]
    function, options = getattr(patching, name), {}
    if "direct_path" in name:
        options = {} if "all_sources" in name else {"src_layer": 0, "src_head": 1}
        found = function(model, corrupt, *caches, lambda out: out.value.sum(), **options)
        ours = ml.path_patch(model, clean, corrupt, "q", ml.metrics.value())
        close((found[0, 1] if not options else found)[1], ours.sel(head=1).values[0, 0, 0], 1e-5)
    else:
        assert function(model, corrupt, caches[0], lambda out: out.value.sum()).std() > 0


def test_every_method_of_the_cache_works_or_names_the_cure(model, positions):
    _, cache = model.run_with_cache(positions)
    stack, final = cache.decompose_resid(), cache["resid_post", 1]
    works = {
        "accumulated_resid": lambda: close(cache.accumulated_resid()[-1], final),
        "decompose_resid": lambda: close(stack.sum(0), final),
        "decompose_resid_labels": lambda: cache.decompose_resid_labels()[len(stack) - 1],
        "get_full_resid_decomposition": lambda: close(
            cache.get_full_resid_decomposition().sum(0), final
        ),
        "stack_head_results": lambda: close(
            cache.stack_head_results(incl_remainder=True).sum(0), final
        ),
        "stack_neuron_results": lambda: close(
            cache.stack_neuron_results(-1, incl_remainder=True).sum(0), final
        ),
        "get_neuron_results": lambda: close(
            cache.get_neuron_results(0).sum(2) + model.b_out[0], cache["mlp_out", 0]
        ),
        "stack_activation": lambda: close(cache.stack_activation("z")[1], cache["z", 1]),
        "apply_ln_to_stack": lambda: close(
            cache.apply_ln_to_stack(cache.decompose_resid(1), 1).sum(0),
            cache["blocks.1.ln1.hook_normalized"],
        ),
        "apply_slice_to_batch_dim": lambda: close(
            cache.apply_slice_to_batch_dim((2, 4))["resid_post", 1], final[2:4]
        ),
        "compute_head_results": cache.compute_head_results,
        "logit_attrs": lambda: cache.logit_attrs(stack, positions.moves),
        "logit_lens": cache.logit_lens,
        "to": lambda: cache.to("cpu").logit_lens(),
        "remove_batch_dim": cache.apply_slice_to_batch_dim((0, 1)).remove_batch_dim,
    }
    public = {name for name, _ in inspect.getmembers(ActivationCache) if name[0] != "_"}
    # Once nnsight has been imported, every object has a method `save`.
    plain = {"keys", "values", "items", "toggle_autodiff", *dir(object)}
    assert {name for name in public - plain if "ssm" not in name} == works.keys()
    for use in works.values():
        use()

    for use in (
        lambda: cache.decompose_resid(apply_ln=True),
        lambda: cache.accumulated_resid(apply_ln=True),
        lambda: cache.stack_head_results(apply_ln=True),
        lambda: cache.stack_neuron_results(-1, apply_ln=True, project_output_onto=model.W_U[:, 0]),
        lambda: cache.get_full_resid_decomposition(apply_ln=True),
        lambda: cache.apply_ln_to_stack(stack, layer=-1),
        lambda: model.tokens_to_residual_directions(3),
    ):
        with pytest.raises(ValueError, match="logit_attrs"):
            use()
