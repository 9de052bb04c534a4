"""A result remembers the call that made it: the function, the model and the arguments."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, wraps
from importlib.metadata import version
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

import numpy as np
from torch import nn

from maialens.hooks.contract import Sample
from maialens.hooks.saes import feature_names, writes_at
from maialens.hooks.staged import StagedModel, fingerprint_of
from maialens.hooks.torch_settings import own_settings
from maialens.measure.metrics import Metric
from maialens.measure.result import Result

P = ParamSpec("P")
T = TypeVar("T")
_LONGEST_LIST = 64
_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxother = 200


def recorded(analysis: Callable[P, T]) -> Callable[P, T]:
    """Make an analysis fill in `about` of the result that it gives, or of those that it holds in
    fields or in a dict. It runs under our own settings of torch, and refuses a mapping of networks
    unless the type of its `model` allows one."""
    signature = inspect.signature(analysis)
    kinds = get_args(signature.parameters["model"].annotation)
    takes_networks = any(get_origin(kind) is Mapping for kind in kinds)

    @wraps(analysis)
    @own_settings()
    def recording(*args: P.args, **kwargs: P.kwargs) -> T:
        if not takes_networks:
            require_one_model(args[0] if args else kwargs.get("model"))
        found: Any = analysis(*args, **kwargs)
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given = dict(bound.arguments)
        about = about_call(analysis.__qualname__, given.pop("model"), given)
        each = (x.values() if isinstance(x, Mapping) else [x] for x in given.values())
        saes = [value for values in each for value in values if isinstance(value, nn.Module)]
        names = dict(feature_names(saes[0])) if len(saes) == 1 else {}

        def stamped(result: Result) -> Result:
            return replace(result, about=about, names=names if "feature" in result.axes else {})

        if isinstance(found, Result):
            return stamped(found)  # type: ignore[return-value]
        if isinstance(found, dict):
            return {name: stamped(x) for name, x in found.items()}  # type: ignore[return-value]
        held = {name: stamped(x) for name, x in vars(found).items() if isinstance(x, Result)}
        return replace(found, **held)

    return recording


def require_one_model(model: object) -> None:
    """Refuse a mapping from ratings to networks, where one network's insides are needed."""
    if isinstance(model, Mapping):
        raise TypeError(
            "This call works inside one network, and was given several. Networks that were trained "
            "apart have unrelated bases, so one's activations mean nothing in another. Call it on "
            "each and use Result.stack, or carry activations across with compare.stitch."
        )


def about_call(name: str, model: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a result's `about` holds."""
    found = {"call": name, "maialens": _version(), "model": _model(model)}
    return found | {"settings": _described(settings)}


@cache
def _version() -> Any:
    return version("maialens")


def _model(model: Any) -> dict[str, object]:
    if isinstance(model, Mapping):
        return {str(elo): _model(network) for elo, network in model.items()}
    call = model.new_call()
    return {
        "name": model.name,
        "fingerprint": model.fingerprint,
        "precision": model.precision,
        "hooks": [point.name for point, _ in call.hooks],
        "saes": [_described(splice.sae) for splice in call.splices],
    }


def _described(value: Any) -> object:
    """An argument as JSON. What is too large for that is named, so that it can be recognised."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, nn.Module) and not isinstance(value, StagedModel):
        return f"SAE {fingerprint_of(value)} at {writes_at(value)}"
    if isinstance(value, Metric):
        return value.name
    if isinstance(value, Sample):
        return f"{len(value):,} positions"
    if isinstance(value, Mapping):
        return {str(key): _described(one) for key, one in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return list(map(_described, value))
    return getattr(value, "__name__", None) or _BRIEFLY.repr(value)
