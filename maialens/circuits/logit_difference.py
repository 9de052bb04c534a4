"""The number that circuits explain: a move's logit less a rival's.

1. Mark the move in each position.
2. Mark its rivals: the one move given as `against`, or else every other legal move.
3. Weigh the move's logit by 1, and those of its n rivals by -1/n.

This is linear in the logits, so the shares of a linear network sum to it. The log-odds take the
rivals' log-sum-exp in place of their mean. They can be made linear only between two runs.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import one_hot

from maialens.board.positions import Moves
from maialens.hooks.contract import Output
from maialens.measure.metrics import Metric
from maialens.model.chess_model import ChessBatch

MoveFlags = Bool[Tensor, "position move"]


def logit_difference(
    batches: Sequence[ChessBatch], moves: Moves, against: Moves | None, log_odds: bool = False
) -> Metric:
    """The metric for runs on any of these batches. Only moves that are legal in all count."""
    chosen = _flags(batches, moves)
    legal = torch.stack([batch.legal for batch in batches]).all(0)
    rivals = legal & ~chosen if against is None else _flags(batches, against)
    if (alone := ~rivals.any(1)).any():
        raise ValueError(
            f"Position {alone.nonzero()[0, 0]} has no other legal move to compare with. "
            "Leave out such positions, as in positions[positions.legal_mask().sum(1) > 1]."
        )
    return _metric(chosen, rivals, log_odds)


def _metric(chosen: MoveFlags, rivals: MoveFlags, log_odds: bool) -> Metric:
    weights = chosen.float() - rivals / rivals.sum(1, keepdim=True)

    def score(output: Output) -> Tensor:
        logits = output.policy_logits.float()
        if log_odds:
            return logits[chosen] - logits.where(rivals, -torch.inf).logsumexp(-1)
        return (logits * weights).sum(-1)

    return Metric(
        "log-odds" if log_odds else "logit difference",
        bind=lambda _reference: score,
        moves=(chosen, rivals),
        narrow=lambda part: _metric(part(chosen), part(rivals), log_odds),
    )


def _flags(batches: Sequence[ChessBatch], moves: Moves) -> MoveFlags:
    indices = np.stack([batch.positions.move_indices(moves) for batch in batches])
    if (differs := (indices != indices[0]).any(0)).any():
        raise ValueError(
            f"In position {differs.argmax()}, the move's name means another move on each board. "
            "Give a move that is the same in both, or leave that position out."
        )
    legal = batches[0].legal
    return one_hot(torch.from_numpy(indices[0]).long(), legal.shape[1]).to(legal)
