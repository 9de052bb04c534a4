"""A scorecard for any SAE: how sparse, how faithful, and how well its features match concepts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from maialens.board.concepts import PAPER_CONCEPTS, label_concepts
from maialens.hooks.edits import Edit
from maialens.hooks.model import HookedModel
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.hooks.splice import SAE, is_pooled
from maialens.measure import metrics
from maialens.measure.auc import as_flags, auc_result, best_features
from maialens.measure.result import Result

_VECTORS_AT_ONCE = 4096


@dataclass(frozen=True, repr=False)
class Scorecard:
    l0: Result
    """Active features for each vector."""
    variance_explained: Result
    """1 less the squared error's share of the squared distance from the mean, over all vectors."""
    kl: Result
    """From the model's policy to that with the reconstruction spliced in, in nats."""
    move_agreement: Result
    """Whether the top legal move stays the same then."""
    cc_auc: Result
    """By `concept`, the AUC of its best feature; undefined for one with too few examples. As in
    the paper, features are chosen on the positions on which they are scored."""
    dead: float
    """The share of features that are never active on these positions."""

    def summary(self) -> pd.DataFrame:
        """A row for each score, with its 95% interval by game."""
        rows = {name: r.estimate() for name, r in vars(self).items() if isinstance(r, Result)}
        return pd.DataFrame(rows | {"dead": {"mean": self.dead}}).T[["mean", "low", "high"]]

    def __repr__(self) -> str:
        return f"Scorecard\n{self.summary().to_string(float_format='{:.3f}'.format, na_rep='')}"


def reconstruction(sae: SAE, *, allow_other_model: bool = False) -> Edit:
    """The edit that splices in an SAE's reconstruction, as attaching it would."""

    def fn(x: Tensor, point: Point) -> Tensor:
        vectors = point.to_vectors(x, is_pooled(sae)).to(sae.W_dec)
        return x + point.from_vectors(sae.decode(sae.encode(vectors)) - vectors).to(x)

    fingerprint = None if allow_other_model else sae.cfg.metadata.model_fingerprint
    return Edit(sae.cfg.metadata.hook_name, fn, fingerprint=fingerprint)


@torch.no_grad()
def scorecard(
    model: HookedModel[Any, Any],
    sae: SAE,
    positions: Any,
    concepts: dict[str, Any] | None = None,
    *,
    allow_other_model: bool = False,
) -> Scorecard:
    """Score an SAE, on positions from games that it was not trained on.

    Args:
        concepts: A name, and a flag for each position; by default the paper's 93. With flags for
            each token, [position, token], each token is scored; else a feature's largest value.
    """
    point, runs, pooled = (
        model.sae_point(sae, allow_other_model),
        Runs(model, positions),
        is_pooled(sae),
    )
    runs.batch.check_readable(point, pooled)
    if concepts is None:
        if not hasattr(runs.batch, "positions"):
            raise ValueError("The paper's concepts are for chess. Pass a dict of names and flags.")
        flags = label_concepts(runs.batch.positions)
        concepts = dict(zip(PAPER_CONCEPTS, flags.T, strict=True))
    labels = np.stack([as_flags(flags, name) for name, flags in concepts.items()], axis=-1)

    found = runs.activations([point.name], read=lambda x, _: point.to_vectors(x, pooled))
    vectors = found[point.name].to(sae.W_dec).reshape(len(runs.batch), -1, sae.cfg.d_in)
    present = runs.batch.present
    present = torch.ones_like(vectors[..., 0], dtype=torch.bool) if present is None else present
    by_token = labels.shape[1] > 1
    if labels.shape[:2] not in (present.shape, (len(present), 1)):
        raise ValueError(f"The flags have shape {labels.shape[:2]}, not {tuple(present.shape)}.")

    mean, size = vectors[present].mean(0), max(1, _VECTORS_AT_ONCE // vectors.shape[1])
    columns = []
    for x, kept in zip(vectors.split(size), present.split(size), strict=True):
        features = sae.encode(x) * kept[..., None]
        error, total = (
            ((x - y).float().square().sum(-1) * kept).sum(1) for y in (sae.decode(features), mean)
        )
        l0 = features.count_nonzero((1, 2)) / kept.sum(1)
        columns.append((l0, error, total, features[kept] if by_token else features.amax(1)))
    l0, error, total, features = (torch.cat(column).cpu() for column in zip(*columns, strict=True))

    game, scored = runs.batch.game, present.cpu().numpy()
    rows = labels[scored] if by_token else labels[:, 0]
    games = game.repeat(scored.sum(1)) if by_token else game
    spliced = runs.run(reconstruction(sae, allow_other_model=True))
    return Scorecard(
        l0=Result.of("L0", l0, game),
        variance_explained=Result.ratio("variance explained", total - error, total, game),
        kl=Result.of("KL divergence", metrics.kl().bind(runs.clean)(spliced), game),
        move_agreement=Result.of("move agreement", spliced.top_index == runs.clean.top_index, game),
        cc_auc=auc_result(features[:, best_features(features, rows)], rows, games, list(concepts)),
        dead=(~features.any(0)).float().mean().item(),
    )
