"""Each fast path against the plain one."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import maialens as ml
from maialens import Each, edits
from maialens.hooks import kernels
from maialens.hooks.runs import Runs
from maialens.hooks.splice import Splice
from tests.conftest import small_sae
from tests.helpers import close, runs_of


@pytest.fixture(params=["AVX2", "AVX512"])
def every_kernel(request, monkeypatch):
    """As if the tiny network were wide, on either kind of processor."""
    monkeypatch.setattr(kernels, "_CPU", request.param)
    for name in ("_WIDE", "_LARGE_MATRIX"):
        monkeypatch.setattr(kernels, name, 1)
    monkeypatch.setattr(kernels, "_BOARDS_AT_ONCE", 6)


@pytest.mark.parametrize("n_boards", [1, 64, 259])
def test_winograd_is_a_convolution(n_boards):
    random = torch.Generator().manual_seed(n_boards)
    shapes = (n_boards, 5, 8, 8), (5, 5, 3, 3), (5,), (5,)
    x, weight, gain, bias = (torch.randn(*shape, generator=random) for shape in shapes)
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    # Its transforms cost about a digit of fp32's seven.
    error = (kernels.winograd(x, weight, gain, bias) - bias[:, None, None]) / gain[:, None, None]
    close(error, exact, 2e-5 * exact.std().item())


@pytest.mark.parametrize("layout", ["plain", "transposed", "sliced"])
def test_linear_has_torchs_values_and_derivatives(every_kernel, layout):
    torch.manual_seed(0)
    laid_out = {
        "plain": torch.randn,
        "transposed": lambda *shape: torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
        "sliced": lambda *shape: torch.randn(*shape, 2)[..., 0],
    }[layout]
    given = tuple(laid_out(*shape).requires_grad_() for shape in ((3, 4, 5), (6, 5), (6,)))

    def derivatives(linear):
        first = torch.autograd.grad(linear(*given).sin().sum(), given, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), given)
        jacobians = torch.autograd.functional.jacobian(linear, given, vectorize=True)
        return [x.detach() for x in (linear(*given), *first, *second, *jacobians)]

    for ours, theirs in zip(derivatives(kernels.linear), derivatives(F.linear), strict=True):
        close(ours, theirs, 1e-3)


def test_a_sweep_over_ratings_shares_the_first_blocks_product(model, positions, monkeypatch):
    rows, product = [], kernels.linear

    def counted(x, weight, bias):
        rows.extend([len(x)] if weight is model.blocks[0].attn.qkv.weight else [])
        return product(x, weight, bias)

    monkeypatch.setattr(kernels, "linear", counted)
    model.batch_size = 4 * len(positions)
    sweep = ml.skill_sweep(model, positions)
    assert rows == [len(positions)]
    for level, elo in enumerate(ml.LEVEL_ELOS):
        close(sweep[level].policy_logits, model(positions, elo=elo).policy_logits)


def test_only_a_metric_of_the_policy_does_without_the_other_head(model, positions, monkeypatch):
    n_calls, head = [], model.aux_head.forward
    monkeypatch.setattr(model.aux_head, "forward", lambda x: n_calls.append(1) or head(x))
    ml.ablate(model, positions, metric=ml.metrics.kl(), how="zero")
    assert not n_calls
    of_aux = ml.metrics.per_position(lambda out: out.aux_logits[:, 12])
    found = ml.ablate(model, positions, metric=of_aux).sel(layer=0, head=0)
    close(found.baseline().values, model(positions).aux_logits[:, 12])


@pytest.mark.parametrize("n_rows", [1, 10])
def test_hooks_see_the_plain_paths_tensors_even_after_an_edit_of_weights(
    model, positions, every_kernel, n_rows
):
    positions = positions[:n_rows]
    for _ in range(2):
        # In fp64 there is no fast path.
        plain, (_, fast) = copy.deepcopy(model).double(), model.run_with_cache(positions)
        for name, expected in plain.run_with_cache(positions)[1].items():
            close(fast[name], expected, 2e-4)
        model.cnn.blocks[0].first.conv.weight.data[0] *= -1
        model.blocks[0].attn.W_V.data[1] = 0


def test_a_full_size_batch_gives_the_official_logits(full_size, official, many):
    batch = full_size.to_tokens(many[:65])
    close(full_size(batch).policy_logits, official(batch.planes.float(), *batch.levels.T)[0])


def test_gradients_and_torchs_own_hooks_get_through(model, positions, every_kernel):
    layers = [model.cnn.stem.conv, model.blocks[0].attn.qkv, model.policy_head]
    fired = []
    handles = [layer.register_forward_hook(lambda m, *_: fired.append(m)) for layer in layers]
    model(positions)
    for handle in handles:
        handle.remove()
    assert fired == layers
    for weight in (model.cnn.stem.norm.bias, model.policy_head.bias):
        weight.requires_grad_()
        assert torch.autograd.grad(model(positions).policy_logits.sum(), weight)[0].any()
        weight.requires_grad_(False)


@pytest.mark.parametrize("batch_size", [4, 10, 64])
@pytest.mark.parametrize(
    ("kind", "axis"), [("z", "head"), ("post", "neuron"), ("k", "head"), ("mlp_out", "token")]
)
def test_shared_products_equal_plain_runs(model, positions, batch_size, kind, axis):
    model.batch_size = batch_size
    cells = [edits.scale((kind, 0), factor, **{axis: i}) for i in range(3) for factor in (0, 1, -2)]
    cells += [edits.scale((kind, 0), 3), cells[0]]
    for edit, out in zip(cells, runs_of(model, positions).run_each(cells), strict=True):
        close(out.policy_logits, model.run_with_hooks(positions, [edit]).policy_logits)


def test_a_sweep_multiplies_an_unchanged_input_once(model, positions, monkeypatch):
    rows, product = [], kernels.linear

    def counted(x, weight, bias):
        rows.extend([len(x)] if weight is model.blocks[0].attn.qkv.weight else [])
        return product(x, weight, bias)

    monkeypatch.setattr(kernels, "linear", counted)
    cells = [edits.zero(("z", 0), head=head) for head in range(3)] * 20
    list(runs_of(model, positions).run_each(cells))
    # Once for the unedited run, and once for all the edited ones.
    assert rows == [len(positions)] * 2


@pytest.mark.parametrize("features", [3, Each(range(10)), list(range(20))])
def test_decoding_only_the_change_equals_decoding_twice(model, positions, features, many):
    sae = small_sae(model, many[:200], architecture="topk", width=200)
    edit = ml.add_feature(sae, features, 2.0)
    fast, model.fast_paths = ml.steer(model, positions, edit), False
    close(fast.policy_logits, ml.steer(model, positions, edit).policy_logits)
    assert (fast.policy_logits - model(positions).policy_logits).abs().max() > 1e-3


def test_bf16_is_near_keeps_the_fingerprint_and_marks_its_store(mini, many, tmp_path):
    fast, some = ml.HookedMaia.from_pretrained("mini", "cpu", precision="bf16"), many[:16]
    out, exact = fast(some), mini(some)
    assert (fast.fingerprint, out.policy_logits.dtype) == (mini.fingerprint, torch.float32)
    assert 0 < (out.probs - exact.probs).abs().max() < 0.1
    ml.collect(fast, some, "pooled", store=tmp_path)
    with pytest.raises(FileExistsError, match="precision was 'bf16'"):
        ml.collect(mini, some, "pooled", store=tmp_path)
    with pytest.raises(ValueError, match="neither"):
        ml.HookedMaia.from_pretrained("mini", precision="fp16")(some)


def test_few_boards_get_the_same_legal_moves_as_many(many):
    assert all((many[i].legal_mask()[0] == row).all() for i, row in enumerate(many.legal_mask()))


def test_an_edit_may_run_the_model_on_other_inputs(model, positions):
    def by_another_run(z, _):
        return z * model(positions[:3], stop_at=("resid_mid", 1)).mean() if len(z) > 3 else z

    edit, model.batch_size = edits.Edit(("z", 1), by_another_run), 10
    for out in runs_of(model, positions).run_each([edit, edit]):
        close(out.policy_logits, model.run_with_hooks(positions, [edit]).policy_logits)


@pytest.mark.parametrize("seed", range(24))
def test_the_switch_changes_nothing_but_rounding(model, maia1, many, sae, every_kernel, seed):
    """Over models, hook points, kinds of edit, and sizes of the batch and its chunks."""
    random = np.random.default_rng(seed)
    chosen = model if seed % 4 else copy.deepcopy(maia1)
    some = many[random.integers(len(many), size=random.choice([1, 2, 9, 20]))]
    chosen.batch_size = int(random.choice([1, 7, 256]) if len(some) < 20 else 8)

    def random_edit():
        if chosen is model and random.random() < 0.25:
            return ml.add_feature(sae, Each(random.integers(20, size=len(some))), random.normal())
        point = chosen.point(random.choice(list(chosen.hook_dict)))
        axis, size = list(point.sizes.items())[random.integers(len(point.sizes))]
        return edits.scale(point.name, random.choice([0.5, 1, 2]), **{axis: random.integers(size)})

    cells = [[random_edit() for _ in range(random.integers(3))] for _ in range(6)]
    found = []
    for chosen.fast_paths in (True, False):
        options = {"levels": [0, 9]} if chosen is model and seed % 2 else {}
        found.append(ml.sweep(chosen, some, lambda i: cells[i], {"i": range(6)}, **options).values)
    close(*found, 5e-4)


def test_the_switch_turns_every_kernel_off(model, positions, sae, every_kernel, monkeypatch):
    for name in ("linear", "winograd", "_convolve_one"):
        monkeypatch.delattr(kernels, name)
    monkeypatch.delattr(Runs, "_stacked")
    monkeypatch.delattr(Splice, "_decode_few")
    model.fast_paths = False
    for some in (positions[:1], positions):
        assert ml.ablate(model, some, sae, how="zero").change().values.any()


@pytest.mark.parametrize("n_rows", [1, 10])
@pytest.mark.parametrize("site", ["hook_board", "blocks.0.hook_resid_mid", "feature"])
@pytest.mark.parametrize("grad_mode", [True, False])
def test_every_kind_of_derivative_gets_through(
    model, positions, many, every_kernel, site, n_rows, grad_mode
):
    batch, sae = model.to_tokens(positions[:n_rows]), small_sae(model, many[:64], width=128)

    def logit(amount, network=model):
        if site == "feature":
            edit = ml.add_feature(sae, 3, amount)
        else:
            edit = edits.add(site, torch.linspace(-1, 1, network.point(site).width), amount)
        return ml.steer(network, batch, edit).policy_logits[:, 100].sum()

    exact, zero, one = copy.deepcopy(model).double(), torch.tensor(0.0), torch.tensor(1.0)
    step = 1e-3 if site == "feature" else 1e-6  # The SAE stays in fp32.
    expected = (logit(step, exact) - logit(-step, exact)) / (2 * step)
    assert abs(expected) > 1e-3
    with torch.set_grad_enabled(grad_mode):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(logit(forward_ad.make_dual(zero, one))).tangent
        found = [dual, torch.func.jvp(logit, (zero,), (one,))[1], torch.func.grad(logit)(zero)]
        found += [torch.func.jacfwd(logit)(zero), torch.func.jacrev(logit)(zero)]
        close(torch.stack(found), expected.expand(5), 0.01 * abs(expected).item())
        amounts = torch.tensor([0.0, 2.0])
        close(torch.func.vmap(logit)(amounts), [logit(amount) for amount in amounts], 1e-3)


def test_a_derivative_by_a_weight_gets_through(model, positions, every_kernel):
    name, batch = "cnn.blocks.0.first.norm.bias", model.to_tokens(positions)

    def logit(weight):
        return torch.func.functional_call(model, {name: weight}, (batch,)).policy_logits[:, 9].sum()

    weight = model.get_parameter(name).detach()
    forward = torch.func.jvp(logit, (weight,), (torch.ones_like(weight),))[1]
    close(forward, torch.func.grad(logit)(weight).sum())
    assert abs(forward) > 1e-3
