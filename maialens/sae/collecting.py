"""One pass over positions for the activations at several hook points."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maialens.hooks.contract import Batch, Joiner, Sample
from maialens.hooks.model import HookedModel
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.devices import default_device
from maialens.plumbing.files import PathLike
from maialens.plumbing.memory import require_memory
from maialens.plumbing.progress import progress_bar
from maialens.sae.activations import (
    ROWS_PER_SHARD,
    Activations,
    Origin,
    Site,
    checked_finite,
)
from maialens.sae.store import write_store


def collect(
    model: HookedModel[Any, Any],
    positions: Sample | Iterator[Sample],
    hook: HookName | Sequence[HookName],
    *,
    pooled: bool = True,
    store: PathLike | None = None,
    dtype: torch.dtype = torch.float32,
    cluster: Cluster | None = None,
    progress: bool = True,
) -> dict[str, Activations]:
    """Collect the activations at some hook points, in one pass over the positions.

    Args:
        model: The model.
        positions: The positions, or a stream of them from `Positions.stream`.
        hook: A hook point's name, or several.
        pooled: Keep the mean over tokens or squares, as the paper does, rather than each of them.
            Where inputs differ in length, padding is left out, and each token is then a row.
            Squares are in the network's order, from the mover's side.
        store: A folder to write the activations to, shard by shard. An interrupted call resumes
            there. Without it, they stay in memory.
        dtype: The floating-point type to keep them in. `torch.float16` halves their size.
        cluster: From `ray_cluster`. Its workers run the model, and this process reads and writes.
        progress: Whether to show a progress bar for a long run.

    Returns:
        The activations, by the hook points' full names.

    >>> collected = collect(model, positions, "pooled")["hook_pooled"].load()
    >>> collected.allclose(model.run_with_cache(positions)[1]["pooled"], atol=1e-5)
    True
    """
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"dtype={dtype} cannot hold activations. Use torch.float32 or float16.")
    if pooled not in (True, False):
        raise ValueError(f"pooled={pooled!r} must be True or False.")
    call, names = model.new_call(), model.hook_names(hook)
    sites = [Site(name, pooled, model.name, call.fingerprint()) for name in names]
    n_rows = None if isinstance(positions, Iterator) else len(positions)
    if (store is not None or cluster) and (call.hooks or call.splices or call.needs_whole_batch):
        raise ValueError(
            "A store or a cluster cannot take the hooks or SAEs that are on the model. Remove them."
        )
    reader = _Reader(model, names, pooled, dtype)

    def run(parts: Iterable[Any]) -> Iterator[dict[str, Tensor]]:
        if cluster is None:
            return map(reader, parts)
        return cluster.map(_on_a_worker, replace(reader, model=copy.deepcopy(model).cpu()), parts)

    parts = _parts(positions, n_rows, progress)
    if store is not None:
        settings = {"dtype": str(dtype)}
        settings |= {} if model.precision == "fp32" else {"precision": model.precision}
        return write_store(store, sites, settings, parts, run)
    points = map(model.point, names)
    per_row = sum(point.width if pooled else math.prod(point.sizes.values()) for point in points)
    require_memory((n_rows or 0) * per_row * dtype.itemsize, "These activations", "Pass store=.")
    digests: list[str] = []
    origins: list[Origin] = []

    def noted(part: Any) -> Any:
        digests.append(part.digest)
        origins.append(Origin.of(part))
        return part

    shards = list(run(map(noted, parts)))
    return {
        site.hook_name: replace(
            Activations.from_shards([shard[site.hook_name] for shard in shards], site),
            inputs=digests,
            origins=origins,
        )
        for site in sites
    }


@dataclass(frozen=True)
class _Reader:
    model: HookedModel[Any, Any]
    names: list[str]
    pooled: bool
    dtype: torch.dtype

    def __call__(self, part: Any) -> dict[str, Tensor]:
        call, batch = self.model.new_call(), self.model.to_tokens(part)
        points, found = call.select(self.names), Joiner(len(batch))
        for narrowed, rows in call.chunks(batch):
            runs = Runs(narrowed, batch[rows])
            found.add(runs.activations(points, read=partial(self._read, runs.batch)))
        return {
            point.name: Reading.of_sae(point, self.pooled).without_padding(vectors, batch)
            for point, vectors in found.whole().items()
        }

    def _read(self, batch: Batch, activation: Tensor, point: Point) -> Tensor:
        vectors = Reading.of_sae(point, self.pooled).vectors(activation, batch).to(self.dtype)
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
