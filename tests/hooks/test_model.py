import gc
import weakref
from collections import Counter

import psutil
import pytest
import torch

from maialens import Each, edits
from tests.helpers import close, n_hooks, runs_of


@pytest.fixture(params=["model", "maia1"])
def any_model(request):
    return request.getfixturevalue(request.param)


def everything(out):
    return torch.cat([out.policy_logits.flatten(), out.value])


def jitter(x, hook):
    return x + 0.3 * torch.rand(x.shape, generator=torch.Generator().manual_seed(0))


def test_the_designs_hook_points_exist(model):
    kinds = "resid_pre resid_mid resid_post attn_out mlp_out mlp_in attn_in".split()
    kinds += ["q_input", "k_input", "v_input"]
    in_attention = "q_board q_skill q k v attn_scores pattern z result".split()
    norms = ["ln_final", "ln_pooled", *(f"blocks.{i}.ln{n}" for i in (0, 1) for n in (1, 2))]
    assert set(model.hook_dict) == {
        *(
            f"hook_{k}"
            for k in "board skill_self skill_opponent embed pos_embed pooled value_hidden".split()
        ),
        *("cnn.hook_stem", "cnn.hook_out"),
        *(
            f"cnn.blocks.{i}.hook_{k}"
            for i in (0, 1)
            for k in ("resid_pre", "hidden", "resid_post")
        ),
        *(f"blocks.{i}.hook_{k}" for i in (0, 1) for k in kinds),
        *(f"blocks.{i}.attn.hook_{k}" for i in (0, 1) for k in in_attention),
        *(f"blocks.{i}.mlp.hook_{k}" for i in (0, 1) for k in ("pre", "post")),
        *(f"{norm}.hook_{k}" for norm in norms for k in ("scale", "normalized")),
    }


def test_every_hook_fires_once_in_order_with_its_declared_shape(any_model, positions):
    fired = []
    out = any_model.run_with_hooks(
        positions, [(lambda _: True, lambda x, hook: fired.append((hook.name, x.shape)))]
    )
    assert fired == [
        (name, (len(positions), *p.sizes.values())) for name, p in any_model.hook_dict.items()
    ]
    close(everything(out), everything(any_model(positions)), 0)


def test_every_hook_matters_and_resuming_changes_nothing(any_model, positions):
    runs = runs_of(any_model, positions[:3])
    for name in any_model.hook_dict:
        plain = everything(any_model.run_with_hooks(runs.batch, [(name, jitter)]))
        assert (plain - everything(runs.clean)).abs().max() > 1e-4, name
        close(everything(runs.run(edits.Edit(name, jitter))), plain)


def test_an_in_place_hook_reaches_no_cache_input_or_weight(model, positions):
    batch, fingerprint = model.to_tokens(positions), model.fingerprint
    planes, (_, clean) = batch.planes.clone(), model.run_with_cache(batch, lambda _: True)
    order = list(model.hook_dict)

    def in_place(x, hook):
        x.mul_(0.5)

    for place, name in enumerate(order):
        out, cache = model.run_with_cache(batch, order, fwd_hooks=[(name, in_place)])
        close(
            everything(out),
            everything(model.run_with_hooks(batch, [(name, lambda x, hook: x * 0.5)])),
            0,
        )
        assert all(torch.equal(cache[earlier], clean[earlier]) for earlier in order[:place]), name
        assert torch.equal(cache[name], clean[name] * 0.5)
    assert model.fingerprint == fingerprint
    assert torch.equal(batch.planes, planes)

    cache = model.add_caching_hooks("hook_embed")
    given = clean["embed"].clone()
    model.run_with_hooks(batch, [("hook_embed", in_place)], start_at="hook_embed", activation=given)
    model.reset_hooks()
    assert torch.equal(given, clean["embed"])
    assert torch.equal(cache["hook_embed"], clean["embed"])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_no_hook_behind(model, positions, sae, error):
    def fail(*_, **__):
        raise error

    def in_block():
        with model.hooks(hooks, bwd_hooks=hooks[:1], reset_hooks_end=False):
            model(positions)

    before, hooks = everything(model(positions)), [("hook_embed", jitter), ("hook_pooled", fail)]
    for run in (
        in_block,
        lambda: model.run_with_hooks(positions, hooks),
        lambda: model.run_with_cache(positions, fwd_hooks=hooks),
        lambda: model.run_with_cache(positions, incl_bwd=True, metric=fail),
        lambda: model.run_with_hooks_with_saes(positions, sae, fwd_hooks=hooks),
        lambda: runs_of(model, positions).run(edits.Edit("hook_pooled", fail)),
        lambda: list(runs_of(model, positions).run_each([edits.Edit("hook_pooled", fail)] * 2)),
    ):
        with pytest.raises(error):
            run()
        assert (n_hooks(model), model.acts_to_saes) == (0, {})
    close(everything(model(positions)), before, 0)


def test_a_misspelt_name_suggests_the_nearest_everywhere(model, positions):
    wrong, hooks = (
        "blocks.1.hook_resid_pots",
        [("hook_embed", jitter), ("blocks.1.hook_resid_pots", jitter)],
    )
    for use in (
        lambda: model.run_with_hooks(positions, hooks),
        lambda: model.run_with_cache(positions, ["hook_embed", wrong]),
        lambda: model.run_with_cache(positions)[1][("resid_pots", 1)],
        lambda: model.add_hook(wrong, jitter),
        lambda: model.add_caching_hooks(wrong),
        lambda: model(positions, stop_at=wrong),
        lambda: runs_of(model, positions).run(edits.zero(wrong)),
    ):
        with pytest.raises(KeyError, match=r"nearest: blocks\.1\.hook_resid_post"):
            use()
    with pytest.raises(KeyError, match="matches no hook point"):
        model.run_with_cache(positions, lambda name: False)


def test_every_kind_of_filter_agrees(model, positions):
    name = "blocks.1.attn.hook_q_skill"
    for names_filter in (
        name,
        [name],
        (name,),
        {name},
        ("q_skill", 1),
        [("q_skill", -1)],
        name.__eq__,
    ):
        assert list(model.run_with_cache(positions, names_filter)[1].keys()) == [name]


def test_hooks_left_on_purpose_outlive_later_runs(model, positions):
    model.run_with_hooks(positions, [("hook_embed", jitter)], reset_hooks_end=False)
    model.run_with_cache(positions)
    assert n_hooks(model) == 1
    model.reset_hooks()


@pytest.mark.parametrize(
    "wrong", [lambda x, hook: x[:1], lambda x, hook: x.mean(1), lambda x, hook: 0]
)
def test_a_hook_must_return_the_shape_it_was_given(model, positions, wrong):
    with pytest.raises(ValueError, match=r"hook_embed returned.*'token': 8"):
        model.run_with_hooks(positions, [("hook_embed", wrong)])


def test_slicing_goes_by_named_axes(model, positions):
    _, whole = model.run_with_cache(positions)
    _, sliced = model.run_with_cache(positions, pos_slice=2)
    close(sliced["pooled"], whole["pooled"], 0)
    close(sliced["cnn.hook_out"], whole["cnn.hook_out"], 0)
    close(sliced["q_skill", 0], whole["q_skill", 0][:, 2:3], 0)
    close(sliced["pattern", 0], whole["pattern", 0][:, :, 2:3], 0)
    with pytest.raises(ValueError, match="batch of 1"):
        model.run_with_cache(positions, remove_batch_dim=True)


def test_stopping_and_starting_at_any_cut_applies_each_hook_once(any_model, positions):
    batch = any_model.to_tokens(positions[:3])
    with any_model.hooks([(lambda _: True, lambda x, hook: x * 1.01)]):
        expected = everything(any_model(batch))
        for cut in (point.name for point in any_model.new_call().cuts(batch)):
            close(
                everything(
                    any_model(batch, start_at=cut, activation=any_model(batch, stop_at=cut))
                ),
                expected,
                0,
            )


def test_partial_runs_refuse_what_they_cannot_do(model, positions):
    x = model(positions, stop_at="hook_embed")
    for run, message in (
        (lambda: model(positions, stop_at=("z", 0)), "cannot be cut at blocks.0.attn.hook_z"),
        (lambda: model(positions, start_at="hook_embed"), "go together"),
        (lambda: model(positions, start_at="hook_embed", activation=x[:1]), "takes a tensor"),
        (
            lambda: model(positions, start_at="hook_embed", activation=x, stop_at="cnn.hook_out"),
            "comes before",
        ),
        (
            lambda: model.run_with_cache(positions, "hook_embed", stop_at="hook_embed"),
            "never reached hook_embed",
        ),
        (
            lambda: model.run_with_hooks(
                positions, [("hook_board", jitter)], start_at="hook_embed", activation=x
            ),
            "never reached hook_board",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            run()


def test_a_hook_sees_a_large_batch_whole_even_through_torch(model, many):
    sizes = Counter()
    with model.hook_pooled.register_forward_hook(lambda _, __, x: sizes.update([len(x)])):
        model(many[:600])
    assert sizes == {600: 1}


def test_gradients_match_finite_differences_and_leave_no_trace(model, positions):
    model.double()
    out, cache = model.run_with_cache(positions, incl_bwd=True, metric=lambda out: out.value)
    for name in (
        "hook_board",
        "hook_skill_self",
        "hook_pos_embed",
        "blocks.0.attn.hook_result",
        "ln_final.hook_scale",
    ):
        nudge = torch.randn_like(cache[name]) * 1e-7
        moved = model.run_with_hooks(positions, [edits.replace(name, Each(cache[name] + nudge))])
        close(
            (cache[f"{name}_grad"] * nudge).flatten(1).sum(1) * 1e7, (moved.value - out.value) * 1e7
        )
    assert out.value.grad_fn is None
    assert all(weight.grad is None and not weight.requires_grad for weight in model.parameters())

    seen = {}
    with model.hooks(bwd_hooks=[("hook_embed", lambda grad, hook: seen.update(grad=grad))]):
        model(positions).value.sum().backward()
    close(seen["grad"], cache["hook_embed_grad"], 1e-9)


def test_a_cache_is_freed_without_the_garbage_collector(model, positions):
    gc.disable()
    try:
        for options in ({}, {"incl_bwd": True, "metric": lambda out: out.value}):
            result = model.run_with_cache(positions, **options)
            tensor = weakref.ref(result[1]["resid_post", 0])
            del result
            assert tensor() is None
    finally:
        gc.enable()


def test_a_cache_too_large_for_memory_is_refused_beforehand(model, many, monkeypatch):
    little = psutil.virtual_memory()._replace(available=10**7)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    with pytest.raises(MemoryError, match=r"would take 0\.2 GB.*names_filter"):
        model.run_with_cache(many)
    assert len(model.run_with_cache(many, "pooled")[1]) == 1


def test_a_cached_run_refuses_what_a_plain_one_does(model, positions):
    resumed = {"start_at": "hook_embed", "activation": model(positions, stop_at="hook_embed")}
    with pytest.raises(ValueError, match="never reached hook_board"):
        model.run_with_cache(positions, fwd_hooks=[("hook_board", jitter)], **resumed)
    with pytest.raises(ValueError, match="no gradient"):
        model.run_with_cache(positions, incl_bwd=True, metric=lambda out: out.value.detach())
