"""During tests, jaxtyping checks every annotated shape. Other annotations are mypy's business."""

import inspect
from functools import wraps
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
    jaxtyped, checkers = jaxtyping.jaxtyped, {}

    def checker_for(function):
        """A checked function that calls its first argument, which has this one's signature."""

        def call(_function, /, *args, **kwargs):
            return _function(*args, **kwargs)

        signature = inspect.signature(function)
        first = inspect.Parameter("_function", inspect.Parameter.POSITIONAL_ONLY)
        call.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
        call.__annotations__, call.__name__ = dict(function.__annotations__), function.__name__
        return jaxtyped(call, typechecker=check_shapes)

    def checked_closure(function):
        """A closure is made anew in every call, and compiling its checks takes milliseconds."""
        if (code := function.__code__) not in checkers:
            checkers[code] = checker_for(function)
        checker = checkers[code]
        return wraps(function)(lambda *args, **kwargs: checker(function, *args, **kwargs))

    def where_there_are_shapes(target):
        if not any(map(has_shape, getattr(target, "__annotations__", {}).values())):
            return target
        if inspect.isfunction(target) and "<locals>" in target.__qualname__:
            return checked_closure(target)
        return jaxtyped(target, typechecker=check_shapes)

    jaxtyping.jaxtyped = lambda typechecker: where_there_are_shapes
    jaxtyping.install_import_hook(["maialens", "maialens_adapters"], None)
