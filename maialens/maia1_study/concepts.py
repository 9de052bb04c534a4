"""Five things to notice about a square, with their hard negatives and the moves they affect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import chess
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

import maialens as ml

Flags = Bool[np.ndarray, "position 64"]
End = Literal["from_square", "to_square"]

_MOST_OF_EACH_KIND = 1500
_MY_PIECES = tuple(f"{piece}_mine" for piece in chess.PIECE_NAMES[1:6])


class Concept(NamedTuple):
    """A concept of `maialens.concepts.SQUARE_CONCEPTS`, and the squares to tell it apart from."""

    title: str
    """What the report calls it."""
    holds: str
    """Its name."""
    among: Callable[[Mapping[str, Flags]], Flags]
    """The squares that count. Those where the concept fails are its hard negatives."""
    end: End = "to_square"
    """Whether it affects the moves that leave the square, or those that land on it."""
    sign: int = 1
    """1 if it is a reason to play those moves, and -1 if it is a reason not to."""


def _my_pieces(flags: Mapping[str, Flags]) -> Flags:
    return np.any([flags[piece] for piece in _MY_PIECES], axis=0)


CONCEPTS = {
    "threat": Concept(
        "my piece is threatened",
        "threatened_mine",
        lambda flags: _my_pieces(flags) & flags["attacked_by_opponent"],
        "from_square",
    ),
    "loose": Concept("their piece is loose", "threatened_opponent", lambda f: f["capturable"]),
    "guarded": Concept(
        "the square is guarded",
        "attacked_by_opponent",
        lambda flags: flags["reachable"] & flags["empty"],
        sign=-1,
    ),
    "check": Concept("a move here checks", "check_landing", lambda flags: flags["reachable"]),
    "fork": Concept("a move here forks", "fork_landing", lambda flags: flags["reachable"]),
}
ANY_THREAT = Concept("a threat, among all my pieces", "threatened_mine", _my_pieces, "from_square")
"""The concept that is steered. As in the first paper, its negatives are easy ones."""


@dataclass(frozen=True)
class Squares:
    """Some squares on which a concept holds, and at most as many others."""

    positions: ml.Positions
    """Each square's position."""
    square: Int[np.ndarray, " example"]
    """The squares, on the real board."""
    holds: Bool[np.ndarray, " example"]
    """Whether the concept holds on each."""
    vectors: Mapping[int, Float[Tensor, "example width"]]
    """Each network's activation on each."""

    def best_features(self, dictionary: ml.compare.Crosscoder, n: int) -> dict[int, float]:
        """Returns the `n` best detectors with their AUCs, which are means over the networks."""
        by_network = [
            ml.roc_auc(dictionary[elo].encode(x), self.holds) for elo, x in self.vectors.items()
        ]
        aucs = np.mean(by_network, axis=0)[:, 0]
        return {int(feature): float(aucs[feature]) for feature in (-aucs).argsort()[:n]}

    @cached_property
    def probes(self) -> dict[int, nn.Sequential]:
        """A linear probe for each network."""
        return {elo: ml.fit_probe(x, self.holds[:, None]) for elo, x in self.vectors.items()}


class Examples:
    """Every network's activations on the squares of some positions.

    Args:
        networks: The networks, by rating.
        hook: The hook point.
        positions: The positions.
    """

    def __init__(
        self, networks: Mapping[int, ml.ChessModel], hook: str, positions: ml.Positions
    ) -> None:
        names = ml.concepts.SQUARE_CONCEPTS
        labels = np.asarray(ml.label_concepts(positions, names))
        flags = dict(zip(names, np.moveaxis(labels, -1, 0), strict=True))
        drawn = {one: _draw(one, flags) for one in (*CONCEPTS.values(), ANY_THREAT)}
        vectors: dict[Concept, dict[int, Tensor]] = {concept: {} for concept in drawn}
        for elo, network in networks.items():
            found = ml.feature_activations(network, hook, positions, by_place=True)
            for concept, at in drawn.items():
                vectors[concept][elo] = found.as_subclass(Tensor)[tuple(map(torch.tensor, at))]
        self._squares = {
            concept: Squares(positions[row], at, flags[concept.holds][row, at], vectors[concept])
            for concept, (row, at) in drawn.items()
        }

    def __getitem__(self, concept: Concept) -> Squares:
        return self._squares[concept]


def _draw(concept: Concept, flags: Mapping[str, Flags]) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the squares of the examples, with the positives first."""
    random, among, holds = np.random.default_rng(0), concept.among(flags), flags[concept.holds]
    kinds = (np.flatnonzero(among & kind) for kind in (holds, ~holds))
    drawn = np.concatenate([random.permutation(kind)[:_MOST_OF_EACH_KIND] for kind in kinds])
    return np.divmod(drawn, 64)


def on_each(squares: Int[np.ndarray, " position"]) -> ml.Each:
    """Returns a square of each position's real board, as an index for an edit."""
    return ml.Each(np.eye(64, dtype=bool)[squares])


def moves_at(
    positions: ml.Positions, squares: Int[np.ndarray, " position"], end: End
) -> tuple[Bool[np.ndarray, " position"], list[list[str]]]:
    """Find the legal moves that leave a square, or that land on it.

    Args:
        positions: The positions.
        squares: A square of each one's real board.
        end: Which end of a move must be on that square.

    Returns:
        The positions in which the mover has a choice between such moves and others, and the moves
        in each of those.
    """
    legal = [list(board.legal_moves) for board in positions.boards]
    found = [
        [move.uci() for move in moves if getattr(move, end) == square]
        for moves, square in zip(legal, squares, strict=True)
    ]
    has_choice = [0 < len(some) < len(moves) for some, moves in zip(found, legal, strict=True)]
    return np.array(has_choice), [some for some, ok in zip(found, has_choice, strict=True) if ok]
