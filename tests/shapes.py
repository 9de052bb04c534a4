"""During tests, jaxtyping checks every annotated shape. Other annotations are mypy's business.

A check takes far longer than most of what the tiny networks do. Its verdict depends only on the
types and shapes that go in and come out, so it is made once for each combination of those.
"""

import dataclasses
import inspect
from collections import defaultdict
from functools import cached_property, wraps
from typing import get_args

import jaxtyping
import numpy as np
import torch
from beartype import beartype

_jaxtyped, _checks = jaxtyping.jaxtyped, {}


def has_shape(annotation):
    is_array = isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)
    return is_array or any(map(has_shape, get_args(annotation)))


def check_shapes(function):
    function.__annotations__ = {k: v for k, v in function.__annotations__.items() if has_shape(v)}
    return beartype(function)


def outline(value):
    """All that a check of shapes can tell about a value."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return type(value), value.shape, value.dtype
    if isinstance(value, tuple):
        return type(value), *map(outline, value)
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), frozenset(map(outline, items))
    return type(value)


class Check:
    """The check of one function, with the outlines of the calls that have passed it."""

    def __init__(self, function):
        self.name, self.annotations = function.__name__, dict(function.__annotations__)
        self.signature, self.passed = inspect.signature(function), defaultdict(set)

    @cached_property
    def in_full(self):
        """A checked function that calls its first argument, which has this one's signature."""

        def call(_function, /, *args, **kwargs):
            return _function(*args, **kwargs)

        first = inspect.Parameter("_function", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *self.signature.parameters.values()]
        call.__signature__ = self.signature.replace(parameters=parameters)
        call.__annotations__, call.__name__ = self.annotations, self.name
        return _jaxtyped(call, typechecker=check_shapes)

    def __call__(self, function, args, kwargs):
        results = self.passed[outline((*args, *kwargs.values())), *kwargs]
        result = function(*args, **kwargs) if results else self.in_full(function, *args, **kwargs)
        if (found := outline(result)) not in results and results:
            self.in_full(lambda *_, **__: result, *args, **kwargs)
        results.add(found)
        return result


def where_there_are_shapes(target):
    """The import hook would wrap every function, which makes reading games several times slower."""
    if not any(map(has_shape, getattr(target, "__annotations__", {}).values())):
        return target
    if isinstance(target, type):
        if dataclasses.is_dataclass(target):
            target.__init__ = checked(target.__init__, target)
        return target
    # A closure is made anew in every call, but its code is the same.
    return checked(target, (target.__module__, target.__code__))


def checked(function, key):
    check = _checks.get(key) or _checks.setdefault(key, Check(function))
    return wraps(function)(lambda *args, **kwargs: check(function, args, kwargs))


def install():
    jaxtyping.jaxtyped = lambda typechecker: where_there_are_shapes
    jaxtyping.install_import_hook(["maialens", "maialens_adapters"], None)
