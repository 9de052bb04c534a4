"""Metrics: one number for each position of an output.

Moves are given in any notation: one for all positions, or one for each. Where a metric takes
`MoveSets`, a position may have several, which then count together. Without moves, a metric is
about the top move of the reference run: the unedited one, or in patching the clean one.

Any function from an output to a tensor of shape [position] is a metric too.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.board.notation import MoveLike
from maialens.board.positions import Moves
from maialens.hooks.contract import Output

Score = Callable[[Any], Tensor]
MoveSets = Moves | Iterable[Collection[MoveLike]] | Tensor | None
"""Also an array or tensor: of policy indices [position], or a mask [position, move]."""


@dataclass(frozen=True)
class Metric:
    name: str
    bind: Callable[[Any], Score]
    """From the reference run's output to the function that scores every run."""
    moves: tuple[MoveSets, ...] = ()
    """The moves that it is about."""

    def needs_legal(self, reference: Output) -> Bool[Tensor, "batch move"]:
        """The moves that must stay legal on an altered board for the metric to mean the same."""
        masks = (move_mask(reference, moves) for moves in self.moves)
        return reduce(torch.logical_or, masks, torch.zeros_like(reference.legal))

    def __call__(self, output: Output) -> Float[Tensor, " batch"]:
        """Score an output that is its own reference."""
        return self.bind(output)(output)


MetricLike = Metric | Score | None


def as_metric(metric: MetricLike) -> Metric:
    """`None` is the default, `log_odds()`. A plain function has its answers checked."""
    if metric is None or isinstance(metric, Metric):
        return metric or log_odds()
    if metric in (move_prob, log_odds, logit_diff, best_move_rate, kl, value):
        raise TypeError(f"Call the metric to make it: metric={metric.__name__}().")

    def score(output: Output) -> Tensor:
        scores = torch.as_tensor(metric(output))
        if scores.shape != (len(output),):
            raise ValueError(
                f"A metric must give one number for each of the {len(output)} positions, not "
                f"shape {tuple(scores.shape)}. Leave the mean to the result."
            )
        return scores.float()

    name = getattr(metric, "__name__", "<")
    return Metric("metric" if name.startswith("<") else name, lambda _: score)


def move_prob(moves: MoveSets = None) -> Metric:
    """The probability of the move."""

    def bind(reference: Output) -> Score:
        chosen = move_mask(reference, moves)
        return lambda output: (_require_legal(output, chosen).probs * chosen).sum(-1)

    return Metric("move probability", bind, (moves,))


def log_odds(moves: MoveSets = None) -> Metric:
    """The log-odds of the move against all other legal ones; undefined where there is no other."""

    def bind(reference: Output) -> Score:
        chosen = move_mask(reference, moves)

        def score(output: Output) -> Tensor:
            _require_legal(output, chosen)
            others = output.legal & ~chosen
            # Not minus infinity: with no other move, that would make the gradients NaN.
            logits, absent = output.policy_logits.float(), -1e30
            odds = logits.where(chosen, absent).logsumexp(-1) - logits.where(
                others, absent
            ).logsumexp(-1)
            return odds.where(others.any(-1), torch.nan)

        return score

    return Metric("log-odds", bind, (moves,))


def logit_diff(move: Moves | Tensor, against: Moves | Tensor) -> Metric:
    """The logit of one move less that of another."""

    def bind(reference: Output) -> Score:
        first, second = move_mask(reference, move), move_mask(reference, against)
        if ((first.sum(-1) != 1) | (second.sum(-1) != 1)).any():
            raise ValueError("logit_diff compares one move with one move. For sets, use log_odds.")

        def score(output: Output) -> Tensor:
            _require_legal(output, first | second)
            return output.policy_logits[first].float() - output.policy_logits[second].float()

        return score

    return Metric("logit difference", bind, (move, against))


def best_move_rate(best_moves: MoveSets = None) -> Metric:
    """1 where the top move is one of these, else 0: the paper's equation 13."""

    def bind(reference: Output) -> Score:
        best = move_mask(reference, best_moves)

        def score(output: Output) -> Tensor:
            top = _require_legal(output, best).top_index
            return best.gather(-1, top[..., None])[..., 0].float()

        return score

    return Metric("best-move rate", bind, (best_moves,))


def kl(reference: Output | None = None) -> Metric:
    """KL(reference || output) over legal moves, in nats."""

    def bind(default: Output) -> Score:
        target = default if reference is None else reference
        probs, log_probs = target.probs, target.log_probs.where(target.legal, 0)

        def score(output: Output) -> Tensor:
            if not torch.equal(output.legal, target.legal):
                raise ValueError("KL needs the same legal moves in both runs. Try log_odds.")
            return (probs * (log_probs - output.log_probs.where(output.legal, 0))).sum(-1)

        return score

    return Metric("KL divergence", bind)


def value() -> Metric:
    """The value head's output, for the mover."""
    return Metric("value", lambda _: lambda output: output.value.float())


def move_mask(reference: Any, moves: MoveSets) -> Bool[Tensor, "batch move"]:
    """The moves as flags over the policy. They must be legal in the reference run."""
    legal = reference.legal
    if isinstance(moves, np.ndarray) and moves.dtype.kind in "iub":
        moves = torch.tensor(moves)
    if moves is None or isinstance(moves, Tensor):
        given = reference.top_index if moves is None else moves.to(legal.device)
        mask = given if given.dtype == torch.bool else _one_hot(given, legal.shape[-1])
        if mask.shape != legal.shape:
            raise ValueError(
                f"There are {len(mask)} moves for {len(legal)} positions. Give one each."
            )
    else:
        mask = torch.from_numpy(reference.move_mask(moves)).to(legal.device)
    if (without := ~mask.any(-1)).any():
        raise ValueError(
            f"Position {without.nonzero()[0, 0]} has no move to score. Give one, or leave it out."
        )
    _require_legal(reference, mask)
    return mask


def _one_hot(indices: Int[Tensor, "*batch"], n_moves: int) -> Bool[Tensor, "*batch move"]:
    return indices[..., None] == torch.arange(n_moves, device=indices.device)


def _require_legal(output: Output, chosen: Bool[Tensor, "batch move"]) -> Output:
    if (illegal := (chosen & ~output.legal).any(-1)).any():
        raise ValueError(
            f"The metric's move is not legal in position {illegal.nonzero()[0, 0]} of this run. "
            "Compare boards on which it is, such as those from `counterfactuals`."
        )
    return output
