"""What goes into a hooked model, and what comes out: all that analyses may rely on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


@runtime_checkable
class Sample(Protocol):
    """Positions that know their games: `Positions`, Othello's `Games`, or a model's batch."""

    @property
    def game(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Self: ...


class Board(Protocol):
    """One position, such as a `chess.Board`."""

    @property
    def legal_moves(self) -> Iterable[object]: ...


class Game(Protocol):
    """One game, such as a `chess.pgn.Game`."""

    def mainline_moves(self) -> Iterable[object]: ...


Inputs = Sample | Game | Board | str | Sequence[Board | str | Sequence[int]] | Tensor | np.ndarray
"""What a model runs on: `Positions`, FENs, boards or a game; for Othello, `Games` or tokens."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Fields that share their first axis, and are sliced and joined together."""

    legal: Bool[Tensor, "batch *token move"]
    """Which of the policy's moves are legal in each position."""

    def __len__(self) -> int:
        return len(self.legal)

    def __getitem__(self, rows: Any) -> Self:
        index = rows if isinstance(rows, slice) else np.atleast_1d(torch.as_tensor(rows).cpu())
        return replace(self, **{name: value[index] for name, value in self._per_row().items()})

    def detach(self) -> Self:
        """Returns the same rows, without any record for gradients."""
        tensors = {name: v.detach() for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)

    def _per_row(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if not isinstance(value, int | None)}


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
    def identity(self) -> Int[np.ndarray, " batch"]:
        """An id for each position, by which two results are known to be of the same ones."""
        raise NotImplementedError

    @property
    def square_order(self) -> Int[Tensor, "batch square"]:
        """For each square of the real board, its index along the network's axes of squares."""
        raise NotImplementedError

    @property
    def is_mirrored(self) -> bool:
        """Whether the network holds any position's squares in another order than the real board."""
        return bool((self.square_order.diff() < 0).any())

    @property
    def has_both_colours(self) -> bool:
        """Whether some of the positions are mirrored, and others are not."""
        return False

    @property
    def present(self) -> Bool[Tensor, "batch token"] | None:
        """Which tokens are not padding, where rows differ in length."""
        return None

    @property
    def is_padded(self) -> bool:
        """Whether any row is shorter than `n_tokens`."""
        return self.present is not None and not self.present.all()

    def check_comparable(self, other: Self) -> None:
        """Refuse to be patched against a batch in which the same move index means another move."""

    def check_inputs_patchable(self, other: Self) -> None:
        """Refuse a patch of the model's input, if that does not hold all that the batches differ
        in."""

    def legal_beside(self, other: Self) -> Bool[Tensor, "batch move"] | None:
        """The moves that count when this batch is patched against another, if not each run's
        own."""

    def check_scorable(self) -> None:
        """Refuse to be analysed if the model's answer to this batch is not an `Output`."""


@dataclass(frozen=True, eq=False)
class Output(Rows):
    """A model's answer."""

    policy_logits: Float[Tensor, "batch *token move"]
    """The policy head's raw output, in which illegal moves have logits too."""
    watched: Float[Tensor, "batch place"] | None = field(default=None, kw_only=True)
    """What a metric such as `metrics.activation` has read inside the network, in an analysis."""

    @property
    def legal_logits(self) -> Float[Tensor, "batch *token move"]:
        """The logits, with minus infinity for illegal moves."""
        return self.policy_logits.float().where(self.legal, -torch.inf)

    @property
    def probs(self) -> Float[Tensor, "batch *token move"]:
        """The probabilities of the legal moves. Illegal ones get exactly 0."""
        return self.legal_logits.softmax(-1)

    @property
    def log_probs(self) -> Float[Tensor, "batch *token move"]:
        """The logarithm of `probs`."""
        return self.legal_logits.log_softmax(-1)

    @property
    def top_index(self) -> Int[Tensor, "batch *token"]:
        """The policy index of the likeliest legal move."""
        top = self.legal_logits.max(-1)
        if top.values.isnan().any():
            raise ValueError("The logits hold NaN, so no move is on top. Check hooks and weights.")
        return top.indices

    def move_mask(self, moves: Iterable[object] | object) -> Bool[np.ndarray, "batch move"]:
        """Flags over the policy for moves in the game's own notation."""
        raise NotImplementedError


Joinable = TypeVar("Joinable", bound=Tensor | Rows | dict[Any, Any])


def join(pieces: Iterable[Joinable], n_rows: int) -> Joinable:
    """Consecutive pieces as one, of `n_rows` in all: tensors, outputs, or dicts of those.

    Each piece is copied into its place as it arrives, so the pieces are never all in memory.
    """
    joiner = Joiner(n_rows)
    for piece in pieces:
        joiner.add(piece)
    return joiner.whole()


class Joiner:
    """What `join` fills, for pieces that arrive one call at a time."""

    def __init__(self, n_rows: int) -> None:
        self._n_rows, self._n_filled = n_rows, 0
        self._first: Any = None
        self._fields: dict[Any, Joiner] = defaultdict(lambda: Joiner(n_rows))
        self._others: list[Any] = []

    def add(self, piece: Any) -> None:
        if isinstance(piece, Rows | dict):
            self._first = piece if self._first is None else self._first
            for name, value in (piece._per_row() if isinstance(piece, Rows) else piece).items():
                self._fields[name].add(value)
        elif not isinstance(piece, Tensor):
            self._others.append(piece)
        elif len(piece) == self._n_rows:
            self._first = piece
        elif len(piece):
            if self._first is None:
                self._first = piece.new_empty(self._n_rows, *piece.shape[1:])
            self._first[self._n_filled : self._n_filled + len(piece)] = piece
            self._n_filled += len(piece)

    def whole(self) -> Any:
        if self._others:
            first, *more = self._others
            return type(first).concat(self._others) if more else first
        fields = {name: joiner.whole() for name, joiner in self._fields.items()}
        if isinstance(self._first, Rows):
            return replace(self._first, **fields)
        return fields if isinstance(self._first, dict) else self._first
