"""A unit is a unit: features, neurons, channels, heads and directions are all read in one way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.hooks import edits
from maialens.hooks.axes import Axis
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Joinable, join
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Each, Edit, Index
from maialens.hooks.names import HookName
from maialens.hooks.point import UNIT, Point
from maialens.hooks.reading import Pooling, Reading
from maialens.hooks.runs import Runs
from maialens.hooks.saes import FEATURES_AT_ONCE, SAE, feature_names
from maialens.hooks.tables import Table, labels_in

Source: TypeAlias = SAE | HookName | Direction
"""An SAE or a transcoder, for its features; a hook point, for its neurons, channels, heads or
dimensions; or a direction, for the component along each of its vectors."""
Values = Float[Tensor, "batch place unit"]


@dataclass(frozen=True, eq=False)
class Units:
    point: Point
    """The hook point from whose activation they are read."""
    reading: Reading
    """Says whether a unit has a value on each token or square, or one in each position."""
    axis: str
    """What one of them is called, such as `feature` or `neuron`."""
    size: int
    compute: Callable[[Tensor, Batch], Float[Tensor, "batch *place unit"]]
    """From the activation to their values, with places as the network orders them."""
    ablation: Callable[[Index], Edit]
    """Makes the edit that sets a unit, or each position's own, to zero everywhere."""

    @classmethod
    def of(cls, call: Call, source: Source, allow_other_model: bool = False) -> Self:
        if isinstance(source, Direction):
            return cls._along(call, source, allow_other_model)
        if isinstance(source, nn.Module):
            return cls._features(call, source, allow_other_model)
        if not isinstance(source, str | tuple):
            raise TypeError(
                f"A {type(source).__name__} is not an SAE, a hook point's name or a Direction. "
                "For a probe, use probe.direction(...) or probe.predict."
            )
        point = call.point(source)
        size = point.sizes[point.unit_axis]

        def compute(activation: Tensor, batch: Batch) -> Tensor:
            found = Reading(point).vectors(activation, batch)
            # A head writes a vector, whose length says how active it is.
            return found if point.width == size else found.unflatten(-1, (size, -1)).norm(dim=-1)

        def ablation(index: Index) -> Edit:
            return edits.zero(point.name, **{UNIT: index})

        return cls(point, Reading(point), point.unit_axis, size, compute, ablation)

    @classmethod
    def _features(cls, call: Call, sae: SAE, allow_other_model: bool) -> Self:
        splice = call.splice_of(sae, True, allow_other_model)
        # An SAE that is attached has features of its own, which hooks may have edited.
        is_attached = splice.features in call.points.values()
        point = splice.features if is_attached else splice.reads

        def compute(activation: Tensor, batch: Batch) -> Tensor:
            if is_attached:
                return activation
            return sae.encode(splice.reading.vectors(activation, batch).to(sae.W_dec))

        def ablation(index: Index) -> Edit:
            return replace(edits.zero(splice.features.name, feature=index), sae=sae)

        return cls(point, splice.reading, "feature", sae.cfg.d_sae, compute, ablation)

    @classmethod
    def _along(cls, call: Call, direction: Direction, allow_other_model: bool) -> Self:
        if not allow_other_model:
            call.check_fingerprint(direction.fingerprint, "This direction", direction.hook_name)
        point = call.point(direction.hook_name)
        given = direction.unit._for_edits
        vectors = point.as_vectors(given)
        # Maia-2's tokens mean nothing singly, so as for a probe it is their mean that is read.
        usual: Pooling = "mean" if Reading.of_positions(point, None).pooling == "mean" else "each"
        reading = Reading(point, "whole" if vectors.ndim > 2 else direction.pooling or usual)

        def compute(activation: Tensor, batch: Batch) -> Tensor:
            found = reading.vectors(activation, batch)
            return torch.tensordot(found, vectors.movedim(0, -1).to(found), vectors.ndim - 1)

        def ablation(index: Index) -> Edit:
            chosen = given[unit_indices(direction, index, direction.rank).tolist()]
            if isinstance(index, Each):
                return edits.project(point.name, Each(chosen))
            return edits.project_span(point.name, chosen)

        return cls(point, reading, "direction", direction.rank, compute, ablation)

    @property
    def places(self) -> Mapping[str, Axis]:
        """The axis of tokens or squares on each of which a unit has a value, if there is one."""
        return self.reading.places

    @property
    def squares(self) -> Sequence[str]:
        """The names of the places, if they are squares."""
        return self.reading.squares

    def values_of(self, activation: Tensor, batch: Batch) -> Values:
        """With squares in the real board's order, and with minus infinity for padding."""
        return self.reading.by_place(self.compute(activation, batch).float(), batch, -torch.inf)

    def read(self, runs: Runs, keep: Callable[[Values], Joinable]) -> Joinable:
        """What `keep` makes of a chunk's values, which it gets a few positions at a time."""
        activation, batch = runs.activation(self.point), runs.batch
        size = max(1, FEATURES_AT_ONCE // (self.reading.n_places(batch) * self.size))
        pieces = (slice(start, start + size) for start in range(0, len(batch), size))
        return join((keep(self.values_of(activation[r], batch[r])) for r in pieces), len(batch))


def strongest(values: Values) -> dict[str, Tensor]:
    """Each unit's largest value in each position, and the place at which it has it."""
    return dict(zip(("values", "places"), (x.cpu() for x in values.max(1)), strict=True))


def unit_indices(
    source: Source, wanted: Index | Sequence[int | str], size: int | None = None
) -> Int[Tensor, " n"]:
    """One unit, several, or each position's, as checked indices. Features may go by their names."""
    given: Any = wanted.values if isinstance(wanted, Each) else wanted
    if isinstance(given, Table) and not isinstance(wanted, Each):
        given = labels_in(given, has_both_colours=False)
    if isinstance(source, nn.Module):
        size = len(cast(SAE, source).W_dec)
        if isinstance(given, str | list | tuple):
            listed = [given] if isinstance(given, str) else given
            given = [_called(source, one) if isinstance(one, str) else one for one in listed]
    array = np.asarray(given.cpu() if isinstance(given, Tensor) else given).ravel()
    if array.size and array.dtype.kind not in "iu":
        raise ValueError("Name features and other units by their indices, as whole numbers.")
    if size is not None and (outside := (array < 0) | (array >= size)).any():
        kind, owner = ("feature", "the SAE") if isinstance(source, nn.Module) else ("unit", source)
        raise IndexError(f"There is no {kind} {array[outside][0]}: {owner} has 0 to {size - 1}.")
    return torch.from_numpy(array.astype(np.int64))


def one_unit(source: Source, wanted: Index | None, size: int) -> int:
    """The index of a single unit. Where there is only one, it need not be named."""
    indices = unit_indices(source, range(size) if wanted is None else wanted, size)
    if len(indices) != 1:
        raise ValueError(f"This takes one feature, not {len(indices)}. Give its index.")
    return int(indices)


def _called(sae: SAE, name: str) -> int:
    if len(found := [index for index, own in feature_names(sae).items() if own == name]) != 1:
        raise ValueError(
            f"{len(found)} features are called {name!r}{f': {found}' if found else ''}. Give an "
            "index, as a whole number, or see feature_names(sae)."
        )
    return found[0]
