"""Any model by name. Adapters announce themselves through the `maialens.models` entry point."""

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
        name: `"mini"`, `"rapid"`, `"blitz"`, an adapter's name such as `"maia-1500"`, or a path.
            A file or a folder is taken for Maia-2's, unless its ending is another model's.
        device: Where the model runs. By default CUDA if there is one, else the CPU.

    Returns:
        The model, as its own class's `from_pretrained` gives it.

    Example:
        >>> type(load_model("mini")).__name__
        'HookedMaia'
    """
    kinds = [HookedMaia, *(entry.load() for entry in entry_points(group="maialens.models"))]
    for kind in kinds:
        if name in kind.names or str(name).endswith(getattr(kind, "endings", ())):
            return kind.from_pretrained(name, device=device)
    if Path(name).expanduser().exists():
        return HookedMaia.from_pretrained(name, device)
    known = ", ".join(known for kind in kinds for known in kind.names)
    raise ValueError(f"There is no model or file {name!r}. The models are: {known}.")
