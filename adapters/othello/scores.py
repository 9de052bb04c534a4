"""How well logits match a set of legal moves. None of these masks the illegal ones."""

from jaxtyping import Bool, Float
from torch import Tensor

Logits = Float[Tensor, "*row 61"]
Moves = Bool[Tensor, "*row 61"]


def is_illegal(logits: Logits, legal: Moves) -> Bool[Tensor, "*row"]:
    """Whether the top token is not a legal move."""
    return ~legal.gather(-1, logits.argmax(-1, keepdim=True))[..., 0]


def top_n_errors(logits: Logits, legal: Moves) -> Float[Tensor, "*row"]:
    """False positives and false negatives among the top N tokens, for N legal moves."""
    ranks = logits.argsort(dim=-1, descending=True).argsort(-1)
    return ((ranks < legal.sum(-1, keepdim=True)) != legal).sum(-1).float()


def jaccard(logits: Logits, legal: Moves) -> Float[Tensor, "*row"]:
    """The share that the predicted and the legal moves have in common."""
    predicted = _predicted(logits, legal)
    return (predicted & legal).sum(-1) / (predicted | legal).sum(-1)


def hamming(logits: Logits, legal: Moves) -> Float[Tensor, "*row"]:
    """The number of tokens that are predicted or legal, but not both."""
    return (_predicted(logits, legal) != legal).sum(-1).float()


def _predicted(logits: Logits, legal: Moves) -> Moves:
    """Those with over half of a legal move's due."""
    return logits.softmax(-1) > 0.5 / legal.sum(-1, keepdim=True)


SET_SCORES = {"errors": top_n_errors, "jaccard": jaccard, "hamming": hamming}
