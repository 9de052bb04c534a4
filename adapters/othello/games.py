"""`Games`: sequences of moves, and the board after each."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int, UInt64

from maialens.board.bitboards import SQUARE, union, unpack
from maialens.board.splits import rows_of_parts
from maialens.files import PathLike
from maialens_adapters.othello import notation, reading, rules
from maialens_adapters.othello.rules import N_MOVES, PADDING, Boards

ByMove = UInt64[np.ndarray, "game 60"]
_GAMES_AT_ONCE = 2048
_HASH_WEIGHTS = np.cumprod(np.full(N_MOVES, 0x9E3779B97F4A7C15, dtype=np.uint64))


class IllegalMoveError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"Game {row}: {problem}")
        self.row, self.problem = row, problem


@dataclass(frozen=True, eq=False, repr=False)
class Games:
    """Whole games or their beginnings. Column t holds move t + 1 and the board after it; columns
    past a game's end hold zeros. Passes are not written. Index it as you would an array.

    >>> games = Games.from_moves(["e6 d6 c3 f3 c4"])
    >>> games.tokens[0, :6].tolist(), games.legal_moves
    ([34, 28, 19, 39, 20, 0], [['b4', 'c6', 'd3', 'e7', 'f4', 'f6']])
    """

    tokens: Int[np.ndarray, "game 60"]
    black: ByMove
    white: ByMove
    legal: ByMove
    """The next player's moves."""
    black_to_move: Bool[np.ndarray, "game 60"]
    game: Int[np.ndarray, " game"]
    """An id, from the moves, that a game's prefixes share."""

    @classmethod
    def random(cls, n_games: int, seed: Any = 0, openings: str = "c4 d3 e6 f5") -> Self:
        """Games in which every move is drawn uniformly from the legal ones, as in the papers."""
        random, first = np.random.default_rng(seed), cls.from_moves(openings.split()).tokens[:, 0]
        allowed = union(rules.DISC_OF[first, None])

        def choose(move: int, boards: Boards) -> np.ndarray:
            options = boards.legal if move else boards.legal & allowed
            return rules.TOKEN_OF[rules.random_square(options, random)] * (options != 0)

        sizes = np.diff([*range(0, n_games, _GAMES_AT_ONCE), n_games])
        return cls.concat(cls._played(size, choose) for size in sizes)

    @classmethod
    def from_tokens(cls, tokens: Any) -> Self:
        """From the models' tokens, [game, move], padded with 0 on the right. Each is checked."""
        tokens = notation.checked_tokens(tokens, N_MOVES)
        tokens = np.pad(tokens, ((0, 0), (0, N_MOVES - tokens.shape[1])))
        games = cls.concat(
            cls._played(len(part), lambda move, _, part=part: part[:, move])
            for part in np.split(tokens, range(_GAMES_AT_ONCE, len(tokens), _GAMES_AT_ONCE))
        )
        games._check_legal()
        return games

    @classmethod
    def are_legal(cls, tokens: Int[np.ndarray, "game 60"]) -> Bool[np.ndarray, " game"]:
        return cls._played(len(tokens), lambda move, _: tokens[:, move])._illegal().sum(1) == 0

    @classmethod
    def from_moves(cls, games: str | Iterable[str | Sequence[str]]) -> Self:
        """From one game or several, each as `"f5d6c3"`, `"F5 D6 C3"` or a list of squares."""
        given = [games] if isinstance(games, str) else games
        return cls.from_tokens(notation.padded([notation.parse_moves(game) for game in given]))

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """A list with a game on each line, Othello PGN, or WTHOR's `.wtb`. Games without moves
        are passed over; anything else that is not a legal game is an error."""
        places, moves = reading.read_games(path)
        try:
            return cls.from_tokens(notation.padded(moves))
        except IllegalMoveError as error:
            raise ValueError(f"{path}, {places[error.row]}: {error.problem}") from None

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        if not (fields := [vars(part).values() for part in parts]):
            raise ValueError("There are no games.")
        return cls(*map(np.concatenate, zip(*fields, strict=True)))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Self:
        if not isinstance(index, slice):
            index = np.atleast_1d(index.cpu() if hasattr(index, "cpu") else index)
            index = index if index.size else slice(0)
        return type(self)(*(field[index] for field in vars(self).values()))

    def __repr__(self) -> str:
        return f"Games({self.moves[0]!r})" if len(self) == 1 else f"Games({len(self):,})"

    def prefix(self, n_moves: int | np.ndarray) -> Self:
        """The first so many moves of each game: one number, or one for each."""
        if np.min(n_moves) < 1:
            raise ValueError("A prefix needs at least one move: the first is never predicted.")
        kept = np.arange(N_MOVES) < np.reshape(n_moves, (-1, 1))
        *by_move, game = vars(self).values()
        return type(self)(*[*(field * kept for field in by_move), game])

    def split(self, *shares: float, seed: int = 0) -> tuple[Self, ...]:
        """Parts of about these relative sizes. Copies and prefixes of a game stay together."""
        return tuple(self[rows] for rows in rows_of_parts(self.game, shares, seed))

    def turned(self, seed: Any = 0) -> Self:
        """Each game under a random one of the four symmetries that keep the start."""
        squares = np.arange(64).reshape(8, 8)
        images = np.stack([squares, squares.T, 63 - squares, 63 - squares.T]).reshape(4, 64)
        table = np.pad(rules.TOKEN_OF[images[:, rules.PLAYABLE]], ((0, 0), (1, 0)))
        symmetry = np.random.default_rng(seed).integers(4, size=(len(self), 1))
        return self.from_tokens(table[symmetry, self.tokens])

    @property
    def moves(self) -> list[str]:
        return ["".join(rules.TOKEN_NAMES[token] for token in row if token) for row in self.tokens]

    @property
    def n_inputs(self) -> Int[np.ndarray, " game"]:
        """How many moves a model reads: all but the one that ends a game."""
        return (self.legal != 0).sum(1)

    @property
    def boards(self) -> Boards:
        """The board at which a model's answer is read: after `n_inputs` moves."""
        last = np.arange(len(self)), self.n_inputs - 1
        black, white, turn = self.black[last], self.white[last], self.black_to_move[last]
        mover, other = np.where(turn, [black, white], [white, black])
        return Boards(mover, other, turn, self.legal[last])

    @property
    def legal_moves(self) -> list[list[str]]:
        """The moves that are legal on `boards`."""
        names = np.array(rules.SQUARE_NAMES)
        return [names[flags].tolist() for flags in unpack(self.boards.legal)]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.tokens.tobytes()).hexdigest()[:16]

    @classmethod
    def _played(cls, n_games: int, choose: Any) -> Self:
        boards, columns = Boards.start(n_games), []
        for move in range(N_MOVES):
            tokens = choose(move, boards)
            boards = boards.after(rules.DISC_OF[tokens])
            columns.append((tokens, boards.black, boards.white, boards.legal, boards.black_to_move))
        tokens, *fields = (np.stack(field).T for field in zip(*columns, strict=True))
        game = (tokens.astype(np.uint64) @ _HASH_WEIGHTS >> 1).astype(np.int64)
        return cls(*[tokens, *(field * (tokens != PADDING) for field in fields), game])

    def _options(self) -> ByMove:
        return np.column_stack([Boards.start(len(self)).legal, self.legal[:, :-1]])

    def _illegal(self) -> Bool[np.ndarray, "game 60"]:
        return (rules.DISC_OF[self.tokens] & self._options() == 0) & (self.tokens != PADDING)

    def _check_legal(self) -> None:
        if (illegal := self._illegal()).any():
            row, move = np.argwhere(illegal)[0]
            names = [
                rules.SQUARE_NAMES[i] for i in np.flatnonzero(SQUARE & self._options()[row, move])
            ]
            raise IllegalMoveError(
                int(row),
                f"move {move + 1}, {rules.TOKEN_NAMES[self.tokens[row, move]]}, is not legal. "
                + (f"These are: {' '.join(names)}." if names else "The game is over."),
            )
