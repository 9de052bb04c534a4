import pytest
import torch
from jaxtyping import TypeCheckError


def test_the_shapes_of_functions_and_of_closures_are_checked(model):
    block, without_tokens = model.blocks[0], torch.zeros(2, model.cfg.d_model)
    for checked in (block.mlp, block.stages()[1]):
        with pytest.raises(TypeCheckError):
            checked(without_tokens)
