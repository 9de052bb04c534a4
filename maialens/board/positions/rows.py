"""Positions as rows: what each has, and how they are sliced, joined and split."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from maialens.board.history import Histories
from maialens.board.meta import Meta
from maialens.board.ratings import Ratings, checked_ratings, elo_to_level
from maialens.board.reading.records import ReadReport
from maialens.board.solutions import Line, as_column
from maialens.board.splits import rows_of_parts, split_by_game
from maialens.plumbing.columns import require_row_order

if TYPE_CHECKING:
    import pandas

_ARRAYS = ("elo", "opponent_elo", "_game", "_played", "_best_moves")


@dataclass(frozen=True, eq=False, repr=False)
class PositionRows:
    """The fields of `Positions`, and all that does not look at the boards."""

    _histories: Histories
    elo: Int[np.ndarray, " position"]
    """The rating of the player to move in each position."""
    opponent_elo: Int[np.ndarray, " position"]
    """The rating of the other player in each position."""
    _game: Int[np.ndarray, " position"]
    _played: Int[np.ndarray, " position"]
    _best_moves: np.ndarray
    _meta: Meta | None = None
    _solutions: np.ndarray | None = None
    """A `Line` for each position, unless none has a solution."""
    report: ReadReport | None = None
    """What was kept and skipped in reading these positions; `None` if they are not from a file."""
    _original: Any = None
    """The positions that these were altered from, if any."""
    skipped: Mapping[int, str] = field(default_factory=dict)
    """After an alteration that left some boards out: the reason for each, by its row in the batch
    that was altered."""

    def __post_init__(self) -> None:
        # Slices share these arrays, so a write would reach other `Positions` too.
        self.elo.flags.writeable = self.opponent_elo.flags.writeable = False

    def __len__(self) -> int:
        return len(self.elo)

    def __getitem__(self, index: slice | ArrayLike) -> Self:
        if not isinstance(index, slice):
            given = index.cpu() if hasattr(index, "cpu") else index
            # Through numpy, which would take a tensor of one flag for the integer 0 or 1.
            index = np.atleast_1d(given) if np.size(given) else np.arange(0)
            if index.dtype == bool:
                require_row_order(given, "the mask")
        names = (*_ARRAYS, "_histories", "_meta", "_solutions", "_original")
        columns = {name: getattr(self, name) for name in names}
        parts = {name: column[index] for name, column in columns.items() if column is not None}
        return replace(self, skipped={}, **parts)

    def __iter__(self) -> Iterator[Self]:
        return self.batches(1)

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        """Join several batches of positions into one.

        Args:
            parts: The batches, of which there must be at least one.

        Returns:
            Their positions one after another, with their histories and without a `report`. They
            have `meta` if every part has.
        """
        if not (parts := list(parts)):
            raise ValueError("There are no Positions to concatenate.")
        metas = [part._meta for part in parts if part._meta is not None]
        originals = [part._original for part in parts if part._original is not None]
        fields: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS
        }
        return cls(
            Histories.concat([part._histories for part in parts]),
            _meta=Meta.concat(metas) if len(metas) == len(parts) else None,
            _solutions=as_column(line for part in parts for line in part._lines),
            _original=cls.concat(originals) if len(originals) == len(parts) else None,
            **fields,
        )

    def batches(self, size: int) -> Iterator[Self]:
        """Go through the positions a batch at a time.

        Args:
            size: The number of positions in each batch. The last may have fewer.

        Returns:
            An iterator over consecutive slices.
        """
        return (self[start : start + size] for start in range(0, len(self), size))

    def split(self, *shares: float, seed: int = 0) -> tuple[Self, ...]:
        """Split the positions at random, with all those of one game in the same part.

        A game's part depends on the game, the shares and the seed, not on what else was read.

        Args:
            *shares: The relative sizes of two or more parts, such as `0.8, 0.2`.
            seed: Another seed gives another split.

        Returns:
            The positions of each part, whose sizes match the shares only roughly.
        """
        return tuple(self[rows] for rows in rows_of_parts(self.game, shares, seed))

    def part(self, *shares: float, seed: int = 0) -> Int[np.ndarray, " position"]:
        """Say in which part `split` would put each position.

        Args:
            *shares: The relative sizes of two or more parts, such as `0.8, 0.2`.
            seed: Another seed gives another split.

        Returns:
            For each position, the index of its part.
        """
        return split_by_game(self.game, shares, seed)

    def with_elo(self, elo: Ratings, opponent_elo: Ratings | None = None) -> Self:
        """Give the same boards other ratings.

        Args:
            elo: The mover's new rating: one for all positions, or one for each.
            opponent_elo: The opponent's new rating. By default it is `elo`, not the old one.

        Returns:
            New positions that differ from these in their ratings alone.
        """
        opponent_elo = elo if opponent_elo is None else opponent_elo
        return replace(
            self,
            elo=checked_ratings(elo, len(self), "elo"),
            opponent_elo=checked_ratings(opponent_elo, len(self), "opponent_elo"),
        )

    @property
    def game(self) -> Int[np.ndarray, " position"]:
        """An id for each position's game. Splits and intervals keep a game's positions together."""
        return self._game.copy()

    @property
    def level(self) -> Int[np.ndarray, " position"]:
        """Each mover's rating level: 0 is below 1100, 1 to 9 are hundreds, 10 is 2000 and up."""
        return elo_to_level(self.elo)

    @property
    def opponent_level(self) -> Int[np.ndarray, " position"]:
        """Each opponent's rating level, from 0 to 10 as in `level`."""
        return elo_to_level(self.opponent_elo)

    @property
    def meta(self) -> "pandas.DataFrame":
        """The source's other columns, or each game's tags, with a row for each position.

        They have their own names. A column of text that holds only numbers becomes numbers.
        """
        if self._meta is None:
            raise ValueError(
                "These positions have no meta. Read them with Positions.from_file, which also "
                "takes a data frame, or with Positions.stream(..., meta=True)."
            )
        return self._meta.to_frame()

    @property
    def original(self) -> Self:
        """For altered positions, those that they were made from: row for row, at these ratings."""
        if self._original is None:
            raise ValueError("These positions were not made by altering others.")
        return self._original.with_elo(self.elo, self.opponent_elo)

    @property
    def _lines(self) -> list[Line]:
        return [()] * len(self) if self._solutions is None else self._solutions.tolist()

    def one_each(self, values: object, name: str) -> list:
        """Spread an argument over the positions.

        Args:
            values: One value for all positions, or one for each. A string is one value.
            name: What the values are, in the plural, for the error if their number is wrong.

        Returns:
            A list with a value for each position.
        """
        if isinstance(values, str) or not isinstance(values, Iterable):
            return [values] * len(self)
        require_row_order(values, name)
        if len(values := list(values)) != len(self):
            raise ValueError(
                f"There are {len(values)} {name} for {len(self)} positions. Give one each."
            )
        return values
