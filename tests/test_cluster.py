"""On a real Ray instance, which listens on loopback alone."""

import importlib.util
import ipaddress
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import jaxtyping
import psutil
import pytest

import maialens as ml
from maialens.sae import collecting
from tests.helpers import close, require

HOOKS = ["blocks.1.hook_resid_post", "cnn.hook_out"]
GRID = [ml.SAETraining(width=width, steps=300, batch_size=64, check_every=20) for width in (8, 24)]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    require(importlib.util.find_spec("ray"), "Ray (pip install '.[ray]')")
    with pytest.MonkeyPatch.context() as patch:
        # At their usual low priority, workers would starve beside other tests.
        patch.setenv("RAY_worker_niceness", "0")
        # Workers inherit this, as they do from a job that runs in the background.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        with ml.ray_cluster("local") as cluster:
            signal.signal(signal.SIGINT, on_interrupt)
            yield cluster


def busy_workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] if process.cmdline()[:1] == ["ray::_until_cancelled"] else []
        except psutil.Error:
            continue
    return found


def killing_a_worker(work, once):
    """Run the work, and kill a worker in the middle of a task as soon as `once()` holds."""
    with ThreadPoolExecutor(1) as pool:
        running, killed = pool.submit(work), False
        while wait([running], timeout=0.002).not_done:
            if not killed and once() and (workers := busy_workers()):
                os.kill(workers[0].pid, signal.SIGKILL)
                killed = True
        result = running.result()
    assert killed
    return result


def test_a_store_is_the_same_though_a_worker_is_killed(cluster, mini, many, tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "ROWS_PER_SHARD", 100)
    alone = ml.collect(mini, many, HOOKS, store=tmp_path / "alone")
    stored = killing_a_worker(
        lambda: ml.collect(mini, iter([many]), HOOKS, store=tmp_path / "ray", cluster=cluster),
        once=(tmp_path / "ray" / "shard-000001.safetensors").exists,
    )
    for hook in HOOKS:
        close(stored[hook].load(), alone[hook].load())
    for name in ("made-by.json", "finished.json"):
        assert (tmp_path / "ray" / name).read_text() == (tmp_path / "alone" / name).read_text()


def test_a_grid_is_the_same_though_a_worker_is_killed(cluster, model, many, tmp_path):
    stored = ml.collect(model, many, HOOKS[0], store=tmp_path / "store")[HOOKS[0]]
    saes = killing_a_worker(
        lambda: ml.train_saes(stored, GRID, checkpoints=tmp_path / "grid", cluster=cluster),
        once=lambda: any((tmp_path / "grid" / "0").glob("step-*")),
    )
    for sae, alone in zip(saes, ml.train_saes(stored, GRID), strict=True):
        close(sae.W_dec, alone.W_dec, 1e-5)
        assert sae.cfg.metadata.training == alone.cfg.metadata.training


def test_a_workers_error_reaches_the_caller_as_itself(cluster, model, many):
    activations = ml.collect(model, many, HOOKS[0], cluster=cluster)[HOOKS[0]]
    with pytest.raises(ValueError, match=r"^The loss was not finite"):
        ml.train_saes(activations, [replace(GRID[0], lr=1e30)], cluster=cluster)
    with model.hooks([ml.edits.zero("embed")]), pytest.raises(ValueError, match="hooks"):
        ml.collect(model, many, HOOKS, cluster=cluster)


def test_errors_as_other_tasks_end_leave_the_caller_alive(cluster):
    for _ in range(200):
        with pytest.raises(ZeroDivisionError):
            list(cluster.map(lambda a, b: a / b, 6, [0, 1, 2, 3]))
    assert list(cluster.map(lambda a, b: a / b, 6, [1, 2, 3])) == [6, 3, 2]


def test_an_error_cancels_the_tasks_that_are_left(cluster, tmp_path):
    def work(folder, name):
        if name == "fails":
            while not (folder / "endless").exists():
                time.sleep(0.01)
            raise KeyError(name)
        try:
            (folder / name).touch()
            while True:
                time.sleep(0.01)
        finally:
            (folder / name).unlink()

    if cluster.n_workers < 2:
        pytest.skip("needs two cores")
    with pytest.raises(KeyError, match="fails"):
        list(cluster.map(work, tmp_path, ["endless", "fails", "queued", "last"]))
    assert not any(path.is_file() for path in tmp_path.iterdir())
    assert list(cluster.map(lambda a, b: a / b, 6, [1, 2, 3])) == [6, 3, 2]


def explained(model, positions, **on):
    some = positions[positions.legal_mask().sum(1) > 1]
    return ml.explain_rating(model, some, some.moves, **on)


SWEEPS = {
    "sweep": lambda m, p, sae, **on: ml.sweep(
        m, p, lambda by: ml.add_feature(sae, ml.Each(p.level), by), {"by": [1, 3]}, levels=[0], **on
    ),
    "patch": lambda m, p, sae, **on: ml.patch(m, p, p.with_elo(1000), sae, **on),
    "patch_ratings": lambda m, p, sae, **on: ml.patch_ratings(m, p, **on),
    "path_patch": lambda m, p, sae, **on: ml.path_patch(m, p, p.with_elo(1000), "mlp", **on),
    "ablate": lambda m, p, sae, **on: ml.ablate(m, p, "z", metric=ml.metrics.kl(), **on),
    "resample": lambda m, p, sae, **on: ml.ablate(m, p, "z", how="resample", **on),
    "skill_sweep": lambda m, p, sae, **on: ml.skill_sweep(m, p, **on).prob(),
    "explain": lambda m, p, sae, **on: explained(m, p, **on).by("head"),
    "features' shares": lambda m, p, sae, **on: explained(m, p).by("feature", sae, **on),
    "heads' real effects": lambda m, p, sae, **on: explained(m, p).by("head").patched(**on),
    "rating_grid": lambda m, p, sae, **on: ml.rating_grid(
        m, p, ml.metrics.move_prob(p.played), elos=[1000, 2000], **on
    ),
}


def note_jobs(cluster, sent, monkeypatch):
    send = cluster.map

    def noting(_, work, *job):
        def on_a_worker(*piece):
            # The code that is sent has the tests' checks of shapes, which look for their hook.
            with jaxtyping.install_import_hook([], None):
                return work(*piece)

        sent.append(job)
        return send(on_a_worker, *job)

    monkeypatch.setattr(ml.Cluster, "map", noting)


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_is_the_same_on_a_cluster(cluster, model, many, sae, name, monkeypatch):
    model.batch_size, sent = 4, []
    note_jobs(cluster, sent, monkeypatch)
    with model.hooks([ml.edits.scale("embed", 0.5)]):
        alone = SWEEPS[name](model, many[:700:14], sae)
        spread = SWEEPS[name](model, many[:700:14], sae, cluster=cluster)
    assert len(sent) == 1
    assert spread.data.coords.equals(alone.data.coords)
    close(spread.values, alone.values)


def test_a_circuit_is_the_same_on_a_cluster(cluster, model, many, monkeypatch):
    model.batch_size, pair, sent = 4, (many[:700:40], many[:700:40].with_elo(1000)), []
    note_jobs(cluster, sent, monkeypatch)
    graphs = [ml.find_circuit(model, *pair, cluster=on) for on in (None, cluster)]
    close(*(graph.nodes.weight for graph in graphs))
    curves = (graphs[0].faithfulness(model, *pair, sizes=[9], cluster=on) for on in (None, cluster))
    close(*(curve.values for curve in curves))
    assert len(sent) == 2


def test_a_sweep_refuses_a_cluster_for_a_plain_function(cluster, model, positions):
    with pytest.raises(ValueError, match="per_position"):
        ml.ablate(model, positions, metric=lambda out: out.value, cluster=cluster)
    with model.hooks([("embed", lambda x, hook: x)]), pytest.raises(ValueError, match="edits"):
        ml.skill_sweep(model, positions, cluster=cluster)


def test_it_is_private_and_can_be_joined_by_address(cluster, tmp_path):
    import ray

    processes = psutil.Process().children(recursive=True)
    listening = [
        ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:"))
        for process in processes
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert all(address.is_loopback for address in listening)
    assert not any("UsageStatsHead" in " ".join(process.cmdline()) for process in processes)
    (enabled,) = cluster.map(lambda name, _: os.environ.get(name), "RAY_USAGE_STATS_ENABLED", [0])
    assert enabled == "0"

    address = ray.get_runtime_context().gcs_address
    command = ["collect", "--positions", "50", "--out", tmp_path, "--ray", address]
    on_loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run([sys.executable, "-m", "maialens", *command], check=True, env=on_loopback)
    assert len(ml.open_store(tmp_path)[HOOKS[0]].load()) == 50
    with pytest.raises(ValueError, match="Pass 'auto'"), ml.ray_cluster("local"):
        pass
