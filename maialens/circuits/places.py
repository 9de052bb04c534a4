"""The *places* into which a graph groups squares, so that different positions can be averaged.

1. Without roles, each of the 64 squares is a place.
2. With roles, such as "the square that the move leaves", each role is a place. A square belongs to
   the first role that holds for it, or else to `"elsewhere"`.
3. Maia-2's transformer has tokens that are not squares. There, each token is a place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import chess
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.analysis.roles import Role
from maialens.board.positions import Moves, Positions
from maialens.hooks.contract import Batch
from maialens.hooks.indexing import Index, flags_along
from maialens.hooks.point import Point
from maialens.measure.labels import Concepts, flags_by_kind, label_concepts
from maialens.model.chess_model import SQUARES, ChessBatch

Roles = Concepts | Mapping[str, Index]
"""Concepts of a square, or names of your own with squares as `patch` takes them for its roles."""
USUAL = "usual"
"""Stands for the squares of the move and of its rival, and the other threatened ones."""
ELSEWHERE = "elsewhere"


@dataclass(frozen=True)
class Places:
    """Which place each square or token belongs to, in each position."""

    names: list[str]
    members: Float[Tensor, "position token place"]
    """1 where a square or token, in the network's order, is at a place. Each is at exactly one."""

    @classmethod
    def of_squares(cls, batch: ChessBatch, white: bool) -> Self:
        """Every square is a place. It is named as for a mover of one colour, and so is mirrored in
        the positions where the other colour moves."""
        mirror = np.where(batch.positions.white_to_move == white, 0, chess.square_mirror(0))
        return cls._of(batch, list(chess.SQUARE_NAMES), np.arange(64) ^ mirror[:, None])

    @classmethod
    def of_roles(
        cls, batch: ChessBatch, roles: Roles, moves: Moves | None, against: Moves | None
    ) -> Self:
        """Every role is a place. Concepts such as `"move_from"` are about the given moves."""
        given: Any = roles
        if isinstance(given, str) and given == USUAL:
            given = _usual_roles(batch.positions, against)
        if isinstance(given, Mapping):
            given = {name: _as_concept(name, role, batch) for name, role in given.items()}
        (names, flags), *of_other_kind = flags_by_kind(batch, given, moves)
        if of_other_kind or flags.shape[1:-1] != (64,) or ELSEWHERE in names:
            raise ValueError(f"Each role must be a concept of a square, and none {ELSEWHERE!r}.")
        return cls._of(batch, [*names, ELSEWHERE], _first_role(flags))

    @classmethod
    def along(cls, stream: Point, batch: Batch, roles: Roles | None) -> Self:
        """Every role is a place, of a stream's squares or of its tokens. Without roles there is one
        place, which has no name, and one token stands for all."""
        if roles is None:
            return cls([""], torch.ones(len(batch), 1, 1))
        if stream.has_squares and isinstance(batch, ChessBatch):
            return cls.of_roles(batch, roles, None, None)
        (axis,), given = stream.place_axes.values(), cast(Any, roles)
        is_by_token = isinstance(given, Mapping) and all(map(_is_of_tokens, given.values()))
        if not (is_by_token and given) or ELSEWHERE in given:
            raise ValueError(
                "This model's heads work on tokens, and not on squares. Give each role a name "
                f"other than {ELSEWHERE!r}, and its tokens by their numbers, as in "
                "roles={'first': {0, 1}}."
            )
        each = (Role(name, role, axis, batch).each for name, role in given.items())
        flags = np.stack([flags_along(axis, tokens, batch).numpy() for tokens in each], axis=-1)
        return cls([*map(str, given), ELSEWHERE], torch.eye(len(given) + 1)[_first_role(flags)])

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.names, self.members[rows])

    def at(self, point: Point) -> Self:
        """The places of a hook point: these if it has squares, and else its own tokens."""
        if "square" in point.place_axes:
            return self
        (n_tokens,) = point.places.values()
        own = torch.eye(n_tokens, device=self.members.device).expand(len(self.members), -1, -1)
        return type(self)([f"token {token}" for token in range(n_tokens)], own)

    @classmethod
    def _of(
        cls, batch: ChessBatch, names: list[str], place: Int[np.ndarray, "position 64"]
    ) -> Self:
        """From the index of each real square's place."""
        in_network = torch.from_numpy(place).gather(1, batch.square_order.argsort(1))
        return cls(names, torch.eye(len(names))[in_network].to(batch.legal.device))


def _first_role(
    flags: Bool[np.ndarray, "position token role"],
) -> Int[np.ndarray, "position token"]:
    """The first role that holds for each token, or else the number of roles."""
    return np.where(flags.any(-1), flags.argmax(-1), flags.shape[-1])


def _is_of_tokens(role: object) -> bool:
    return not (callable(role) or isinstance(role, str))


def _as_concept(name: str, role: Any, batch: ChessBatch) -> Any:
    """A role as `label_concepts` takes it. Squares that are given by name become flags."""
    is_concept_name = isinstance(role, str) and role not in chess.SQUARE_NAMES
    if is_concept_name or getattr(role, "ndim", 0) == 2:
        return role
    return flags_along(SQUARES, Role(name, role, SQUARES, batch).each, batch).numpy()


def _usual_roles(positions: Positions, against: Moves | None) -> dict[str, Any]:
    roles: dict[str, Any] = {"from": "move_from", "to": "move_to"}
    if against is not None:
        ends = label_concepts(positions, ["move_from", "move_to"], moves=against)
        roles |= {"rival from": ends[..., 0], "rival to": ends[..., 1]}
    return roles | {"threatened": "threatened_mine"}
