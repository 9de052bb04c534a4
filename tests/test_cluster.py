"""On a real Ray instance, which listens on loopback alone."""

import importlib.util
import ipaddress
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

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
        with ml.ray_cluster("local") as cluster:
            yield cluster


def busy_workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] if process.cmdline()[:1] == ["ray::_on_a_worker"] else []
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
