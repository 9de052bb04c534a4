"""What the experiments share. Each part is made when one of them first asks for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

import maialens as ml
from maialens.analysis.class_probes import ClassProbe, class_probe_in
from maialens.analysis.probes import held_out_games
from maialens.hooks.runs import Runs
from maialens_adapters.othello import Changes, Games, HookedOthello, label_boards
from maialens_adapters.othello.changes import How
from maialens_adapters.othello.labels import Kind
from maialens_adapters.othello.study.settings import Settings
from maialens_adapters.othello.training import untrained

EARLY, LATE = (5, 30), (31, 50)
"""Moves played. The first is the range of Li et al.'s benchmark."""
_PURPOSES = ("probes", "legality", "tuning", "reported", "saliency", "pairs")


class Study:
    comparison: Any = None

    def __init__(self, model: HookedOthello, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.layers = range(model.cfg.n_layers)
        self.hooks = [f"blocks.{layer}.hook_resid_post" for layer in self.layers]
        self._probes: dict[tuple[str, Kind, int | None], ClassProbe] = {}
        self._labels: dict[Kind, ml.Classes] = {}

    def fresh_games(self, purpose: str, n_games: int) -> Games:
        """Random games that neither training nor any other purpose draws."""
        return Games.random(n_games, (self.settings.seed, 0, 1 + _PURPOSES.index(purpose)))

    def prefixes(self, purpose: str, n_games: int, moves: tuple[int, int] = EARLY) -> Games:
        lengths = np.random.default_rng(self.settings.seed).integers(*moves, n_games, endpoint=True)
        return self.fresh_games(purpose, n_games).prefix(lengths)

    def changes(
        self,
        purpose: str,
        n_cases: int,
        how: How,
        moves: tuple[int, int] = EARLY,
        centre: bool = False,
    ) -> Changes:
        games = self.prefixes(purpose, 8 * n_cases, moves)
        return Changes.random(games, how, self.settings.seed, centre)[:n_cases]

    @cached_property
    def untrained(self) -> "Study":
        model = untrained(self.model.cfg, self.settings.seed).to(self.model.device)
        return Study(model, self.settings)

    @cached_property
    def games(self) -> Games:
        return self.fresh_games("probes", self.settings.n_games)

    @cached_property
    def runs(self) -> Runs[Any, Any]:
        return Runs(self.model, self.games)

    @cached_property
    def streams(self) -> dict[str, Float[Tensor, "game token d_model"]]:
        return self.runs.activations(
            ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_mid", *self.hooks]
        )

    @cached_property
    def held_out(self) -> Bool[np.ndarray, " game"]:
        return held_out_games(
            self.games.game, replace(self.settings.linear, seed=self.settings.seed)
        )

    def labels(self, kind: Kind) -> ml.Classes:
        if kind not in self._labels:
            self._labels[kind] = label_boards(self.games, kind)
        return self._labels[kind]

    def probe(self, hook: str, kind: Kind = "side", hidden: int | None = None) -> ClassProbe:
        if (key := (hook, kind, hidden)) not in self._probes:
            cfg = self.settings.mlp if hidden else self.settings.linear
            cfg = replace(cfg, hidden=hidden, seed=self.settings.seed)
            self._probes[key] = class_probe_in(
                self.runs, self.labels(kind), hook, cfg, self.streams[hook]
            )
        return self._probes[key]

    def reading(self, hook: str, kind: Kind = "side") -> tuple[np.ndarray, np.ndarray]:
        """What a linear probe reads in the held-out games, and the truth: [game, token, square]."""
        read = self.probe(hook, kind).read(self.streams[hook][self.held_out])
        return read.cpu().numpy(), self.labels(kind).values[self.held_out]

    def by_move(self, name: str, values: Any, games: Games | None = None) -> ml.Result:
        """A number for each token of some games, or of the held-out ones, less the padding."""
        games = self.games[self.held_out] if games is None else games
        values = torch.as_tensor(values).float().cpu().numpy()
        moves = np.arange(1, values.shape[1] + 1)
        defined = np.where(moves <= games.n_inputs[:, None], values, np.nan)
        return ml.Result.of(name, defined, games.game, {"move": moves})

    def descent(self, changes: Changes, **choice: Any) -> list[ml.Edit]:
        """Li et al.'s edit, with their kind of probe: as tuned, except for what is given."""
        return self._descent(changes, **self.descent_choice | choice)

    @cached_property
    def descent_choice(self) -> dict[str, Any]:
        """The `first` block, `lr` and `others` that do best on the tuning cases."""
        settings = self.settings
        grid = {"first": self.layers, "lr": settings.descent_lrs, "others": settings.descent_others}
        return self.best_on_tuning("flip", self._descent, grid)

    def best_on_tuning(
        self, how: How, edit: Callable[..., list[ml.Edit]], grid: dict[str, Any]
    ) -> dict[str, Any]:
        tuning = self.changes("tuning", self.settings.n_tuning_cases, how)
        errors = ml.sweep(self.model, tuning.games, partial(edit, tuning), grid, tuning.metric())
        return dict(zip(grid, errors.mean().to_series().idxmin(), strict=True))

    def _descent(self, changes: Changes, first: int, **options: float) -> list[ml.Edit]:
        probes = (
            self.probe(hook, "colour", self.settings.mlp.hidden) for hook in self.hooks[first:]
        )
        return changes.by_gradient(probes, steps=self.settings.descent_steps, **options)
