"""How well logits match a set of legal moves. None of these masks the illegal ones."""

from jaxtyping import Bool, Float
from torch import Tensor

Logits = Float[Tensor, "*row 61"]
Moves = Bool[Tensor, "*row 61"]


def is_illegal(logits: Logits, legal: Moves) -> Bool[Tensor, "*row"]:
    """Tell whether the token with the highest logit is an illegal move.

    Args:
        logits: A model's raw logits, such as `out.policy_logits` or `out.logits`.
        legal: Flags for the N legal moves of each row, as `token_mask` gives them.

    Returns:
        A flag for each row.
    """
    return ~legal.gather(-1, logits.argmax(-1, keepdim=True))[..., 0]


def top_n_errors(logits: Logits, legal: Moves) -> Float[Tensor, "*row"]:
    """Count the errors among the N tokens with the highest logits, as Li et al. do.

    Args:
        logits: A model's raw logits, such as `out.policy_logits` or `out.logits`.
        legal: Flags for the N legal moves of each row, as `token_mask` gives them.

    Returns:
        For each row, the number of false positives and false negatives together.
    """
    ranks = logits.argsort(dim=-1, descending=True).argsort(-1)
    return ((ranks < legal.sum(-1, keepdim=True)) != legal).sum(-1).float()


def jaccard(logits: Logits, legal: Moves) -> Float[Tensor, "*row"]:
    """Compare the legal moves with the predicted ones, whose probability is over 1 / 2N.

    Args:
        logits: A model's raw logits, such as `out.policy_logits` or `out.logits`.
        legal: Flags for the N legal moves of each row, as `token_mask` gives them.

    Returns:
        For each row, the number of tokens that are both, over the number that are either.
    """
    predicted = _predicted(logits, legal)
    return (predicted & legal).sum(-1) / (predicted | legal).sum(-1)


def hamming(logits: Logits, legal: Moves) -> Float[Tensor, "*row"]:
    """Count where the legal moves differ from those whose probability is over 1 / 2N.

    Args:
        logits: A model's raw logits, such as `out.policy_logits` or `out.logits`.
        legal: Flags for the N legal moves of each row, as `token_mask` gives them.

    Returns:
        For each row, the number of tokens that are one but not the other.
    """
    return (_predicted(logits, legal) != legal).sum(-1).float()


def _predicted(logits: Logits, legal: Moves) -> Moves:
    """The tokens with over half the probability that a perfect model gives each legal move."""
    return logits.softmax(-1) > 0.5 / legal.sum(-1, keepdim=True)


SET_SCORES = {"errors": top_n_errors, "jaccard": jaccard, "hamming": hamming}
"""The scores of a whole set of moves, by the names that `Changes.metric` takes."""
