"""The sparse training steps, against SAE-Lens's own."""

import pytest
import torch
from sae_lens.saes.sae import TrainStepInput

from maialens import SAETraining, train_sae
from maialens.hooks import kernels
from maialens.sae import sparse_steps
from maialens.sae.architectures import untrained_sae
from maialens.sae.dense_steps import DenseReLU
from maialens.sae.products import FastProducts
from tests.helpers import close
from tests.sae.test_training import planted

KINDS = [(name, 0, False) for name in ("paper", "standard", "topk", "jumprelu")]
KINDS += [(name, 6, skip) for name in ("topk", "jumprelu") for skip in (False, True)]


def always_sparse(monkeypatch):
    monkeypatch.setattr(sparse_steps, "MOST_ENTRIES", {0: 2})
    monkeypatch.setattr(sparse_steps, "_BLOCK", 5)


@pytest.mark.parametrize("n_dead", [0, 2, 30])
@pytest.mark.parametrize(("architecture", "d_out", "skip"), KINDS)
def test_the_loss_and_gradients_are_sae_lenss(architecture, d_out, skip, n_dead, monkeypatch):
    torch.manual_seed(n_dead)
    cfg = SAETraining(architecture, 64, k=5 if architecture == "topk" else None, skip=skip)
    sae = untrained_sae(cfg, 16, {}, d_out)
    with torch.no_grad():
        for name, weights in sae.named_parameters():
            weights.uniform_() if name == "threshold" else weights.normal_(std=0.3)
        # So that some samples have fewer positive features than k, and some have none.
        sae.b_enc -= 2
    rows = torch.randn(40, 16 + d_out) * torch.linspace(0, 2, 40)[:, None]
    given = TrainStepInput(rows, {"l1": 0.3, "l0": 0.7}, torch.randperm(64) < n_dead, 0, False)

    def step():
        done = sae.training_forward_pass(given)
        return done, torch.autograd.grad(done.loss, list(sae.parameters()))

    with monkeypatch.context() as patched:
        patched.delattr(DenseReLU, "training_forward_pass")
        plain, expected = step()
    dense = step()
    always_sparse(monkeypatch)
    for is_sparse, (done, found) in enumerate([dense, step()]):
        assert done.feature_acts.is_sparse == is_sparse
        active, wanted = done.feature_acts.to_dense().bool(), plain.feature_acts.bool()
        assert torch.equal(active, wanted if len(active) > 1 else wanted.any(0, keepdim=True))
        close(done.loss, plain.loss)
        for ours, theirs in zip(found, expected, strict=True):
            assert theirs.any()
            close(ours, theirs)


@pytest.mark.parametrize("architecture", ["paper", "gated", "batchtopk", "jumprelu"])
def test_fast_products_give_sae_lenss_loss_and_gradients(architecture, monkeypatch):
    torch.manual_seed(0)
    sae = untrained_sae(SAETraining(architecture, 250), 100, {})
    given = TrainStepInput(torch.randn(90, 100), {"l1": 0.3, "l0": 0.7}, None, 0, False)

    def step():
        loss = sae.training_forward_pass(given).loss
        return loss, *torch.autograd.grad(loss, list(sae.parameters()), materialize_grads=True)

    monkeypatch.delattr(DenseReLU, "training_forward_pass")
    expected, calls, linear = step(), [], kernels._onednn
    monkeypatch.setattr(kernels, "_CPU", "AVX512")
    monkeypatch.setattr(kernels, "_onednn", lambda *args: calls.append(args) or linear(*args))
    with FastProducts():
        found = step()
    assert len(calls) >= 5
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs, 1e-3)


@pytest.mark.parametrize("architecture", ["paper", "topk", "jumprelu"])
def test_a_whole_training_gives_the_same_sae(architecture, monkeypatch):
    cfg = SAETraining(architecture, target_l0=3, steps=15, batch_size=32)
    plain = train_sae(planted()[0], cfg, device="cpu")
    always_sparse(monkeypatch)
    sparse = train_sae(planted()[0], cfg, device="cpu")
    close(sparse.W_dec, plain.W_dec, 1e-3)
    assert sparse.cfg.metadata.history[-1] == pytest.approx(plain.cfg.metadata.history[-1], 1e-3)
