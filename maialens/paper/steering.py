"""Section 5.2: steering each case by its square's feature, or by a control, at every level."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor

import maialens as ml
from maialens.paper import protocols
from maialens.paper.settings import ProtocolName
from maialens.reports import LevelRuns
from maialens.reports.chess_study.intervention_set import InterventionSet

TOP_MOVE = ml.metrics.per_position(lambda output: output.top_index, name="top move")
"""The metric with which a sweep gives the top moves themselves, as policy indices."""


@dataclass(frozen=True)
class Steering:
    """A model, and the SAE features that stand for "this square is no longer attacked"."""

    model: ml.ChessModel
    """The model that is steered."""
    sae: SAE
    """The SAE whose features are steered."""
    protocol: ProtocolName
    """How a feature is raised."""
    feature: Int[np.ndarray, " 64"]
    """Each square's feature, from the mover's side."""
    kept: dict[InterventionSet, LevelRuns] = field(default_factory=dict)
    """The unedited runs of the cases that have been steered. SAEs of one site can share them."""

    @property
    def rows(self) -> Float[Tensor, "1 64 width"]:
        """Each square's feature as a direction, in the layout that `by_directions` takes."""
        return self.sae.W_dec.detach().cpu()[self.feature][None]

    def runs(self, cases: InterventionSet) -> LevelRuns:
        """Returns the runs of some cases at all levels, which resume at the SAE's hook point."""
        hook = self.sae.cfg.metadata.hook_name
        return self.kept.setdefault(cases, LevelRuns.of(self.model, cases.positions, hook))

    def by_features(
        self,
        cases: InterventionSet,
        strengths: Sequence[float],
        features: Int[np.ndarray, "run 64"] | None = None,
    ) -> ml.Result:
        """Raise a feature for each case's threatened square.

        Args:
            cases: The cases to steer.
            strengths: The strengths to try.
            features: A feature for each square, in each run of a random control. By default there
                is one run, with the squares' own features.

        Returns:
            The best-move rate by `level`, `run` and `strength`, with the unedited one as baseline.
        """
        by_run = self.feature[None] if features is None else features
        part = protocols.where(self.protocol, cases.positions, cases.square)

        def edit(level: int, run: int, strength: float) -> list[ml.Edit]:
            own = by_run[run, cases.square]
            return protocols.raised(self.sae, self.protocol, own, strength, **part)

        grid = {"run": range(len(by_run)), "strength": strengths}
        return self.runs(cases).sweep(edit, grid, ml.metrics.best_move_rate(cases.best))

    def by_directions(
        self,
        cases: InterventionSet,
        strengths: Sequence[float],
        directions: Float[Tensor, "run 64 width"],
        metric: ml.metrics.Metric | None = None,
        squares: Int[np.ndarray, "run position"] | None = None,
    ) -> ml.Result:
        """Add a direction for each case's threatened square, as far as its feature would go.

        Args:
            cases: The cases to steer.
            strengths: The strengths to try.
            directions: A direction for each square, in each run.
            metric: What to measure. By default, the best-move rate.
            squares: Under the protocol `squares`, where to add it in place of the threatened one.

        Returns:
            The metric by `level`, `run` and `strength`, with the unedited one as baseline.
        """
        runs, features = self.runs(cases), self.feature[cases.square]

        # The authors' step grows with the feature's activation, so each level has edits of its own.
        @cache
        def along(level: int, run: int | None) -> Callable[[Tensor, float], list[ml.Edit]]:
            at = cases.square if squares is None else squares[run]
            positions = runs.levels[level][1]
            part = protocols.where(self.protocol, positions, at)
            return protocols.control(
                self.model, self.sae, self.protocol, positions, features, **part
            )

        def edit(level: int, run: int, strength: float) -> list[ml.Edit]:
            edits = along(level, None if squares is None else run)
            return edits(directions[run, cases.square], strength)

        grid = {"run": range(len(directions)), "strength": strengths}
        return runs.sweep(edit, grid, metric or ml.metrics.best_move_rate(cases.best))

    def other_features(
        self, among: Int[np.ndarray, " n"], n_runs: int, seed: int
    ) -> Int[np.ndarray, "run 64"]:
        """Draw the features of a random control. A square's own is never drawn for it.

        Args:
            among: The features to draw from.
            n_runs: How many to draw for each square.
            seed: The seed of the draw.

        Returns:
            A feature for each run and square. Under `squares`, one serves all squares of a run.
        """
        if len(among) < 2:
            raise ValueError(
                "One feature stands for everything, so there is no control. Train longer."
            )
        random = np.random.default_rng(seed)
        own = self.feature[:1] if self.protocol == "squares" else self.feature
        drawn = np.transpose([random.choice(among[among != feature], n_runs) for feature in own])
        return drawn.repeat(64 // len(own), axis=1)
