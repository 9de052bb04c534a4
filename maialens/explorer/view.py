"""All that the user has set. The page holds it and sends it, so the server keeps no state."""

from typing import Annotated, Any, Literal

import chess
from pydantic import BaseModel, ConfigDict, Field

import maialens as ml
from maialens.explorer.rules import board_from, numbered

Square = Annotated[str, Field(pattern="^[a-h][1-8]$")]
Move = Annotated[str, Field(pattern="^([a-h][1-8]){2}[qrbn]?$")]
Rating = Annotated[int, Field(ge=100, le=4000)]
Count = Annotated[int, Field(ge=0)]
NetworkIndex = Literal[0, 1]

HANGING_ROOK = "r1bk3r/pppp1Bpp/5n2/2b5/2Q1P3/8/PPPP1PqP/RNB1K2R w KQ - 0 10"
MOST_PLIES, LONGEST_TITLE = 2000, 300


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class FeatureEdit(_Checked):
    feature: Count
    amount: Annotated[float, Field(ge=-1e6, le=1e6)]
    square: Square | None = None
    off: bool = False
    """Whether the feature is set to 0, instead of being raised by the amount."""
    network: NetworkIndex = 0

    def edit(self, sae: Any) -> ml.Edit:
        if sae is None:
            raise ValueError(
                "This view steers a feature, and the explorer has no SAE. Start it with one, or "
                "remove the edit under Edits."
            )
        if self.off:
            return ml.scale_feature(sae, self.feature, 0, **self._where)
        return ml.add_feature(sae, self.feature, self.amount, **self._where)

    def code(self, sae: str) -> str:
        where = "".join(f", {axis}={name!r}" for axis, name in self._where.items())
        call, number = ("scale_feature", 0) if self.off else ("add_feature", self.amount)
        return f"ml.{call}({sae}, {self.feature}, {number!r}{where})"

    @property
    def _where(self) -> dict[str, Any]:
        return {"square": self.square} if self.square else {}


class HeadEdit(_Checked):
    layer: Count
    head: Count
    network: NetworkIndex = 0

    def edit(self, sae: Any) -> ml.Edit:
        return ml.edits.zero(("z", self.layer), head=self.head)

    def code(self, sae: str) -> str:
        return f"ml.edits.zero(('z', {self.layer}), head={self.head})"


class Line(_Checked):
    """A position, and moves from it."""

    fen: Annotated[str, Field(max_length=12_000)] = HANGING_ROOK
    """A FEN; or for an altered position, whose history is no list of moves, its text from
    `Positions.fens_with_history`."""
    moves: Annotated[list[Move], Field(max_length=MOST_PLIES)] = []

    @classmethod
    def of(cls, text: str) -> "Line":
        """The line that leads to a position, from its text in `Positions.fens_with_history`."""
        before, altered, rest = text.rpartition(" altered ")
        start, _, moves = rest.partition(" moves ")
        fen = chess.STARTING_FEN if start == "startpos" else before + altered + start
        return Line.model_construct(fen=fen, moves=moves.replace("moves", "").split())

    def text(self, n_plies: int) -> str:
        """The position after some of the moves, with its history, for `Positions.from_fens`."""
        return " moves ".join(filter(None, [self.fen, " ".join(self.moves[:n_plies])]))

    def after(self, n_plies: int) -> chess.Board:
        """The board after some of the moves, which are its history."""
        board = board_from(self.fen.rpartition(" altered ")[2])
        for move in map(chess.Move.from_uci, self.moves[:n_plies]):
            if not board.is_legal(move):
                raise ValueError(f"{numbered(board, move.uci())} is not a legal move.")
            board.push(move)
        return board


class Game(Line):
    """A game that was loaded."""

    title: Annotated[str, Field(max_length=LONGEST_TITLE)] = ""
    white_elo: Rating = 1500
    black_elo: Rating = 1500


class View(Line):
    """Its own `fen` and `moves` are the line on the board: the game, or a variation."""

    ply: Count = 0
    """How many of the moves have been played on the board."""
    game: Game | None = None
    left_at: Count = 0
    """The ply at which the board last left the game."""
    variations: Annotated[list[Line], Field(max_length=20)] = []
    """Lines that were on the board before, other than the game."""
    white_elo: Rating = 1000
    black_elo: Rating = 1000
    other_elo: Rating = 2000
    """The rating with which the strip over the game compares."""
    edits: Annotated[list[FeatureEdit | HeadEdit], Field(max_length=512)] = []
    network: NetworkIndex = 0
    """The network that the tabs are about, and that plays."""
    move: Move | None = None
    square: Square | None = None
    head: tuple[Count, Count] | None = None
    """The layer and the head whose attention is on the board."""
    feature: Count | None = None
    tab: Literal["why", "square", "features", "edits", "keep"] = "why"
    flipped: bool = False
    opponent: Literal["white", "black"] | None = None
    """The side that the model plays, if any."""
    title: Annotated[str, Field(max_length=LONGEST_TITLE)] = ""
    """A caption for the line on the board."""
    search: Annotated[str, Field(max_length=200)] = ""

    def board(self) -> chess.Board:
        return self.after(self.ply)

    def ratings(self, board: chess.Board) -> tuple[int, int]:
        """The mover's, and then the opponent's."""
        both = self.white_elo, self.black_elo
        return both if board.turn else both[::-1]

    def position(self) -> ml.Positions:
        board = self.board()
        if not any(board.legal_moves):
            raise ValueError("The game is over, so the model has no move to show.")
        return ml.Positions.from_fens(self.text(self.ply), *self.ratings(board))

    def at_ratings(self, elos: list[int]) -> ml.Positions:
        """The position at each of some ratings of the mover. An equal opponent stays equal."""
        position = self.position()
        opponent = None if self.white_elo == self.black_elo else position.opponent_elo[0]
        return position[[0] * len(elos)].with_elo(elos, opponent)

    def edits_of(self, network: int) -> list[FeatureEdit | HeadEdit]:
        return [edit for edit in self.edits if edit.network == network]

    def code(self, loading: list[str], n_networks: int) -> str:
        """Python that gives the numbers of the list of moves, after these lines have loaded all."""
        elo, opponent = self.ratings(self.board())
        lines = ["import maialens as ml", "", *loading, f"text = {self.text(self.ply)!r}"]
        lines += [f"position = ml.Positions.from_fens(text, elo={elo}, opponent_elo={opponent})"]
        for network, n in enumerate(SUFFIXES[:n_networks]):
            lines += [f"out{n} = model{n}(position)", _printing(f"out{n}")]
            if edits := self.edits_of(network):
                lines += [f"edits{n} = [", *(f"    {one.code(f'sae{n}')}," for one in edits), "]"]
                lines += [f"steered{n} = ml.steer(model{n}, position, edits{n})"]
                lines += [_printing(f"steered{n}")]
        return "\n".join(lines)


SUFFIXES = ("", "2")
"""How the names of each network's variables end, in the code that the explorer writes."""


def _printing(output: str) -> str:
    return f"print({output}.top_moves(5, san=True), {output}.win_prob)"
