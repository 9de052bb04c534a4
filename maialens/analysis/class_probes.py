"""Probes for concepts with several classes, such as what stands on each square, at every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from maialens.analysis.directions import vectors_at
from maialens.analysis.probe_fitting import ProbeTraining, fit_probe
from maialens.analysis.probes import held_out_games
from maialens.analysis.sweeps import Model
from maialens.hooks.edits import Each, Edit
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs
from maialens.measure.result import Result


@dataclass(frozen=True, eq=False)
class Classes:
    values: Int[np.ndarray, "position *token concept"]
    """Indices into `names`, for each position or for each of its tokens. Padding is ignored."""
    concepts: Sequence[str]
    names: Sequence[str]


@dataclass(frozen=True, eq=False, repr=False)
class ClassProbe:
    hook_name: str
    fingerprint: str
    names: Sequence[str]
    network: nn.Sequential
    """From raw activations to logits, [..., class, concept]."""
    spread: float
    """Of its training activations: the root of their mean variance."""
    accuracy: Result
    """On the held-out games, by `concept`, and by `token` if the labels are."""

    def read(self, vectors: Float[Tensor, "*row width"]) -> Int[Tensor, "*row concept"]:
        """The likeliest class of each concept."""
        return self.network(vectors.float()).max(-2).indices

    @property
    def weights(self) -> Float[Tensor, "class concept width"]:
        """Of a linear probe. Only their differences between classes mean anything."""
        if len(self.network) > 2:
            raise ValueError("An MLP probe has no single direction. Train a linear one.")
        return self.network.get_parameter("0.weight").unflatten(0, (len(self.names), -1))

    @property
    def directions(self) -> Float[Tensor, "class concept width"]:
        """For a linear probe: the unit vector along which a class gains on the mean of all."""
        return F.normalize(self.weights - self.weights.mean(0), dim=-1)

    def descend(
        self,
        token: Each,
        concept: Each,
        target: Each,
        *,
        steps: int = 100,
        lr: float = 0.02,
        others: float = 0.2,
    ) -> Edit:
        """The edit that moves one token's activation by Adam until the probe reads class `target`
        for one concept, and what it read before for the others (Li et al., 2022).

        Args:
            lr: In units of that activation's standard deviation.
            others: The weight of each other concept's loss.
        """

        def fn(x: Tensor, point: Point, token: Tensor, concept: Tensor, target: Tensor) -> Tensor:
            rows, vectors = torch.arange(len(x)), point.to_vectors(x, pooled=False).clone()
            start = vectors[rows, token].detach().float()
            # As sure as before, not surer: a weak probe would drag everything else along.
            wanted, scale = self.network(start).softmax(1), start.std(-1, keepdim=True)
            weights = torch.full_like(wanted[:, 0], others)
            wanted[rows, :, concept] = F.one_hot(target, len(self.names)).to(wanted)
            weights[rows, concept] = 1.0
            change = torch.zeros_like(start, requires_grad=True)
            optimizer = torch.optim.Adam([change], lr)
            with torch.enable_grad():
                for _ in range(steps):
                    logits = self.network(start + scale * change)
                    optimizer.zero_grad()
                    (F.cross_entropy(logits, wanted, reduction="none") * weights).sum().backward()
                    optimizer.step()
            vectors[rows, token] += (scale * change.detach()).to(x)
            return point.from_vectors(vectors)

        return Edit(self.hook_name, fn, (token, concept, target), fingerprint=self.fingerprint)

    def __repr__(self) -> str:
        accuracy = self.accuracy.mean(self.accuracy.axes).item()
        return f"ClassProbe at {self.hook_name}: {accuracy:.1%} right on held-out games"


def train_class_probe(
    model: Model,
    positions: Any,
    labels: Classes,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
) -> ClassProbe:
    """Train one classifier for each concept, at any hook point; by default, the last stream."""
    name = model.point(hook or model.residual_streams[-1]).name
    return class_probe_in(Runs(model, positions), labels, name, cfg or ProbeTraining())


def class_probe_in(
    runs: Runs[Any, Any],
    labels: Classes,
    name: str,
    cfg: ProbeTraining,
    vectors: Float[Tensor, "position *place width"] | None = None,
) -> ClassProbe:
    """`train_class_probe`, with the activations if the caller has them already."""
    values, batch, by_token = labels.values, runs.batch, labels.values.ndim == 3
    if vectors is None:
        vectors = vectors_at(runs, name, False if by_token else cfg.pooled)
    x = vectors if by_token else vectors.flatten(1)
    if values.shape != (*x.shape[:-1], len(labels.concepts)):
        shape = (*x.shape[:-1], len(labels.concepts))
        raise ValueError(f"The labels have shape {values.shape}, and {name} needs {shape}.")
    known = np.ones(values.shape[:-1], dtype=bool)
    known &= batch.present.cpu().numpy() if by_token and batch.present is not None else True
    if not np.isin(values[known], range(len(labels.names))).all():
        raise ValueError(f"Labels must be numbers of the classes, 0 to {len(labels.names) - 1}.")

    test = held_out_games(batch.game, cfg)
    training = known & ~test.reshape(-1, *[1] * by_token)
    rows = x[training]
    network = fit_probe(rows, values[training], cfg, n_classes=len(labels.names))
    right = network(x[test].float()).max(-2).indices.cpu().numpy() == values[test]
    axes = ({"token": range(x.shape[1])} if by_token else {}) | {"concept": labels.concepts}
    scores = np.where(known[test, ..., None], right, np.float32("nan"))
    accuracy = Result.of("accuracy", scores, batch.game[test], axes)
    spread = rows.var(0).mean().sqrt().item()
    return ClassProbe(name, runs.model.fingerprint, labels.names, network, spread, accuracy)
