"""The places into which a graph groups squares, so that positions can be averaged."""

from dataclasses import dataclass
from typing import Any, Self

import chess
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.board.positions import Moves, Positions
from maialens.hooks.point import Point
from maialens.measure.labels import Concepts, flags_by_kind, label_concepts

USUAL = "usual"
"""Stands for the squares of the move and of its rival, and the other threatened ones."""
ELSEWHERE = "elsewhere"


@dataclass(frozen=True)
class Places:
    names: list[str]
    members: Float[Tensor, "position square place"]
    """1 where a square, as the network orders them, is at a place. Each is at exactly one."""

    @classmethod
    def of(
        cls, batch: Any, roles: Concepts | None, move: Moves, against: Moves | None, white: bool
    ) -> Self:
        """Without roles every square is a place, named as for a mover of the colour `white`."""
        if roles is None:
            mirror = np.where(batch.positions.white_to_move == white, 0, chess.square_mirror(0))
            names, place = list(chess.SQUARE_NAMES), np.arange(64) ^ mirror[:, None]
        else:
            if isinstance(roles, str) and roles == USUAL:
                roles = _usual(batch.positions, against)
            (names, flags), *more = flags_by_kind(batch, roles, move)
            if more or flags.shape[1:-1] != (64,) or ELSEWHERE in names:
                raise ValueError(
                    f"Each role must be a concept of a square, and none {ELSEWHERE!r}."
                )
            # A square that has several roles takes the first.
            names, place = (
                [*names, ELSEWHERE],
                np.where(flags.any(-1), flags.argmax(-1), len(names)),
            )
        as_seen = torch.from_numpy(place).gather(1, batch.square_order.argsort(1))
        return cls(names, torch.eye(len(names))[as_seen].to(batch.legal.device))

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.names, self.members[rows])

    def at(self, point: Point) -> Self:
        """The places of a hook point. Maia-2's tokens are no squares, and each is its own place."""
        if "square" in point.place_axes:
            return self
        (n_tokens,) = point.places.values()
        own = torch.eye(n_tokens, device=self.members.device).expand(len(self.members), -1, -1)
        return type(self)([f"token {token}" for token in range(n_tokens)], own)


def _usual(positions: Positions, against: Moves | None) -> dict[str, Any]:
    roles: dict[str, Any] = {"from": "move_from", "to": "move_to"}
    if against is not None:
        ends = label_concepts(positions, ["move_from", "move_to"], moves=against)
        roles |= {"rival from": ends[..., 0], "rival to": ends[..., 1]}
    return roles | {"threatened": "threatened_mine"}
