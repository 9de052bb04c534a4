"""Skill-aware attention. Ratings enter the network at its queries, and only there."""

from collections.abc import Callable

from einops import einsum
from jaxtyping import Float
from torch import Tensor

from maialens.hooks.layers import Linear
from maialens.hooks.point import Point, of_ratings
from maialens.hooks.transformer import Attention, ByHead, Scores, head_point
from maialens.model.config import MaiaConfig

Skill = Float[Tensor, "batch both_skills"]


class SkillAttention(Attention):
    def __init__(self, cfg: MaiaConfig) -> None:
        super().__init__(cfg, bias=False, causal=False)

    def define_queries(self, cfg: MaiaConfig) -> None:
        self.skill_query = Linear(2 * cfg.d_skill, cfg.n_heads * cfg.d_head, bias=False)
        self.hook_q_board = head_point(cfg)
        self.hook_q_skill = of_ratings(head_point(cfg))

    def queries(self, from_stream: ByHead, context: Callable[[], Tensor]) -> ByHead:
        from_skill = self.skill_query(context()).view(-1, 1, self.n_heads, self.d_head)
        return self.hook_q_board(from_stream) + self.hook_q_skill(from_skill.expand_as(from_stream))

    @property
    def sources(self) -> dict[str, tuple[Point, ...]]:
        return {
            "board": (self.hook_q_board, self.hook_k),
            "rating": (self.hook_q_skill, self.hook_k),
        }

    def scores_from(self, *activations: Tensor) -> Scores:
        queries, keys = activations
        return einsum(queries, keys, "b q head d, b k head d -> b head q k") / self.d_head**0.5

    @property
    def W_Q_skill(self) -> Float[Tensor, "head both_skills d_head"]:
        return self._by_head(self.skill_query.weight)
