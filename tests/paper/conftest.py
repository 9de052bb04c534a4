import json

import pytest

from maialens import SAETraining
from maialens.paper.reproduce import reproduce
from maialens.paper.settings import Settings
from maialens.paper.study import Study
from tests.helpers import in_process

TOY = Settings(
    n_sae_positions=3300,
    n_held_out=400,
    n_per_square=12,
    n_all_levels=40,
    n_cases=20,
    max_positions=8000,
    choosing_share=0.5,
    sae=SAETraining(width=128, steps=40, check_every=20),
    grid=SAETraining(steps=40, batch_size=64, check_every=4),
    widths=(0.1, 0.2),
    alphas=(1, 5),
    strengths=(0.5, 2),
    n_random_runs=2,
    n_saes=1,
)


def toy_run(out):
    reproduce(out, settings=TOY, device="cpu")


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert in_process(toy_run, out) == 0
    return out


@pytest.fixture(scope="session")
def results(finished):
    return json.loads((finished / "results.json").read_text())


@pytest.fixture(scope="session")
def study(finished):
    return Study(finished, settings=TOY, device="cpu")
