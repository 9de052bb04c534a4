"""The test of a graph in the real model, in which nothing is frozen.

1. Attach the transcoders with their error terms, which leaves the model's output as it was.
2. Take the graph's features as a *circuit*: a mask over each transcoder's places and features.
3. Draw random circuits with as many features in each layer and place, as controls.
4. Measure the logit difference with each circuit removed, and with only that circuit kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.sweeps import Scores, score_cells, tabulate
from maialens.circuits.dictionaries import decompose, points_of
from maialens.circuits.network import layer_of
from maialens.circuits.places import Places
from maialens.hooks.call import Call
from maialens.hooks.edits import Each, Edit
from maialens.hooks.runs import Runs, each_chunk
from maialens.hooks.splice import Splice
from maialens.measure.metrics import Metric
from maialens.measure.result import SAVED_AS, Axes, Result
from maialens.model.chess_model import ChessBatch
from maialens.plumbing.files import PathLike

Mask = Float[Tensor, "_place _feature"]
Circuit = dict[Splice, Mask]
"""For each transcoder, 1 for the features that are in the circuit at each place."""
_CONTROL = "random_circuit_"


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Result):
    """What removing a graph's features, or keeping only them, does in the real model."""

    controls: Result | None
    """The same for each of the random circuits, if any, numbered along the axis `circuit`."""

    def against_random(self) -> pd.DataFrame:
        """Returns the graph's own effect less the random circuits', for each edit or size, as from
        `Result.against`. The interval covers the variation between random circuits, which one from
        subtracting their mean would not."""
        if self.controls is None:
            raise ValueError("No random circuits were drawn. Test again with n_random=5 or more.")
        return self.sel(circuit=self.data.indexes["circuit"][0]).against(self.controls)

    def save(self, path: PathLike) -> Path:
        """Write the result with its random circuits. `Result.load` gives all of it back.

        Args:
            path: The file, as for any result. Each random circuit is a coordinate in it.

        Returns:
            The file's path.
        """
        each = [*np.moveaxis(self.controls.values, -1, 0)] if self.controls is not None else []
        controls = {f"{_CONTROL}{i}": (self.data.dims[:-1], x) for i, x in enumerate(each)}
        about = {**self.about, SAVED_AS: type(self).__name__}
        return self._with(self.data.assign_coords(controls), about=about).save(path)

    @classmethod
    def _restored(cls, stored: Result) -> Self:
        """From the plain result that `save` wrote."""
        n_random = sum(str(name).startswith(_CONTROL) for name in stored.data.coords)
        names = [f"{_CONTROL}{i}" for i in range(n_random)]
        data, controls = stored.data.drop_vars(names), None
        if names:
            like = data.isel(circuit=[0] * n_random).assign_coords(circuit=range(n_random))
            controls = stored._with(like.copy(data=np.stack([stored.data[x] for x in names], -1)))
        return cls(data, controls, **stored._fields())

    @classmethod
    def _split(cls, found: Result, named: Sequence[str], n_random: int) -> Self:
        """From a result that has the named circuits, and after them the random ones by number."""
        own = found.sel(circuit=[name for name in named if n_random or name != "random"])
        controls = found.sel(circuit=list(range(n_random))) if n_random else None
        return cls(own.data, controls, **own._fields())


def circuit_of(
    nodes: pd.DataFrame, call: Call, splices: Sequence[Splice], places: Places
) -> Circuit:
    """Step 2, from a graph's table of nodes."""
    circuit = {}
    for splice in splices:
        names = places.at(splice.writes).names
        own = nodes[(nodes.kind == "feature") & (nodes.layer == layer_of(call, splice))]
        if unknown := set(own.place) - set(names):
            raise ValueError(f"The graph has the place {unknown.pop()!r}, and these roles do not.")
        circuit[splice] = torch.zeros(len(names), splice.sae.cfg.d_sae, device=call.model.device)
        circuit[splice][list(map(names.index, own.place)), own.feature.tolist()] = 1
    return circuit


def random_circuits(
    call: Call, batch: ChessBatch, places: Places, like: Circuit, n: int, seed: int
) -> list[Circuit]:
    """Step 3. A feature is drawn in proportion to how often it is active at its place."""
    counts = {splice: torch.zeros_like(mask) for splice, mask in like.items()}
    widest = max(splice.n_features(batch.n_tokens) for splice in like)
    for runs in each_chunk(call.holding(0, 4 * widest), batch):
        found = runs.activations(points_of(list(like)))
        for splice, count in counts.items():
            is_active = decompose(splice, found).features > 0
            count += (places[runs.rows].at(splice.writes).members.mT @ is_active.float()).sum(0)
    random = torch.Generator().manual_seed(seed)

    def draw(count: Mask, mask: Mask) -> Mask:
        # The largest of these keys are a draw in proportion to the counts, without repeats.
        keys = count / torch.empty(count.shape).exponential_(generator=random).to(count)
        ranks = keys.argsort(1, descending=True).argsort(1)
        return (ranks < mask.sum(1, keepdim=True)).float()

    return [{splice: draw(counts[splice], like[splice]) for splice in like} for _ in range(n)]


def ablated(
    call: Call,
    batch: ChessBatch,
    metric: Metric,
    places: Places,
    traced: Circuit,
    controls: Sequence[Circuit],
) -> Faithfulness:
    """Steps 1 and 4."""
    empty = {splice: torch.zeros_like(mask) for splice, mask in traced.items()}
    circuits = [traced, empty, *controls]
    complements = [{splice: 1 - mask for splice, mask in one.items()} for one in circuits]
    kept = [*complements, *circuits]

    def work(runs: Runs, metric: Metric) -> Scores:
        cells = (_keeping_only(circuit, places[runs.rows]) for circuit in kept)
        found = score_cells(runs, cells, len(kept), metric.bind(runs.clean))
        by_edit = found["values"].unflatten(1, (2, -1))
        of_traced, of_empty, of_controls = by_edit.split([1, 1, len(controls)], dim=-1)
        columns = [of_traced, of_controls.mean(-1, keepdim=True), of_empty, of_controls]
        return found | {"values": torch.cat(columns, dim=-1)}

    named, numbered = ["traced", "random", "no features"], list(range(len(controls)))
    axes: Axes = {"edit": ["remove", "keep only"], "circuit": [*named, *numbered]}
    found = tabulate(call.with_splices(list(traced)), batch, metric, axes, work)
    return Faithfulness._split(found, named, len(controls))


def _keeping_only(circuit: Circuit, places: Places) -> list[Edit]:
    """The edits that set all other features to zero."""

    def masking(splice: Splice, mask: Mask) -> Edit:
        def apply(features: Tensor, _: object, members: Tensor) -> Tensor:
            return features * (members @ mask.to(members))

        members = Each(places.at(splice.writes).members)
        return Edit(splice.features.name, apply, (members,), row_wise=True)

    return [masking(splice, mask) for splice, mask in circuit.items()]
