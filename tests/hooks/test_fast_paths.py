"""Each fast path against the plain one."""

import copy

import pytest
import torch
import torch.nn.functional as F

import maialens as ml
from maialens import Each, edits
from maialens.hooks import kernels
from tests.conftest import small_sae
from tests.helpers import close, runs_of


@pytest.fixture(params=["AVX2", "AVX512"])
def every_kernel(request, monkeypatch):
    """As if the tiny network were wide, on either kind of processor."""
    monkeypatch.setattr(kernels, "_CPU", request.param)
    for name in ("_WIDE", "_LARGE_MATRIX"):
        monkeypatch.setattr(kernels, name, 1)
    monkeypatch.setattr(kernels, "_BOARDS_AT_ONCE", 3)


@pytest.mark.parametrize("n_boards", [1, 64, 131])
def test_winograd_is_a_convolution(n_boards):
    random = torch.Generator().manual_seed(n_boards)
    x, weight = (
        torch.randn(*shape, generator=random) for shape in ((n_boards, 5, 8, 8), (7, 5, 3, 3))
    )
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    # Its transforms cost about a digit of fp32's seven.
    close(kernels.winograd(x, weight), exact, 2e-5 * exact.std().item())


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
def test_reused_products_equal_plain_runs(model, positions, batch_size, kind, axis):
    model.batch_size = batch_size
    cells = [edits.scale((kind, 0), factor, **{axis: i}) for i in range(3) for factor in (0, 1, -2)]
    # The last changes every column, after the layers have learned to expect a few.
    cells += [edits.scale((kind, 0), 3), cells[0]]
    for edit, out in zip(cells, runs_of(model, positions).run_each(cells), strict=True):
        close(out.policy_logits, model.run_with_hooks(positions, [edit]).policy_logits)


def test_a_sweep_multiplies_an_unchanged_input_once(model, positions, monkeypatch):
    rows, product = [], kernels.linear

    def counted(x, layer):
        rows.extend([len(x)] if layer is model.blocks[0].attn.qkv else [])
        return product(x, layer)

    monkeypatch.setattr(kernels, "linear", counted)
    ml.skill_sweep(model, positions)
    assert rows == [len(positions)]
    cells = [edits.zero(("z", 0), head=head) for head in range(3)]
    list(runs_of(model, positions).run_each(cells))
    assert rows == [len(positions)] * 2


@pytest.mark.parametrize("features", [3, Each(range(10)), list(range(20))])
def test_decoding_only_the_change_equals_decoding_twice(model, positions, features, many):
    sae = small_sae(model, many[:200], architecture="topk", width=200)
    edit = ml.add_feature(sae, features, 2.0)
    with torch.no_grad():
        fast = ml.steer(model, positions, edit)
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
