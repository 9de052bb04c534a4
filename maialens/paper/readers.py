"""Ways to read a concept from the last SAE's site, each settled on the choosing games."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

import maialens as ml
from maialens import concepts
from maialens.measure.auc import has_enough
from maialens.paper.autoencoders import POOLED, Autoencoders

CONCEPTS = concepts.NO_LONGER_ATTACKED_CONCEPTS + concepts.PAPER_CONCEPTS
SQUARES, PAPERS = slice(0, 64), slice(64, None)
NO_FEATURE = -1
_PROBE = ml.ProbeTraining(max_iterations=100)


@dataclass(frozen=True)
class Seen:
    """Positions as a model sees them."""

    vectors: Float[Tensor, "position width"]
    features: Float[Tensor, "position feature"]
    moves: Int[np.ndarray, " position"]
    """Its own top moves, at the players' real ratings."""

    @classmethod
    def of(
        cls,
        side: Autoencoders,
        positions: ml.Positions,
        stored: dict[str, ml.Activations] | None = None,
    ) -> "Seen":
        found = stored or ml.collect(side.model, positions, [side.hooks[-1], POOLED])
        vectors, pooled = (found[hook].load(len(positions)) for hook in (side.hooks[-1], POOLED))
        moves = [
            side.model(part, start_at=POOLED, activation=activation).top_index.cpu()
            for part, activation in zip(positions.batches(4096), pooled.split(4096), strict=True)
        ]
        return cls(
            vectors, ml.position_features(side.last, vectors).cpu(), torch.cat(moves).numpy()
        )


class Readings(NamedTuple):
    seen: Seen
    scores: dict[str, Float[Tensor, "position concept"]]
    """By reader."""
    labels: Bool[np.ndarray, "position concept"]


class Readers:
    """As in the paper, "no longer attacked" is about the model's own move."""

    def __init__(
        self, trained: Autoencoders, untrained: Autoencoders, positions: ml.Positions
    ) -> None:
        self._trained, self._untrained, self.positions = trained, untrained, positions
        self.seen = Seen.of(trained, positions, trained.training)
        self.labels = ml.label_concepts(positions, CONCEPTS, moves=self.seen.moves)
        self.feature = ml.best_features(self.seen.features, self.labels)
        """For each concept; `NO_FEATURE` where there were too few examples to choose one."""
        self.alive = np.flatnonzero(self.seen.features.amax(0) > 0)

    @cached_property
    def probe(self) -> nn.Sequential:
        return ml.fit_probe(
            self.seen.vectors.to(self._trained.model.device), self.labels, _PROBE
        ).cpu()

    @cached_property
    def mean_differences(self) -> Float[Tensor, "concept width"]:
        flags, x = torch.from_numpy(self.labels.T).float(), self.seen.vectors
        means = [kind @ x / kind.sum(1, keepdim=True).clamp(min=1) for kind in (flags, 1 - flags)]
        return means[0] - means[1]

    def read(self, positions: ml.Positions) -> Readings:
        seen, (dimension, sign) = Seen.of(self._trained, positions), self._dimensions
        scores = {
            "feature": seen.features[:, self.feature],
            "dimension": seen.vectors[:, dimension] * sign,
            "probe": self.probe(seen.vectors),
            "untrained": Seen.of(self._untrained, positions).features[:, self._untrained_feature],
        }
        return Readings(seen, scores, ml.label_concepts(positions, CONCEPTS, moves=seen.moves))

    @property
    def chosen(self) -> Bool[np.ndarray, " concept"]:
        return has_enough(self.labels)

    @cached_property
    def _dimensions(self) -> tuple[Int[np.ndarray, " concept"], Float[Tensor, " concept"]]:
        """A dimension may stand for a concept by being low, which a feature cannot."""
        lead = np.nan_to_num(ml.roc_auc(self.seen.vectors, self.labels) - 0.5)
        best = abs(lead).argmax(0)
        return best, torch.from_numpy(np.sign(lead[best, np.arange(len(best))])).float()

    @cached_property
    def _untrained_feature(self) -> Int[np.ndarray, " concept"]:
        seen = Seen.of(self._untrained, self.positions, self._untrained.training)
        return ml.best_features(seen.features, self.labels)
