"""Steering the cases by each square's feature, or by something in its place."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import chess
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

import maialens as ml
from maialens.paper import protocols
from maialens.paper.cases import Cases
from maialens.paper.effects import Effects, best_move_rates, gentlest_of_the_best
from maialens.paper.readers import SQUARES, Readers
from maialens.paper.settings import Settings

BySquare = Float[Tensor, "run 64 width"]
LEVELS = range(len(ml.LEVEL_ELOS))


class Steering:
    def __init__(
        self,
        model: ml.HookedMaia,
        sae: Any,
        readers: Readers,
        cases: tuple[Cases, Cases],
        settings: Settings,
    ) -> None:
        self.model, self.sae, self._readers, self._settings = model, sae, readers, settings
        self.choosing, self.held_out = cases
        self.own = readers.feature[None, SQUARES]
        """Each square's feature, as a single run."""

    @cached_property
    def strength(self) -> float:
        """Chosen on the choosing games."""
        top = self.top_moves(self._settings.strengths, cases=self.choosing)
        return gentlest_of_the_best(
            Effects.of(best_move_rates(top, self.choosing)).shift.sel(run=0)
        )

    @cached_property
    def random_features(self) -> Int[np.ndarray, "run 64"]:
        """Live ones only: the model has no use for a dead one, which is too easy to beat."""
        return self._others_among(self._readers.alive)

    @cached_property
    def directions(self) -> dict[str, BySquare]:
        """The square's feature, and what is tried in its place."""
        readers, rows, own = self._readers, self.sae.W_dec.cpu(), self.own[0]
        by_policy = [ml.move_direction(self.model, name).vector for name in chess.SQUARE_NAMES]
        random = torch.Generator().manual_seed(self._settings.seed)
        return {
            "feature": rows[self.own],
            "mean_difference": readers.mean_differences[None, SQUARES],
            "probe": readers.probe.get_parameter("0.weight")[None, SQUARES],
            "policy": torch.stack(by_policy)[None].cpu(),
            "other_square": rows[self._others_among(np.unique(own[own >= 0]))],
            "random": torch.randn(
                self._settings.n_random_runs, 64, rows.shape[1], generator=random
            ),
        }

    def edit(
        self,
        squares: Int[np.ndarray, " position"],
        strength: float,
        run: int = 0,
        features: Int[np.ndarray, "run 64"] | None = None,
        directions: BySquare | None = None,
    ) -> ml.Edit:
        """By other `features` under the protocol's rule, or along `directions` as far as the
        square's feature would go."""
        feature = self.own[0, squares] if features is None else features[run, squares]
        direction = None if directions is None else directions[run, squares]
        return protocols.steered(self.sae, self._settings.protocol, feature, strength, direction)

    def top_moves(
        self, strengths: Sequence[float], cases: Cases | None = None, **by: Any
    ) -> ml.Result:
        """The index of each case's top move, by `level`, `run` and `strength`."""
        chosen = self.held_out if cases is None else cases
        grid = {"run": range(max(map(len, by.values()), default=1)), "strength": strengths}

        def edit(run: int, strength: float) -> ml.Edit:
            return self.edit(chosen.square, strength, run, **by)

        return ml.sweep(self.model, chosen.positions, edit, grid, top_index, levels=LEVELS)

    def effects(self, strengths: Sequence[float], **by: Any) -> Effects:
        return Effects.of(best_move_rates(self.top_moves(strengths, **by), self.held_out))

    def of_reconstruction(self) -> Effects:
        edit, cases = protocols.spliced(self.sae, self._settings.protocol), self.held_out
        top = ml.sweep(self.model, cases.positions, lambda: edit, {}, top_index, levels=LEVELS)
        return Effects.of(best_move_rates(top, cases))

    def _others_among(self, features: Int[np.ndarray, " n"]) -> Int[np.ndarray, "run 64"]:
        if len(features) < 2:
            raise ValueError(
                "One feature stands for everything, so there is no control. Train longer."
            )
        draw, n_runs = np.random.default_rng(self._settings.seed), self._settings.n_random_runs
        return np.transpose([draw.choice(features[features != f], n_runs) for f in self.own[0]])


def top_index(output: Any) -> Tensor:
    """As a metric, so that a sweep gives the top moves themselves."""
    return output.top_index
