"""Everything runs on CUDA, keeps its tensors there, and agrees with the CPU."""

import copy
from typing import get_args

import pytest
import torch

import maialens as ml
from maialens.paper.reproduce import reproduce
from maialens.sae.config import TOPK_FAMILY, Architecture
from maialens_adapters.othello.study.reproduce import reproduce as reproduce_othello
from tests.adapters.othello.test_study import TOY as TOY_OTHELLO
from tests.analysis.test_every_analysis import ALL
from tests.conftest import tiny_model
from tests.helpers import close
from tests.paper.conftest import TOY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
HOOK = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def on_cuda():
    return tiny_model().cuda()


@pytest.mark.parametrize("name", ALL)
def test_every_analysis(name, model, on_cuda, sae, positions):
    pair = positions[:3], positions[:3].with_elo(1000)
    found = ALL[name](on_cuda, *pair, copy.deepcopy(sae).to("cuda"))
    close(found.values, ALL[name](model, *pair, sae).values, 2e-3)


def test_outputs_caches_and_probes_stay_on_the_device(on_cuda, many):
    out, cache = on_cuda.run_with_cache(many)
    probe = ml.train_probe(on_cuda, many, "king_on_e1_mine")
    tensors = [out.probs, out.value, *cache.values(), probe.direction().vector]
    assert all(tensor.is_cuda for tensor in tensors)


@pytest.mark.parametrize("architecture", get_args(Architecture))
def test_saes_train_resume_and_score(architecture, on_cuda, many, tmp_path):
    stored = ml.collect(on_cuda, many, HOOK, store=tmp_path / "store", dtype=torch.float16)[HOOK]
    cfg = ml.SAETraining(
        architecture,
        width=20,
        k=6 if architecture in TOPK_FAMILY else None,
        steps=20,
        check_every=10,
    )
    options = {"validation": (stored, ml.label_concepts(many)), "checkpoints": tmp_path / "sae"}
    sae, again = (ml.train_sae(stored, cfg, **options) for _ in range(2))
    assert sae.W_dec.is_cuda
    close(sae.W_dec, again.W_dec, 0)
    on_cpu = ml.scorecard(tiny_model(), copy.deepcopy(sae).to("cpu"), many)
    close(ml.scorecard(on_cuda, sae, many).summary()["mean"], on_cpu.summary()["mean"], 5e-3)


def test_the_feature_browser(on_cuda, sae, many):
    assert len(ml.feature_catalogue(on_cuda, copy.deepcopy(sae).to("cuda"), many).features) == 20


def test_both_studies(tmp_path):
    assert (
        reproduce(tmp_path / "chess", settings=TOY, device="cuda")["boosting"]["n_positions"] >= 5
    )
    results = reproduce_othello(tmp_path / "othello", settings=TOY_OTHELLO, device="cuda")
    assert results["legality"]["model"]["strict"]["mean"] < 0.05
