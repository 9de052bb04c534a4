"""Do two SAEs have the same features? They are paired by their weights or by their activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy import optimize, sparse
from torch import Tensor

from maialens.board.splits import split_by_game
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import each_chunk
from maialens.hooks.saes import SAE, check_supported, decoder_rows, writes_at
from maialens.hooks.torch_settings import own_settings
from maialens.hooks.units import Units, Values
from maialens.sae.judging import untrained_like

_SHARED = 0.7


@own_settings()
def match_features(
    sae: SAE,
    other: SAE,
    *,
    positions: Inputs | None = None,
    models: HookedModel[Any, Any] | Sequence[HookedModel[Any, Any]] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Pair each feature with one of another SAE, such as one from another seed or network.

    The pairs are those whose decoder rows have the largest sum of cosines. With `positions`, they
    are those whose activations have the largest sum of correlations, which also suits SAEs of
    different hook points or networks. Those pairs are picked on half of the games, and scored on
    the other half. Squares or tokens count one by one if both SAEs have the same ones. Otherwise a
    feature's largest activation in each position does.

    Args:
        sae: The SAE or transcoder.
        other: Another. Without `positions`, it must be for the same hook point of the same model.
        positions: Some thousands of positions, to match by activations.
        models: With `positions`, the model of both SAEs, or the two models in their order.
        seed: The seed for the untrained dictionary, and for the split by game.

    Returns:
        A row for each feature that has a partner, which all have unless `other` is narrower: its
        `match`; their `cosine`; whether it is `shared`, which is when pairing by the encoders gives
        the same partner and both cosines are at least 0.7; and the cosine with its match in an
        `untrained` dictionary of random directions, which is what chance gives.
        By activations, `correlation` takes the place of `cosine`, and a feature is `shared` if that
        is at least 0.7. It is NaN where either feature never varies in the scored games.

    >>> float(match_features(sae, sae).shared.mean())
    1.0
    >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=600)[::3]
    >>> float(match_features(sae, sae, positions=games, models=model).correlation.median().round(3))
    1.0
    """
    if (positions is None) != (models is None):
        raise ValueError("To match by activations, pass both positions= and models=.")
    if positions is not None and models is not None:
        pair = models if isinstance(models, Sequence) else (models, models)
        if len(pair) != 2 or not all(isinstance(one, HookedModel) for one in pair):
            raise ValueError("models= takes the model of both SAEs, or a list with each one's.")
        return _matched_by_activations(sae, other, pair, positions, seed)
    sites = set()
    for one in (sae, other):
        check_supported(one)
        sites.add((writes_at(one), one.cfg.metadata.model_fingerprint, one.W_dec.shape[1]))
    if len(sites) > 1:
        raise ValueError(
            "These SAEs are for different hook points or models, so no cosine compares them. "
            "To match them by their activations, pass positions= and models=."
        )
    ours, theirs = (decoder_rows(one, slice(None)) for one in (sae, other))
    noise = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(seed))
    table, by_encoder = _matched(ours, theirs), _matched(sae.W_enc.T, other.W_enc.T)
    by_encoder = by_encoder.reindex(table.index)
    is_close = (table.cosine >= _SHARED) & (by_encoder.cosine >= _SHARED)
    shared = is_close & (table.match == by_encoder.match)
    chance = _matched(ours[table.index.to_numpy().copy()], noise).cosine.to_numpy()
    return table.assign(shared=shared, untrained=chance)


def _matched(ours: Float[Tensor, "n width"], theirs: Float[Tensor, "m width"]) -> pd.DataFrame:
    first, second = (F.normalize(rows.detach().float().cpu()) for rows in (ours, theirs))
    cosines = (first @ second.T).numpy()
    rows, columns = optimize.linear_sum_assignment(cosines, maximize=True)
    found = {"match": columns, "cosine": cosines[rows, columns]}
    return pd.DataFrame(found, pd.Index(rows, name="feature"))


@torch.no_grad()
def _matched_by_activations(
    sae: SAE, other: SAE, models: Sequence[HookedModel[Any, Any]], positions: Inputs, seed: int
) -> pd.DataFrame:
    (call, batch), (other_call, other_batch) = (
        (m.new_call(), m.to_tokens(positions)) for m in models
    )
    units, other_units = Units.of(call, sae), Units.of(other_call, other)
    by_place = [*units.reading.labels(batch).values()] == [
        *other_units.reading.labels(other_batch).values()
    ]
    is_picking = split_by_game(batch.game, (1, 1), ~seed) == 0
    if is_picking.all() or not is_picking.any():
        raise ValueError(f"{len(set(batch.game))} games are too few to hold some out. Use more.")
    if by_place:
        is_picking = is_picking.repeat(units.reading.present(batch).sum(1).numpy())
    ours = _activations(call, units, batch, by_place)

    def matched(partners: Units, features: Int[np.ndarray, " n"]) -> pd.DataFrame:
        own, theirs = ours[:, features], _activations(other_call, partners, other_batch, by_place)
        picking, scoring = (_correlations(own[r], theirs[r]) for r in (is_picking, ~is_picking))
        rows, columns = optimize.linear_sum_assignment(np.nan_to_num(picking), maximize=True)
        found = {"match": columns, "correlation": scoring[rows, columns]}
        return pd.DataFrame(found, pd.Index(features[rows], name="feature"))

    table = matched(other_units, np.arange(units.size))
    untrained = untrained_like(other_call, other, other_units, other_batch, seed)
    chance = matched(untrained, table.index.to_numpy()).correlation
    return table.assign(shared=table.correlation >= _SHARED, untrained=chance)


def _activations(call: Call, units: Units, batch: Batch, by_place: bool) -> sparse.csr_array:
    """A row for each position, or for each of its squares or tokens that is not padding."""
    pieces = []

    def keep(values: Values) -> Tensor:
        rows = values.flatten(0, 1) if by_place else values.amax(1)
        pieces.append(sparse.csr_array(rows.clamp(min=0).cpu().numpy()))
        return torch.empty(len(values), 0)

    for runs in each_chunk(call, batch):
        units.read(runs, keep)
    rows = sparse.vstack(pieces, format="csr", dtype=float)
    return rows[units.reading.present(batch).flatten().numpy()] if by_place else rows


def _correlations(ours: sparse.csr_array, theirs: sparse.csr_array) -> Float[np.ndarray, "n m"]:
    """Pearson's, of each column with each of the other's. It is NaN for one that is constant."""

    def spread(x: sparse.csr_array) -> np.ndarray:
        squares = x.power(2).mean(0)
        variance = squares - x.mean(0) ** 2
        return np.sqrt(np.where(variance > 1e-10 * squares, variance, np.nan))

    products = (ours.T @ theirs).toarray() / ours.shape[0]
    covariances = products - np.outer(ours.mean(0), theirs.mean(0))
    return covariances / np.outer(spread(ours), spread(theirs))
