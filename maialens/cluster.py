"""Running independent pieces of work on Ray, which schedules them and retries a lost worker's."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")


class Cluster:
    """A Ray cluster, from `ray_cluster`. Each task gets a GPU if there are any, else a CPU."""

    def __init__(self, ray: ModuleType) -> None:
        self._ray = ray

    def map(self, work: Callable[..., T], shared: object, pieces: Iterable[object]) -> Iterator[T]:
        """Run a function on the cluster's workers, once for each piece of a job.

        Args:
            work: The function, which is called as `work(shared, piece)`.
            shared: What every call needs. It is sent to the cluster once.
            pieces: The pieces. They are drawn only as workers have room, so they may be a stream.

        Returns:
            An iterator over the results, in the order of the pieces.
        """
        ray, pieces = self._ray, iter(pieces)
        resources = ray.cluster_resources()
        task = ray.remote(work).options(num_gpus=int("GPU" in resources))
        room, stored = 2 * int(resources.get("GPU") or resources.get("CPU") or 1), ray.put(shared)
        waiting: deque[Any] = deque()
        # Tasks are never cancelled: Ray aborts this process if one ends at the same moment.
        try:
            while True:
                for piece in islice(pieces, room - len(waiting)):
                    waiting.append(task.remote(stored, piece))
                if not waiting:
                    return
                yield ray.get(waiting.popleft())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error


@contextmanager
def ray_cluster(address: str = "local") -> Iterator[Cluster]:
    """Start or join a Ray cluster for a `with` block. This needs the extra `maialens[ray]`.

    Args:
        address: `"local"` starts Ray on this machine, on loopback only, with no dashboard and no
            usage statistics. Anything else, such as `"auto"` or `"host:6379"`, joins a running
            cluster. If this process has already called `ray.init`, pass `"auto"`.

    Returns:
        A context manager that gives the cluster, to pass as `cluster=` to `collect`, `train_saes`
        or `reproduce`. It disconnects at the end, unless this process was connected before.
    """
    # Ray reads the first when it is imported, and its processes read both when they start.
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with mock.patch.dict(os.environ, private if address == "local" else {}):
        try:
            import ray
        except ImportError:
            raise ValueError(
                "This needs Ray. In a clone of maialens: pip install '.[ray]'"
            ) from None
        if (joined_before := ray.is_initialized()) and address != "auto":
            raise ValueError("This process is on a Ray cluster already. Pass 'auto' to use it.")
        if address == "local":
            with (
                mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                # Even with statistics off, this server asks the clouds' metadata addresses.
                mock.patch("ray._private.node.Node.start_api_server"),
            ):
                ray.init("local", include_dashboard=False, log_to_driver=False)
        elif not joined_before:
            ray.init(address, log_to_driver=False)
    try:
        yield Cluster(ray)
    finally:
        if not joined_before:
            ray.shutdown()
