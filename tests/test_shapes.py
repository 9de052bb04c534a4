import pytest
import torch
from jaxtyping import Float, TypeCheckError
from torch import Tensor

from maialens.hooks.contract import Rows
from tests.shapes import where_there_are_shapes


def test_the_shapes_of_functions_and_of_closures_are_checked(model):
    block, without_tokens = model.blocks[0], torch.zeros(2, model.cfg.d_model)
    for checked in (block.mlp, block.stages()[1]):
        with pytest.raises(TypeCheckError):
            checked(without_tokens)


def test_a_call_that_has_passed_does_not_excuse_another_shape_in_or_out():
    @where_there_are_shapes
    def first(x: Float[Tensor, " n"], n: int) -> Float[Tensor, " n"]:
        return x[:n]

    for _ in range(2):
        assert first(torch.ones(3), 3).tolist() == [1, 1, 1]
        for x, n in ((torch.ones(3), 2), (torch.ones(3, 1), 3), (torch.ones(3).int(), 3)):
            with pytest.raises(TypeCheckError):
                first(x, n)


def test_the_fields_of_a_dataclass_are_checked():
    assert len(Rows(torch.ones(2, 3).bool())) == 2
    with pytest.raises(TypeCheckError):
        Rows(torch.ones(2, 3))
