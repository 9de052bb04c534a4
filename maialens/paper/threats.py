"""The features for "this square is no longer attacked", as the paper finds them.

An SAE reads the mean over tokens, and each square has the feature that detects its concept best.
`square_threats.py` has the other way, for a model whose tokens are squares.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor

from maialens.paper.concept_detectors import SQUARE_COLUMNS, Scores
from maialens.reports import Numbers

if TYPE_CHECKING:
    from maialens.paper.study import Study


class Scored(NamedTuple):
    """Held-out positions: first those of `Study.threat_sample`, and then ordinary ones."""

    game: Int[np.ndarray, " position"]
    """Each one's game."""
    labels: Bool[np.ndarray, "position 64"]
    """The squares whose threat the model's top move resolves."""
    scores: Scores
    """Each detector's score for each square."""


class Threats(Protocol):
    """What the experiments about threats need of one SAE. It is all found on the training games."""

    @property
    def sae(self) -> SAE:
        """The SAE whose features are steered."""

    @property
    def feature(self) -> Int[np.ndarray, " 64"]:
        """Each square's feature, from the mover's side, or `NO_FEATURE`."""

    @property
    def live(self) -> Int[np.ndarray, " feature"]:
        """The features that are active at least once in the training examples."""

    def rivals(self) -> dict[str, Float[Tensor, "64 width"]]:
        """Returns each square's `mean_difference` and `probe` direction, which need no SAE."""

    def scored(self) -> Scored:
        """Returns the held-out scores of the feature and of its baselines."""

    def about(self) -> Numbers:
        """Returns what the report says of how the feature was picked."""


@dataclass(frozen=True)
class PooledThreats:
    """The `Threats` of an SAE that reads the mean over tokens."""

    study: "Study"

    @property
    def sae(self) -> SAE:
        return self.study.sae

    @property
    def feature(self) -> Int[np.ndarray, " 64"]:
        return self.study.best_feature[SQUARE_COLUMNS]

    @property
    def live(self) -> Int[np.ndarray, " feature"]:
        return np.flatnonzero(self.study.training_examples.features.amax(0) > 0)

    def rivals(self) -> dict[str, Float[Tensor, "64 width"]]:
        examples = self.study.training_examples
        return {
            "mean_difference": mean_difference(
                examples.vectors, examples.labels[:, SQUARE_COLUMNS]
            ),
            "probe": self.study.probe.get_parameter("0.weight")[SQUARE_COLUMNS],
        }

    def scored(self) -> Scored:
        threatened, (ordinary, ordinary_scores) = self.study.threatened, self.study.held_out_scored
        return Scored(
            np.concatenate([threatened.positions.game, ordinary.positions.game]),
            np.concatenate([threatened.labels, ordinary.labels])[:, SQUARE_COLUMNS],
            {
                detector: torch.cat([score, ordinary_scores[detector]])[:, SQUARE_COLUMNS]
                for detector, score in self.study.detect(threatened).items()
            },
        )

    def about(self) -> Numbers:
        return {}


def mean_difference(
    vectors: Float[Tensor, "row width"], labels: Bool[np.ndarray, "row concept"]
) -> Float[Tensor, "concept width"]:
    """Subtract the mean vector where a concept fails from that where it holds.

    Args:
        vectors: The activations.
        labels: The concepts' flags.

    Returns:
        The difference for each concept.
    """
    flags = torch.from_numpy(labels.T).float()
    where_true, where_false = (
        kind @ vectors / kind.sum(1, keepdim=True).clamp(min=1) for kind in (flags, 1 - flags)
    )
    return where_true - where_false
