"""The blocks and the forward pass that Maia-3 and Leela share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, TypeVar

from jaxtyping import Float
from torch import Tensor

from maialens.hooks.hooked_transformer import HookedTransformer
from maialens.hooks.layers import LayerNorm, Linear, module_list
from maialens.hooks.point import Point
from maialens.hooks.post_norm import PostNormBlock
from maialens.hooks.staged import Stage
from maialens.hooks.transformer import Stream, residual_streams, stream_point
from maialens.model.chess_model import BatchT, ChessModel, ChessOutput
from maialens_adapters.square_tokens.cache import PostNormCache
from maialens_adapters.square_tokens.config import SquareConfig
from maialens_adapters.square_tokens.policy import PolicyHead, Targets


@dataclass(frozen=True, eq=False, repr=False)
class WDLOutput(ChessOutput):
    """An output whose `value` is the probability of a win less that of a loss."""

    wdl_logits: Float[Tensor, "batch 3"]
    """The logits of a win, a draw and a loss for the mover."""

    @property
    def wdl(self) -> Float[Tensor, "batch 3"]:
        """The probabilities of a win, a draw and a loss for the mover."""
        return self.wdl_logits.float().softmax(-1)


def value_of(wdl_logits: Float[Tensor, "batch 3"]) -> Float[Tensor, " batch"]:
    win, _, loss = wdl_logits.float().softmax(-1).unbind(-1)
    return win - loss


OutputT = TypeVar("OutputT", bound=WDLOutput)


class SquareTransformer(ChessModel[BatchT, OutputT], HookedTransformer):
    """A subclass defines its embedding, calls `_define_blocks`, and then defines its heads."""

    cache_type = PostNormCache
    reads_history = True
    policy_layers = ("policy",)
    # An analysis keeps every stream of a chunk, and each has 64 vectors for a position.
    batch_size = 64
    hook_board: Point
    ln_final: LayerNorm | None
    policy: PolicyHead

    def _define_blocks(self, cfg: SquareConfig, block: Callable[[], PostNormBlock]) -> None:
        self._cfg = cfg
        self.hook_embed = stream_point(cfg)
        self.templates = Linear(cfg.n_templates, 64 * 64, False) if cfg.n_templates else None
        self.blocks = module_list(block() for _ in range(cfg.n_layers))
        self.hook_final = stream_point(cfg)

    @property
    def cfg(self) -> SquareConfig:
        """The network's sizes."""
        return replace(self._cfg, device=str(self.device))

    @property
    def residual_streams(self) -> list[str]:
        """The stream before the first block, and after each of every block's two norms."""
        return residual_streams(self._cfg.n_layers)

    def stages(self, batch: BatchT) -> list[Stage]:
        """List the steps of the forward pass.

        Args:
            batch: The encoded positions.

        Returns:
            The hook points at which a run can stop and resume, and the work between them.
        """
        return [
            self.hook_board,
            # Under bf16 too, the stream itself stays in the weights' type.
            lambda planes: self._embed(batch, planes).to(self.dtype),
            self.hook_embed,
            *(stage for block in self.blocks for stage in block.stages(self.templates)),
            partial(self._finish, batch),
        ]

    def move_targets(self, batch: BatchT) -> Targets:
        """Say which square's to-vector each move's logit uses.

        Args:
            batch: The encoded positions.

        Returns:
            For each position and policy index, a square from the mover's side.
        """
        return self.policy.targets.expand(len(batch), -1)

    @property
    def W_U(self) -> NoReturn:
        """Not available, since the policy head is bilinear."""
        self.tokens_to_residual_directions(None)

    b_U = W_U

    def tokens_to_residual_directions(self, tokens: object) -> NoReturn:
        """Refuse, since a move has no one direction.

        Args:
            tokens: The moves, which are not used.
        """
        raise ValueError(
            f"In {self.name}, a logit is the product of two squares' vectors, so a move's "
            "direction depends on the position. Use cache.logit_direction or logit_attribution."
        )

    def accumulated_bias(self, *args: object, **options: object) -> NoReturn:
        """Refuse, since the norms rescale each bias differently in every position.

        Args:
            *args: Those of TransformerLens's method, which are not used.
            **options: The same, by name.
        """
        raise ValueError(
            f"{self.name} normalises its stream after every layer, so biases do not add up. Use "
            "logit_attribution."
        )

    def _finish(self, batch: BatchT, x: Stream) -> OutputT:
        # Logits in bf16 would have ties.
        with self.arithmetic("fp32"):
            x = self.hook_final(x)
            x = x if self.ln_final is None else self.ln_final(x)
            return self._heads(batch, x, self.policy(x, self.move_targets(batch)))

    def _embed(self, batch: BatchT, planes: Float[Tensor, "batch plane 8 8"]) -> Stream:
        raise NotImplementedError

    def _heads(self, batch: BatchT, x: Stream, logits: Float[Tensor, "batch move"]) -> OutputT:
        raise NotImplementedError
