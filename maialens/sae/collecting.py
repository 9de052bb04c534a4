"""One pass over positions for the activations at several hook points."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from maialens.files import PathLike
from maialens.hooks.model import HookedModel
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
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
    progress: bool = True,
) -> dict[str, Activations]:
    """The activations at some hook points, by full name, from one pass over the positions.

    Args:
        inputs: `Positions`, or for a `store` also a stream of them from `Positions.stream`.
        pooled: Keep the mean over tokens or squares, as the paper does, rather than each of them.
        store: A folder to write them to, shard by shard. An interrupted call resumes there.
        dtype: `torch.float16` halves their size.
    """
    points = [model.point(name) for name in model.hook_names(hooks)]
    sites = [Site(point.name, pooled, model.name, model.fingerprint) for point in points]
    n_rows = None if isinstance(inputs, Iterator) else len(inputs)

    def read(activation: Tensor, point: Point) -> Tensor:
        return checked_finite(point.to_vectors(activation, pooled).to("cpu", dtype), point.name)

    def run(part: Any) -> dict[str, Tensor]:
        return Runs(model, part).activations([point.name for point in points], read=read)

    parts = _parts(inputs, n_rows, progress)
    if store is not None:
        if model.is_observed or model.acts_to_saes:
            raise ValueError(
                "A store cannot record the hooks or SAEs that are on the model. Remove them."
            )
        return write_store(store, sites, dtype, parts, run)
    per_row = sum(
        point.width * (1 if pooled else math.prod(point.places.values())) for point in points
    )
    require_memory((n_rows or 0) * per_row * dtype.itemsize, "These activations", "Pass store=.")
    shards = [run(part) for part in parts]
    return {
        site.hook_name: Activations.from_shards([shard[site.hook_name] for shard in shards], site)
        for site in sites
    }


def _parts(inputs: Any, n_rows: int | None, progress: bool) -> Iterator[Any]:
    part = None
    with progress_bar("Collecting activations", n_rows, "position", show=progress) as bar:
        for chunk in inputs if n_rows is None else [inputs]:
            for start in range(0, len(chunk), ROWS_PER_SHARD):
                yield (part := chunk[start : start + ROWS_PER_SHARD])
                bar.update(len(part))
    if part is None:
        raise ValueError("There are no positions to collect activations of.")
