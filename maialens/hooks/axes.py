"""What an axis of an activation means. Code asks these fields, and never an axis's name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

Selection = int | np.integer | str | slice | Sequence[int] | Sequence[str] | np.ndarray | Tensor
"""Some entries of an axis: by index, by a mask, or for squares by name."""


@dataclass(frozen=True)
class Axis:
    """One axis of a hook point's activation, after the batch."""

    size: int
    """The axis's length, or its greatest length if that depends on the input."""
    role: Literal["place", "unit", "dimension"] = "dimension"
    """A place, such as a token or a square, holds one vector. Units, such as heads or neurons,
    are what analyses go over by default. Units and plain dimensions make up the vector."""
    squares: tuple[str, ...] = ()
    """The squares' names, if the axis runs over a board. The tensor holds them as the network
    sees the board; `Batch.square_order` says where each real square is."""
    parts: Mapping[str, int] = field(default_factory=dict)
    """The tensor's own dimensions, if it holds this axis as several, such as ranks and files."""
    follows_input: bool = False
    """Whether the axis is as long as the input, in a model whose inputs differ in length."""
    takes_pos_slice: bool = False
    """Whether TransformerLens's `pos_slice` applies to this axis."""

    def length(self, n_tokens: int) -> int:
        """The axis's length in a run on so many tokens."""
        return n_tokens if self.follows_input else self.size

    def labels(self, n_tokens: int) -> list[int] | list[str]:
        """What results call the axis's entries."""
        return list(self.squares) if self.squares else list(range(self.length(n_tokens)))

    def masks(self, selections: Any, length: int) -> Bool[Tensor, "row length"]:
        """Flags for each of several selections of one size. Squares keep the real board's order."""
        rows = [selections] if isinstance(selections, Tensor) else selections
        given = np.array([row.cpu().numpy() if isinstance(row, Tensor) else row for row in rows])
        given = given.reshape(len(selections), -1)
        if self.squares:
            if unknown := [name for name in given.ravel().tolist() if name not in self.squares]:
                raise ValueError(
                    f"{unknown[0]!r} is not the name of a square. Name squares as on the real "
                    f"board, from {self.squares[0]!r} to {self.squares[-1]!r}."
                )
            return torch.from_numpy((given.astype(str)[..., None] == self.squares).any(1))
        if given.dtype == bool and given.shape[1] == length:
            return torch.from_numpy(given)
        if given.size and given.dtype.kind not in "iu":
            raise ValueError(
                f"{given.ravel().tolist()[0]!r} is not an index. Give whole numbers, or a mask of "
                f"{length} flags."
            )
        flags = np.zeros((len(given), length), dtype=bool)
        flags[np.arange(len(given))[:, None], given.astype(int)] = True
        return torch.from_numpy(flags)


def units(size: int) -> Axis:
    return Axis(size, "unit")


def tokens(n_ctx: int) -> Axis:
    return Axis(n_ctx, "place", follows_input=True, takes_pos_slice=True)


def attention_axes(token: Axis) -> dict[str, Axis]:
    """The axes of an attention pattern between such tokens."""
    query = replace(token, role="dimension")
    return {"query": query, "key": replace(query, takes_pos_slice=False)}
