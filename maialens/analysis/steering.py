"""Edits of SAE features. Each adds the *decoded change* to the activation, so the SAE's error is
kept, no change gives exactly the clean model, and the SAE need not be attached.

A `feature` is an index, or `Each(indices)` for a different one in each position; so is an amount.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from maialens.analysis.directions import Direction
from maialens.analysis.sweeps import Model
from maialens.hooks import edits
from maialens.hooks.edits import Amount, Each, Edit, Edits, Index, spread
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.splice import SAE, check_fits, hook_name_of, is_pooled, with_frozen
from maialens.sae.features import Feature, decoder_rows, feature_indices


def steer(model: Model, positions: Any, edit: Edits, **options: Any) -> Any:
    """The model's output under an edit, or several. `options` are as for `model(...)`."""
    return Runs(model, model.to_tokens(positions, **options)).run(edit)


def feature_direction(
    sae: SAE, feature: int | np.integer, *, allow_other_model: bool = False
) -> Direction:
    """What one unit of a feature adds to the activation."""
    vector = decoder_rows(sae, feature_indices(sae, feature))[0]
    return Direction(hook_name_of(sae), vector, _fingerprint(sae, allow_other_model))


def add_feature(
    sae: SAE,
    feature: Feature,
    amount: Amount = 1.0,
    *,
    allow_other_model: bool = False,
    **index: Index,
) -> Edit:
    """Raise a feature by `amount`, in its own units: the paper's equation 11."""
    rows = decoder_rows(sae, feature_indices(sae, feature))
    edit = edits.add(
        hook_name_of(sae), Each(rows) if isinstance(feature, Each) else rows[0], amount, **index
    )
    return replace(edit, fingerprint=_fingerprint(sae, allow_other_model))


def scale_feature(
    sae: SAE, feature: Feature, factor: Amount, *, allow_other_model: bool = False, **index: Index
) -> Edit:
    """Multiply a feature by `factor`; 0 ablates it."""
    return _change(
        sae, feature, factor, lambda now, factor: now * (factor - 1), allow_other_model, index
    )


def clamp_feature(
    sae: SAE, feature: Feature, value: Amount, *, allow_other_model: bool = False, **index: Index
) -> Edit:
    """Hold a feature at `value`."""
    return _change(sae, feature, value, lambda now, value: value - now, allow_other_model, index)


def _change(
    sae: SAE,
    feature: Feature,
    number: Amount,
    change: Callable[[Tensor, Tensor], Tensor],
    allow_other_model: bool,
    index: dict[str, Index],
) -> Edit:
    indices = feature_indices(sae, feature)

    def fn(x: Tensor, point: Point, feature: Tensor, number: Tensor) -> Tensor:
        check_fits(sae, point)
        vectors, feature = (
            point.to_vectors(x, is_pooled(sae)).to(sae.W_dec),
            feature.to(sae.W_dec.device),
        )
        features = with_frozen(sae, lambda: sae.encode(vectors))
        now = features.take_along_dim(spread(feature, features), dim=-1)
        rows = decoder_rows(sae, feature).view(len(feature), *[1] * (now.ndim - 2), -1)
        return x + point.from_vectors(change(now, spread(number, now).to(now)) * rows).to(x)

    args = (Each(indices) if isinstance(feature, Each) else indices[0], number)
    return Edit(hook_name_of(sae), fn, args, index, _fingerprint(sae, allow_other_model))


def _fingerprint(sae: SAE, allow_other_model: bool) -> str | None:
    return None if allow_other_model else sae.cfg.metadata.model_fingerprint
