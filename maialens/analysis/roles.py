"""Roles: labels of a grid that stand for other squares or units in each position."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from maialens.hooks.axes import Axis
from maialens.hooks.contract import Batch
from maialens.hooks.indexing import Each, flags_along
from maialens.measure.labels import named_flags


class Role:
    """What one role stands for: such as "the king's square", or "the threatened squares"."""

    def __init__(self, name: object, given: Any, axis: Axis, batch: Batch) -> None:
        self._name, self._given, self._axis, self._batch = name, given, axis, batch
        self.each = self._in(batch)
        """Its squares or units in each position of the batch."""
        if len(self.each.values) != len(batch):
            raise ValueError(
                f"The role {name!r} has {len(self.each.values)} entries for {len(batch)} "
                "positions. Give one each or, for the same ones in every position, a set. For "
                "several concepts together, give label_concepts(positions, names).any(-1)."
            )
        flags_along(axis, self.each[:1], batch[:1])

    def in_reference(self, reference: Batch) -> Each:
        """Its squares in other positions, which are known only if a rule gives them."""
        if np.array_equal(reference.identity, self._batch.identity) and not self._is_concept:
            return self.each
        if not (self._is_concept or self._is_constant):
            raise ValueError(
                f"The role {self._name!r} lists squares for these positions only, so it has no "
                "mean in the reference= positions. Leave reference= out, or give the role as a "
                "concept, such as 'move_from' or a function of the board."
            )
        return self._in(reference)

    @property
    def _is_concept(self) -> bool:
        squares, given = self._axis.squares, self._given
        return callable(given) or (isinstance(given, str) and bool(squares) and len(given) > 2)

    @property
    def _is_constant(self) -> bool:
        return isinstance(self._given, str | set) or not isinstance(self._given, Iterable | Each)

    def _in(self, batch: Batch) -> Each:
        if self._is_concept:
            _, flags = named_flags(batch, {str(self._name): self._given})
            if flags.ndim != 3:
                raise ValueError(f"The role {self._name!r} is not a concept of each square.")
            return Each(flags[..., 0])
        if self._is_constant:
            return Each([self._given] * len(batch))
        if isinstance(self._given, Each):
            return self._given
        return Each(self._given if hasattr(self._given, "shape") else list(self._given))
