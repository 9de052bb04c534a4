"""Boards with one disc changed, and the edits that try to make a model believe in them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from maialens import Each, Edit, edits
from maialens.analysis.class_probes import ClassProbe
from maialens.board.bitboards import SQUARE, Squares, union
from maialens.measure.metrics import Metric
from maialens_adapters.othello import labels, rules, scores
from maialens_adapters.othello.games import Games
from maialens_adapters.othello.notation import token_mask

How = Literal["flip", "erase", "unflip"]
"""Swap a disc's colour; take it off; or swap one that the latest move has just flipped."""

CENTRE = union(SQUARE[list(rules.CENTRE), None])


@dataclass(frozen=True, eq=False)
class Changes:
    games: Games
    square: Int[np.ndarray, " game"]
    how: How

    @classmethod
    def random(cls, games: Games, how: How, seed: int = 0, centre: bool = False) -> Self:
        """A random disc of each game, in the centre or outside it. Only those changes are kept
        that alter the legal moves and leave some."""
        boards, last = games.boards, (np.arange(len(games)), games.n_inputs - 1)
        discs = (boards.mover | boards.other) & (CENTRE if centre else ~CENTRE)
        if how == "unflip":
            just_flipped = labels.label_boards(games, "flipped").values[last]
            discs &= union((just_flipped.astype(bool) * SQUARE).T)
        changes = cls(games, rules.random_square(discs, np.random.default_rng(seed)), how)
        return changes[(discs != 0) & (changes.legal != boards.legal) & (changes.legal != 0)]

    def __len__(self) -> int:
        return len(self.games)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.games[rows], np.atleast_1d(self.square[rows]), self.how)

    @property
    def legal(self) -> Squares:
        """The same player's moves on the changed boards."""
        boards, disc = self.games.boards, SQUARE[self.square]
        if self.how == "erase":
            return rules.legal_moves(boards.mover & ~disc, boards.other & ~disc)
        return rules.legal_moves(boards.mover ^ disc, boards.other ^ disc)

    def metric(self, name: str = "errors") -> Metric:
        """`"errors"`, `"jaccard"` or `"hamming"`, against the changed boards' legal moves."""
        legal, score = torch.from_numpy(token_mask(self.legal)), scores.SET_SCORES[name]
        return Metric(
            name, lambda _: lambda out: score(out.policy_logits, legal.to(out.legal.device))
        )

    def by_gradient(self, probes: Iterable[ClassProbe], **options: Any) -> list[Edit]:
        """Li et al.'s edit: at each probe's hook point, descend until it reads the new board."""
        return [
            probe.descend(self._last, Each(self.square), Each(self._classes(probe)[1]), **options)
            for probe in probes
        ]

    def by_adding(self, probes: Mapping[Any, ClassProbe], amount: float) -> list[Edit]:
        """Nanda et al.'s edit: at each hook point, add the direction from the old class to the
        new one in that point's linear probe, `amount` times the probe's `spread` long."""
        made = []
        for hook, probe in probes.items():
            vectors = Each(self._directions(probe))
            edit = edits.add(hook, vectors, amount * probe.spread, token=self._last)
            made.append(replace(edit, fingerprint=probe.fingerprint))
        return made

    @property
    def _last(self) -> Each:
        return Each(self.games.n_inputs - 1)

    def _directions(self, probe: ClassProbe) -> Float[Tensor, "game d_model"]:
        before, after = self._classes(probe)
        old, new = probe.weights[before, self.square], probe.weights[after, self.square]
        direction = new - old
        if len(probe.names) == 3:
            # Less any part that favours the third class, or a flip could end as an empty square.
            third = F.normalize(probe.weights[3 - before - after, self.square] - (old + new) / 2)
            direction -= (direction * third).sum(1, keepdim=True).relu() * third
        return F.normalize(direction)

    def _classes(self, probe: ClassProbe) -> tuple[np.ndarray, np.ndarray]:
        """Each square's class in a probe's terms, before the change and after it."""
        kind: Any = next(
            kind for kind, names in labels.NAMES.items() if names == tuple(probe.names)
        )
        if kind == "flipped":
            if self.how != "unflip":
                raise ValueError("A probe for flipped discs can only 'unflip'.")
            return np.full(len(self), labels.FLIPPED), np.zeros(len(self), dtype=int)
        is_black = self.games.boards.black & SQUARE[self.square] != 0
        old = np.where(is_black == labels.black_is_first(self.games.n_inputs - 1, kind), 1, 2)
        return old, np.full(len(self), labels.EMPTY) if self.how == "erase" else 3 - old
