"""Directions in activation space, and ways to find them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import chess
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.analysis.ratings import rated_batch
from maialens.analysis.sweeps import Model
from maialens.board.ratings import Ratings
from maialens.board.vocabulary import FROM_SQUARE
from maialens.hooks import edits
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.edits import Amount, Each, Edit, Index
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.runs import each_chunk
from maialens.measure.arrays import ArrayLike, as_flags
from maialens.model.chess_model import ChessModel


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """A vector at a hook point, which can be added to the activation there or removed from it.

    >>> Direction("hook_pooled", torch.ones(400)).unit.add(2.0)
    Edit('hook_pooled')
    """

    hook_name: HookName
    """The hook point."""
    vector: Float[Tensor, "*place width"]
    """One vector for every token or square, or one for each of them, from the mover's side."""
    fingerprint: str | None = None
    """The fingerprint of the model in which it was found. Any other model then refuses it."""

    @property
    def unit(self) -> Self:
        """The same direction, with length 1."""
        if not (length := self.vector.norm()) > 0:
            raise ValueError("This vector has length 0, so it has no direction.")
        return replace(self, vector=self.vector / length)

    def add(self, amount: Amount = 1.0, **index: Index) -> Edit:
        """Make the edit that adds this vector.

        Args:
            amount: How many times to add it: one number, or `Each(numbers)`.
            **index: Where to add it, such as `token=0` or `square="e4"`. By default everywhere.

        Returns:
            The edit.
        """
        edit = edits.add(self.hook_name, self.vector, amount, **index)
        return replace(edit, fingerprint=self.fingerprint)

    def remove(self, onto: Tensor | Each | None = None, **index: Index) -> Edit:
        """Make the edit that removes the activation's component along this vector.

        Args:
            onto: An activation, or `Each(activations)`, whose component takes its place.
            **index: Where to remove it, such as `token=0` or `square="e4"`. By default everywhere.

        Returns:
            The edit.
        """
        edit = edits.project(self.hook_name, self.vector, onto, **index)
        return replace(edit, fingerprint=self.fingerprint)

    def __repr__(self) -> str:
        shape, length = tuple(self.vector.shape), self.vector.norm()
        return f"Direction({self.hook_name!r}, shape {shape}, length {length:.3g})"


def mean_difference(
    model: Model,
    positions: Inputs,
    labels: ArrayLike,
    hook: HookName | None = None,
    *,
    pooled: bool | None = None,
) -> Direction:
    """Find the mean activation where a concept holds, less the mean where it does not.

    Args:
        model: The model.
        positions: The positions to average over.
        labels: A flag for each position.
        hook: The hook point. By default, the last residual stream.
        pooled: Whether to average over tokens or squares. By default tokens are averaged, and
            squares are not.

    Returns:
        The difference, as a direction.

    >>> tuple(mean_difference(model, positions, positions.white_to_move).vector.shape)
    (400,)
    """
    batch, point = model.to_tokens(positions), model.point(hook or model.residual_streams[-1])
    flags = torch.tensor(as_flags(labels, "labels")).flatten()
    if len(flags) != len(batch):
        raise ValueError(
            f"There are {len(flags)} labels for {len(batch)} positions. Give one each."
        )
    if flags.all() or not flags.any():
        raise ValueError("The labels are all the same, so there are no two means to compare.")
    weights, total = torch.where(flags, 1 / flags.sum().double(), -1 / (~flags).sum().double()), 0
    for runs in each_chunk(model.new_call(), batch):
        vectors = vectors_of(runs.activation(point), point, runs.batch, pooled)
        total = total + torch.tensordot(weights[runs.rows], vectors.cpu().double(), dims=1)
    return _found(model, point, total)


def skill_vector(
    model: Model,
    positions: Inputs,
    hook: HookName | None = None,
    *,
    from_elo: Ratings = 1000,
    to_elo: Ratings = 2000,
    pooled: bool | None = None,
) -> Direction:
    """Find the mean change in an activation when both players go from one rating to another.

    Args:
        model: The model.
        positions: The boards to average over. Their own ratings are not used.
        hook: The hook point. By default, the last residual stream.
        from_elo: The rating before.
        to_elo: The rating after.
        pooled: Whether to average over tokens or squares. By default tokens are averaged, and
            squares are not.

    Returns:
        The change, as a direction.

    >>> skill_vector(model, positions).hook_name
    'blocks.1.hook_resid_post'
    """
    weak, point = (
        rated_batch(model, positions, from_elo),
        model.point(hook or model.residual_streams[-1]),
    )
    strong, total = rated_batch(model, weak, to_elo), torch.zeros(())
    for runs in each_chunk(model.new_call(), weak):
        change = runs.rerated(strong[runs.rows]).activation(point) - runs.activation(point)
        total = total + vectors_of(change, point, runs.batch, pooled).sum(0).cpu().double()
    return _found(model, point, total / len(weak))


def move_direction(model: ChessModel[Any, Any], square: str) -> Direction:
    """Find the policy head's own direction for "move the piece on this square".

    Args:
        model: The model.
        square: The square, named **from the mover's side**, like a concept's: with Black to move,
            `"e4"` is the real board's e5.

    Returns:
        The unit direction in the last residual stream that raises the logits of all moves from
        that square, against the mean logit.

    >>> round(move_direction(model, "e4").vector.norm().item(), 3)
    1.0
    """
    leaving = torch.from_numpy(chess.parse_square(square) == FROM_SQUARE)
    vector = model.direction_for_logits(leaving / leaving.sum() - 1 / len(leaving))
    return Direction(model.residual_streams[-1], vector, model.fingerprint).unit


def vectors_of(
    activation: Tensor, point: Point, batch: Batch, pooled: bool | None
) -> Float[Tensor, "position *place width"]:
    """`pooled=None` takes the mean over tokens, as the paper does, but keeps squares apart. Of
    inputs that differ in length it takes the last token, at which the answer is read."""
    present, on_board = batch.present, any(axis.squares for axis in point.axes.values())
    pool = not on_board and present is None if pooled is None else pooled
    batch.check_readable(point, pool)
    if pooled is False and batch.is_padded:
        raise ValueError(
            "These inputs differ in length, so a vector for each token would hold padding. Cut "
            "them to one length, or leave out pooled= to read each one's last token."
        )
    vectors = point.to_vectors(activation, pool)
    if pooled is None and present is not None:
        return vectors[torch.arange(len(vectors)), present.sum(1) - 1]
    return vectors


def _found(model: Model, point: Point, vector: Any) -> Direction:
    return Direction(point.name, vector.to(model.dtype).to(model.device), model.fingerprint)
