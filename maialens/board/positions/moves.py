"""Moves in positions, between their names on the real board and the policy's indices."""

from collections.abc import Iterable

import chess
import numpy as np
from jaxtyping import Bool, Int

from maialens.board import plies
from maialens.board.legal import legal_mask
from maialens.board.notation import MoveLike, about_position, parse_move
from maialens.board.positions.boards import PositionBoards
from maialens.board.vocabulary import N_MOVES, NO_MOVE

_FEW = 3
"""For up to this many boards, python-chess lists moves faster than arrays do."""

Moves = MoveLike | Iterable[MoveLike] | np.ndarray
"""One move for all positions, or one for each: SAN, UCI or `chess.Move`, on the real board. An
integer array or tensor holds policy indices."""


class PositionMoves(PositionBoards):
    """The members of `Positions` that are about moves."""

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
    def played(self) -> Int[np.ndarray, " position"]:
        """The policy index of each move that was played; -1 where none is known."""
        return self._played.copy()

    @property
    def best_moves(self) -> list[list[str]]:
        """Each position's best moves as UCI, from an EPD's `bm`, a puzzle or an evaluation.

        The list is empty where the file gave none.
        """
        return [list(moves) for moves in self._best_moves]

    @property
    def solutions(self) -> list[list[str]]:
        """Each puzzle's whole solution as UCI on the real board: the mover's move, the reply, and
        so on. The list is empty where there is none.

        The concepts `solution_1_to`, `solution_3_from` and so on give these moves' squares.
        """
        return list(map(list, self._lines))

    @property
    def last_moves(self) -> list[str | None]:
        """The opponent's move that led to each position, as UCI; `None` where it has no history.

        >>> ml.Positions.from_fens(["startpos moves e4 c5", "startpos"], elo=1500).last_moves
        ['c7c5', None]
        """
        before = self._histories.earlier(np.array([1]))[:, 0]
        names = plies.move_names(before["move"], before["white"])
        return [
            name if n else None for name, n in zip(names, self._column("n_earlier"), strict=True)
        ]

    def legal_mask(self) -> Bool[np.ndarray, "position move"]:
        """Find the legal moves of every position.

        Returns:
            For each position and policy index, whether that move is legal.
        """
        if len(self) > _FEW:
            return legal_mask(self.bitboards)
        mask = np.zeros((len(self), N_MOVES), dtype=bool)
        for row, board in zip(mask, self._present_boards(), strict=True):
            row[[plies.move_index(move, board.turn) for move in board.legal_moves]] = True
        return mask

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
        for row, (board, given) in enumerate(zip(self._present_boards(), each, strict=True)):
            several = isinstance(given, Iterable) and not isinstance(given, str)
            with about_position(row):
                for move in given if several else [given]:
                    mask[row, plies.move_index(parse_move(board, move), board.turn)] = True
        return mask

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

        >>> ml.Positions.from_fens(chess.STARTING_FEN, elo=1500).san("g1f3")
        ['Nf3']
        """
        names = self.moves if moves is None else self.move_names(self.move_indices(moves))
        pairs = zip(self._present_boards(), names, strict=True)
        return [move and board.san(chess.Move.from_uci(move)) for board, move in pairs]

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
