"""What a model that is built of transformer blocks adds: TransformerLens's weights and switches."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from maialens.hooks.read_only import read_only
from maialens.hooks.transformer import Block


def _stacked(part: str, name: str, axes: str) -> property:
    def get(model: "HookedTransformer") -> Tensor:
        weights = [getattr(getattr(block, part), name) for block in model.blocks]
        return read_only(torch.stack(weights), f"Edit model.blocks[layer].{part}.{name} instead.")

    return property(get, doc=f"A read-only copy of every block's `{part}.{name}`: [layer, {axes}].")


class HookedTransformer:
    """Where the model's norms have gains and biases, none is folded into these weights."""

    blocks: Sequence[Block]
    policy_head: nn.Linear

    W_Q = _stacked("attn", "W_Q", "head, d_model, d_head")
    W_K = _stacked("attn", "W_K", "head, d_model, d_head")
    W_V = _stacked("attn", "W_V", "head, d_model, d_head")
    W_O = _stacked("attn", "W_O", "head, d_head, d_model")
    b_Q = _stacked("attn", "b_Q", "head, d_head")
    b_K = _stacked("attn", "b_K", "head, d_head")
    b_V = _stacked("attn", "b_V", "head, d_head")
    b_O = _stacked("attn", "b_O", "d_model")
    W_in = _stacked("mlp", "W_in", "d_model, neuron")
    W_out = _stacked("mlp", "W_out", "neuron, d_model")
    b_in = _stacked("mlp", "b_in", "neuron")
    b_out = _stacked("mlp", "b_out", "d_model")

    @property
    def W_U(self) -> Float[Tensor, "d_model move"]:
        """The policy head's weights."""
        return self.policy_head.weight.T

    @property
    def b_U(self) -> Float[Tensor, " move"]:
        """The policy head's bias."""
        return self.policy_head.bias

    @property
    def QK(self) -> FactoredMatrix:
        """The stream's part of the attention scores. A rating's part is in `attn.W_Q_skill`."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """What each head writes to the stream for what it reads."""
        return FactoredMatrix(self.W_V, self.W_O)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """Sum the output biases that have entered the stream before a layer.

        Args:
            layer: The layer.
            mlp_input: Whether to include that layer's attention too.
            include_mlp_biases: Whether to include the MLPs' biases.

        Returns:
            Their sum.
        """
        attention = self.b_O[: layer + mlp_input].sum(0)
        return attention + include_mlp_biases * self.b_out[:layer].sum(0)

    def set_use_attn_result(self, use: bool) -> None:
        """Say whether an unfiltered cache holds `hook_result`. Hooks there work either way.

        Args:
            use: Whether it does. At first it does.
        """
        for block in self.blocks:
            block.attn.hook_result.on_request = not use

    def set_use_split_qkv_input(self, use: bool) -> None:
        """Say whether an unfiltered cache holds `hook_q_input`, `hook_k_input` and `hook_v_input`.

        Args:
            use: Whether it does. Hooks there work either way.
        """
        for block in self.blocks:
            for point in block.head_inputs.values():
                point.on_request = not use

    def set_use_attn_in(self, use: bool) -> None:
        """Say whether an unfiltered cache holds `hook_attn_in`.

        Args:
            use: Whether it does. Hooks there work either way.
        """
        for block in self.blocks:
            block.hook_attn_in.on_request = not use

    def set_use_hook_mlp_in(self, use: bool) -> None:
        """Say whether an unfiltered cache holds `hook_mlp_in`.

        Args:
            use: Whether it does. Hooks there work either way.
        """
        for block in self.blocks:
            block.hook_mlp_in.on_request = not use
