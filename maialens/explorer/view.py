"""All that the user has set. The page holds it and sends it whole, so the server keeps no state."""

from typing import Annotated, Any, Literal

import chess
from pydantic import BaseModel, ConfigDict, Field

import maialens as ml

Square = Annotated[str, Field(pattern="^[a-h][1-8]$")]
Move = Annotated[str, Field(pattern="^([a-h][1-8]){2}[qrbn]?$")]
Rating = Annotated[int, Field(ge=100, le=4000)]
Count = Annotated[int, Field(ge=0)]

HANGING_ROOK = "r1bk3r/pppp1Bpp/5n2/2b5/2Q1P3/8/PPPP1PqP/RNB1K2R w KQ - 0 10"


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class FeatureEdit(_Checked):
    feature: Count
    amount: Annotated[float, Field(ge=-1e6, le=1e6)]
    square: Square | None = None

    def edit(self, sae: Any) -> ml.Edit:
        if sae is None:
            raise ValueError("This view steers a feature, and the explorer has no SAE. Pass one.")
        return ml.add_feature(sae, self.feature, self.amount, **self._where)

    def code(self) -> str:
        where = "".join(f", {axis}={name!r}" for axis, name in self._where.items())
        return f"ml.add_feature(sae, {self.feature}, {self.amount!r}{where})"

    @property
    def _where(self) -> dict[str, Any]:
        return {"square": self.square} if self.square else {}


class HeadEdit(_Checked):
    layer: Count
    head: Count

    def edit(self, sae: Any) -> ml.Edit:
        return ml.edits.zero(("z", self.layer), head=self.head)

    def code(self) -> str:
        return f"ml.edits.zero(('z', {self.layer}), head={self.head})"


class View(_Checked):
    fen: Annotated[str, Field(max_length=120)] = HANGING_ROOK
    """The position before the `moves`."""
    moves: Annotated[list[Move], Field(max_length=1000)] = []
    ply: Count = 0
    """How many of the moves have been played on the board."""
    white_elo: Rating = 1000
    black_elo: Rating = 1000
    edits: Annotated[list[FeatureEdit | HeadEdit], Field(max_length=256)] = []
    move: Move | None = None
    square: Square | None = None
    feature: Count | None = None
    tab: Literal["why", "square", "features", "edits", "keep"] = "why"
    flipped: bool = False
    opponent: Literal["white", "black"] | None = None
    """The side that the model plays, if any."""
    title: Annotated[str, Field(max_length=300)] = ""
    search: Annotated[str, Field(max_length=200)] = ""

    def line(self) -> tuple[chess.Board, list[str]]:
        """The board as it stands, with its history; and all the moves in SAN."""
        (board,) = ml.Positions.from_fens(self.fen, 1500).boards
        shown, names = board.copy(), []
        for played, move in enumerate(map(chess.Move.from_uci, self.moves), start=1):
            if not board.is_legal(move):
                raise ValueError(f"{move} is not a legal move in {board.fen()!r}.")
            names.append(board.san_and_push(move))
            shown = board.copy() if played == min(self.ply, len(self.moves)) else shown
        return shown, names

    def ratings(self, board: chess.Board) -> tuple[int, int]:
        """The mover's, and then the opponent's."""
        both = self.white_elo, self.black_elo
        return both if board.turn else both[::-1]

    def position(self) -> ml.Positions:
        board, _ = self.line()
        return ml.Positions.from_fens(board, *self.ratings(board))

    def code(self, loading: list[str]) -> str:
        """Python that gives the numbers of the list of moves, after these lines have loaded all."""
        board, _ = self.line()
        played = " ".join(move.uci() for move in board.move_stack)
        lines = ["import chess", "import maialens as ml", "", *loading]
        lines += [f"board = chess.Board({board.root().fen()!r})"]
        lines += [f"for move in {played!r}.split():", "    board.push_uci(move)"] * bool(played)
        elo, opponent = self.ratings(board)
        lines += [f"position = ml.Positions.from_fens(board, elo={elo}, opponent_elo={opponent})"]
        lines += ["out = model(position)", "print(out.top_moves(5, san=True), out.win_prob)"]
        if self.edits:
            lines += ["edits = [", *(f"    {edit.code()}," for edit in self.edits), "]"]
            lines += ["steered = ml.steer(model, position, edits)"]
            lines += ["print(steered.top_moves(5, san=True), steered.win_prob)"]
        return "\n".join(lines)


def view_of_game(positions: ml.Positions) -> dict[str, Any]:
    """The start of the first game among some positions, with its moves for as long as they
    follow."""
    game = positions[positions.game == positions.game[0]]
    board, moves = game.boards[0], []
    for epd, move in zip(game.epds, game.moves, strict=True):
        if move is None or epd != board.epd():
            break
        moves.append(move)
        board.push_uci(move)
    elos = int(game.elo[0]), int(game.opponent_elo[0])
    white, black = elos if game.white_to_move[0] else elos[::-1]
    try:
        tags = game[:1].meta.iloc[0].dropna()
    except ValueError:
        tags = {}
    title = " - ".join(str(tags[tag]) for tag in ("White", "Black") if tag in tags)[:300]
    found = {"fen": game.fens[0], "moves": moves[:1000], "ply": 0, "title": title}
    return found | {"white_elo": white, "black_elo": black}
