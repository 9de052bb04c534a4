"""Probes: can a concept be read from an activation, in games that the probe has not seen?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import nn

from maialens.analysis.directions import Direction, vectors_at
from maialens.analysis.levels import ALL_LEVELS, runs_by_level
from maialens.analysis.probe_fitting import ProbeTraining, fit_probe
from maialens.analysis.sweeps import Model
from maialens.board.concepts import label_concepts
from maialens.board.positions import Positions
from maialens.board.splits import split_by_game
from maialens.hooks.names import HookName
from maialens.hooks.runs import Runs
from maialens.measure.auc import as_flags, auc_result, has_enough
from maialens.measure.result import Result

Concepts = str | Sequence[str] | dict[str, Any]
"""Names for `label_concepts`, or your own: a name, and a flag for each position."""


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    auc: Result
    """On the held-out games, by `concept` and by `labels`: `"true"`, or the `"shuffled"` control.
    Undefined for a concept with too few examples."""
    network: nn.Sequential
    """From raw activations, flattened, to one logit for each concept."""
    _like: Direction

    def direction(self, concept: str | None = None) -> Direction:
        """The unit direction in which a linear probe's belief in a concept rises fastest."""
        names = self.auc.data["concept"].to_numpy().tolist()
        if len(self.network) > 1:
            raise ValueError("An MLP probe has no single direction. Train a linear one.")
        if (concept := concept or (names[0] if len(names) == 1 else None)) not in names:
            raise ValueError(f"Name one of the probe's concepts: {', '.join(names)}.")
        if self.auc.count().sel(concept=concept, labels="true") == 0:
            raise ValueError(f"{concept} had too few examples to learn. Use more positions.")
        vector = self.network.get_parameter("0.weight")[names.index(concept)].view_as(
            self._like.vector
        )
        return Direction(self._like.hook_name, vector, self._like.fingerprint).unit

    def __repr__(self) -> str:
        return f"Probe at {self._like.hook_name}, on held-out games\n{self.auc!r}"


def train_probe(
    model: Model,
    positions: Any,
    concepts: Concepts,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
) -> Probe:
    """Train a probe and its control at any hook point; by default, the last residual stream."""
    runs = Runs(model, positions)
    return _probe(runs, _labelled(runs.batch, concepts), hook, cfg or ProbeTraining())


def probe_levels(
    model: Model,
    positions: Positions,
    concepts: Concepts,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
    *,
    levels: Iterable[int] = ALL_LEVELS,
) -> Result:
    """The AUC of a new probe at each `level`, on the same boards and the same split."""
    labels, cfg = _labelled(model.to_tokens(positions), concepts), cfg or ProbeTraining()
    by_level = runs_by_level(model, positions, levels)
    return Result.stack(
        "level", {level: _probe(runs, labels, hook, cfg).auc for level, runs in by_level}
    )


def _labelled(batch: Any, concepts: Concepts) -> dict[str, Bool[np.ndarray, " position"]]:
    if not isinstance(concepts, dict):
        if not hasattr(batch, "positions"):
            raise ValueError("Concepts by name are for chess. Pass a dict of names and flags.")
        names = [concepts] if isinstance(concepts, str) else list(concepts)
        return dict(zip(names, label_concepts(batch.positions, names).T, strict=True))
    labels = {name: as_flags(flags, name).ravel() for name, flags in concepts.items()}
    for name, flags in labels.items():
        if len(flags) != len(batch):
            raise ValueError(f"{name} has {len(flags)} labels for {len(batch)} positions.")
    return labels


def held_out_games(
    game: Int[np.ndarray, " position"], cfg: ProbeTraining
) -> Bool[np.ndarray, " position"]:
    # Another seed than `Positions.split` would take, since these may be one part of such a split.
    test = split_by_game(game, (1 - cfg.test_share, cfg.test_share), ~cfg.seed) == 1
    if test.all() or not test.any():
        raise ValueError(f"{len(set(game))} games are too few to hold some out. Use more.")
    return test


def _probe(
    runs: Runs[Any, Any], concepts: dict[str, np.ndarray], hook: HookName | None, cfg: ProbeTraining
) -> Probe:
    model, game = runs.model, runs.batch.game
    test, name = held_out_games(game, cfg), model.point(hook or model.residual_streams[-1]).name
    vectors = vectors_at(runs, name, cfg.pooled).float()
    x, true = vectors.flatten(1), np.column_stack(list(concepts.values()))
    # Within each part, so that the control has the same number of examples.
    shuffled, random = true.copy(), np.random.default_rng(cfg.seed)
    shuffled[test], shuffled[~test] = (
        random.permutation(true[test]),
        random.permutation(true[~test]),
    )
    networks, aucs = {}, {}
    for kind, labels in (("true", true), ("shuffled", shuffled)):
        networks[kind] = fit_probe(x[~test], labels[~test], cfg)
        scores = networks[kind](x[test])
        aucs[kind] = auc_result(
            scores, labels[test], game[test], list(concepts), among=has_enough(true[~test])
        )
    auc = Result(Result.stack("labels", aucs).data.transpose("position", "concept", "labels"))
    like = Direction(name, torch.empty_like(vectors[0]), model.fingerprint)
    return Probe(auc, networks["true"], like)
