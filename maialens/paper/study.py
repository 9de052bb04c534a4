"""What the experiments share. Each part is made when one of them first asks for it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor, nn

import maialens as ml
from maialens.paper import protocols
from maialens.paper.concept_detectors import (
    NO_FEATURE,
    Examples,
    Scores,
    examples_of,
    fit_detectors,
    fit_dimensions,
)
from maialens.paper.settings import Settings
from maialens.paper.square_threats import FOLDER, SquareData, SquareThreats
from maialens.paper.steering import Steering
from maialens.paper.threats import PooledThreats, Threats
from maialens.reports import LevelRuns, PathLike
from maialens.reports.chess_study.autoencoders import Autoencoders
from maialens.reports.chess_study.effects import Effects, pick_strength
from maialens.reports.chess_study.intervention_set import InterventionSet
from maialens.reports.chess_study.maia1_networks import maia1_folder
from maialens.reports.chess_study.study import SEARCH_RECORD, ChessStudy, Split

OUTPUTS = ("saes", "activations", "checkpoints", "untrained", FOLDER, SEARCH_RECORD)
"""The intermediate files that experiments share."""
SELF_CONTAINED = {"levels", "maia1"}
"""The experiments that use none of those."""


class Study(ChessStudy):
    """The model, data and settings of one reproduction, and what is derived from them."""

    def __init__(
        self,
        out: PathLike,
        model: PathLike = "mini",
        games: str | Path | Sequence[PathLike] = (),
        evals: PathLike | None = None,
        *,
        settings: Settings | None = None,
        maia1: PathLike | None = None,
        device: str | None = None,
        cluster: ml.Cluster | None = None,
        **read_options: Any,
    ) -> None:
        """The arguments are those of `reproduce`. A missing file is an error at once."""
        given = settings or Settings()
        seeded = {name: replace(getattr(given, name), seed=given.seed) for name in ("sae", "grid")}
        super().__init__(out, model, games, evals, given, device, read_options)
        self.protocol = protocols.for_model(self.model, given.protocol)
        self.settings = self.samples.settings = replace(given, protocol=self.protocol, **seeded)
        self.maia1, self.cluster = maia1_folder(maia1), cluster
        self.level_runs: dict[InterventionSet, LevelRuns] = {}
        hooks = protocols.sites(self.protocol, self.model.cfg.n_layers)
        self.autoencoders = Autoencoders(self.model, hooks, self.samples, self.folder, cluster)

    @cached_property
    def repeats(self) -> list["Study"]:
        """This study, and the same with each further SAE."""
        return [self, *(Repeat(self, index) for index in range(1, self.settings.n_saes))]

    @cached_property
    def sae(self) -> SAE:
        """The SAE of the last block's mean over tokens, whose features are scored on concepts."""
        return self.autoencoders.sae(self.autoencoders.hooks[-1])

    @cached_property
    def training_examples(self) -> Examples:
        """The positions on which features are picked and the probe is fitted."""
        positions = self.samples.for_saes["training"][: self.settings.n_choosing_positions]
        return examples_of(
            self.model, self.sae, positions, self.autoencoders.activations("training")
        )

    @cached_property
    def best_feature(self) -> Int[np.ndarray, " concept"]:
        """Each concept's feature with the highest AUC on the training examples, or `NO_FEATURE`."""
        return ml.best_features(self.training_examples.features, self.training_examples.labels)

    @cached_property
    def probe(self) -> nn.Sequential:
        """A linear probe for all the concepts, fitted to the training examples."""
        examples = self.training_examples
        return ml.fit_probe(examples.vectors.to(self.model.device), examples.labels).cpu()

    @cached_property
    def detect(self) -> Callable[[Examples], Scores]:
        """The function that scores examples by each concept's best feature and its baselines."""
        model, hooks = self.untrained, self.autoencoders.hooks[-1:]
        untrained = replace(
            self.autoencoders, model=model, hooks=hooks, folder=self.folder / model.name
        )
        examples, vectors = self.training_examples, self._untrained_vectors
        return fit_detectors(
            examples, self.best_feature, self._dimensions, self.probe, untrained, vectors
        )

    @cached_property
    def _dimensions(self) -> Callable[[Tensor], Tensor]:
        return fit_dimensions(self.training_examples.vectors, self.training_examples.labels)

    @cached_property
    def _untrained_vectors(self) -> Callable[[ml.Positions], Tensor]:
        hook = self.autoencoders.hooks[-1]
        return cache(lambda positions: ml.collect(self.untrained, positions, hook)[hook].load())

    @cached_property
    def held_out_examples(self) -> Examples:
        """The held-out positions of all kinds."""
        return examples_of(self.model, self.sae, self.samples.held_out)

    @cached_property
    def threat_sample(self) -> tuple[ml.Positions, Bool[np.ndarray, "position 64"]]:
        """Held-out positions with a threat, and the squares for which each was drawn."""
        names = ml.concepts.THREATENED_CONCEPTS
        return self.samples.with_concepts(names, self.settings.n_per_square)

    @cached_property
    def threatened(self) -> Examples:
        """The positions of `threat_sample`."""
        return examples_of(self.model, self.sae, self.threat_sample[0])

    @cached_property
    def held_out_scored(self) -> tuple[Examples, Scores]:
        """The held-out positions of all kinds, and their scores from `detect`."""
        return self.held_out_examples, self.detect(self.held_out_examples)

    @cached_property
    def cases(self) -> Split:
        """The cases that are steered: those whose threatened square has a feature."""
        found, left_out = self.found_cases[:2], self.found_cases.left_out
        feature = self.steering.feature
        training, held_out = (part[feature[part.square] != NO_FEATURE] for part in found)
        n_lost = sum(map(len, found)) - len(training) - len(held_out)
        left_out = left_out + Counter({"too few examples to choose the square's feature": n_lost})
        return self._enough(Split(training, held_out, left_out))

    @cached_property
    def threats(self) -> Threats:
        """The features for "this square is no longer attacked", as the protocol finds them."""
        on_squares = self.protocol == "squares"
        return SquareThreats(self, self._square_data) if on_squares else PooledThreats(self)

    @cached_property
    def _square_data(self) -> SquareData:
        return SquareData(self)

    @cached_property
    def steering(self) -> Steering:
        """The steering of the model by those features."""
        sae, feature = self.threats.sae, self.threats.feature
        return Steering(self.model, sae, self.protocol, feature, self.level_runs)

    @cached_property
    def strength(self) -> float:
        """The strength at which all the SAEs steer. It is picked on the training games."""
        strengths, shifts = self.settings.strengths, {}
        for index, one in enumerate(self.repeats):
            shifts[index] = Effects.of(
                one.steering.by_features(self.cases.training, strengths)
            ).shift
        return pick_strength(ml.Result.stack("sae", shifts).averaged("sae", "run"))

    def steer_along(
        self,
        directions: Float[Tensor, "run 64 width"],
        strengths: Sequence[float],
        metric: ml.metrics.Metric | None = None,
    ) -> ml.Result:
        """Steer the held-out cases along some directions, as `Steering.by_directions` does.

        Where its error is kept, the SAE only sets the step's length through the spread of the
        activations. A control that is the same for all the SAEs is then run only once.
        """
        spread = self.steering.sae.cfg.metadata.spread
        step = spread if self.protocol in protocols.KEEP_THE_ERROR else self
        key = (step, directions.detach().numpy().tobytes(), tuple(strengths), id(metric))
        if key not in self._sweeps:
            result = self.steering.by_directions(self.cases.held_out, strengths, directions, metric)
            self._sweeps[key] = result, metric  # While the metric is kept, its id is not reused.
        return self._sweeps[key][0]

    @cached_property
    def _sweeps(self) -> dict[Hashable, tuple[ml.Result, ml.metrics.Metric | None]]:
        return {}


class Repeat(Study):
    """A study with an SAE from another seed. It shares all its other parts with the first study."""

    def __init__(self, first: Study, index: int) -> None:
        self._first, self.autoencoders = first, replace(first.autoencoders, repeat=index)
        self.model, self.settings, self.folder = first.model, first.settings, first.folder
        self.samples, self.protocol = first.samples, first.protocol
        self.level_runs = first.level_runs

    probe = cached_property(attrgetter("_first.probe"))
    search = cached_property(attrgetter("_first.search"))
    found_cases = cached_property(attrgetter("_first.found_cases"))
    threat_sample = cached_property(attrgetter("_first.threat_sample"))
    untrained = cached_property(attrgetter("_first.untrained"))
    cases = cached_property(attrgetter("_first.cases"))
    strength = cached_property(attrgetter("_first.strength"))
    _dimensions = cached_property(attrgetter("_first._dimensions"))
    _square_data = cached_property(attrgetter("_first._square_data"))
    _sweeps = cached_property(attrgetter("_first._sweeps"))
    _untrained_vectors = cached_property(attrgetter("_first._untrained_vectors"))

    @cached_property
    def training_examples(self) -> Examples:
        """The first study's examples, with this SAE's features."""
        return self._encoded(self._first.training_examples)

    @cached_property
    def held_out_examples(self) -> Examples:
        """The first study's examples, with this SAE's features."""
        return self._encoded(self._first.held_out_examples)

    @cached_property
    def threatened(self) -> Examples:
        """The first study's examples, with this SAE's features."""
        return self._encoded(self._first.threatened)

    def _encoded(self, examples: Examples) -> Examples:
        return replace(examples, features=ml.position_features(self.sae, examples.vectors).cpu())
