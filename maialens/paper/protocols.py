"""Three ways to steer by a feature. Each makes the activation `base + length x direction`.

| protocol | site | base | length, at strength s |
|---|---|---|---|
| `default` | `hook_resid_post` | the activation | s x its spread |
| `paper` | `hook_resid_post` | the reconstruction as the tokens' mean | s x its spread |
| `authors` | `hook_mlp_out` | the reconstruction in every token | to (feature + 0.005) x s |

With the feature's decoder row as the direction, `paper` is equations 10 to 12, and `default` is
those with the SAE's error added back. A control takes the feature's length in another direction.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens import Each, Edit
from maialens.paper.settings import ProtocolName

AUTHORS_OFFSET = 0.005
"""In units of the activation, as their decoder rows start with about unit length."""


def sites(protocol: ProtocolName, n_layers: int) -> list[str]:
    kind = "mlp_out" if protocol == "authors" else "resid_post"
    return [f"blocks.{layer}.hook_{kind}" for layer in range(n_layers)]


def spliced(sae: Any, protocol: ProtocolName) -> Edit:
    """The reconstruction alone. For `default`, which has none, it is the paper's."""
    return Edit(sae.cfg.metadata.hook_name, lambda x, _: _base(sae, protocol, x)[0])


def steered(
    sae: Any,
    protocol: ProtocolName,
    features: Int[np.ndarray, " position"],
    strength: float,
    directions: Float[Tensor, "position width"] | None = None,
) -> Edit:
    rows = sae.W_dec[features]
    units = torch.nn.functional.normalize(rows if directions is None else directions.to(rows))

    def fn(x: Tensor, _: Any, feature: Tensor, row_length: Tensor, unit: Tensor) -> Tensor:
        length: Any = strength * sae.cfg.metadata.spread
        if protocol != "default":
            x, active = _base(sae, protocol, x)
        if protocol == "authors":
            present = active.gather(1, feature[:, None]) * row_length[:, None]
            length = (present + AUTHORS_OFFSET) * strength - present
        return x + (length * unit)[:, None]

    arguments = (Each(features), Each(rows.norm(dim=1)), Each(units))
    return Edit(sae.cfg.metadata.hook_name, fn, arguments)


def _base(sae: Any, protocol: ProtocolName, x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(1)
    features = sae.encode(mean)
    rest = torch.zeros_like(x) if protocol == "authors" else x - mean[:, None]
    return rest + sae.decode(features)[:, None], features
