"""A cheap equivalent of `mini` at the start of its training.

The policy reads the mean of eight tokens, so a network trained from scratch spends most of its
samples learning, square by square, to carry the CNN's output through that mean. Instead:

1. `Scaffold` does the carrying by design. Each head takes a mixture of the CNN's eight channels,
   which depends on the rating, and the policy weighs squares alike wherever they are.
2. `Scaffold.to_maia` writes that function, exactly, as the weights of a `HookedMaia`: block 0's
   attention does the mixing, and its other layers start at zero.
"""

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.board import vocabulary
from maialens.board.ratings import N_LEVELS
from maialens.model.cnn import CNN
from maialens.model.config import MaiaConfig
from maialens.model.maia import HookedMaia

MINI = MaiaConfig(n_channels=64, n_cnn_blocks=4, d_model=400, n_heads=5, d_mlp=400, d_skill=16)

# The stream has 64 directions for each mixture, 64 for a token's own channel, 8 for its place.
N_READ = 64 * (MINI.n_heads + 1)
NORM = MINI.d_model**0.5
SKILL = torch.linspace(-1, 1, N_LEVELS)


class Scaffold(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cnn = CNN(MINI)
        for block in self.cnn.blocks:
            nn.init.constant_(block.second.norm.weight, 0.3)
        self.mix = nn.Parameter(2 * torch.eye(MINI.n_heads, MINI.n_ctx))
        self.mix_by_skill = nn.Parameter(0.5 * torch.randn(MINI.n_heads, MINI.n_ctx))
        # How a move weighs each mixture at its two squares. Steps along one line start alike.
        line = torch.tensor(
            [
                0 if 0 in step else 1 if abs(step[0]) == abs(step[1]) else 2
                for step in vocabulary.STEPS
            ]
        )
        self.by_step = nn.Parameter(0.2 * torch.randn(3, MINI.n_heads + 1, 2)[line])
        self.move_bias = nn.Parameter(torch.zeros(vocabulary.N_MOVES))
        self.value_hidden = nn.Linear(N_READ, MINI.d_value)
        self.value_head = nn.Linear(MINI.d_value, 1)
        squares = torch.stack(
            [torch.from_numpy(vocabulary.FROM_SQUARE), torch.from_numpy(vocabulary.TO_SQUARE)], 1
        )
        self.squares = nn.Buffer(F.one_hot(squares, 64).float(), persistent=False)
        self.step = nn.Buffer(torch.from_numpy(vocabulary.STEP), persistent=False)

    def policy_weight(self) -> Float[Tensor, "move read"]:
        return (self.by_step[self.step] @ self.squares).flatten(1)

    def forward(
        self, planes: Float[Tensor, "batch 18 8 8"], levels: Int[Tensor, "batch draw"]
    ) -> tuple[Float[Tensor, "batch draw move"], Float[Tensor, "batch draw"]]:
        """Policy logits and values, at several levels for each board."""
        x = planes
        for stage in self.cnn.stages():
            x = stage(x)
        tokens = NORM * F.normalize(x.flatten(2), dim=-1)
        pattern = (self.mix + SKILL.to(x.device)[levels, None, None] * self.mix_by_skill).softmax(
            -1
        )
        # The first norm of block 0 sees a channel and a place of equal length.
        mixed = pattern @ tokens[:, None] / 2**0.5
        mean = tokens.mean(1)[:, None, None].expand(-1, levels.shape[1], -1, -1)
        pooled = torch.cat([mixed, mean], dim=2).flatten(2)
        pooled = (
            pooled * NORM / (pooled.square().sum(-1, keepdim=True) + NORM**2 / MINI.n_ctx).sqrt()
        )
        value = self.value_head(self.value_hidden(pooled).relu())[..., 0]
        return F.linear(pooled, self.policy_weight(), self.move_bias), value

    @torch.no_grad()
    def to_maia(self) -> HookedMaia:
        model = HookedMaia(MINI)
        # Directions with mean zero, which LayerNorm only rescales.
        random = torch.randn(MINI.d_model, N_READ + MINI.n_ctx)
        read, places = torch.linalg.qr(random - random.mean(0)).Q.T.split(N_READ)
        *mixtures, channel = read.split(64)

        model.cnn.load_state_dict(self.cnn.state_dict())
        model.embed.weight.copy_(channel.T)
        model.embed.bias.zero_()
        model.pos_embed.copy_(NORM * places)
        model.skill_embed.weight.copy_(SKILL[:, None].expand(-1, MINI.d_skill))
        for block in model.blocks:
            for layer in (block.attn.out, block.mlp.down):
                layer.weight.zero_()
                layer.bias.zero_()

        attention, n = model.blocks[0].attn, MINI.n_ctx
        # A key's first eight numbers are its place; a query's are its head's scores for the places.
        gain, place_length = MINI.d_head**0.25, NORM / 2**0.5
        attention.W_Q.zero_()
        attention.W_Q_skill.zero_()
        attention.W_K[..., :n] = gain * places.T / place_length
        attention.W_Q[..., :n] = (
            gain * einsum(places, self.mix, "i d, head j -> head d j") / place_length
        )
        attention.W_Q_skill[:, : MINI.d_skill, :n] = (
            gain * self.mix_by_skill[:, None] / MINI.d_skill
        )
        attention.W_V.copy_(channel.T)
        attention.W_O.copy_(torch.stack(mixtures))

        model.policy_head.weight.copy_(self.policy_weight() @ read)
        model.policy_head.bias.copy_(self.move_bias)
        model.value_hidden.weight.copy_(self.value_hidden.weight @ read)
        model.value_hidden.bias.copy_(self.value_hidden.bias)
        model.value_head.load_state_dict(self.value_head.state_dict())
        return model
