"""`HookedOthello`: Othello-GPT with a hook point at every activation.

It is built from the same blocks as `HookedMaia`. TransformerLens's own transformer gives the same
numbers, but its hook points declare no axes and its run cannot be cut, which sweeps rely on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from maialens.hooks.contract import Batch, Inputs, Output
from maialens.hooks.edits import Each
from maialens.hooks.hooked_transformer import HookedTransformer
from maialens.hooks.layers import LayerNorm, module_list
from maialens.hooks.staged import Stage
from maialens.hooks.transformer import Attention, Block, Stream, residual_streams, stream_point
from maialens.model import weight_files
from maialens.model.saving import SavableModel
from maialens.plumbing.files import PathLike
from maialens_adapters.othello import checkpoints, notation
from maialens_adapters.othello.config import OthelloConfig
from maialens_adapters.othello.games import Games, ids_of
from maialens_adapters.othello.rules import TOKEN_NAMES


@dataclass(frozen=True, eq=False)
class TokenBatch(Batch):
    """Bare tokens, which need not be legal games."""

    tokens: Int[Tensor, "batch token"]
    """The tokens that the model reads, padded with 0 on the right."""

    @property
    def present(self) -> Bool[Tensor, "batch token"]:
        """Which tokens are moves, and not padding."""
        return self.tokens != 0

    @property
    def identity(self) -> Int[np.ndarray, " batch"]:
        """An id for each sequence of tokens, which for games is `Games.identity`."""
        return ids_of(self.tokens.cpu().numpy())

    def check_scorable(self) -> None:
        """Refuse to be analysed, since bare tokens do not tell which moves are legal."""
        raise ValueError(
            "An analysis needs to know the legal moves. Pass Games.from_tokens(tokens)."
        )


@dataclass(frozen=True, eq=False)
class GameBatch(TokenBatch):
    """Games that are encoded for a model, with the legal moves at the end of each."""

    games: Games
    """The games themselves."""

    @property
    def game(self) -> Int[np.ndarray, " batch"]:
        """The id of each row's game, which the prefixes of one game share."""
        return self.games.game

    @property
    def last(self) -> Each:
        """The token at which each answer is read, as in `edit.at(token=batch.last)`."""
        return Each(self.games.n_inputs - 1)

    def check_scorable(self) -> None:
        """Accept any analysis, since games know their legal moves."""

    def legal_beside(self, other: Self) -> Bool[Tensor, "batch move"]:
        """Say which moves count in every run of a patch. No patch carries over which are legal.

        Args:
            other: The corrupt games.

        Returns:
            The legal moves of these, the clean games. The network must work out for itself that a
            move is legal, so the move of interest is often illegal in the corrupt game.
        """
        return self.legal

    def check_comparable(self, other: Self) -> None:
        """Refuse to be patched against games of other lengths.

        Args:
            other: The batch whose games are paired with these, row by row.
        """
        if (differs := self.games.n_inputs != other.games.n_inputs).any():
            raise ValueError(
                f"The games of pair {differs.argmax()} differ in length, so their tokens do not "
                "correspond. Use games.prefix(n)."
            )


@dataclass(frozen=True, eq=False, repr=False)
class OthelloOutput(Output):
    """A model's answer for some games.

    `policy_logits`, `probs` and `legal` are about each game's next move, and are indexed by token.
    """

    logits: Float[Tensor, "batch token 61"]
    """The logits after every move of each game."""

    @property
    def top_move(self) -> list[str]:
        """The likeliest *legal* move. For the model's own choice, take the logits' argmax."""
        return [TOKEN_NAMES[token] for token in self.top_index.tolist()]

    def move_mask(self, moves: str | Sequence[str]) -> Bool[np.ndarray, "batch move"]:  # type: ignore[override]
        """Find moves among the tokens.

        Args:
            moves: Squares such as `"c4"` or `"c4 d3"`: the same for all games, or for each its own.

        Returns:
            Flags over the tokens.
        """
        each = [moves] * len(self) if isinstance(moves, str) else list(moves)
        if len(each) != len(self):
            raise ValueError(f"There are {len(each)} moves for {len(self)} games. Give one each.")
        mask = np.zeros(self.legal.shape, dtype=bool)
        for row, given in zip(mask, each, strict=True):
            row[notation.parse_moves(given)] = True
        return mask

    def __repr__(self) -> str:
        return f"OthelloOutput for {len(self):,} games. Top moves: {' '.join(self[:20].top_move)}"


class HookedOthello(SavableModel[TokenBatch, OthelloOutput], HookedTransformer):
    """Othello-GPT, which predicts a legal move from the moves so far.

    Given tokens, it returns logits [batch, position, 61], as TransformerLens does. Given `Games`
    or moves as text, it returns an `OthelloOutput`, which is what analyses work on.
    """

    names: ClassVar[tuple[str, ...]] = tuple(f"othello-{name}" for name in checkpoints.NAMES)
    """The names by which `load_model` finds these networks."""
    batch_size = 64

    def __init__(self, cfg: OthelloConfig) -> None:
        super().__init__()
        self._cfg = cfg
        self.embed = nn.Embedding(cfg.d_vocab, cfg.d_model)
        self.hook_embed = stream_point(cfg)
        self.pos_embed = nn.Parameter(torch.zeros(cfg.n_ctx, cfg.d_model))
        self.hook_pos_embed = stream_point(cfg)
        self.blocks = module_list(
            Block(cfg, Attention(cfg, bias=True, causal=True)) for _ in range(cfg.n_layers)
        )
        self.ln_final = LayerNorm(cfg.d_model, affine=False, **cfg.tokens)
        self.policy_head = nn.Linear(cfg.d_model, cfg.d_vocab)
        self.setup()
        self.requires_grad_(False).eval()

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        device: str | torch.device | None = None,
        *,
        n_heads: int | None = None,
    ) -> Self:
        """Load a model, frozen and in fp32.

        Args:
            source: `"mini"`, the small stand-in that ships with maialens; `"synthetic"` or
                `"championship"`, the released networks, from the Hugging Face hub; a file in
                minGPT's or TransformerLens's layout; or a folder from `save_pretrained`.
            device: Where to put the model. By default on CUDA if there is one, else on the CPU.
            n_heads: The number of heads, for a minGPT file of another width than the released ones.

        Returns:
            The model.
        """
        source = str(source).removeprefix("othello-") if source in cls.names else source
        path = checkpoints.locate(source)
        cfg, weights = checkpoints.read(path, n_heads)
        model = cls._to_fill(cfg)
        own = checkpoints.to_transformer_lens(model.state_dict(), cfg.n_heads)
        weight_files.check(weights, own, path, "Othello-GPT")
        for key, view in own.items():
            view.copy_(weights[key])
        named = source in checkpoints.NAMES
        model.name = f"othello-{source}" if named else weight_files.name_of(path)
        return model._loaded_from(path, device)

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Tell an Othello-GPT checkpoint by its contents.

        Args:
            path: A file, or a folder from `save_pretrained`.

        Returns:
            Whether it holds weights in minGPT's or TransformerLens's layout.
        """
        return weight_files.holds(path, "tok_emb.weight", "embed.W_E")

    def _stored_weights(self) -> dict[str, Tensor]:
        weights = checkpoints.to_transformer_lens(self.state_dict(), self._cfg.n_heads)
        return {key: view.clone() for key, view in weights.items()}

    @property
    def cfg(self) -> OthelloConfig:
        """The network's sizes."""
        return replace(self._cfg, device=str(self.device))

    @property
    def residual_streams(self) -> list[str]:
        """The names of the hook points that the logit lens reads, from first to last."""
        return residual_streams(self._cfg.n_layers)

    @property
    def W_E(self) -> Float[Tensor, "61 d_model"]:
        """The embedding of each token."""
        return self.embed.weight

    @property
    def W_pos(self) -> Float[Tensor, "59 d_model"]:
        """The embedding of each place in a game."""
        return self.pos_embed

    def tokens_to_residual_directions(self, tokens: int | Tensor) -> Float[Tensor, "... d_model"]:
        """Look up the directions that raise some moves' logits, as `cache.logit_attrs` does.

        Args:
            tokens: The moves' tokens.

        Returns:
            Their columns of `W_U`.
        """
        return self.W_U.T[tokens]

    def to_tokens(self, inputs: Inputs) -> TokenBatch:
        """Encode games for the model.

        Args:
            inputs: `Games`, one or several games as text, or an array of tokens.

        Returns:
            A batch on the model's device.
        """
        if isinstance(inputs, TokenBatch):
            if inputs.tokens.device == self.device:
                return inputs
            inputs = inputs.games if isinstance(inputs, GameBatch) else inputs.tokens
        if isinstance(inputs, Games):
            return self._encode(inputs)
        if isinstance(inputs, str) or (isinstance(inputs, list | tuple) and _is_text(inputs)):
            return self._encode(Games.from_moves(inputs))
        tokens = torch.from_numpy(notation.checked_tokens(inputs, self._cfg.n_ctx)).to(self.device)
        anything = tokens.new_ones(len(tokens), self._cfg.d_vocab, dtype=torch.bool)
        return TokenBatch(anything, tokens, n_tokens=tokens.shape[1])

    def example_inputs(self, n_positions: int) -> Games:
        return Games.random(n_positions).prefix(20)

    def first_activation(self, batch: TokenBatch) -> Stream:
        """Begin a forward pass.

        Args:
            batch: What `to_tokens` gives.

        Returns:
            The tokens' embeddings, which the first of the `stages` takes.
        """
        return self.embed(batch.tokens)

    def stages(self, batch: TokenBatch) -> list[Stage]:
        """List the steps of a forward pass, between which it can stop and resume.

        Args:
            batch: What `to_tokens` gives.

        Returns:
            Functions that each take the result of the one before. The last gives the output.
        """
        return [
            self.hook_embed,
            lambda x: x + self.hook_pos_embed(self.pos_embed[: x.shape[1]].expand_as(x)),
            *(stage for block in self.blocks for stage in block.stages()),
            partial(self._answer, batch),
        ]

    def _logits(self, output: OthelloOutput | Tensor) -> Float[Tensor, "batch token 61"]:
        return output if isinstance(output, Tensor) else output.logits

    def _loss(self, output: OthelloOutput | Tensor, batch: TokenBatch) -> Float[Tensor, ""]:
        logits, following = self._logits(output)[:, :-1].flatten(0, 1), batch.tokens[:, 1:]
        return nn.functional.cross_entropy(logits, following.flatten(), ignore_index=0)

    def _encode(self, games: Games) -> GameBatch:
        if not len(games):
            raise ValueError("There are no games to run: the batch is empty.")
        tokens = torch.from_numpy(games.inputs.copy()).to(self.device)
        legal = torch.from_numpy(notation.token_mask(games.boards.legal))
        return GameBatch(legal.to(self.device), tokens, games, n_tokens=tokens.shape[1])

    def _answer(self, batch: TokenBatch, x: Stream) -> OthelloOutput | Tensor:
        logits = self.policy_head(self.ln_final(x))
        if not isinstance(batch, GameBatch):
            return logits
        last = batch.present.sum(1) - 1
        return OthelloOutput(batch.legal, logits[torch.arange(len(x)), last], logits)


def _is_text(games: Sequence[object]) -> bool:
    return any(np.asarray(game).dtype.kind == "U" for game in games if not torch.is_tensor(game))
