"""The bilinear policy head, answering in Maia-2's 1,880 moves."""

import chess
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.board import vocabulary
from maialens.hooks.layers import Linear
from maialens.hooks.point import Point
from maialens.hooks.transformer import Stream
from maialens_adapters.square_tokens.attention import Activation
from maialens_adapters.square_tokens.config import SquareConfig

Targets = Int[Tensor, "batch move"]
"""For each move, the square whose to-vector its logit uses."""

_PIECES = (chess.QUEEN, chess.ROOK, chess.BISHOP, chess.KNIGHT, 0)


class PolicyHead(nn.Module):
    """A logit is `hook_from` at the move's first square times `hook_to` at its second, over the
    root of their width. A promotion adds a term that is linear in `hook_to`."""

    origins: Tensor
    targets: Tensor
    pieces: Tensor
    promotion_mix: Tensor

    def __init__(
        self,
        cfg: SquareConfig,
        promotion_mix: Float[Tensor, "4 4"],
        *,
        bias: bool,
        hidden: tuple[int, Activation] | None = None,
    ) -> None:
        """Each row of `promotion_mix` makes the term for a queen, rook, bishop or knight from the
        promotion layer's outputs. `hidden` is the width and activation of a first layer, if any."""
        super().__init__()
        width = hidden[0] if hidden else cfg.d_model
        self.act_fn: Activation = hidden[1] if hidden else nn.Identity()
        self.scale = cfg.d_policy**-0.5
        self.hidden = Linear(cfg.d_model, width) if hidden else None
        self.from_square = Linear(width, cfg.d_policy, bias)
        self.to_square = Linear(width, cfg.d_policy, bias)
        self.hook_from = Point(**cfg.tokens, d_policy=cfg.d_policy)
        self.hook_to = Point(**cfg.tokens, d_policy=cfg.d_policy)
        self.promotion = nn.Linear(cfg.d_policy, 4, bias=False)
        constants = {
            "origins": torch.tensor(vocabulary.FROM_SQUARE),
            "targets": torch.tensor(vocabulary.TO_SQUARE),
            "pieces": torch.tensor([_PIECES.index(piece) for piece in vocabulary.PROMOTION]),
            # The last row is for moves that do not promote.
            "promotion_mix": F.pad(promotion_mix, (0, 0, 0, 1)),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, x: Stream, targets: Targets) -> Float[Tensor, "batch move"]:
        x = x if self.hidden is None else self.act_fn(self.hidden(x))
        leaving, arriving = self.hook_from(self.from_square(x)), self.hook_to(self.to_square(x))
        pairs = (leaving @ arriving.mT).flatten(1).gather(1, 64 * self.origins + targets)
        by_piece = (self.promotion(arriving) @ self.promotion_mix.T).flatten(1)
        return pairs * self.scale + by_piece.gather(1, len(_PIECES) * targets + self.pieces)

    def linearised(
        self, x: Stream, targets: Targets, moves: Int[Tensor, " batch"]
    ) -> tuple[Stream, Float[Tensor, " batch"]]:
        """A direction and a bias such that a move's logit is `(x * direction).sum() + bias`.

        Half of the product goes to each of its factors, with the other held at its value. That is
        the Shapley value of any part of `x`. A hidden neuron keeps its ratio of output to input.
        """
        rows = torch.arange(len(x), device=x.device)
        ends = torch.stack([self.origins[moves], targets[rows, moves]], dim=1)
        before = x[rows[:, None], ends]
        before = before if self.hidden is None else self.hidden(before)
        after = self.act_fn(before)
        leaving, arriving = self.from_square(after[:, 0]), self.to_square(after[:, 1])
        promoting = self.promotion_mix[self.pieces[moves]] @ self.promotion.weight
        at_from, bias = _back_through(self.from_square, arriving * self.scale / 2)
        at_to, to_bias = _back_through(self.to_square, leaving * self.scale / 2 + promoting)
        at_ends, bias = torch.stack([at_from, at_to], dim=1), bias + to_bias
        if self.hidden is not None:
            gates = after / before.where(before != 0, 1)
            at_ends, hidden_bias = _back_through(self.hidden, at_ends * gates)
            bias = bias + hidden_bias.sum(1)
        return torch.zeros_like(x).index_put((rows[:, None], ends), at_ends), bias


def _back_through(layer: nn.Linear, direction: Tensor) -> tuple[Tensor, Tensor]:
    """A direction at a layer's output as one at its input, and what the layer's bias adds."""
    bias = direction.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    return direction @ layer.weight, direction @ bias
