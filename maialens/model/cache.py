"""Maia-2's cache. Two norms and a mean stand between its stream and its logits, where
TransformerLens expects one norm, so the methods that cross them are written anew."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from maialens.board.positions import Moves
from maialens.hooks.cache import Cache, as_slice
from maialens.model.chess_model import ChessBatch

Targets = Moves | int | Int[Tensor, "*batch"]
"""Moves in any notation, or their policy indices: one for all positions, or one for each."""


class MaiaCache(Cache):
    batch: ChessBatch

    def logit_direction(
        self, moves: Targets, against: Targets | None = None
    ) -> tuple[Float[Tensor, "batch token d_model"], Float[Tensor, " batch"]]:
        """A move's logit, or its lead over another's, as a linear function of the final stream.

        With both norms' scales held at their cached values, the logit is exactly
        `(stream * direction).sum((1, 2)) + bias`. Returns the direction and the bias.
        """
        model, index = self.model, self._indices(moves)
        direction, bias = model.W_U.T[index], model.b_U[index]
        if against is not None:
            other = self._indices(against)
            direction, bias = direction - model.W_U.T[other], bias - model.b_U[other]

        def back_through(norm: Any, direction: Tensor) -> Tensor:
            gained = direction * norm.w
            scale = self._batched(norm.hook_scale.name).to(gained)
            if scale.shape[1:] != tuple(norm.hook_scale.sizes.values()):
                raise ValueError("Logits depend on every token: make the cache without pos_slice.")
            return (gained - gained.mean(-1, keepdim=True)) / scale

        at_pooled = back_through(model.ln_pooled, direction)
        bias = bias + direction @ model.ln_pooled.b + at_pooled @ model.ln_final.b
        return back_through(model.ln_final, at_pooled[:, None] / model.cfg.n_ctx), bias

    def logit_attrs(
        self,
        residual_stack: Float[Tensor, "component *batch_and_token d_model"],
        tokens: Targets,
        incorrect_tokens: Targets | None = None,
        pos_slice: Slice | SliceInput = None,
        batch_slice: Slice | SliceInput = None,
        has_batch_dim: bool = True,
    ) -> Float[Tensor, "component ..."]:
        """What each part of the stream, at each token, adds to a move's logit.

        Over a whole decomposition and all tokens, these sum to the logit less the bias of
        `logit_direction`. As in TransformerLens, `pos_slice` says how the stack was sliced.
        """
        direction = as_slice(pos_slice).apply(
            self.logit_direction(tokens, incorrect_tokens)[0], dim=1
        )
        if not (has_batch_dim and self.has_batch_dim):
            residual_stack = residual_stack[:, None]
        if residual_stack.shape[1:] != direction.shape:
            raise ValueError(
                f"Each part of the stack should have shape {tuple(direction.shape)}, not "
                f"{tuple(residual_stack.shape[1:])}. Pass the pos_slice with which it was made."
            )
        attributions = (residual_stack * direction.to(residual_stack)).sum(-1)
        rows = batch_slice if has_batch_dim and self.has_batch_dim else 0
        return as_slice(rows).apply(attributions, dim=1)

    def logit_lens(self) -> dict[str, Any]:  # type: ignore[override]
        """The model's output if each cached residual stream were its last, by hook name."""
        names = [name for name in self.model.residual_streams if name in self.cache_dict]
        if not names:
            raise KeyError(f"The cache has none of {', '.join(self.model.residual_streams)}.")
        return {name: self.model.read_out(self.batch, self._batched(name)) for name in names}

    def _batched(self, name: str) -> Tensor:
        return self[name] if self.has_batch_dim else self[name][None]

    def _indices(self, moves: Targets) -> Int[Tensor, " batch"]:
        if not isinstance(moves, int | Tensor):
            moves = torch.from_numpy(self.batch.positions.move_indices(moves))
        return torch.as_tensor(moves, device=self.model.device).expand(len(self.batch))
