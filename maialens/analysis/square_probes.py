"""Probes that answer "which square?", after Jenner et al. (2024).

Each square gets a score from its own vector, by one rule for all squares, and a softmax over the
board turns the scores into an answer. With an *anchor* square `a`, the score of square `y` is
`(U h_y) . (V h_a + b)`, so the probe can ask where a line goes on from there.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import chess
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from maialens.analysis.probe_fitting import ProbeTraining, minimise, spread_of, untrained_probe
from maialens.analysis.roles import Role
from maialens.analysis.sweeps import Model
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.direction import Direction
from maialens.hooks.indexing import Index, flags_along
from maialens.hooks.reading import Reading
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.torch_settings import own_settings, with_gradients
from maialens.measure.labels import Rule
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.model.chess_model import SQUARES
from maialens.plumbing.files import PathLike
from maialens.plumbing.records import packed, unpacked, write_record

Anchor = Index | Rule
"""One square in each position, given as a role is: a concept, or names of the real board."""
Vectors = Float[Tensor, "position 64 width"]

NO_SQUARE = -1
_USUAL_RANK = 32


class SquareScores(nn.Module):
    """From the raw vectors of all squares, and each position's anchor, to a logit for each."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int, hidden: int | None, has_anchor: bool, seed: int = 0) -> None:
        super().__init__()
        self.hidden, self.has_anchor = hidden or (_USUAL_RANK if has_anchor else None), has_anchor
        self.layers = untrained_probe(width, width if has_anchor else 1, None, self.hidden, seed)
        if has_anchor:
            # Without the ReLU, the two layers are V and the transpose of U.
            del self.layers[1]
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def forward(
        self, vectors: Vectors, anchors: Int[Tensor, " position"]
    ) -> Float[Tensor, "position 64"]:
        if self.has_anchor:
            at_anchor = vectors[torch.arange(len(vectors)), anchors]
            query = self.layers((at_anchor - self.mean) / self.spread) / self.spread
            # The mean would add the same to every square's logit, so the vectors need no copy.
            return (query[:, None] @ vectors.mT)[:, 0]
        first, weight = self.layers[0], self.layers[0].weight / self.spread
        return self.layers[1:](F.linear(vectors, weight, first.bias - weight @ self.mean))[..., 0]


@dataclass(frozen=True, eq=False, repr=False)
class SquareProbe:
    """A trained probe that picks one square of each position, with its score on held-out games."""

    hook_name: str
    """The hook point that it reads."""
    fingerprint: str
    """The fingerprint of the model that it was trained on."""
    concept: str
    """The name of the concept whose square it picks."""
    anchor: str | None
    """The concept or the square that was its anchor in training, if that was given by a name."""
    network: SquareScores
    """From raw activations, [position, square, width], and the anchors' numbers to logits."""
    held_out: Bool[np.ndarray, " position"]
    """Which of the positions that it was given were kept for scoring it."""
    accuracy: Result
    """Whether the concept holds on the square that it picks, in each held-out position. It is
    undefined where the concept holds on no square, or there is no anchor."""

    @recorded
    def predict(
        self,
        model: Model,
        positions: Inputs,
        *,
        anchor: Anchor | None = None,
        allow_other_model: bool = False,
    ) -> Result:
        """Run the model on some positions, and apply the probe.

        Args:
            model: The model that the probe was trained on.
            positions: The positions to run.
            anchor: The anchor squares, such as another probe's answers. By default they are those
                of the concept that was the anchor in training.
            allow_other_model: Whether to accept a model with other weights.

        Returns:
            The probability by `square` of the real board. It is undefined where a position has no
            anchor. `.data.idxmax("square")` names the likeliest squares.

        >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=1000)[::5]
        >>> probe = ml.train_probe(model, games, "king_mine", "hook_board", which_square=True)
        >>> probe.predict(model, positions[:2]).data.idxmax("square").values.tolist()
        ['e1', 'g8']
        """
        call, batch = model.new_call(), model.to_tokens(positions)
        if not allow_other_model:
            call.check_fingerprint(self.fingerprint, "This probe", self.hook_name)
        if self.network.has_anchor == (
            (anchor := self.anchor if anchor is None else anchor) is None
        ):
            raise ValueError(
                "This probe reads from an anchor square. Pass anchor=, with one for each position."
                if self.network.has_anchor
                else "This probe was trained without an anchor. Leave anchor= out."
            )
        anchors, reading = anchor_squares(anchor, batch), Reading(call.point(self.hook_name))

        def work(runs: Runs) -> Tensor:
            vectors = reading.vectors(runs.activation(reading.point), runs.batch)
            logits = logits_of(
                self.network, reading.by_place(vectors, runs.batch, 0), anchors[runs.rows]
            )
            return logits.softmax(-1)

        values = by_chunk(call, batch, work).cpu().where(anchors[:, None] != NO_SQUARE, torch.nan)
        axes = {"square": chess.SQUARE_NAMES}
        return Result.of("probability", values, batch, axes, limits=(0, 1), side="board")

    def direction(self) -> Direction:
        """Returns the unit direction that draws a linear probe's answer to the square where it is
        added."""
        if self.network.hidden:
            raise ValueError(
                "A probe with an anchor or a hidden layer has no single direction. Train one with "
                "neither."
            )
        vector = F.normalize(self.network.layers[0].weight[0], dim=0)
        return Direction(self.hook_name, vector, self.fingerprint, "each")

    def save(self, path: PathLike) -> Path:
        """Write the probe as a safetensors file, which `Probe.load` reads.

        Args:
            path: The file. An earlier probe there is replaced, and any other file is refused.

        Returns:
            The file's path.
        """
        tensors = {"accuracy": packed(self.accuracy.save), "held_out": torch.tensor(self.held_out)}
        fields = {
            key: getattr(self, key) for key in ("hook_name", "fingerprint", "concept", "anchor")
        }
        fields["square_scores"] = [self.network.hidden, self.network.has_anchor]
        return write_record(path, "probe", tensors | self.network.state_dict(), fields)

    @classmethod
    def _from_record(cls, tensors: dict[str, Tensor], fields: Mapping[str, Any]) -> Self:
        accuracy, held_out = (
            unpacked(tensors.pop("accuracy"), Result.load),
            tensors.pop("held_out").numpy(),
        )
        own = dict(fields)
        network = SquareScores(len(tensors["mean"]), *own.pop("square_scores")).float()
        network.load_state_dict(tensors)
        return cls(
            **own, network=network.requires_grad_(False), held_out=held_out, accuracy=accuracy
        )

    def __repr__(self) -> str:
        share = self.accuracy.mean().item()
        return (
            f"Probe at {self.hook_name}: finds {self.concept} in {share:.1%} of held-out positions"
        )


def anchor_squares(anchor: Anchor | None, batch: Batch) -> Int[Tensor, " position"]:
    """Each position's anchor on the real board, or `NO_SQUARE`. Without anchors, any will do."""
    if anchor is None:
        return torch.zeros(len(batch), dtype=torch.int64)
    flags = flags_along(SQUARES, Role("anchor", anchor, SQUARES, batch).each, batch)
    if (counts := flags.sum(1)).max() > 1:
        raise ValueError(
            f"The anchor is {counts.max()} squares in position {counts.argmax()}. Give one square "
            "for each position, such as the concept 'solution_1_to'."
        )
    return flags.int().argmax(1).where(counts == 1, NO_SQUARE)


@own_settings()
def logits_of(
    network: SquareScores, vectors: Vectors, anchors: Int[Tensor, " position"]
) -> Float[Tensor, "position 64"]:
    return network(vectors.to(network.mean), anchors.to(network.mean.device))


@own_settings()
def fit_square_scores(
    vectors: Vectors,
    anchors: Int[Tensor, " position"] | None,
    is_right: Bool[Tensor, "position 64"],
    cfg: ProbeTraining,
) -> SquareScores:
    """Maximise the probability of the right squares, under an L2 penalty on every weight."""
    network = SquareScores(vectors.shape[-1], cfg.hidden, anchors is not None, cfg.seed).to(vectors)
    network.mean, network.spread = vectors.mean((0, 1)), spread_of(vectors.flatten(0, 1))
    at = torch.zeros(len(vectors), dtype=torch.int64) if anchors is None else anchors
    at, is_right = at.to(vectors.device), is_right.to(vectors.device)

    @with_gradients()
    def loss(rows: Tensor | slice = slice(None)) -> Tensor:
        network.zero_grad()
        logits = network(vectors[rows], at[rows])
        misfit = logits.logsumexp(1) - logits.where(is_right[rows], -torch.inf).logsumexp(1)
        penalty = sum(weight.square().sum() for weight in network.parameters()) / (2 * cfg.C)
        (total := misfit.mean() + penalty / len(vectors)).backward()
        return total.detach()

    minimise(network, loss, len(vectors), cfg, is_convex=not network.hidden)
    return network
