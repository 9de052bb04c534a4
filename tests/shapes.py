"""During tests, jaxtyping checks every annotated shape. Other annotations are mypy's business."""

from typing import get_args

import jaxtyping
from beartype import beartype


def has_shape(annotation):
    is_array = isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)
    return is_array or any(map(has_shape, get_args(annotation)))


def check_shapes(function):
    function.__annotations__ = {k: v for k, v in function.__annotations__.items() if has_shape(v)}
    return beartype(function)


def install():
    """The import hook would wrap every function, which makes reading games several times slower."""
    jaxtyped = jaxtyping.jaxtyped

    def where_there_are_shapes(target):
        shaped = any(map(has_shape, getattr(target, "__annotations__", {}).values()))
        return jaxtyped(target, typechecker=check_shapes) if shaped else target

    jaxtyping.jaxtyped = lambda typechecker: where_there_are_shapes
    jaxtyping.install_import_hook(["maialens", "maialens_adapters"], None)
