"""The feature for "this square is no longer attacked", in a model whose tokens are squares.

1. An SAE reads each square on its own. So one feature serves all 64, and an *example* is a square
   with one of the mover's pieces on it, other than the king.
2. The features with the highest AUC on the training examples are the *candidates*.
3. The best detector need not be one that the model listens to. So each candidate is raised on the
   threatened square of the training cases, and the one with the largest shift is taken.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import chess
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor, nn

import maialens as ml
from maialens.paper import protocols
from maialens.paper.concept_detectors import fit_dimensions
from maialens.paper.steering import Steering
from maialens.paper.threats import Scored, mean_difference
from maialens.reports import Numbers
from maialens.reports.chess_study.autoencoders import Autoencoders
from maialens.reports.chess_study.effects import Effects
from maialens.reports.chess_study.intervention_set import piece_types

if TYPE_CHECKING:
    from maialens.paper.study import Study

FOLDER = "on-squares"
"""Where the run's folder has these SAEs and their activations."""
N_CANDIDATES = 8
N_STRENGTHS_TRIED = 3
"""The candidates are compared at so many of the settings' strengths, from the largest down."""
_N_ORDINARY = 1200
"""So many ordinary positions give every square the 1,000 negatives that figure 8 takes."""
_AT_ONCE = 1024


class SquareExamples(NamedTuple):
    """Some squares of some positions, in the order of their flags."""

    taken: Bool[np.ndarray, "position 64"]
    """Which squares these are, from the mover's side."""
    vectors: Float[Tensor, "example width"]
    """The model's activation on each."""
    labels: Bool[np.ndarray, "position 64"]
    """The squares whose threat the model's top move resolves."""

    @property
    def flags(self) -> Bool[np.ndarray, "example 1"]:
        """The label of each example."""
        return self.labels[self.taken][:, None]


class SquareData:
    """The examples, and the baselines that need no SAE. All of a study's SAEs share these."""

    def __init__(self, study: "Study") -> None:
        self._study = study
        self.hook = protocols.steered_site("squares", study.model.cfg.n_layers)

    def autoencoders(self, model: ml.ChessModel, repeat: int) -> Autoencoders:
        """Returns the SAE on squares of the study's model or of its untrained one, for a seed."""
        study = self._study
        folder = (study.folder if model is study.model else study.folder / model.name) / FOLDER
        return Autoencoders(
            model, [self.hook], study.samples, folder, study.cluster, repeat, pooled=False
        )

    @cached_property
    def training(self) -> SquareExamples:
        """The examples on which features are picked and the probe is fitted."""
        pieces = piece_types(self._training_positions)
        taken = (pieces > 0) & (pieces != chess.KING)
        return self._examples(self._study.model, self._training_positions, taken)

    @cached_property
    def held_out(self) -> SquareExamples:
        """The squares that positions with a threat were drawn for, and all of some other ones."""
        drawn_for, positions = self._study.threat_sample[1], self.held_out_positions
        taken = np.pad(drawn_for, ((0, len(positions) - len(drawn_for)), (0, 0)), constant_values=1)
        return self._examples(self._study.model, positions, taken)

    @cached_property
    def held_out_positions(self) -> ml.Positions:
        """The positions that `held_out` is from."""
        ordinary = self._study.samples.held_out[:_N_ORDINARY]
        return ml.Positions.concat([self._study.threat_sample[0], ordinary])

    @cached_property
    def untrained_vectors(self) -> tuple[Tensor, Tensor]:
        """The untrained model's activations on the training examples and on the held-out ones."""
        model = self._study.untrained
        return (
            self._examples(model, self._training_positions, self.training.taken).vectors,
            self._examples(model, self.held_out_positions, self.held_out.taken).vectors,
        )

    @cached_property
    def probe(self) -> nn.Sequential:
        """A linear probe for the concept, fitted to the training examples."""
        vectors = self.training.vectors.to(self._study.model.device)
        return ml.fit_probe(vectors, self.training.flags).cpu()

    @cached_property
    def dimension(self) -> Callable[[Tensor], Tensor]:
        """The function that scores examples by the best raw dimension."""
        return fit_dimensions(self.training.vectors, self.training.flags)

    @cached_property
    def _training_positions(self) -> ml.Positions:
        positions = self.autoencoders(self._study.model, 0).positions("training")
        return positions[: self._study.settings.n_choosing_positions]

    @torch.no_grad()
    def _examples(
        self, model: ml.ChessModel, positions: ml.Positions, taken: Bool[np.ndarray, "position 64"]
    ) -> SquareExamples:
        vectors, moves = [], []
        for start in range(0, len(positions), _AT_ONCE):
            rows = slice(start, start + _AT_ONCE)
            batch = model.to_tokens(positions[rows])
            # The network holds its squares from the mover's side, as concepts name them.
            stream = model(batch, stop_at=self.hook)
            vectors.append(stream.cpu()[torch.from_numpy(taken[rows])])
            moves.append(model(batch, start_at=self.hook, activation=stream).top_index.cpu())
        names = ml.concepts.NO_LONGER_ATTACKED_CONCEPTS
        labels = ml.label_concepts(positions, names, moves=torch.cat(moves).numpy())
        return SquareExamples(taken, torch.cat(vectors), labels)


@dataclass(frozen=True)
class SquareThreats:
    """The `Threats` of an SAE that reads each square."""

    study: "Study"
    data: SquareData

    @cached_property
    def sae(self) -> SAE:
        return self._sae_of(self.study.model)

    @cached_property
    def feature(self) -> Int[np.ndarray, " 64"]:
        return np.full(64, self.candidates[self.shifts.argmax()])

    @cached_property
    def live(self) -> Int[np.ndarray, " feature"]:
        return np.flatnonzero(self._training_features.amax(0) > 0)

    @cached_property
    def candidates(self) -> Int[np.ndarray, " candidate"]:
        """The best detectors, with the best one first."""
        if np.isnan(self._aucs).all():
            raise ValueError(
                "The training positions have too few threats to pick a feature on. Give more "
                "games, or raise n_sae_positions."
            )
        return (-self._aucs).argsort(kind="stable")[:N_CANDIDATES]

    @cached_property
    def shifts(self) -> Float[np.ndarray, " candidate"]:
        """Each candidate's mean shift on the training cases, at the strength that suits it best."""
        study, on_all_squares = self.study, self.candidates[:, None].repeat(64, axis=1)
        steering = Steering(study.model, self.sae, "squares", on_all_squares[0], study.level_runs)
        strengths = sorted(study.settings.strengths)[-N_STRENGTHS_TRIED:]
        rates = steering.by_features(study.found_cases.training, strengths, on_all_squares)
        return Effects.of(rates).shift.mean().max("strength").to_numpy()

    def rivals(self) -> dict[str, Float[Tensor, "64 width"]]:
        examples = self.data.training
        return {
            "mean_difference": mean_difference(examples.vectors, examples.flags).expand(64, -1),
            "probe": self.data.probe.get_parameter("0.weight").expand(64, -1),
        }

    def scored(self) -> Scored:
        data, untrained_sae = self.data, self._sae_of(self.study.untrained)
        taken, vectors, labels = data.held_out
        features = ml.position_features(self.sae, vectors).cpu()
        picked_on, scored_on = (
            ml.position_features(untrained_sae, x).cpu() for x in data.untrained_vectors
        )
        by_example = {
            "feature": features[:, self.feature[:1]],
            "detector": features[:, self.candidates[:1]],
            "dimension": data.dimension(vectors),
            "probe": data.probe(vectors),
            "untrained": scored_on[:, ml.best_features(picked_on, data.training.flags)],
        }
        # The squares that were not taken are in no AUC.
        scores = {
            name: torch.zeros(taken.shape).masked_scatter(torch.from_numpy(taken), score)
            for name, score in by_example.items()
        }
        return Scored(data.held_out_positions.game, labels, scores)

    def about(self) -> Numbers:
        candidates = {"feature": self.candidates, "auc": self._aucs[self.candidates]}
        return {
            "hook": self.data.hook,
            "feature": self.feature[0],
            "candidates": candidates | {"shift": self.shifts},
        }

    def _sae_of(self, model: ml.ChessModel) -> SAE:
        return self.data.autoencoders(model, self.study.autoencoders.repeat).sae(self.data.hook)

    @cached_property
    def _training_features(self) -> Float[Tensor, "example feature"]:
        return ml.position_features(self.sae, self.data.training.vectors).cpu()

    @cached_property
    def _aucs(self) -> Float[np.ndarray, " feature"]:
        return ml.roc_auc(self._training_features, self.data.training.flags)[:, 0]
