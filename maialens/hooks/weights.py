"""A transformer's weights under TransformerLens's names, with the layer first. These are copies:
to edit a weight, go through its block, as in `model.blocks[0].attn.W_O[3] = 0`."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from maialens.hooks.transformer import Block


class StackedWeights:
    blocks: Sequence[Block]
    policy_head: nn.Linear

    @property
    def W_Q(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn", "W_Q")

    @property
    def W_K(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn", "W_K")

    @property
    def W_V(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn", "W_V")

    @property
    def W_O(self) -> Float[Tensor, "layer head d_head d_model"]:
        return self._stacked("attn", "W_O")

    @property
    def W_in(self) -> Float[Tensor, "layer d_model neuron"]:
        return self._stacked("mlp", "W_in")

    @property
    def W_out(self) -> Float[Tensor, "layer neuron d_model"]:
        return self._stacked("mlp", "W_out")

    @property
    def W_U(self) -> Float[Tensor, "d_model move"]:
        """The policy head. Where the model's norms have gains, none is folded into any of these."""
        return self.policy_head.weight.T

    @property
    def b_U(self) -> Float[Tensor, " move"]:
        return self.policy_head.bias

    @property
    def QK(self) -> FactoredMatrix:
        """The stream's part of the attention scores. A rating's part is in `attn.W_Q_skill`."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The output biases that have entered the stream before a layer, or before its MLP."""
        attention = self._stacked("attn", "b_O")[: layer + mlp_input].sum(0)
        return attention + include_mlp_biases * self._stacked("mlp", "b_out")[:layer].sum(0)

    def _stacked(self, part: str, name: str) -> Tensor:
        return torch.stack([getattr(getattr(block, part), name) for block in self.blocks])
