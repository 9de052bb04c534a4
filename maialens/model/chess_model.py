"""What every chess network shares: it takes `Positions`, and answers in moves of the real board."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.board.plies import move_names
from maialens.board.positions import Moves, Positions
from maialens.board.ratings import Ratings
from maialens.files import PathLike
from maialens.hooks.contract import Batch, Output
from maialens.hooks.model import HookedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class ChessBatch(Batch):
    positions: Positions
    planes: Tensor
    """The network's view of each board, [batch, plane, rank, file], in a compact type."""

    @property
    def game(self) -> Int[np.ndarray, " batch"]:
        return self.positions.game

    def check_comparable(self, other: Self) -> None:
        if (differs := self.positions.white_to_move != other.positions.white_to_move).any():
            raise ValueError(
                f"In pair {differs.argmax()}, White moves on one board and Black on the other, so "
                "their moves and squares do not correspond. "
                "Pair boards with the same side to move."
            )


@dataclass(frozen=True, eq=False, repr=False)
class ChessOutput(Output):
    """Tensors are indexed by the policy's moves, from the mover's side. Names of moves, given
    and returned, are those of the real board."""

    positions: Positions
    value: Float[Tensor, " batch"]
    """The expected result for the mover: about 1 for a win and -1 for a loss."""

    @property
    def top_move(self) -> list[str]:
        """The likeliest legal move of each position, as UCI."""
        return self.positions.move_names(self.top_index.cpu().numpy())

    @property
    def win_prob(self) -> Float[Tensor, " batch"]:
        """The value as the *mover's* expected score, from 0 to 1."""
        return (self.value / 2 + 0.5).clamp(0, 1)

    def prob(self, moves: Moves) -> Float[Tensor, " batch"]:
        """The probability of one move everywhere, or of one move per position."""
        indices = torch.from_numpy(self.positions.move_indices(moves)).to(self.legal.device)
        return self.probs.gather(-1, indices[:, None])[:, 0]

    def move_mask(self, moves: Any) -> Bool[np.ndarray, "batch move"]:
        return self.positions.move_mask(moves)

    def top_moves(self, k: int | None = 5) -> list[dict[str, float]]:
        """Each position's `k` likeliest legal moves, or all for `None`, with probabilities."""
        n_legal = self.legal.sum(-1).clamp(max=k) if k is not None else self.legal.sum(-1)
        ranked = self.legal_logits.topk(int(n_legal.max())).indices
        names = move_names(ranked.cpu().numpy(), self.positions.white_to_move[:, None])
        probs = self.probs.gather(-1, ranked).tolist()
        return [
            dict(zip(moves[:n], p[:n], strict=True))
            for moves, p, n in zip(names, probs, n_legal.tolist(), strict=True)
        ]

    def plot(self, path: PathLike | None = None, *, position: int = 0) -> "Figure":
        """One position with arrows for its likeliest moves, saved if there is a `path`."""
        from maialens.viz.boards import plot_moves

        return plot_moves(self, path, position)

    def _repr_html_(self) -> str:
        from maialens.viz.notebook import output_html

        return output_html(self)

    def __repr__(self) -> str:
        rows = [
            ", ".join(f"{move} {p:.0%}" for move, p in moves.items()) + f"; value {value:+.2f}"
            for moves, value in zip(self[:5].top_moves(3), self.value.tolist(), strict=False)
        ]
        more = [f"... and {len(self) - 5:,} more"] if len(self) > 5 else []
        return "\n  ".join([f"{type(self).__name__} for {len(self):,} positions:", *rows, *more])


BatchT = TypeVar("BatchT", bound=ChessBatch)
OutputT = TypeVar("OutputT", bound=ChessOutput)


class ChessModel(HookedModel[BatchT, OutputT]):
    batch_type: ClassVar[type[ChessBatch]] = ChessBatch
    default_elo: int | None = None
    """The rating for a bare FEN, if the network has one of its own."""
    rating_free_until: str | None = None
    """The last cut that no rating reaches, if the network takes ratings."""
    rating_free_layers: tuple[str, ...] = ()
    """Layers after that cut whose input no rating reaches either."""

    def encode(self, positions: Positions) -> BatchT:
        raise NotImplementedError

    def rerated(self, batch: BatchT, positions: Positions) -> BatchT:
        """A batch for the same boards at other ratings, without encoding them again."""
        return replace(batch, positions=positions)

    def to_tokens(
        self, inputs: Any, elo: Ratings | None = None, opponent_elo: Ratings | None = None
    ) -> BatchT:
        """`Positions`, FENs or boards as a batch, which TransformerLens's functions take too."""
        is_encoded = type(inputs) is self.batch_type and inputs.legal.device == self.device
        positions = inputs.positions if isinstance(inputs, ChessBatch) else inputs
        if not isinstance(positions, Positions):
            if (elo := self.default_elo if elo is None else elo) is None:
                raise ValueError(
                    "The answer depends on a rating. Pass one, as in model(fen, elo=1500) or "
                    "Positions.from_fens(fens, elo=1500)."
                )
            positions = Positions.from_fens(positions, elo, opponent_elo)
        elif elo is not None or opponent_elo is not None:
            positions = positions.with_elo(positions.elo if elo is None else elo, opponent_elo)
        if not len(positions):
            raise ValueError("There are no positions to run: the batch is empty.")
        if not is_encoded:
            return self.encode(positions)
        return inputs if positions is inputs.positions else self.rerated(inputs, positions)

    def first_activation(self, batch: BatchT) -> Float[Tensor, "batch plane 8 8"]:
        return batch.planes.to(self.dtype)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
