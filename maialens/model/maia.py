"""`HookedMaia`: Maia-2 with a hook point at every activation."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NoReturn, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.board.encoding import N_AUX, N_PLANES, planes
from maialens.board.positions import Positions
from maialens.board.ratings import N_LEVELS
from maialens.board.vocabulary import N_MOVES
from maialens.hooks.axes import units
from maialens.hooks.forward_pass import wants_only_the_policy
from maialens.hooks.hooked_transformer import HookedTransformer
from maialens.hooks.layers import LayerNorm, Linear, module_list
from maialens.hooks.point import Point, has_torch_hooks, of_ratings
from maialens.hooks.staged import Precision, Stage
from maialens.hooks.transformer import Block, Stream, residual_streams, stream_point
from maialens.model import checkpoints, weight_files
from maialens.model.attention import Skill, SkillAttention
from maialens.model.cache import MaiaCache
from maialens.model.chess_model import RANKS_AND_FILES, ChessBatch, ChessModel, ChessOutput
from maialens.model.cnn import CNN
from maialens.model.config import MaiaConfig
from maialens.plumbing.files import PathLike


class OpeningWarning(UserWarning):
    """Given once for each model."""


@dataclass(frozen=True, eq=False)
class MaiaBatch(ChessBatch):
    levels: Int[Tensor, "batch 2"]
    """The mover's rating level, then the opponent's."""


@dataclass(frozen=True, eq=False, repr=False)
class MaiaOutput(ChessOutput):
    """`policy_logits`, `aux_logits` and `value` are the official network's three outputs."""

    aux_logits: Float[Tensor, "batch aux"]
    """Piece moved (6), piece captured (6), check, from (64), to (64), legal moves (1,880)."""


class HookedMaia(ChessModel[MaiaBatch, MaiaOutput], HookedTransformer):
    """Maia-2, which predicts the move of a player of a given rating.

    >>> model = HookedMaia.from_pretrained("mini")
    >>> out, cache = model.run_with_cache("4k3/8/8/3q4/4P3/8/8/4K3 w - - 0 40", elo=1500)
    >>> out.top_move, tuple(cache["resid_post", 1].shape)
    (['e4d5'], (1, 8, 400))
    """

    names: ClassVar[tuple[str, ...]] = checkpoints.NAMES
    batch_type = MaiaBatch
    cache_type = MaiaCache
    knows_openings = False
    rating_carriers = "q_skill"

    def __init__(self, cfg: MaiaConfig) -> None:
        super().__init__()
        self._cfg = cfg
        self._noted_opening = False
        self.hook_board = Point(plane=N_PLANES, square=RANKS_AND_FILES)
        self.cnn = CNN(cfg)
        self.embed = Linear(64, cfg.d_model)
        self.ln_embed = nn.LayerNorm(cfg.d_model)
        self.hook_embed = stream_point(cfg)
        self.pos_embed = nn.Parameter(torch.randn(1, cfg.n_ctx, cfg.d_model))
        self.hook_pos_embed = stream_point(cfg)
        self.skill_embed = nn.Embedding(N_LEVELS, cfg.d_skill)
        self.hook_skill_self = of_ratings(Point(d_skill=cfg.d_skill))
        self.hook_skill_opponent = of_ratings(Point(d_skill=cfg.d_skill))
        self.blocks = module_list(Block(cfg, SkillAttention(cfg)) for _ in range(cfg.n_layers))
        self.ln_final = LayerNorm(cfg.d_model, affine=True, **cfg.tokens)
        self.hook_pooled = Point(d_model=cfg.d_model)
        self.ln_pooled = LayerNorm(cfg.d_model)
        self.policy_head = Linear(cfg.d_model, N_MOVES)
        self.aux_head = Linear(cfg.d_model, N_AUX)
        self.value_hidden = Linear(cfg.d_model, cfg.d_value)
        self.hook_value_hidden = Point(neuron=units(cfg.d_value))
        self.value_head = nn.Linear(cfg.d_value, 1)
        self.setup()
        self.requires_grad_(False).eval()

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        device: str | torch.device | None = None,
        *,
        precision: Precision = "fp32",
    ) -> Self:
        """Load a model, frozen and in fp32. There is no fallback from one model to another.

        Args:
            source: `"mini"`, the small stand-in that ships with maialens; `"rapid"` or `"blitz"`,
                the released networks (280 MB each), which are taken from `./maia2_models` or
                downloaded once; an official `.pt` file; a safetensors file with the official
                keys; or a folder from `save_pretrained`.
            device: Where the model runs. By default CUDA if there is one, else the CPU.
            precision: `"fp32"`, or `"bf16"`, which is faster where the hardware has it and
                changes some top moves.

        Returns:
            The model. A released file is known by its SHA-256, so `.name` is `"rapid"` or
            `"blitz"` under any path. For any other file it is `folder/file`.

        >>> HookedMaia.from_pretrained("mini", "cpu").name
        'mini'
        """
        path = checkpoints.locate(source)
        weights = weight_files.read(path)
        with torch.device("meta"):
            model = cls(checkpoints.config_of(weights, path))
        model.load_state_dict(checkpoints.state_for(model.state_dict(), weights, path), assign=True)
        model.name = str(source) if source in cls.names else checkpoints.name_of(path)
        model.precision = precision
        return model._loaded_from(path, device)

    def _stored_weights(self) -> dict[str, Tensor]:
        return {checkpoints.official_key(key): x for key, x in self.state_dict().items()}

    @property
    def board_point(self) -> Point:
        """The CNN's output, after which the network has no squares."""
        return self.cnn.hook_out

    square_stream = board_point

    @property
    def residual_streams(self) -> list[str]:
        return residual_streams(self._cfg.n_layers)

    @property
    def unrated_layers(self) -> list[nn.Module]:
        """The first block's queries, keys and values, to which the ratings' part is only added."""
        return [block.attn.qkv for block in self.blocks[:1]]

    @property
    def cfg(self) -> MaiaConfig:
        """The network's sizes."""
        return replace(self._cfg, device=str(self.device))

    @property
    def W_E(self) -> Float[Tensor, "64 d_model"]:
        """What turns a channel's 64 squares into a token. A bias and a norm follow it."""
        return self.embed.weight.T

    @property
    def W_pos(self) -> Float[Tensor, "token d_model"]:
        """The embedding of each token's place."""
        return self.pos_embed[0]

    def tokens_to_residual_directions(self, tokens: object) -> NoReturn:
        """Refuse, since in Maia-2 a move has no one direction. TransformerLens's models have this.

        Args:
            tokens: The moves.
        """
        raise ValueError(
            "Two norms and a mean stand between Maia-2's stream and its logits, so a move's "
            "direction depends on the position. Use cache.logit_direction or cache.logit_attrs."
        )

    def direction_for_logits(self, weights: Float[Tensor, " move"]) -> Float[Tensor, " d_model"]:
        vector = self.W_U @ weights.to(self.W_U)
        for norm in (self.ln_pooled, self.ln_final):
            vector = vector * norm.w - (vector * norm.w).mean()
        return vector

    def encode(self, positions: Positions) -> MaiaBatch:
        if not self._noted_opening and (early := positions.in_opening).any():
            self._noted_opening = True
            warnings.warn(
                f"{early.sum():,} of these positions are from the first 10 plies, on which "
                "Maia-2 and mini were never trained. Their answers there mean little.",
                OpeningWarning,
                stacklevel=2,
            )
        return MaiaBatch(
            legal=self._tensor(positions.legal_mask()),
            positions=positions,
            planes=self._tensor(planes(positions.bitboards)),
            levels=self._levels(positions),
            n_tokens=self._cfg.n_ctx,
        )

    def rerated(self, batch: MaiaBatch, positions: Positions) -> MaiaBatch:
        return replace(batch, positions=positions, levels=self._levels(positions))

    def _levels(self, positions: Positions) -> Int[Tensor, "batch 2"]:
        return self._tensor(np.column_stack([positions.level, positions.opponent_level]))

    def stages(self, batch: MaiaBatch) -> list[Stage]:
        known: list[Tensor] = []

        # Once in a run, wherever it resumes, and not at all in a run that has no use for it.
        def skill() -> Tensor:
            if not known:
                known.append(self._skill(batch.levels))
            return known[0]

        def add_embeddings(x: Stream) -> Stream:
            x = x + self.hook_pos_embed(self.pos_embed.expand_as(x))
            skill()
            return x

        return [
            self.hook_board,
            *self.cnn.stages(),
            lambda channels: self.ln_embed(self.embed(channels.flatten(2).contiguous())),
            self.hook_embed,
            add_embeddings,
            *(stage for block in self.blocks for stage in block.stages(skill)),
            lambda x: self.ln_final(x).mean(1),
            self.hook_pooled,
            partial(self._heads, batch),
        ]

    def _skill(self, levels: Int[Tensor, "batch 2"]) -> Skill:
        own, opponent = self.skill_embed(levels).unbind(1)
        return torch.cat([self.hook_skill_self(own), self.hook_skill_opponent(opponent)], dim=1)

    def _heads(self, batch: MaiaBatch, pooled: Float[Tensor, "batch d_model"]) -> MaiaOutput:
        # Logits in bf16 would have ties.
        with self.arithmetic("fp32"):
            x = self.ln_pooled(pooled)
            is_unread = wants_only_the_policy() and not has_torch_hooks(self.aux_head)
            return MaiaOutput(
                legal=batch.legal,
                positions=batch.positions,
                policy_logits=self.policy_head(x),
                aux_logits=x[:, :0] if is_unread else self.aux_head(x),
                value=self.value_head(self.hook_value_hidden(self.value_hidden(x).relu()))[:, 0],
            )
