"""The positions that experiments use, besides the cases. Games are split before anything else.

Each sample is a pass of its own over the files, which ends as soon as it has enough.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from maialens import LEVEL_ELOS, Positions, concepts, label_concepts
from maialens.paper.settings import Settings
from maialens.paper.sources import Sources

VALIDATION_SHARE, MOST_FOR_VALIDATION = 0.12, 16_384
_PATIENCE = 10
"""A rare level or square is given up after this many times the positions that are wanted."""
_HELD_OUT_SHARE, _UNIFORM_SHARE = 1 / 4, 1 / 16
"""Of each game's positions, so that a sample spans many games."""


class Samples:
    def __init__(self, sources: Sources, settings: Settings) -> None:
        self.sources, self.settings = sources, settings

    def is_held_out(self, positions: Positions) -> Bool[np.ndarray, " position"]:
        share = self.settings.choosing_share
        return positions.part(share, 1 - share, seed=self.settings.seed) == 1

    def stream(self, at_most: float = np.inf) -> Iterator[Positions]:
        return self.sources.stream(int(min(at_most, self.settings.max_positions)))

    @cached_property
    def choosing(self) -> Positions:
        """From the games on which things may be chosen, with as many of each mover's level."""
        n_wanted, parts = self.settings.n_sae_positions, []
        room = np.full(len(LEVEL_ELOS), n_wanted // len(LEVEL_ELOS))
        for chunk in self.stream(_PATIENCE * n_wanted / self.settings.choosing_share):
            chunk = chunk[~self.is_held_out(chunk)]
            taken = _while_there_is_room(chunk.level[:, None] == np.arange(len(room)), room)
            parts.append(Positions.concat([chunk[taken.any(1)]]))
            if not room.any():
                break
        found = Positions.concat(parts)
        # Rare levels fill last, and the first so many must be balanced too.
        return found[np.random.default_rng(self.settings.seed).permutation(len(found))]

    @cached_property
    def for_saes(self) -> tuple[Positions, Positions]:
        """`choosing`, as the games that train SAEs and those that stop their training."""
        training, validation = self.choosing.split(
            1 - VALIDATION_SHARE, VALIDATION_SHARE, seed=self.settings.seed + 1
        )
        return training, validation[:MOST_FOR_VALIDATION]

    @cached_property
    def held_out(self) -> Positions:
        """Of all kinds, in random order."""
        random = np.random.default_rng(self.settings.seed)
        chunks = (
            chunk[self.is_held_out(chunk) & (random.random(len(chunk)) < _HELD_OUT_SHARE)]
            for chunk in self.stream()
        )
        found = _first(chunks, self.settings.n_held_out)
        found = found[self.is_new(found)]
        return found[random.permutation(len(found))]

    @cached_property
    def threatened(self) -> tuple[Positions, Bool[np.ndarray, "position 64"]]:
        """Held-out positions with a threat, and the squares for which each was drawn."""
        room, parts, drawn_for = np.full(64, self.settings.n_per_square), [], []
        for chunk in self.stream(_PATIENCE * room.sum()):
            chunk = chunk[self.is_held_out(chunk)]
            taken = _while_there_is_room(label_concepts(chunk, concepts.THREATENED_CONCEPTS), room)
            parts.append(Positions.concat([chunk[taken.any(1)]]))
            drawn_for.append(taken[taken.any(1)])
        new = self.is_new(found := Positions.concat(parts))
        return found[new], np.concatenate(drawn_for)[new]

    @cached_property
    def uniform(self) -> Positions:
        """Distinct boards, drawn without regard to anything. Nothing is learned for them."""
        random, listed = np.random.default_rng(self.settings.seed), self.sources.uniform_sample()
        chunks = (
            chunk[chunk.isin(listed) if listed else random.random(len(chunk)) < _UNIFORM_SHARE]
            for chunk in self.stream()
        )
        found = _first(chunks, self.settings.n_all_levels)
        return found[np.sort(np.unique(found.epds, return_index=True)[1])]

    def is_new(self, positions: Positions) -> Bool[np.ndarray, " position"]:
        """Openings recur from game to game, and no board may be both chosen on and reported."""
        return ~positions.isin(self.choosing)


def _while_there_is_room(
    flags: Bool[np.ndarray, "position kind"], room: np.ndarray
) -> Bool[np.ndarray, "position kind"]:
    """The first flags of each kind. They are taken off `room`."""
    taken = flags & (flags.cumsum(0) <= room)
    room -= taken.sum(0)
    return taken


def _first(chunks: Iterator[Positions], n_wanted: int) -> Positions:
    parts = []
    for chunk in chunks:
        parts.append(Positions.concat([chunk[:n_wanted]]))
        if not (n_wanted := n_wanted - len(parts[-1])):
            break
    return Positions.concat(parts)
