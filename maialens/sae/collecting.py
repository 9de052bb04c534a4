"""One pass over positions for the activations at several hook points."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from maialens.cluster import Cluster
from maialens.files import PathLike
from maialens.hooks.model import HookedModel
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.staged import default_device
from maialens.memory import require_memory
from maialens.progress import progress_bar
from maialens.sae.activations import ROWS_PER_SHARD, Activations, Site, checked_finite
from maialens.sae.store import write_store


def collect(
    model: HookedModel[Any, Any],
    inputs: Any,
    hooks: Sequence[HookName] | str,
    *,
    pooled: bool = True,
    store: PathLike | None = None,
    dtype: torch.dtype = torch.float32,
    cluster: Cluster | None = None,
    progress: bool = True,
) -> dict[str, Activations]:
    """The activations at some hook points, by full name, from one pass over the positions.

    Args:
        inputs: `Positions`, or for a `store` also a stream of them from `Positions.stream`.
        pooled: Keep the mean over tokens or squares, as the paper does, rather than each of them.
            Where inputs differ in length, padding is left out, and each token is then a row.
        store: A folder to write them to, shard by shard. An interrupted call resumes there.
        dtype: `torch.float16` halves their size.
        cluster: From `ray_cluster`. Its workers run the model, and this process reads and writes.
    """
    names = model.hook_names(hooks)
    fingerprint = model.fingerprint
    sites = [Site(name, pooled, model.name, fingerprint) for name in names]
    n_rows = None if isinstance(inputs, Iterator) else len(inputs)
    if (store is not None or cluster) and (model.is_observed or model.acts_to_saes):
        raise ValueError(
            "A store or a cluster cannot take the hooks or SAEs that are on the model. Remove them."
        )
    reader = _Reader(model, names, pooled, dtype)

    def run(parts: Iterable[Any]) -> Iterator[dict[str, Tensor]]:
        if cluster is None:
            return map(reader, parts)
        return cluster.map(_on_a_worker, replace(reader, model=copy.deepcopy(model).cpu()), parts)

    parts = _parts(inputs, n_rows, progress)
    if store is not None:
        settings = {"dtype": str(dtype)}
        settings |= {} if model.precision == "fp32" else {"precision": model.precision}
        return write_store(store, sites, settings, parts, run)
    points = map(model.point, names)
    per_row = sum(point.width if pooled else math.prod(point.sizes.values()) for point in points)
    require_memory((n_rows or 0) * per_row * dtype.itemsize, "These activations", "Pass store=.")
    shards = list(run(parts))
    return {
        site.hook_name: Activations.from_shards([shard[site.hook_name] for shard in shards], site)
        for site in sites
    }


@dataclass(frozen=True)
class _Reader:
    model: HookedModel[Any, Any]
    names: list[str]
    pooled: bool
    dtype: torch.dtype

    def __call__(self, part: Any) -> dict[str, Tensor]:
        runs = Runs(self.model, part)
        for name in self.names:
            runs.batch.check_readable(self.model.point(name), self.pooled)
        found = runs.activations(self.names, read=self._read)
        return {name: runs.batch.without_padding(vectors) for name, vectors in found.items()}

    def _read(self, activation: Tensor, point: Point) -> Tensor:
        vectors = point.to_vectors(activation, self.pooled).to(self.dtype)
        return checked_finite(vectors, point.name).cpu()


def _on_a_worker(reader: _Reader, part: Any) -> dict[str, Tensor]:
    reader.model.to(default_device(None))
    return reader(part)


def _parts(inputs: Any, n_rows: int | None, progress: bool) -> Iterator[Any]:
    part = None
    with progress_bar("Collecting activations", n_rows, "position", show=progress) as bar:
        for chunk in inputs if n_rows is None else [inputs]:
            for start in range(0, len(chunk), ROWS_PER_SHARD):
                yield (part := chunk[start : start + ROWS_PER_SHARD])
                bar.update(len(part))
    if part is None:
        raise ValueError("There are no positions to collect activations of.")
