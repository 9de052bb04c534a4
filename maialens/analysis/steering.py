"""Edits of SAE features.

Each edits `hook_sae_acts_post`, and attaches the SAE with its error term for as long as it runs.
So only the *decoded change* reaches the model, no change gives exactly the clean model, and
several edits compose as they would on the features themselves. An SAE that you attached yourself
is used as it is.

`feature` is an index, a list of them, or `Each(indices)` for its own in each position.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from maialens.analysis.directions import Direction
from maialens.analysis.sweeps import Model
from maialens.board.ratings import Ratings
from maialens.hooks import edits
from maialens.hooks.edits import Amount, Edit, Edits, Index, spread
from maialens.hooks.runs import Runs
from maialens.hooks.splice import SAE, decoder_rows, hook_name_of
from maialens.sae.features import feature_indices


def steer(
    model: Model,
    positions: Any,
    edit: Edits,
    elo: Ratings | None = None,
    opponent_elo: Ratings | None = None,
) -> Any:
    """The model's output under an edit, or several."""
    ratings = (
        {} if elo is None and opponent_elo is None else {"elo": elo, "opponent_elo": opponent_elo}
    )
    return Runs(model, model.to_tokens(positions, **ratings)).run(edit)


def feature_direction(
    sae: SAE, feature: int | np.integer, *, allow_other_model: bool = False
) -> Direction:
    """What one unit of a feature adds to the activation."""
    (vector,) = decoder_rows(sae, feature_indices(sae, feature))
    return Direction(hook_name_of(sae), vector, _fingerprint(sae, allow_other_model))


def add_feature(
    sae: SAE,
    feature: Index,
    amount: Amount = 1.0,
    *,
    allow_other_model: bool = False,
    **index: Index,
) -> Edit:
    """Raise a feature by `amount`, in its own units: the paper's equation 11."""
    edit = Edit(_features_of(sae), lambda x, _, amount: x + spread(amount, x), (amount,), index)
    return _of_feature(edit, sae, feature, allow_other_model)


def scale_feature(
    sae: SAE, feature: Index, factor: Amount, *, allow_other_model: bool = False, **index: Index
) -> Edit:
    """Multiply a feature by `factor`; 0 ablates it."""
    edit = edits.scale(_features_of(sae), factor, **index)
    return _of_feature(edit, sae, feature, allow_other_model)


def clamp_feature(
    sae: SAE, feature: Index, value: Amount, *, allow_other_model: bool = False, **index: Index
) -> Edit:
    """Hold a feature at `value`."""
    edit = edits.replace(_features_of(sae), value, **index)
    return _of_feature(edit, sae, feature, allow_other_model)


def _features_of(sae: SAE) -> str:
    return f"{hook_name_of(sae)}.hook_sae_acts_post"


def _of_feature(edit: Edit, sae: SAE, feature: Index, allow_other_model: bool) -> Edit:
    indices = feature_indices(sae, feature)
    chosen = feature if isinstance(feature, edits.Each) else indices
    return replace(
        edit.at(feature=chosen), sae=sae, fingerprint=_fingerprint(sae, allow_other_model)
    )


def _fingerprint(sae: SAE, allow_other_model: bool) -> str | None:
    return None if allow_other_model else sae.cfg.metadata.model_fingerprint
