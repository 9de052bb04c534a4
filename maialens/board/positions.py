"""`Positions`: boards, the ratings of their players, and what was played on them."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import TYPE_CHECKING, Self

import chess
import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from maialens.board import plies
from maialens.board.bitboards import Bitboards
from maialens.board.history import HISTORY, before_double_step, carried_back, turned
from maialens.board.legal import legal_mask
from maialens.board.meta import Meta
from maialens.board.notation import BoardLike, MoveLike, about_position, parse_board, parse_move
from maialens.board.ratings import Ratings, checked_ratings, elo_to_level
from maialens.board.reading.columns import Columns
from maialens.board.reading.filters import FIRST_PLY, Filter, GameFilter, Speed
from maialens.board.reading.formats import Format, Source, open_source
from maialens.board.reading.records import ReadReport
from maialens.board.reading.stream import read_chunks
from maialens.board.splits import rows_of_parts, split_by_game
from maialens.board.vocabulary import N_MOVES, NO_MOVE
from maialens.display import html_of

if TYPE_CHECKING:
    import pandas

_FEW = 3
"""For up to this many boards, python-chess lists moves faster than arrays do."""

Moves = MoveLike | Iterable[MoveLike] | np.ndarray
"""One move for all positions, or one for each: SAN, UCI or `chess.Move`, on the real board. An
integer array or tensor holds policy indices."""


@dataclass(frozen=True, eq=False, repr=False)
class Positions:
    """An immutable batch of chess positions, with their players' ratings and the moves played.

    Make one with `from_fens` or `from_file`. Index it as you would an array, and you get
    `Positions` back. A *policy index* is a move's place among the network's 1,880 outputs.

    >>> positions = Positions.from_fens([chess.STARTING_FEN] * 3, elo=[1100, 1500, 1900])
    >>> positions[positions.elo > 1200].level.tolist()
    [5, 9]
    """

    _plies: np.ndarray
    """A table that slices share. It also holds the plies that lead up to these positions."""
    _rows: Int[np.ndarray, " position"]
    elo: Int[np.ndarray, " position"]
    """The rating of the player to move in each position."""
    opponent_elo: Int[np.ndarray, " position"]
    """The rating of the other player in each position."""
    _best_moves: np.ndarray
    _meta: Meta | None = None
    report: ReadReport | None = None
    """What was kept and skipped in reading these positions; `None` if they are not from a file."""
    _original: "Positions | None" = None
    skipped: Mapping[int, str] = field(default_factory=dict)
    """After an alteration that left some boards out: the reason for each, by its row in the batch
    that was altered."""

    @classmethod
    def from_fens(
        cls,
        fens: BoardLike | Iterable[BoardLike],
        elo: Ratings,
        opponent_elo: Ratings | None = None,
        *,
        moves: Moves | None = None,
        games: Iterable[Hashable] | None = None,
    ) -> Self:
        """Make positions from FENs or from `chess.Board`s.

        Args:
            fens: One FEN or board, or several. A board keeps the moves that led to it as its
                history. Castling rights that cannot apply are dropped.
            elo: The mover's rating: one for all positions, or one for each.
            opponent_elo: The opponent's rating, given in the same way. By default it is `elo`.
            moves: The moves that were played, as SAN, UCI or `chess.Move` on the real board.
            games: A label for each position's game, which splits and intervals keep together.
                Without it, every distinct position is a game of its own.

        Returns:
            The positions, in the order given. An impossible or finished one is an error.

        >>> Positions.from_fens(chess.STARTING_FEN, elo=1500, moves="Nf3").moves
        ['g1f3']
        """
        histories = []
        for index, fen in enumerate([fens] if isinstance(fens, BoardLike) else fens):
            with about_position(index):
                histories.append(plies.with_history(parse_board(fen)))
        table = plies.to_plies(histories)
        rows = np.cumsum([len(history) for history in histories], dtype=np.int64) - 1
        positions = cls(table, rows, rows, rows, np.fromiter(repeat((), len(rows)), dtype=object))
        positions = positions.with_elo(elo, opponent_elo)
        if moves is not None:
            table["move"][rows] = positions.move_indices(moves)
        if games is not None:
            table["game"][rows] = [plies.stable_id(g) for g in positions.one_each(games, "games")]
        return positions

    @classmethod
    def from_file(
        cls,
        source: Source,
        *,
        filter: Filter = "default",
        speed: Speed | None = None,
        balance: bool = False,
        elo: float | None = None,
        max_positions: int | None = None,
        interleave: bool = False,
        format: Format | None = None,
        columns: Columns | None = None,
        allow_cut_off: bool = False,
        meta: bool = True,
        progress: bool = True,
    ) -> Self:
        """Read all the positions of a file, of several files, or of a data frame.

        Args:
            source: A file of PGN, FENs or EPDs, CSV, Parquet, or Lichess's puzzles or evaluations;
                text may be `.zst`, `.gz` or `.bz2`. Also a data frame, a `chess.pgn.Game`, or a
                list of files or of games.
            filter: `"default"` drops the first 10 plies, and moves made with 30 seconds or less
                where there are clocks. `"maia2"` is Maia-2's own filter, which needs `speed` and
                clocks. `None` keeps every position in which a move was played. Positions that
                are given singly, not as games, are always kept.
            speed: Keep only `"bullet"`, `"blitz"`, `"rapid"` or `"classical"` games.
            balance: In each run of 20,000 games, keep at most 20 per pair of rating levels.
            elo: The rating of players for whom the file has none. Without it, they are skipped.
            max_positions: Stop reading once this many positions are kept.
            interleave: Take a game from each file in turn, so that all count in a partial read.
            format: `"pgn"`, `"fen"`, `"csv"`, `"parquet"` or `"evals"`, if the ending does not say.
            columns: For a table, the name of the column that has each role, or `None` if none
                has: `{"opponent_elo": "opp_rating_before"}`. The roles are `board`, `move`,
                `best_moves`, `active_elo`, `opponent_elo`, `white_elo`, `black_elo`, `game_id`
                and `movetext`. Those left out are found by their usual names.
            allow_cut_off: Read a compressed file that ends early, such as a download that was
                stopped on purpose, up to its last whole game or row.
            meta: Keep the games' tags, or the table's other columns, as `meta`.
            progress: Show a progress bar once the read has proved to be long.

        Returns:
            The positions in the order of the files. Their `report` says how many games and
            positions were kept, and why the rest were not.

        >>> from maialens import bundled_games
        >>> Positions.from_file(bundled_games(), max_positions=3).ply.tolist()
        [10, 11, 12]
        """
        stream = cls.stream(
            source,
            filter=filter,
            speed=speed,
            balance=balance,
            elo=elo,
            max_positions=max_positions,
            interleave=interleave,
            format=format,
            columns=columns,
            allow_cut_off=allow_cut_off,
            meta=meta,
            progress=progress,
        )
        chunks = list(stream)
        return replace(cls.concat(chunks), report=chunks[0].report)

    @classmethod
    def stream(
        cls,
        source: Source,
        *,
        filter: Filter = "default",
        speed: Speed | None = None,
        balance: bool = False,
        elo: float | None = None,
        max_positions: int | None = None,
        interleave: bool = False,
        format: Format | None = None,
        columns: Columns | None = None,
        allow_cut_off: bool = False,
        meta: bool = False,
        progress: bool = True,
    ) -> Iterator[Self]:
        """Read files of any size in flat memory, some thousands of positions at a time.

        Args:
            source: A file of PGN, FENs or EPDs, CSV, Parquet, or Lichess's puzzles or evaluations;
                text may be `.zst`, `.gz` or `.bz2`. Also a data frame, a `chess.pgn.Game`, or a
                list of files or of games.
            filter: `"default"` drops the first 10 plies, and moves made with 30 seconds or less
                where there are clocks. `"maia2"` is Maia-2's own filter, which needs `speed` and
                clocks. `None` keeps every position in which a move was played. Positions that
                are given singly, not as games, are always kept.
            speed: Keep only `"bullet"`, `"blitz"`, `"rapid"` or `"classical"` games.
            balance: In each run of 20,000 games, keep at most 20 per pair of rating levels.
            elo: The rating of players for whom the file has none. Without it, they are skipped.
            max_positions: Stop reading once this many positions are kept.
            interleave: Take a game from each file in turn, so that all count in a partial read.
            format: `"pgn"`, `"fen"`, `"csv"`, `"parquet"` or `"evals"`, if the ending does not say.
            columns: For a table, the name of the column that has each role, or `None` if none
                has: `{"opponent_elo": "opp_rating_before"}`. The roles are `board`, `move`,
                `best_moves`, `active_elo`, `opponent_elo`, `white_elo`, `black_elo`, `game_id`
                and `movetext`. Those left out are found by their usual names.
            allow_cut_off: Read a compressed file that ends early, such as a download that was
                stopped on purpose, up to its last whole game or row.
            meta: Keep the games' tags, or the table's other columns, as each chunk's `meta`. A
                stream leaves them out unless it is asked, which saves time and memory.
            progress: Show a progress bar once the read has proved to be long.

        Returns:
            An iterator over chunks of whole games. They share one `report`, which grows as the
            read goes on.
        """
        rules = GameFilter(filter, speed, balance, elo)
        files = open_source(source, rules, format, columns or {}, allow_cut_off, progress)
        chunks = read_chunks(files, rules, max_positions, interleave, meta)
        return (cls(*chunk, rules.report) for chunk in chunks)

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        """Join several batches of positions into one.

        Args:
            parts: The batches, of which there must be at least one.

        Returns:
            Their positions one after another, with their histories and without a `report`. They
            have `meta` if every part has.
        """
        columns, n_rows, metas, originals = [], 0, [], []
        for part in parts:
            metas.append(part._meta)
            originals.append(part._original)
            needed = np.unique(part._history_rows())
            rows = n_rows + np.searchsorted(needed, part._rows)
            columns.append(
                (part._plies[needed], rows, part.elo, part.opponent_elo, part._best_moves)
            )
            n_rows += len(needed)
        if not columns:
            raise ValueError("There are no Positions to concatenate.")
        table, rows, elo, opponent_elo, best_moves = map(np.concatenate, zip(*columns, strict=True))
        with_meta = [meta for meta in metas if meta is not None]
        altered = [original for original in originals if original is not None]
        return cls(
            *(table, rows, elo, opponent_elo, best_moves),
            _meta=Meta.concat(with_meta) if len(with_meta) == len(metas) else None,
            _original=Positions.concat(altered) if len(altered) == len(originals) else None,
        )

    def __post_init__(self) -> None:
        # Slices share these arrays, so a write would reach other `Positions` too.
        self.elo.flags.writeable = self.opponent_elo.flags.writeable = False

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: slice | ArrayLike) -> Self:
        if not isinstance(index, slice):
            index = index.cpu() if hasattr(index, "cpu") else index
            # Through numpy, which would take a tensor of one flag for the integer 0 or 1.
            index = np.atleast_1d(index) if np.size(index) else slice(0)
        per_position = ("_rows", "elo", "opponent_elo", "_best_moves", "_meta", "_original")
        columns = {name: getattr(self, name) for name in per_position}
        parts = {name: column[index] for name, column in columns.items() if column is not None}
        return replace(self, skipped={}, **parts)

    def _repr_html_(self) -> str:
        return html_of(self)

    def __iter__(self) -> Iterator[Self]:
        return self.batches(1)

    def __repr__(self) -> str:
        if len(self) == 1:
            elos = f"elo={self.elo[0]}, opponent_elo={self.opponent_elo[0]}"
            return f"Positions({self.fens[0]!r}, {elos})"
        ratings = f", elo {self.elo.min()}-{self.elo.max()}" if len(self) else ""
        return f"Positions({len(self):,} from {len(np.unique(self.game)):,} games{ratings})"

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

    def with_boards(self, boards: Sequence[BoardLike]) -> Self:
        """Put other boards in place of these, so that results for the two can be paired.

        Args:
            boards: A FEN or a `chess.Board` for each position. It brings its own history, if any.

        Returns:
            Positions of those boards, with these positions' ratings, games, identities and `meta`.
        """
        other = self.from_fens(self.one_each(boards, "boards"), self.elo, self.opponent_elo)
        other._plies["game"][other._rows] = self.game
        other._plies["origin"][other._rows] = self.identity
        return replace(other, _meta=self._meta, _original=self)

    def with_alterations(self, boards: Sequence[chess.Board]) -> Self:
        """These positions with one piece removed, added or moved, in their histories as well.

        This is the step that `remove_piece`, `move_piece` and `add_piece` share. Prefer those,
        which also check that the result is legal.

        Args:
            boards: Each position's board after its alteration.

        Returns:
            Positions with the same ratings, games, identities, counters and `meta`. Each keeps its
            played move if that is still legal, and loses its best moves.
        """
        present = plies.to_plies([[plies.snapshot(b)] for b in self.one_each(boards, "boards")])
        if (present["white"] != self.white_to_move).any():
            raise ValueError("An alteration cannot change the side to move.")
        plies_ago = self._rows[:, None] - (rows := self._history_rows())
        table = carried_back(self._plies[rows], plies_ago, present["board"])
        is_legal = legal_mask(Bitboards.from_array(present["board"]))[range(len(self)), self.played]
        table["move"][:, 0] = np.where(is_legal, self.played, NO_MOVE)
        table["origin"][:, 0] = self.identity
        known = plies_ago == np.arange(HISTORY + 1)
        return replace(
            self,
            _plies=table[:, ::-1][known[:, ::-1]],
            _rows=known.sum(1).cumsum() - 1,
            _best_moves=np.fromiter(repeat((), len(self)), dtype=object),
            report=None,
            _original=self,
            skipped={},
        )

    def push(self, moves: Moves | None = None) -> Self:
        """Play a move in each position, as `chess.Board.push` does, and leave these as they are.

        Args:
            moves: One move for all positions, or one for each. By default, the played moves.

        Returns:
            The positions after them, with the same games and `meta`, and with histories that hold
            these. The other player is now the mover, so the two ratings change places. A move that
            ends the game is an error.

        >>> Positions.from_fens(chess.STARTING_FEN, 1200, 1800).push("e4").push("c5").ply.tolist()
        [2]
        """
        indices = self.move_indices(self.played if moves is None else moves)
        games = []
        for row, (at, move) in enumerate(zip(self._rows, self.move_names(indices), strict=True)):
            with about_position(row):
                games.append(plies.continued(self._plies, at, chess.Move.from_uci(move)))
        return type(self)(
            _plies=np.concatenate([self._plies[:0], *games]),
            _rows=np.cumsum([len(game) for game in games], dtype=np.int64) - 1,
            elo=self.opponent_elo,
            opponent_elo=self.elo,
            _best_moves=np.fromiter(repeat((), len(self)), dtype=object),
            _meta=self._meta,
        )

    def without_history(self) -> Self:
        """Drop the earlier boards of each position. Maia-2 cannot tell the difference.

        Returns:
            The positions as a model would see them if it were given their `fens`.
        """
        table = self._plies[self._rows]
        table["n_earlier"], table["repeated"], table["added"] = 0, False, 0
        table["double_step"] = self.bitboards.en_passant >> 40
        table["is_start"] = plies.is_start(table)
        return replace(self, _plies=table, _rows=np.arange(len(self)))

    def to_frame(self) -> "pandas.DataFrame":
        """Write the positions as a table that `from_file` reads back. Histories are left out.

        Returns:
            A data frame with a row for each position, and the columns `board`, `move`,
            `active_elo`, `opponent_elo`, `game_id` and `best_moves`.
        """
        import pandas

        columns = {
            "board": self.fens,
            "move": self.moves,
            "active_elo": self.elo,
            "opponent_elo": self.opponent_elo,
            "game_id": [f"g{game:016x}" for game in self.game],
            "best_moves": list(map(" ".join, self._best_moves)),
        }
        return pandas.DataFrame(columns)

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
    def original(self) -> "Positions":
        """For altered positions, those that they were made from: row for row, at these ratings."""
        if self._original is None:
            raise ValueError("These positions were not made by altering others.")
        return self._original.with_elo(self.elo, self.opponent_elo)

    @property
    def boards(self) -> list[chess.Board]:
        """A new `chess.Board` for each position, as it really stands and without its history."""
        return [plies.to_board(ply) for ply in self._plies[self._rows]]

    @property
    def fens(self) -> list[str]:
        """Each position's FEN. It names an en passant square only where the capture is legal."""
        clocks, numbers = self.halfmove_clock.tolist(), self._column("fullmove_number").tolist()
        return list(map("{} {} {}".format, self.epds, clocks, numbers))

    @property
    def epds(self) -> list[str]:
        """Each position's FEN without its two move counters, so that equal positions match."""
        return [epd for part in self.batches(2**16) for epd in plies.epds(self._plies[part._rows])]

    @property
    def moves(self) -> list[str | None]:
        """The moves that were played, as UCI on the real board; `None` where none is known.

        Where a file gives best moves and has no place for played ones, it is the first of those.
        """
        played = self.played
        names = self.move_names(played.clip(min=0))
        return [
            None if index == NO_MOVE else name for index, name in zip(played, names, strict=True)
        ]

    @property
    def best_moves(self) -> list[list[str]]:
        """Each position's best moves as UCI, from an EPD's `bm`, a puzzle or an evaluation.

        The list is empty where the file gave none.
        """
        return [list(moves) for moves in self._best_moves]

    @property
    def in_opening(self) -> Bool[np.ndarray, " position"]:
        """Whether each position is from the first 10 plies, on which Maia-2 was not trained."""
        return (self.ply < FIRST_PLY) & plies.looks_like_opening(~self.bitboards.empty)

    @property
    def played(self) -> Int[np.ndarray, " position"]:
        """The policy index of each move that was played; -1 where none is known."""
        return self._column("move").astype(np.int64)

    @property
    def white_to_move(self) -> Bool[np.ndarray, " position"]:
        """Whether White is to move in each position."""
        return self._column("white")

    @property
    def ply(self) -> Int[np.ndarray, " position"]:
        """The number of half-moves played before each position, going by its move number."""
        return 2 * (self._column("fullmove_number") - 1) + ~self.white_to_move

    @property
    def halfmove_clock(self) -> Int[np.ndarray, " position"]:
        """The number of half-moves since the last capture or pawn move in each position."""
        return self._column("halfmove_clock")

    @property
    def game(self) -> Int[np.ndarray, " position"]:
        """An id for each position's game. Splits and intervals keep a game's positions together."""
        return self._column("game")

    @property
    def identity(self) -> Int[np.ndarray, " position"]:
        """An id for each board, by which results are paired.

        Ratings and history do not change it, and an altered position keeps the id of its original.
        """
        own = [plies.stable_id(board.tobytes()) for board in self._column("board")]
        origin = self._column("origin")
        return np.where(origin != 0, origin, np.array(own, dtype=np.int64))

    @property
    def level(self) -> Int[np.ndarray, " position"]:
        """Each mover's rating level: 0 is below 1100, 1 to 9 are hundreds, 10 is 2000 and up."""
        return elo_to_level(self.elo)

    @property
    def opponent_level(self) -> Int[np.ndarray, " position"]:
        """Each opponent's rating level, from 0 to 10 as in `level`."""
        return elo_to_level(self.opponent_elo)

    @property
    def bitboards(self) -> Bitboards:
        """The boards as arrays of 64-bit sets of squares, each from its mover's side."""
        return Bitboards.from_array(self._column("board"))

    @property
    def digest(self) -> str:
        """A hash of the boards, their histories and the ratings, which stored work records."""
        seen = self._plies[self._history_rows()]
        columns = [seen[name] for name in ("board", "white", "halfmove_clock", "repeated")]
        parts = [*columns, self.elo, self.opponent_elo]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    def isin(self, other: Self) -> Bool[np.ndarray, " position"]:
        """Find the boards that are also in another batch, such as the training data.

        Args:
            other: The positions to look among. Ratings, counters and history do not matter.

        Returns:
            For each position, whether its board, as the mover sees it, is among them.
        """
        boards = {board.tobytes() for board in other._column("board")}
        return np.array([board.tobytes() in boards for board in self._column("board")], dtype=bool)

    def legal_mask(self) -> Bool[np.ndarray, "position move"]:
        """Find the legal moves of every position.

        Returns:
            For each position and policy index, whether that move is legal.
        """
        if len(self) > _FEW:
            return legal_mask(self.bitboards)
        mask = np.zeros((len(self), N_MOVES), dtype=bool)
        for row, board in zip(mask, self.boards, strict=True):
            row[[plies.move_index(move, board.turn) for move in board.legal_moves]] = True
        return mask

    def history(
        self, plies_ago: int
    ) -> tuple[Bitboards, Bool[np.ndarray, " position"], Bool[np.ndarray, " position"]]:
        """Look back at an earlier board of each position's game.

        Args:
            plies_ago: How many half-moves to go back, from 0 to 7.

        Returns:
            The boards from the present mover's side; whether each was a repetition; and whether it
            really is from that long ago. Where it is not, it is the earliest board that is known.
        """
        if plies_ago not in range(HISTORY + 1):
            raise ValueError(f"Positions keep 0 to {HISTORY} earlier plies, not {plies_ago}.")
        back = np.minimum(plies_ago, self._column("n_earlier"))
        earlier = self._plies[self._rows - back]
        boards = Bitboards.from_array(turned(earlier["board"], back))
        return boards, earlier["repeated"], back == plies_ago

    def before_history(self) -> tuple[Bitboards, Bool[np.ndarray, " position"]]:
        """What is known of the time before the earliest board that `history` gives.

        Returns:
            That board from the present mover's side, with the pawn's double step taken back if
            its FEN named an en passant square; and whether it is the start of a game.
        """
        rows = self._history_rows()[:, -1]
        earliest = self._plies[rows]
        boards = turned(before_double_step(earliest).to_array(), self._rows - rows)
        return Bitboards.from_array(boards), earliest["is_start"]

    def move_indices(self, moves: Moves) -> Int[np.ndarray, " position"]:
        """Turn one move in each position into its policy index.

        Args:
            moves: One move for all positions or one for each, as SAN, UCI or `chess.Move` on the
                real board. An integer array or tensor already holds indices, and is only checked.

        Returns:
            The policy index of each position's move. An illegal move is an error.
        """
        moves = moves.cpu().numpy() if hasattr(moves, "cpu") else moves
        if isinstance(moves, np.ndarray) and moves.dtype.kind in "iu":
            return self._checked_indices(moves)
        mask = self.move_mask(moves)
        if (wrong := mask.sum(1) != 1).any():
            raise ValueError(f"Position {wrong.argmax()} needs exactly one move here.")
        return mask.argmax(1)

    def move_mask(
        self, moves: MoveLike | Iterable[MoveLike | Iterable[MoveLike]]
    ) -> Bool[np.ndarray, "position move"]:
        """Mark one or several moves in each position.

        Args:
            moves: One move for all positions, or for each position a move or a list of moves, as
                SAN, UCI or `chess.Move` on the real board. An illegal move is an error.

        Returns:
            For each position and policy index, whether that move was given.
        """
        each = self.one_each(moves, "moves")
        mask = np.zeros((len(self), N_MOVES), dtype=bool)
        for row, (board, given) in enumerate(zip(self.boards, each, strict=True)):
            several = isinstance(given, Iterable) and not isinstance(given, str)
            with about_position(row):
                for move in given if several else [given]:
                    mask[row, plies.move_index(parse_move(board, move), board.turn)] = True
        return mask

    def real_squares(self, squares: Int[np.ndarray, " position"]) -> Int[np.ndarray, " position"]:
        """Turn squares from the mover's side to the real board, or back.

        Args:
            squares: A square for each position, from 0 (a1) to 63 (h8).

        Returns:
            The same squares, with the ranks flipped wherever Black is to move.
        """
        return np.asarray(plies.mover_square(squares, self.white_to_move))

    def move_names(self, indices: Int[np.ndarray, " position"]) -> list[str]:
        """Turn policy indices into moves.

        Args:
            indices: A policy index for each position.

        Returns:
            Each position's move as UCI on the real board, whether or not it is legal.
        """
        return plies.move_names(indices, self.white_to_move)

    def san(self, moves: Moves | None = None) -> list[str | None]:
        """Write moves as players do, in standard algebraic notation (SAN).

        Args:
            moves: One move for all positions, or one for each. By default, the played moves.

        Returns:
            Each position's move, or `None` where no played move is known.

        >>> Positions.from_fens(chess.STARTING_FEN, elo=1500).san("g1f3")
        ['Nf3']
        """
        names = self.moves if moves is None else self.move_names(self.move_indices(moves))
        pairs = zip(self.boards, names, strict=True)
        return [move and board.san(chess.Move.from_uci(move)) for board, move in pairs]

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
        if len(values := list(values)) != len(self):
            raise ValueError(
                f"There are {len(values)} {name} for {len(self)} positions. Give one each."
            )
        return values

    def _checked_indices(self, indices: np.ndarray) -> Int[np.ndarray, " position"]:
        indices = np.array(self.one_each(indices, "moves"), dtype=np.int64)
        known = (indices >= 0) & (indices < N_MOVES)
        legal = known & self.legal_mask()[np.arange(len(self)), indices * known]
        if not legal.all():
            row = legal.argmin()
            if indices[row] == NO_MOVE:
                raise ValueError(f"Position {row} has no played move. Give moves, or leave it out.")
            raise ValueError(f"Position {row}: {indices[row]} is not the index of a legal move.")
        return indices

    def _column(self, name: str) -> np.ndarray:
        return self._plies[name][self._rows]

    def _history_rows(self) -> Int[np.ndarray, "position ply"]:
        back = np.minimum(np.arange(HISTORY + 1), self._column("n_earlier")[:, None])
        return self._rows[:, None] - back
