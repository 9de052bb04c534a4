"""Directions in activation space, and ways to find them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import chess
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.levels import runs_by_rating
from maialens.analysis.sweeps import Model
from maialens.board.ratings import Ratings
from maialens.board.vocabulary import FROM_SQUARE
from maialens.hooks import edits
from maialens.hooks.edits import Amount, Each, Edit, Index
from maialens.hooks.names import HookName
from maialens.hooks.runs import Runs
from maialens.measure.auc import as_flags
from maialens.model.maia import HookedMaia


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    hook_name: HookName
    vector: Float[Tensor, "*place width"]
    """The same at every token or square, or one for each of them (from the mover's side)."""
    fingerprint: str | None = None
    """The model in which it was found. Using it in another is an error, unless this is `None`."""

    @property
    def unit(self) -> Self:
        if not (length := self.vector.norm()) > 0:
            raise ValueError("This vector has length 0, so it has no direction.")
        return replace(self, vector=self.vector / length)

    def add(self, amount: Amount = 1.0, **index: Index) -> Edit:
        """The edit that adds this vector, `amount` times."""
        return replace(
            edits.add(self.hook_name, self.vector, amount, **index), fingerprint=self.fingerprint
        )

    def remove(self, onto: Tensor | Each | None = None, **index: Index) -> Edit:
        """The edit that zeroes the component along this vector, or makes it that of `onto`."""
        return replace(
            edits.project(self.hook_name, self.vector, onto, **index), fingerprint=self.fingerprint
        )

    def __repr__(self) -> str:
        shape, length = tuple(self.vector.shape), self.vector.norm()
        return f"Direction({self.hook_name!r}, shape {shape}, length {length:.3g})"


@torch.no_grad()
def vectors_at(
    runs: Runs[Any, Any], hook: HookName, pooled: bool | None
) -> Float[Tensor, "position *place width"]:
    """`pooled=None` takes the mean over tokens, as the paper does, but keeps squares apart. Of
    inputs that differ in length it takes the last token, at which the answer is read."""
    point, present = runs.model.point(hook), runs.batch.present
    pool = "rank" not in point.sizes and present is None if pooled is None else pooled
    runs.batch.check_readable(point, pool)
    found = runs.activations([point.name], read=lambda x, _: point.to_vectors(x, pool))[point.name]
    if pooled is None and present is not None:
        return found[torch.arange(len(found)), present.sum(1) - 1]
    return found


def mean_difference(
    model: Model,
    positions: Any,
    labels: Any,
    hook: HookName | None = None,
    *,
    pooled: bool | None = None,
) -> Direction:
    """The mean activation where `labels` is true, less the mean where it is false.

    Args:
        hook: By default, the last residual stream.
        pooled: Average over tokens or squares. By default tokens are, and squares are not.
    """
    runs, name = Runs(model, positions), model.point(hook or model.residual_streams[-1]).name
    flags = torch.tensor(as_flags(labels, "labels")).flatten()
    if len(flags) != len(runs.batch):
        raise ValueError(
            f"There are {len(flags)} labels for {len(runs.batch)} positions. Give one each."
        )
    if flags.all() or not flags.any():
        raise ValueError("The labels are all the same, so there are no two means to compare.")
    vectors = vectors_at(runs, name, pooled)
    return Direction(name, vectors[flags].mean(0) - vectors[~flags].mean(0), model.fingerprint)


def skill_vector(
    model: Model,
    positions: Any,
    hook: HookName | None = None,
    *,
    from_elo: Ratings = 1000,
    to_elo: Ratings = 2000,
    pooled: bool | None = None,
) -> Direction:
    """The mean change in an activation when both players go from one rating to another."""
    name = model.point(hook or model.residual_streams[-1]).name
    both = runs_by_rating(model, positions, [(from_elo, from_elo), (to_elo, to_elo)])
    before, after = (vectors_at(runs, name, pooled) for runs in both)
    return Direction(name, (after - before).mean(0), model.fingerprint)


def move_direction(model: HookedMaia, square: str) -> Direction:
    """The direction in the last stream that raises the logits of all moves from one of the mover's
    squares, against the mean logit: the policy head's own "move this piece". Of unit length."""
    rows = model.W_U.T
    leaving = torch.from_numpy(chess.parse_square(square) == FROM_SQUARE)
    vector = rows[leaving].mean(0) - rows.mean(0)
    for norm in (model.ln_pooled, model.ln_final):
        vector = vector * norm.w - (vector * norm.w).mean()
    return Direction(model.residual_streams[-1], vector, model.fingerprint).unit
