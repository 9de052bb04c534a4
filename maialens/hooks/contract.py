"""What goes into a hooked model, and what comes out: all that analyses may rely on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.hooks.point import Point


@dataclass(frozen=True, eq=False)
class Rows:
    """Fields that share their first axis, and are sliced and joined together."""

    legal: Bool[Tensor, "batch *token move"]

    def __len__(self) -> int:
        return len(self.legal)

    def __getitem__(self, rows: Any) -> Self:
        index = rows if isinstance(rows, slice) else np.atleast_1d(torch.as_tensor(rows).cpu())
        return replace(self, **{name: value[index] for name, value in self._per_row().items()})

    def detach(self) -> Self:
        tensors = {name: v.detach() for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        joined = {}
        for name, first in parts[0]._per_row().items():
            join = torch.cat if isinstance(first, Tensor) else type(first).concat
            joined[name] = join([getattr(part, name) for part in parts])
        return replace(parts[0], **joined)

    def _per_row(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, int)}


@dataclass(frozen=True, eq=False)
class Batch(Rows):
    """A model's input, encoded and on its device."""

    n_tokens: int = field(default=0, kw_only=True)

    @property
    def shape(self) -> tuple[int, int]:
        """(batch, token): where TransformerLens's functions look for the number of tokens."""
        return len(self), self.n_tokens

    @property
    def game(self) -> Int[np.ndarray, " batch"]:
        """An id that rows from one game share, since they are not independent samples."""
        return np.arange(len(self))

    @property
    def present(self) -> Bool[Tensor, "batch token"] | None:
        """Which tokens are not padding, where rows differ in length."""
        return None

    def without_padding(self, by_token: Tensor) -> Tensor:
        """Where rows differ in length, a row for each token that is not padding."""
        return by_token if self.present is None else by_token[self.present.to(by_token.device)]

    def check_readable(self, point: Point, pooled: bool) -> None:
        """Refuse to make vectors of activations if padding would be mixed into them."""
        if self.present is not None and (pooled or "token" not in point.sizes):
            raise ValueError(
                f"These inputs differ in length, so their padding would be in {point.name}'s "
                "vectors. Pass pooled=False, and a hook point that has an axis `token`."
            )

    def check_comparable(self, other: Self) -> None:
        """Refuse to be patched against a batch in which the same move index means another move."""

    def check_scorable(self) -> None:
        """Refuse to be analysed if the model's answer to this batch is not an `Output`."""


@dataclass(frozen=True, eq=False)
class Output(Rows):
    """A model's answer."""

    policy_logits: Float[Tensor, "batch *token move"]
    """Raw: illegal moves have logits too."""

    @property
    def legal_logits(self) -> Float[Tensor, "batch *token move"]:
        """The logits, with minus infinity for illegal moves."""
        return self.policy_logits.float().masked_fill(~self.legal, -torch.inf)

    @property
    def probs(self) -> Float[Tensor, "batch *token move"]:
        """Over legal moves only: illegal ones get exactly 0."""
        return self.legal_logits.softmax(-1)

    @property
    def log_probs(self) -> Float[Tensor, "batch *token move"]:
        return self.legal_logits.log_softmax(-1)

    @property
    def top_index(self) -> Int[Tensor, "batch *token"]:
        """The policy index of the likeliest legal move."""
        top = self.legal_logits.max(-1)
        if top.values.isnan().any():
            raise ValueError("The logits hold NaN, so no move is on top. Check hooks and weights.")
        return top.indices

    def move_mask(self, moves: Any) -> Bool[np.ndarray, "batch move"]:
        """Flags over the policy for moves in the game's own notation."""
        raise NotImplementedError
