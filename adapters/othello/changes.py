"""Boards with one disc changed, and the edits that try to make a model believe in them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar, get_args

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from maialens import Each, Edit, Probe, edits, metrics
from maialens.board.bitboards import SQUARE, Squares, union
from maialens.hooks.contract import Output
from maialens.hooks.names import HookName
from maialens_adapters.othello import labels, rules, scores
from maialens_adapters.othello.games import Games
from maialens_adapters.othello.notation import token_mask

How = Literal["flip", "erase", "unflip"]
"""Swap a disc's colour; take it off; or swap one that the latest move has just flipped."""

Hook = TypeVar("Hook", bound=HookName)

_CENTRE = union(SQUARE[list(rules.CENTRE), None])


@dataclass(frozen=True, eq=False)
class Changes:
    """Games with one disc to change in each, as the papers' interventions need them.

    The moves stay as they are. An edit changes the disc in the model's activations, and a metric
    tells whether the model then plays by the changed board. Index it as you would an array.

    >>> changes = Changes.random(Games.random(20).prefix(10), "erase")
    >>> bool((changes.legal != changes.games.boards.legal).all())
    True
    """

    games: Games
    """The games. Each change is to the board in `games.boards`."""
    square: Int[np.ndarray, " game"]
    """The square of each game's changed disc, as an index into `SQUARE_NAMES`."""
    how: How
    """What happens to the discs: `"flip"`, `"erase"` or `"unflip"`."""

    def __post_init__(self) -> None:
        if self.how not in get_args(How):
            raise ValueError(f"how={self.how!r} is not one of {', '.join(get_args(How))}.")

    @classmethod
    def random(cls, games: Games, how: How, seed: int = 0, centre: bool = False) -> Self:
        """Draw a disc to change in each game.

        Args:
            games: The games, usually cut short with `prefix`.
            how: `"flip"` swaps the disc's colour, and `"erase"` takes it off. `"unflip"` swaps one
                that the latest move has just flipped.
            seed: The seed for the choice of discs.
            centre: Whether to draw from the four centre squares rather than from the other 60.

        Returns:
            Those of the changes that alter the legal moves and leave at least one. There are
            usually fewer of them than games, so run the model on their own `games`.
        """
        boards, last = games.boards, (np.arange(len(games)), games.n_inputs - 1)
        discs = (boards.mover | boards.other) & (_CENTRE if centre else ~_CENTRE)
        if how == "unflip":
            just_flipped = labels.label_boards(games, "flipped").values[last]
            discs &= union((just_flipped.astype(bool) * SQUARE).T)
        changes = cls(games, rules.random_square(discs, np.random.default_rng(seed)), how)
        return changes[(discs != 0) & (changes.legal != boards.legal) & (changes.legal != 0)]

    def __len__(self) -> int:
        return len(self.games)

    def __getitem__(self, rows: slice | ArrayLike) -> Self:
        return type(self)(self.games[rows], np.atleast_1d(self.square[rows]), self.how)  # type: ignore[index]

    @property
    def legal(self) -> Squares:
        """The set of squares that the same player may play on each changed board."""
        boards, disc = self.games.boards, SQUARE[self.square]
        if self.how == "erase":
            return rules.legal_moves(boards.mover & ~disc, boards.other & ~disc)
        return rules.legal_moves(boards.mover ^ disc, boards.other ^ disc)

    def metric(self, name: str = "errors") -> metrics.Metric:
        """Measure how well an output for `games` matches the changed boards' N legal moves.

        Args:
            name: `"errors"` counts false positives and negatives among the top N tokens.
                `"jaccard"` and `"hamming"` compare the tokens whose probability is over 1 / 2N.

        Returns:
            The metric, for `sweep` or to call on an output.
        """
        if name not in scores.SET_SCORES:
            raise ValueError(f"name={name!r} is not one of {', '.join(scores.SET_SCORES)}.")

        def score(output: Output, legal: Bool[np.ndarray, "game 61"]) -> Float[Tensor, " game"]:
            logits = output.policy_logits
            return scores.SET_SCORES[name](logits, torch.from_numpy(legal).to(logits.device))

        return metrics.per_position(score, token_mask(self.legal), name=name)

    def by_gradient(self, probes: Iterable[Probe], **options: float) -> list[Edit]:
        """Make the edit of Li et al.: gradient descent until each probe reads the changed board.

        Args:
            probes: Linear or MLP probes for `label_boards`. Each edits the hook point it reads.
            **options: `steps`, `lr` and `others`, as for `Probe.descend`.

        Returns:
            An edit of each game's last token for each probe, to be run together on `games`.
        """
        square = Each(self.square)
        return [
            probe.descend(self._last, square, Each(self._classes(probe)[1]), **options)  # type: ignore[arg-type]
            for probe in probes
        ]

    def by_adding(self, probes: Mapping[Hook, Probe], amount: float) -> list[Edit]:
        """Make the edit of Nanda et al.: add the direction from the disc's old class to its new.

        Args:
            probes: The hook points to add at, each with the linear probe for `label_boards` that
                gives its direction.
            amount: The length of what is added, in units of that probe's `spread`.

        Returns:
            An edit of each game's last token for each hook point, to be run together on `games`.
        """
        made = []
        for hook, probe in probes.items():
            vectors = Each(self._directions(probe))
            edit = edits.add(hook, vectors, amount * probe.spread, token=self._last)
            made.append(replace(edit, fingerprint=probe.fingerprint))
        return made

    @property
    def _last(self) -> Each:
        return Each(self.games.n_inputs - 1)

    def _directions(self, probe: Probe) -> Float[Tensor, "game d_model"]:
        before, after = self._classes(probe)
        old, new = probe.weights[before, self.square], probe.weights[after, self.square]
        direction = new - old
        if len(probe.names) == 3:
            # Less any part that favours the third class, or a flip could end as an empty square.
            third = F.normalize(probe.weights[3 - before - after, self.square] - (old + new) / 2)
            direction -= (direction * third).sum(1, keepdim=True).relu() * third
        return F.normalize(direction)

    def _classes(self, probe: Probe) -> tuple[np.ndarray, np.ndarray]:
        """Each square's class in a probe's terms, before the change and after it."""
        kind = labels.kind_of(probe)
        if kind == "flipped":
            if self.how != "unflip":
                raise ValueError("A probe for flipped discs can only 'unflip'.")
            return np.full(len(self), labels.FLIPPED), np.zeros(len(self), dtype=int)
        is_black = self.games.boards.black & SQUARE[self.square] != 0
        old = np.where(is_black == labels.black_is_first(self.games.n_inputs - 1, kind), 1, 2)
        return old, np.full(len(self), labels.EMPTY) if self.how == "erase" else 3 - old
