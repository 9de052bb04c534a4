"""Steering: running the model under edits, and the edits of SAE features.

A feature's edit acts at `hook_sae_acts_post`, and attaches the SAE with its error term for its own
run. So only the *decoded change* reaches the model, no change gives exactly the clean model, and
several edits compose as they would on the features themselves. An SAE that you have attached
yourself is used as it is.
"""

from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.board.ratings import Ratings
from maialens.hooks import edits
from maialens.hooks.contract import Inputs, Output
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Amount, Each, Edit, Edits, Index, as_list, spread
from maialens.hooks.model import HookedModel
from maialens.hooks.names import HookName
from maialens.hooks.point import UNIT, Point
from maialens.hooks.saes import SAE, check_supported, decoder_rows, is_pooled, writes_at
from maialens.hooks.units import one_unit, unit_indices
from maialens.sae.features import edit_within, fingerprint_needed

OutputT = TypeVar("OutputT", bound=Output)


def steer(
    model: HookedModel[Any, OutputT],
    positions: Inputs,
    edit: Edits,
    elo: Ratings | None = None,
    opponent_elo: Ratings | None = None,
) -> OutputT:
    """Run the model under an edit, or several.

    Args:
        model: The model.
        positions: The positions to run.
        edit: The edit, or a list of edits that act together.
        elo: The mover's rating, for bare FENs or in place of the positions' own.
        opponent_elo: The opponent's rating. By default it is `elo`.

    Returns:
        The model's output.

    >>> fen = "r1bk3r/pppp1Bpp/5n2/2b5/2Q1P3/8/PPPP1PqP/RNB1K2R w KQ - 0 10"
    >>> rook_hangs = ml.Positions.from_fens(fen, elo=1000)
    >>> model(rook_hangs).top_move, steer(model, rook_hangs, add_feature(sae, 434, 2)).top_move
    (['c4c5'], ['h1f1'])
    """
    ratings = () if elo is None and opponent_elo is None else (elo, opponent_elo)
    batch = model.to_tokens(positions, *ratings)
    batch.check_scorable()
    return model.run_with_hooks(batch, as_list(edit))


def feature_direction(
    sae: SAE, feature: int | np.integer | str, *, allow_other_model: bool = False
) -> Direction:
    """Take the vector that one unit of a feature adds to the activation.

    Args:
        sae: The SAE or transcoder.
        feature: The feature's index or name.
        allow_other_model: Whether the direction may be used on other weights than the SAE's own.

    Returns:
        The feature's row of the decoder, as a direction.

    >>> edits = feature_direction(sae, 434).add(2), add_feature(sae, 434, 2)
    >>> torch.allclose(*(steer(model, positions, edit).probs for edit in edits), atol=1e-5)
    True
    """
    check_supported(sae)
    (vector,) = decoder_rows(sae, torch.tensor([one_unit(sae, feature, sae.cfg.d_sae)]))
    fingerprint = fingerprint_needed(sae, allow_other_model)
    return Direction(writes_at(sae), vector, fingerprint, "mean" if is_pooled(sae) else "each")


def add_feature(
    sae: SAE | HookName,
    feature: Index,
    amount: Amount = 1.0,
    *,
    allow_other_model: bool = False,
    **index: Index,
) -> Edit:
    """Make the edit that raises a feature: the paper's equation 11.

    Args:
        sae: The SAE or transcoder; or a hook point, to edit its neurons, channels or heads.
        feature: A unit's index or name, a list of them, or `Each(indices)` for one per position.
        amount: How much to add, in the feature's own units: one number, or `Each(numbers)`.
        allow_other_model: Whether the edit may be used on other weights than the SAE's own.
        **index: For units on each token or square, where to act, such as `square="e4"`.

    Returns:
        The edit.

    >>> fen = "r1bk3r/pppp1Bpp/5n2/2b5/2Q1P3/8/PPPP1PqP/RNB1K2R w KQ - 0 10"
    >>> rook_hangs = ml.Positions.from_fens(fen, elo=1000)
    >>> steer(model, rook_hangs, add_feature(sae, 434, amount=2)).top_move
    ['h1f1']
    """
    edit = Edit("", lambda x, _, amount: x + spread(amount, x), (amount,), index, row_wise=True)
    return _of_feature(edit, sae, feature, allow_other_model)


def scale_feature(
    sae: SAE | HookName,
    feature: Index,
    factor: Amount | Tensor | np.ndarray,
    *,
    allow_other_model: bool = False,
    **index: Index,
) -> Edit:
    """Make the edit that multiplies a feature.

    Args:
        sae: The SAE or transcoder; or a hook point, to edit its neurons, channels or heads.
        feature: A unit's index or name, a list of them, or `Each(indices)` for one per position.
        factor: One number, or `Each(numbers)`. A factor of 0 ablates the feature. For a list of an
            SAE's features it may also be an array with a factor for each, such as trained gains.
        allow_other_model: Whether the edit may be used on other weights than the SAE's own.
        **index: For units on each token or square, where to act, such as `square="e4"`.

    Returns:
        The edit.

    >>> with model.hooks([scale_feature(sae, [7, 8], 0)]):
    ...     ml.feature_activations(model, sae, positions, [7, 8]).any().item()
    False
    """
    if isinstance(factor, Tensor | np.ndarray) and factor.ndim and isinstance(sae, nn.Module):
        indices = unit_indices(sae, feature)
        if isinstance(feature, Each) or factor.shape != indices.shape:
            raise ValueError(
                "An array of factors needs a list of as many features. For a factor in each "
                "position, pass Each(factors)."
            )
        gains = torch.ones(cast(SAE, sae).cfg.d_sae).index_copy(
            0, indices, torch.as_tensor(factor).cpu().float()
        )
        edit = Edit("", times_gains, (gains,), index, row_wise=True)
    else:
        edit = edits.scale("", cast(Amount, factor), **index)
    return _of_feature(edit, sae, feature, allow_other_model)


def times_gains(features: Tensor, _: Point, gains: Float[Tensor, "1 feature"]) -> Tensor:
    """An edit's function that multiplies each feature by a factor of its own."""
    return features * gains[0]


def clamp_feature(
    sae: SAE | HookName,
    feature: Index,
    value: Amount,
    *,
    allow_other_model: bool = False,
    **index: Index,
) -> Edit:
    """Make the edit that holds a feature at a value.

    Args:
        sae: The SAE or transcoder; or a hook point, to edit its neurons, channels or heads.
        feature: A unit's index or name, a list of them, or `Each(indices)` for one per position.
        value: One number, or `Each(numbers)`.
        allow_other_model: Whether the edit may be used on other weights than the SAE's own.
        **index: For units on each token or square, where to act, such as `square="e4"`.

    Returns:
        The edit.

    >>> with model.hooks([clamp_feature(sae, 434, 3.0)]):
    ...     ml.feature_activations(model, sae, positions, [434]).unique().tolist()
    [3.0]
    """
    return _of_feature(edits.replace("", value, **index), sae, feature, allow_other_model)


def _of_feature(edit: Edit, sae: SAE | HookName, feature: Index, allow_other_model: bool) -> Edit:
    if isinstance(sae, Direction):
        raise TypeError("A direction makes its own edits: direction.add(amount) or .remove().")
    own: Index
    if not isinstance(feature, Each):
        own = [int(index) for index in unit_indices(sae, feature)]
    elif isinstance(feature.values, list | tuple) and not np.isscalar(feature.values[0]):
        own = Each([unit_indices(sae, some).tolist() for some in feature.values])
    else:
        own = Each(unit_indices(sae, feature).view(len(feature.values), -1))
    if isinstance(sae, str | tuple):
        return replace(edit, hook_name=sae).at(**{UNIT: own})
    return edit_within(sae, "acts_post", edit.at(feature=own), allow_other_model)
