"""A trained probe: what it reads, how well, and the edits that it makes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from maialens.analysis.probe_fitting import untrained_probe
from maialens.analysis.square_probes import SquareProbe
from maialens.analysis.sweeps import Model
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Each, Edit
from maialens.hooks.point import Point
from maialens.hooks.reading import Pooling, Reading
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.torch_settings import own_settings, with_gradients
from maialens.hooks.units import Units
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.plumbing.files import PathLike
from maialens.plumbing.records import packed, read_record, unpacked, write_record

FLAGS = ("false", "true")


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A trained probe, with its scores on held-out games."""

    hook_name: str
    """The hook point that it reads."""
    fingerprint: str
    """The fingerprint of the model that it was trained on."""
    concepts: Sequence[str]
    """The concepts' names."""
    names: Sequence[str]
    """The classes' names. For flags they are `"false"` and `"true"`."""
    network: nn.Sequential
    """From raw activations to logits: [..., concept] for flags, else [..., class, concept]."""
    spread: float
    """The root of the mean variance of the activations that it was trained on."""
    held_out: Bool[np.ndarray, " position"]
    """Which of the positions that it was given were kept for scoring it."""
    accuracy: Result
    """The accuracy by `concept`, and by `token` or `square` if the labels are."""
    pooling: Pooling
    """What it reads: `"each"` token or square, their `"mean"`, the `"last"` token, or the `"whole"`
    of them together."""
    _auc: Result | None
    _vector_shape: tuple[int, ...]

    @classmethod
    def load(cls, path: PathLike) -> Self | SquareProbe:
        """Read a probe that was saved, also one that picks a square.

        Args:
            path: The file that `save` wrote.

        Returns:
            The probe, on the CPU. It serves a model on any device.
        """
        tensors, fields = read_record(path, "probe")
        if "square_scores" in fields:
            return SquareProbe._from_record(tensors, fields)
        accuracy = unpacked(tensors.pop("accuracy"), Result.load)
        auc = unpacked(tensors.pop("auc"), Result.load) if "auc" in tensors else None
        held_out, shape = tensors.pop("held_out").numpy(), tuple(fields.pop("vector_shape"))
        hidden = len(tensors["0.weight"]) if "2.weight" in tensors else None
        n_classes = len(fields["names"]) if auc is None else None
        network = untrained_probe(math.prod(shape), len(fields["concepts"]), n_classes, hidden)
        network.load_state_dict(tensors)
        fields |= {"network": network.requires_grad_(False), "held_out": held_out}
        return cls(**fields, accuracy=accuracy, _auc=auc, _vector_shape=shape)

    def save(self, path: PathLike) -> Path:
        """Write the probe as a safetensors file, which holds the `state_dict` of its `network`.

        Args:
            path: The file. An earlier probe there is replaced, and any other file is refused.

        Returns:
            The file's path.
        """
        scores = {"accuracy": self.accuracy, "auc": self._auc}
        tensors = {name: packed(x.save) for name, x in scores.items() if x is not None}
        tensors |= self.network.state_dict() | {"held_out": torch.tensor(self.held_out)}
        fields = {name: getattr(self, name) for name in ("hook_name", "fingerprint", "spread")}
        fields |= {name: np.array(getattr(self, name)).tolist() for name in ("concepts", "names")}
        fields |= {"pooling": self.pooling, "vector_shape": self._vector_shape}
        return write_record(path, "probe", tensors, fields)

    @property
    def auc(self) -> Result:
        """For flags, the AUC by `concept` and by `labels`: the `"true"` ones, or the `"shuffled"`
        ones of a control probe. It is undefined for a concept with too few examples."""
        if self._auc is None:
            raise ValueError("An AUC is for flags. A probe for classes has an accuracy.")
        return self._auc

    @property
    def weights(self) -> Float[Tensor, "class concept width"]:
        """A linear probe's weights. Only their differences between classes mean anything."""
        first, *rest = (layer for layer in self.network if isinstance(layer, nn.Linear))
        if rest:
            raise ValueError("An MLP probe has no single direction. Train a linear one.")
        if self._auc is not None:
            return torch.stack([torch.zeros_like(first.weight), first.weight])
        return first.weight.unflatten(0, (len(self.names), -1))

    @property
    def directions(self) -> Float[Tensor, "class concept width"]:
        """For a linear probe, the unit vector along which each class gains on the mean of all."""
        return F.normalize(self.weights - self.weights.mean(0), dim=-1)

    def direction(self, concept: str | None = None, name: str = "true") -> Direction:
        """Take the direction in which a linear probe's belief rises fastest.

        Args:
            concept: The concept. It may be left out if there is only one.
            name: The class, for a concept that is not a flag.

        Returns:
            The direction, of unit length.
        """
        directions, (row, column) = self.directions, self._index_of(concept, name)
        vector = directions[row, column].view(self._vector_shape)
        return Direction(self.hook_name, vector, self.fingerprint, self.pooling)

    @recorded
    def predict(
        self, model: Model, positions: Inputs, *, allow_other_model: bool = False
    ) -> Result:
        """Run the model on some positions, and apply the probe.

        Args:
            model: The model that the probe was trained on.
            positions: The positions to run.
            allow_other_model: Whether to accept a model with other weights.

        Returns:
            The probability by `concept` that a flag is true, or for classes by `concept` and
            `class`. A probe that reads each token or square has that axis first.
        """
        call, batch = model.new_call(), model.to_tokens(positions)
        if not allow_other_model:
            call.check_fingerprint(self.fingerprint, "This probe", self.hook_name)
        size = len(self.names) * len(self.concepts)
        units = self._units(call, lambda logits: logits.softmax(-2).mT, size)

        def work(runs: Runs) -> Tensor:
            return units.read(runs, lambda values: values.where(~values.isneginf(), torch.nan))

        axes: dict[str, Any] = units.reading.labels(batch)
        axes |= {"concept": list(self.concepts), "class": list(self.names)}
        values = by_chunk(call, batch, work).view(len(batch), *map(len, axes.values()))
        if self._auc is not None:
            values, _ = values[..., 1], axes.pop("class")
        return Result.of("probability", values, batch, axes, limits=(0, 1), side="board")

    def as_units(self, call: Call, concept: str | tuple[str, str] | None) -> Units:
        """One concept's log-odds, or for a pair those of one class, for `metrics.activation`."""
        row, column = self._index_of(*concept if isinstance(concept, tuple) else (concept, "true"))
        others = [index for index in range(len(self.names)) if index != row]

        def log_odds(logits: Tensor) -> Tensor:
            return logits[..., row, column] - logits[..., others, column].logsumexp(-1)

        call.check_fingerprint(self.fingerprint, "This probe", self.hook_name)
        return self._units(call, log_odds, 1)

    def _units(self, call: Call, of_logits: Callable[[Tensor], Tensor], size: int) -> Units:
        reading = Reading(call.point(self.hook_name), self.pooling)

        def compute(activation: Tensor, batch: Batch) -> Tensor:
            vectors = reading.vectors(activation, batch)
            if self.pooling == "whole" and vectors.shape[1:] != self._vector_shape:
                raise ValueError(
                    f"This probe reads {self._vector_shape[0]} tokens together, and these inputs "
                    f"have {vectors.shape[1]}. Cut them to that length."
                )
            rows = vectors if reading.places else vectors.flatten(1)
            return of_logits(by_class(self.network, rows))

        return Units(
            reading.point, reading, "concept", size, compute, lambda _: self.direction().remove()
        )

    def _index_of(self, concept: str | None, name: str) -> tuple[int, int]:
        """The number of a class, and of a concept that the probe has learned."""
        concepts = list(self.concepts)
        if (concept := concept or (concepts[0] if len(concepts) == 1 else "")) not in concepts:
            raise ValueError(f"Name one of the probe's concepts: {', '.join(concepts)}.")
        if name not in self.names:
            raise ValueError(f"Name one of the probe's classes: {', '.join(self.names)}.")
        if self._auc is not None and self._auc.count().sel(concept=concept, labels="true") == 0:
            raise ValueError(f"{concept} had too few examples to learn. Use more positions.")
        return list(self.names).index(name), concepts.index(concept)

    @own_settings()
    def read(self, vectors: Float[Tensor, "*row width"]) -> Int[Tensor, "*row concept"]:
        """Apply the probe to activations.

        Args:
            vectors: Activations in the form that it was trained on.

        Returns:
            The number of each concept's likeliest class. For flags, 1 is true.
        """
        return by_class(self.network, vectors).max(-2).indices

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
        """Make the edit of Li et al. (2022), for a probe that reads each token or square.

        It moves one token's activation by Adam until the probe reads another class for one
        concept, and what it read before for the rest.

        Args:
            token: The index of the token in each position, or the name of the square.
            concept: The index of the concept in each position.
            target: The number of the class that the probe should then read.
            steps: How many steps of Adam to take.
            lr: The learning rate, in units of that activation's standard deviation.
            others: The weight of each other concept's loss.

        Returns:
            The edit.
        """
        if self.pooling != "each":
            raise ValueError(
                "This probe reads one vector for the whole position, so it cannot judge a single "
                "token or square. Train it with a label for each, or use probe.direction().add()."
            )

        def fn(x: Tensor, point: Point, concept: Tensor, target: Tensor, part: Tensor) -> Tensor:
            rows, vectors = torch.arange(len(x)), point.to_vectors(x, pooled=False).clone()
            chosen = point.to_vectors(part.expand_as(x).to(x), pooled=False).any(-1)
            if (chosen.flatten(1).sum(1) != 1).any():
                raise ValueError("descend moves one token or square in each position.")
            start = vectors[chosen].detach().float()
            # Keep the other concepts at their present probabilities. Pushing them to certainty
            # would change the whole board when the probe is weak.
            wanted, scale = by_class(self.network, start).softmax(1), start.std(-1, keepdim=True)
            weights = torch.full_like(wanted[:, 0], others)
            wanted[rows, :, concept] = F.one_hot(target, len(self.names)).to(wanted)
            weights[rows, concept] = 1.0
            with with_gradients():
                change = torch.zeros_like(start, requires_grad=True)
                optimizer = torch.optim.Adam([change], lr)
                for _ in range(steps):
                    logits = by_class(self.network, start + scale * change)
                    optimizer.zero_grad()
                    (F.cross_entropy(logits, wanted, reduction="none") * weights).sum().backward()
                    optimizer.step()
            vectors[chosen] += (scale * change.detach()).to(x)
            return point.from_vectors(vectors)

        index = {self.accuracy.axes[0]: token}
        options = {"row_wise": True, "takes_part": True}
        return Edit(self.hook_name, fn, (concept, target), index, self.fingerprint, None, **options)

    def __repr__(self) -> str:
        if self._auc is not None:
            return f"Probe at {self.hook_name}, on held-out games\n{self._auc!r}"
        accuracy = self.accuracy.mean(self.accuracy.axes).item()
        return f"Probe at {self.hook_name}: {accuracy:.1%} right on held-out games"


def by_class(network: nn.Module, vectors: Tensor) -> Float[Tensor, "*row n_classes concept"]:
    logits = network(vectors.to(next(network.parameters()))).to(vectors.device)
    is_for_flags = logits.ndim == vectors.ndim
    return torch.stack([torch.zeros_like(logits), logits], dim=-2) if is_for_flags else logits
