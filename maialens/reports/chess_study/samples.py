"""The positions that experiments use, besides the cases. Games are split before anything else.

Each sample goes over the games from their start, and ends as soon as it has enough. The first
positions are kept in memory, so that they need not be parsed again for each sample.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

import numpy as np
from jaxtyping import Bool

from maialens import LEVEL_ELOS, Positions, label_concepts
from maialens.reports.chess_study.settings import CommonSettings
from maialens.reports.chess_study.sources import Sources

VALIDATION_SHARE, MOST_FOR_VALIDATION = 0.12, 16_384
_MOST_KEPT = 500_000
_PATIENCE = 10
"""The search for a rare level or concept stops after this many times the positions wanted."""
_HELD_OUT_SHARE, _UNIFORM_SHARE = 1 / 4, 1 / 16
"""The shares of each game's positions that are taken, so that a sample spans many games."""


class Samples:
    """Samples of positions from the training games and from the held-out games.

    Args:
        sources: The games.
        settings: The seed, the share of training games, and the samples' sizes.
    """

    def __init__(self, sources: Sources, settings: CommonSettings) -> None:
        self.sources, self.settings = sources, settings
        self._kept: list[Positions] = []
        self._has_kept_all = False

    def is_held_out(self, positions: Positions) -> Bool[np.ndarray, " position"]:
        """Tell the two splits apart. A game's split depends only on its id and the seed.

        Args:
            positions: Positions from the games.

        Returns:
            True for those of held-out games, and false for those of training games.
        """
        share = self.settings.choosing_share
        return positions.part(share, 1 - share, seed=self.settings.seed) == 1

    def stream(self, at_most: float = np.inf) -> Iterator[Positions]:
        """Read the games from their start.

        Args:
            at_most: How many positions to read, if fewer than the settings' `max_positions`.

        Returns:
            The positions of both splits, in chunks.
        """
        kept, n_read = [*self._kept], 0
        for chunk in chain(
            kept, () if self._has_kept_all else islice(self.read(), len(kept), None)
        ):
            yield chunk[: int(at_most) - n_read] if n_read + len(chunk) > at_most else chunk
            if (n_read := n_read + len(chunk)) >= at_most:
                return

    def read(self) -> Iterator[Positions]:
        """Yields the same chunks from the files, so that their `report` is of this reading."""
        n_read = 0
        for index, chunk in enumerate(self.sources.stream(self.settings.max_positions)):
            if (n_read := n_read + len(chunk)) <= _MOST_KEPT and index == len(self._kept):
                self._kept.append(chunk)
            yield chunk
        self._has_kept_all = n_read <= _MOST_KEPT

    @cached_property
    def training(self) -> Positions:
        """Positions from the training games, with equally many at each of the mover's levels."""
        n_wanted, parts = self.settings.n_sae_positions, []
        n_missing = np.full(len(LEVEL_ELOS), n_wanted // len(LEVEL_ELOS))
        for chunk in self.stream(_PATIENCE * n_wanted / self.settings.choosing_share):
            chunk = chunk[~self.is_held_out(chunk)]
            taken = _take_missing(chunk.level[:, None] == np.arange(len(n_missing)), n_missing)
            parts.append(Positions.concat([chunk[taken.any(1)]]))
            if not n_missing.any():
                break
        found = Positions.concat(parts)
        # Rare levels are found last. Shuffling makes every prefix of the sample balanced too.
        return found[np.random.default_rng(self.settings.seed).permutation(len(found))]

    @cached_property
    def for_saes(self) -> dict[str, Positions]:
        """The same, split by game into the SAEs' `training` and `validation` positions."""
        training, validation = self.training.split(
            1 - VALIDATION_SHARE, VALIDATION_SHARE, seed=self.settings.seed + 1
        )
        return {"training": training, "validation": validation[:MOST_FOR_VALIDATION]}

    @cached_property
    def held_out(self) -> Positions:
        """Positions of all kinds from the held-out games, in random order."""
        random = np.random.default_rng(self.settings.seed)
        chunks = (
            chunk[self.is_held_out(chunk) & (random.random(len(chunk)) < _HELD_OUT_SHARE)]
            for chunk in self.stream()
        )
        found = _first(chunks, self.settings.n_held_out)
        found = found[self.is_new(found)]
        return found[random.permutation(len(found))]

    def with_concepts(
        self, names: Sequence[str], n_each: int, held_out: bool = True
    ) -> tuple[Positions, Bool[np.ndarray, "position concept"]]:
        """Draw positions in which some concepts hold, so that rare ones have enough examples.

        Args:
            names: The concepts.
            n_each: The most positions to draw for each.
            held_out: Whether to draw from the held-out games, or from the training games.

        Returns:
            The positions, and the concepts for which each was drawn.
        """
        n_missing, parts, drawn_for = np.full(len(names), n_each), [], []
        for chunk in self.stream(_PATIENCE * n_missing.sum()):
            chunk = chunk[self.is_held_out(chunk) == held_out]
            taken = _take_missing(label_concepts(chunk, names), n_missing)
            parts.append(Positions.concat([chunk[taken.any(1)]]))
            drawn_for.append(taken[taken.any(1)])
        found = Positions.concat(parts)
        new = self.is_new(found) | (not held_out)
        return found[new], np.concatenate(drawn_for)[new]

    @cached_property
    def uniform(self) -> Positions:
        """Distinct boards, drawn uniformly from all games, for experiments that fit nothing."""
        random, listed = np.random.default_rng(self.settings.seed), self.sources.uniform_sample()
        chunks = (
            chunk[chunk.isin(listed) if listed else random.random(len(chunk)) < _UNIFORM_SHARE]
            for chunk in self.stream()
        )
        found = _first(chunks, self.settings.n_all_levels)
        return found[np.sort(np.unique(found.epds, return_index=True)[1])]

    def openings(self, n_wanted: int) -> Positions:
        """Draw positions from which to play matches.

        Args:
            n_wanted: How many.

        Returns:
            The first position that the filter keeps of each held-out game, without repeated boards.
        """
        parts: list[Positions] = []
        for chunk in self.stream():
            parts = [one_of_each_game(Positions.concat([*parts, chunk[self.is_held_out(chunk)]]))]
            if len(parts[0]) >= n_wanted:
                break
        return parts[0][:n_wanted]

    def is_new(self, positions: Positions) -> Bool[np.ndarray, " position"]:
        """Find the boards that may be reported. Openings recur, even between different games.

        Args:
            positions: Positions from the held-out games.

        Returns:
            True for those whose board is not among the `training` positions.
        """
        return ~positions.isin(self.training)


def one_of_each_game(positions: Positions) -> Positions:
    """Pick openings for a match.

    Args:
        positions: Any positions.

    Returns:
        The first of each game, without repeated boards.
    """
    for key in ("game", "epds"):
        positions = positions[np.sort(np.unique(getattr(positions, key), return_index=True)[1])]
    return positions


def _take_missing(
    flags: Bool[np.ndarray, "position kind"], n_missing: np.ndarray
) -> Bool[np.ndarray, "position kind"]:
    """Keep the first `n_missing` flags of each kind, and subtract their number from `n_missing`."""
    taken = flags & (flags.cumsum(0) <= n_missing)
    n_missing -= taken.sum(0)
    return taken


def _first(chunks: Iterator[Positions], n_wanted: int) -> Positions:
    parts = []
    for chunk in chunks:
        parts.append(Positions.concat([chunk[:n_wanted]]))
        if not (n_wanted := n_wanted - len(parts[-1])):
            break
    return Positions.concat(parts)
