"""Section 4.2: each concept's best SAE feature, and three baselines for it.

A *detector* gives each position a score for each concept, which should be high where the concept
holds. Detectors are picked or fitted on the training games, and scored on the held-out ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor, nn

import maialens as ml
from maialens.reports.chess_study.autoencoders import POOLED, Autoencoders, with_pooled

CONCEPTS = ml.concepts.NO_LONGER_ATTACKED_CONCEPTS + ml.concepts.PAPER_CONCEPTS
SQUARE_COLUMNS, PAPER_COLUMNS = slice(0, 64), slice(64, None)
"""Where `CONCEPTS` has "no longer attacked" for each square, and the paper's 93 other concepts."""
NO_FEATURE = -1
"""The best feature of a concept that has too few examples to pick one."""

Scores = dict[str, Float[Tensor, "position concept"]]
"""By the detector's name."""
_AT_ONCE = 4096


@dataclass(frozen=True)
class Examples:
    """Positions with their activations and their labels."""

    positions: ml.Positions
    """The positions, at the players' real ratings."""
    vectors: Float[Tensor, "position width"]
    """The activations that the SAE reads."""
    features: Float[Tensor, "position feature"]
    """The SAE's features."""
    labels: Bool[np.ndarray, "position concept"]
    """For `CONCEPTS`. As in the paper, "no longer attacked" is about the model's own top move."""


def examples_of(
    model: ml.ChessModel,
    sae: SAE,
    positions: ml.Positions,
    stored: dict[str, ml.Activations] | None = None,
) -> Examples:
    """Encode and label some positions.

    Args:
        model: The model.
        sae: One of its SAEs.
        positions: The positions.
        stored: Activations that begin with those of these positions. They save running the model.

    Returns:
        The examples.
    """
    hook = sae.cfg.metadata.hook_name
    found = stored or ml.collect(model, positions, with_pooled(model, [hook]))
    vectors, parts = found[hook].load(len(positions)), positions.batches(_AT_ONCE)
    if POOLED in found:
        pooled = zip(parts, found[POOLED].load(len(positions)).split(_AT_ONCE), strict=True)
        moves = [model(part, start_at=POOLED, activation=x).top_index.cpu() for part, x in pooled]
    else:
        moves = [model(part).top_index.cpu() for part in parts]
    labels = ml.label_concepts(positions, CONCEPTS, moves=torch.cat(moves).numpy())
    return Examples(positions, vectors, ml.position_features(sae, vectors).cpu(), labels)


def fit_dimensions(
    training: Float[Tensor, "row width"], labels: Bool[np.ndarray, "row concept"]
) -> Callable[[Tensor], Tensor]:
    """Pick each concept's best raw dimension of the activation.

    Args:
        training: The activations on which the dimensions are picked.
        labels: Their concepts' flags.

    Returns:
        A function from activations to each concept's score.
    """
    # A dimension may stand for a concept by being low, which a feature cannot.
    lead = np.nan_to_num(ml.roc_auc(training, labels) - 0.5)
    dimension = abs(lead).argmax(0)
    sign = torch.from_numpy(np.sign(lead[dimension, np.arange(len(dimension))])).float()
    return lambda vectors: vectors[:, dimension] * sign


def fit_detectors(
    training: Examples,
    best_feature: Int[np.ndarray, " concept"],
    dimensions: Callable[[Tensor], Tensor],
    probe: nn.Module,
    untrained: Autoencoders,
    untrained_vectors: Callable[[ml.Positions], Tensor],
) -> Callable[[Examples], Scores]:
    """Pick the baselines that the best features are compared with.

    Args:
        training: The examples on which they are picked.
        best_feature: Each concept's best feature on those.
        dimensions: What `fit_dimensions` gave for those.
        probe: A linear probe that was fitted to those.
        untrained: The SAE of a model with random weights.
        untrained_vectors: A function that gives what that SAE reads in some positions.

    Returns:
        A function that scores examples by the best `feature`, the best raw `dimension` of the
        activation, the `probe`, and the best feature of the `untrained` model's SAE.
    """
    (hook,) = untrained.hooks
    sae, vectors = untrained.sae(hook), untrained.activations("training")[hook]
    features = ml.position_features(sae, vectors.load(len(training.positions))).cpu()
    untrained_feature = ml.best_features(features, training.labels)

    def score(examples: Examples) -> Scores:
        features = ml.position_features(sae, untrained_vectors(examples.positions)).cpu()
        return {
            "feature": examples.features[:, best_feature],
            "dimension": dimensions(examples.vectors),
            "probe": probe(examples.vectors),
            "untrained": features[:, untrained_feature],
        }

    return score
