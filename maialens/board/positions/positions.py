"""Making `Positions`: from text, from files, and from other positions."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Self

import chess
import numpy as np

from maialens.board import plies
from maialens.board.history import Histories
from maialens.board.legal import legal_mask
from maialens.board.notation import BoardLike, about_position
from maialens.board.pasts import past_of
from maialens.board.positions import stored
from maialens.board.positions.moves import Moves, PositionMoves
from maialens.board.ratings import Ratings, checked_ratings
from maialens.board.reading.columns import Columns
from maialens.board.reading.filters import Filter, GameFilter, Speed
from maialens.board.reading.formats import Format, Source, open_source
from maialens.board.reading.stream import read_chunks
from maialens.board.solutions import LineLike, as_column, is_playable, parse_line
from maialens.board.vocabulary import NO_MOVE
from maialens.plumbing.columns import in_common_order
from maialens.plumbing.display import html_of
from maialens.plumbing.files import PathLike

if TYPE_CHECKING:
    import pandas


class Positions(PositionMoves):
    """An immutable batch of chess positions, with their players' ratings and the moves played.

    Make one with `from_fens` or `from_file`. Index it as you would an array, and you get
    `Positions` back. A *policy index* is a move's place among the network's 1,880 outputs.

    >>> positions = Positions.from_fens([chess.STARTING_FEN] * 3, elo=[1100, 1500, 1900])
    >>> positions[positions.elo > 1200].level.tolist()
    [5, 9]
    """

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
                history, and so does a FEN that is followed by `moves` and those moves, as in
                `fens_with_history`. Castling rights that cannot apply are dropped.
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
        fens, elo, opponent_elo, moves, games = in_common_order(
            fens=fens, elo=elo, opponent_elo=opponent_elo, moves=moves, games=games
        )
        pasts, past = [], None
        for index, fen in enumerate([fens] if isinstance(fens, BoardLike) else fens):
            with about_position(index):
                pasts.append(past := past_of(fen, past))
        ratings, n = checked_ratings(elo, len(pasts), "elo"), len(pasts)
        game = np.array([plies.game_id(past.snapshots) for past in pasts], dtype=np.int64)
        histories = Histories.of([(past.snapshots, past.later) for past in pasts])
        positions = cls(histories, ratings, ratings, game, np.full(n, NO_MOVE), _no_best_moves(n))
        if moves is not None:
            positions = replace(positions, _played=positions.move_indices(moves))
        if games is not None:
            ids = map(plies.stable_id, positions.one_each(games, "games"))
            positions = replace(positions, _game=np.fromiter(ids, np.int64))
        return positions.with_elo(elo, opponent_elo)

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
            source: A file of PGN, FENs or EPDs, CSV, Parquet, JSON, or Lichess's puzzles or
                evaluations; text may be `.zst`, `.gz` or `.bz2`. Also a data frame, a
                `chess.pgn.Game`, a game's text, what Lichess's or chess.com's API returns, or a
                list or a pandas column of files or of games.
            filter: `"default"` drops the first 10 plies, and moves made with 30 seconds or less
                where there are clocks. `"maia2"` is Maia-2's own filter, which needs `speed` and
                clocks. `None` keeps every position in which a move was played. Positions that
                are given singly, not as games, are always kept.
            speed: Keep only `"bullet"`, `"blitz"`, `"rapid"` or `"classical"` games.
            balance: In each run of 20,000 games, keep at most 20 per pair of rating levels.
            elo: The rating of players for whom the file has none. Without it, they are skipped.
            max_positions: Stop reading once this many positions are kept.
            interleave: Take a game from each file in turn, so that all count in a partial read.
            format: `"pgn"`, `"fen"`, `"csv"`, `"parquet"`, `"json"` or `"evals"`, if the ending
                does not say.
            columns: For a table, the name of the column that has each role, or `None` if none
                has: `{"opponent_elo": "opp_rating_before"}`. The roles are `board`, `move`,
                `best_moves`, `active_elo`, `opponent_elo`, `white_elo`, `black_elo`, `game_id`,
                `fen_with_history`, `solution_moves` and `movetext`. Those left out are found by
                their usual names.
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
            source: A file of PGN, FENs or EPDs, CSV, Parquet, JSON, or Lichess's puzzles or
                evaluations; text may be `.zst`, `.gz` or `.bz2`. Also a data frame, a
                `chess.pgn.Game`, a game's text, what Lichess's or chess.com's API returns, or a
                list or a pandas column of files or of games.
            filter: `"default"` drops the first 10 plies, and moves made with 30 seconds or less
                where there are clocks. `"maia2"` is Maia-2's own filter, which needs `speed` and
                clocks. `None` keeps every position in which a move was played. Positions that
                are given singly, not as games, are always kept.
            speed: Keep only `"bullet"`, `"blitz"`, `"rapid"` or `"classical"` games.
            balance: In each run of 20,000 games, keep at most 20 per pair of rating levels.
            elo: The rating of players for whom the file has none. Without it, they are skipped.
            max_positions: Stop reading once this many positions are kept.
            interleave: Take a game from each file in turn, so that all count in a partial read.
            format: `"pgn"`, `"fen"`, `"csv"`, `"parquet"`, `"json"` or `"evals"`, if the ending
                does not say.
            columns: For a table, the name of the column that has each role, or `None` if none
                has: `{"opponent_elo": "opp_rating_before"}`. The roles are `board`, `move`,
                `best_moves`, `active_elo`, `opponent_elo`, `white_elo`, `black_elo`, `game_id`,
                `fen_with_history`, `solution_moves` and `movetext`. Those left out are found by
                their usual names.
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

    def with_boards(self, boards: Sequence[BoardLike]) -> Self:
        """Put other boards in place of these, so that results for the two can be paired.

        Args:
            boards: A FEN or a `chess.Board` for each position. It brings its own history, if any.

        Returns:
            Positions of those boards, with these positions' ratings, games, identities and `meta`.
        """
        other = self.from_fens(self.one_each(boards, "boards"), self.elo, self.opponent_elo)
        histories = other._histories.known_as(self.identity)
        return replace(
            other, _histories=histories, _game=self.game, _meta=self._meta, _original=self
        )

    def with_solutions(self, solutions: str | Iterable[LineLike]) -> Self:
        """Give each position a line of moves, as a puzzle has, in place of any that it had.

        Args:
            solutions: For each position, the moves of both sides in turn, as a list or as one text
                of SAN or UCI on the real board; or `None`. A single text serves all positions. An
                illegal move is an error.

        Returns:
            The same positions with these `solutions`. The first move of each becomes the played
            move, as in a file of puzzles.

        >>> Positions.from_fens("startpos", 1500).with_solutions("1. e4 c5 2. Nf3").solutions
        [['e2e4', 'c7c5', 'g1f3']]
        """
        lines, played = [], self.played
        given = zip(self._present_boards(), self.one_each(solutions, "solutions"), strict=True)
        for row, (board, solution) in enumerate(given):
            with about_position(row):
                lines.append(line := parse_line(board, solution))
            if line:
                played[row] = plies.move_index(chess.Move.from_uci(line[0]), board.turn)
        return replace(self, _solutions=as_column(lines), _played=played)

    def with_alterations(self, boards: Sequence[chess.Board]) -> Self:
        """These positions with one piece removed, added or moved, in their histories as well.

        This is the step that `remove_piece`, `move_piece` and `add_piece` share. Prefer those,
        which also check that the result is legal.

        Args:
            boards: Each position's board after its alteration.

        Returns:
            Positions with the same ratings, games, identities, counters and `meta`. Each keeps its
            played move if that is still legal, and its solution if all of that is. It loses its
            best moves.
        """
        boards = self.one_each(boards, "boards")
        present = plies.to_plies([[plies.snapshot(board)] for board in boards])
        for counter in ("halfmove_clock", "fullmove_number"):
            present[counter] = self._column(counter)
        altered = replace(self, _histories=self._histories.altered(present))
        is_legal = legal_mask(altered.bitboards)[range(len(self)), self.played]
        return replace(
            altered,
            _played=np.where(is_legal, self.played, NO_MOVE),
            _best_moves=_no_best_moves(len(self)),
            _solutions=as_column(
                line if is_playable(board, line) else ()
                for board, line in zip(boards, self._lines, strict=True)
            ),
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
            ends the game is an error. After a solution's first move, the rest of it is the
            solution, and its next move is the played one.

        >>> Positions.from_fens(chess.STARTING_FEN, 1200, 1800).push("e4").push("c5").ply.tolist()
        [2]
        """
        indices = self.move_indices(self.played if moves is None else moves)
        after = type(self)(
            self._histories.pushed(indices),
            elo=self.opponent_elo,
            opponent_elo=self.elo,
            _game=self.game,
            _played=np.full(len(self), NO_MOVE),
            _best_moves=_no_best_moves(len(self)),
            _meta=self._meta,
        )
        if self._solutions is None:
            return after
        pairs = zip(self._lines, self.move_names(indices), strict=True)
        return after.with_solutions(line[1:] if line[:1] == (move,) else () for line, move in pairs)

    def without_history(self) -> Self:
        """Drop the earlier boards of each position. Maia-2 cannot tell the difference.

        Returns:
            The positions as a model would see them if it were given their `fens`.
        """
        original = None if self._original is None else self._original.without_history()
        return replace(self, _histories=self._histories.dropped(), _original=original)

    def to_frame(self) -> "pandas.DataFrame":
        """Write the positions as a table that `from_file` reads back, with their histories.

        Returns:
            A data frame with a row for each position, and the columns `board`, `move`,
            `active_elo`, `opponent_elo`, `game_id`, `best_moves` and `fen_with_history`. Puzzles
            also have `solution_moves`.

        >>> frame = Positions.from_fens("startpos moves e4", elo=1500, moves="c5").to_frame()
        >>> frame.loc[0, ["move", "fen_with_history"]].tolist()
        ['c7c5', 'startpos moves e2e4']
        """
        return stored.to_frame(self)

    def save(self, path: PathLike) -> Path:
        """Write the positions, with all that they hold, as a Parquet file with a checksum.

        Args:
            path: The file, usually ending in `.parquet`. Positions that were saved there earlier
                are replaced, and any other file is refused.

        Returns:
            The file's path. `pandas.read_parquet` opens it too.
        """
        return stored.write(self, Path(path).expanduser())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read positions that `save` wrote.

        Args:
            path: The file. A damaged one is an error.

        Returns:
            The positions, with their histories, games, moves, solutions, `meta`, `report` and
            `original`.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Positions.from_fens("startpos moves e4", 1500).save(f"{folder}/a.parquet")
        ...     Positions.load(path).fens_with_history
        ['startpos moves e2e4']
        """
        return stored.read(cls, Path(path).expanduser())

    def _repr_html_(self) -> str:
        return html_of(self)

    def __repr__(self) -> str:
        if len(self) == 1:
            elos = f"elo={self.elo[0]}, opponent_elo={self.opponent_elo[0]}"
            return f"Positions({self.fens[0]!r}, {elos})"
        ratings = f", elo {self.elo.min()}-{self.elo.max()}" if len(self) else ""
        return f"Positions({len(self):,} from {len(np.unique(self.game)):,} games{ratings})"


def _no_best_moves(n_positions: int) -> np.ndarray:
    return np.fromiter(repeat((), n_positions), dtype=object)
