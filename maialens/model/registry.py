"""Any model by name. Adapters announce themselves through the `maialens.models` entry point.

An adapter's class has `names` and `from_pretrained`, and may claim files with `recognises(path)`.
"""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

from maialens.files import PathLike
from maialens.hooks.model import HookedModel
from maialens.model.maia import HookedMaia


def load_model(name: PathLike, device: str | torch.device | None = None) -> HookedModel[Any, Any]:
    """Load a model of any kind that maialens or an adapter knows.

    Args:
        name: `"mini"`, `"rapid"`, `"blitz"`, an adapter's name such as `"maia-1500"` or
            `"maia3-5m"`, or a path. A file is known by its contents: Maia-1, Maia-2, Maia-3 or one
            of Leela's attention networks.
        device: Where the model runs. By default CUDA if there is one, else the CPU.

    Returns:
        The model, as its own class's `from_pretrained` gives it.

    >>> type(load_model("mini")).__name__
    'HookedMaia'
    """
    kinds = [HookedMaia, *(entry.load() for entry in entry_points(group="maialens.models"))]
    for kind in kinds:
        if name in kind.names:
            return kind.from_pretrained(name, device=device)
    if (path := Path(name).expanduser()).exists():
        claims = (kind for kind in kinds if hasattr(kind, "recognises") and kind.recognises(path))
        return next(claims, HookedMaia).from_pretrained(path, device=device)
    known = ", ".join(known for kind in kinds for known in kind.names)
    raise ValueError(f"There is no model or file {name!r}. The models are: {known}.")
