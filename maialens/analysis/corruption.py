"""A corrupt twin for each position, to patch against, after Jenner et al. (2024).

1. Legal changes of one piece that keep the move legal are run: all the removals and, where none of
   those works, those of the other changes that the input's gradient expects to hurt it most.
2. A change works if the move's probability falls below a limit.
3. Of those, the least is the one that best preserves a policy: the model's own over the *other*
   moves, or all of a second network's.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

import chess
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.analysis.roles import Role
from maialens.board.counterfactuals import Kind, check_kinds, from_lowest_value
from maialens.board.positions import Moves, Positions
from maialens.hooks.indexing import Index, flags_along
from maialens.hooks.runs import PASSES_FOR_GRADIENTS, Runs, by_chunk
from maialens.measure.labels import Rule
from maialens.model.chess_model import SQUARES, ChessBatch, ChessModel, ChessOutput, require_chess
from maialens.plumbing.progress import progress_bar

Accept = Callable[[ChessOutput, ChessOutput], Bool[Tensor, " candidate"]]
"""From the model's outputs before and after some changes, to whether each change may be used."""
_Candidates = list[tuple[int, chess.Board]]
"""Altered boards, each with the row of the position that it was made from."""

_POSITIONS_AT_ONCE, _CANDIDATES_AT_ONCE = 256, 1024


@torch.no_grad()
def corrupt(
    model: ChessModel[Any, Any],
    positions: Positions,
    moves: Moves | None = None,
    *,
    below: float = 0.1,
    kinds: Sequence[Kind] = ("remove", "move", "add"),
    protect: Index | Rule | None = None,
    keep_solution: bool = False,
    judge: ChessModel[Any, Any] | None = None,
    accept: Accept | None = None,
    tries: int | None = 12,
) -> Positions:
    """Find for each position a small change of one piece after which the model drops a move.

    The move stays legal, and its own piece stays where it is. The pairs are picked for the gap that
    the model shows, so score a patch as a share of that gap.

    Args:
        model: The model.
        positions: The positions to alter.
        moves: One move for all positions, or one for each. By default, the played moves.
        below: The model has dropped the move when it gives it less probability than this.
        kinds: The kinds of change to try, in order. A later kind is tried only where the earlier
            ones fail. There are some 20 ways to `"remove"` a piece, and hundreds of the others.
        protect: Squares that must stay as they are, given as a role is: a concept such as
            `"solution"`, a set of squares for all positions, or a list or a mask for each.
        keep_solution: Keep every move of each position's solution legal.
        judge: A second network, usually a weaker one. Of the changes that work, the one that least
            alters its policy is taken. By default, that is the model's policy over the other moves.
        accept: A further condition on the changes that work. It gets the model's outputs before and
            after them, and returns a flag for each: `lambda old, new: new.value < old.value - 0.1`.
        tries: The most ways to move a piece, and to add one, that are run in a position. They are
            those that should lower the move most, by the gradient. With `None` all are run, as the
            removals always are, and no gradient is needed, which suits hooks that have none.

    Returns:
        The altered positions. Their `original` holds those that they were made from, and their
        `skipped` says which rows have no such change, or had a move that was unlikely already. The
        concept `altered` gives the squares that changed.

    >>> altered = corrupt(model, positions[:5], kinds=["remove"])
    >>> before, after = (model(some).prob(altered.moves) for some in (altered.original, altered))
    >>> bool(before.min() > 0.1 > after.max())
    True
    """
    require_chess(model, "corrupt")
    if judge is not None:
        require_chess(judge, "corrupt's judge")
    if not 0 < below < 1:
        raise ValueError(f"below={below} must be a probability between 0 and 1.")
    if tries is not None and tries < 1:
        raise ValueError(f"tries={tries} would try nothing. Pass None to try every change.")
    if keep_solution and not all(positions.solutions):
        raise ValueError(
            f"Position {positions.solutions.index([])} has no solution to keep. Leave it out, or "
            "give it one with positions.with_solutions(...)."
        )
    kinds = [kinds] if isinstance(kinds, str) else kinds  # type: ignore[list-item]
    check_kinds(kinds)
    indices = positions.move_indices(positions.played if moves is None else moves)
    protected = np.zeros((len(positions), 64), dtype=bool)
    if protect is not None and len(positions):
        batch = model.to_tokens(positions)
        protected |= flags_along(
            SQUARES, Role("protect", protect, SQUARES, batch).each, batch
        ).numpy()

    search = _Search(model, below, kinds, keep_solution, judge, accept, tries)
    outcomes: list[chess.Board | str] = []
    with progress_bar("Corrupting", len(positions), "position") as bar:
        for start in range(0, len(positions), _POSITIONS_AT_ONCE):
            rows = slice(start, start + _POSITIONS_AT_ONCE)
            outcomes += search.outcomes(positions[rows], indices[rows], protected[rows])
            bar.update(len(outcomes) - start)
    boards = {row: one for row, one in enumerate(outcomes) if not isinstance(one, str)}
    skipped = {row: one for row, one in enumerate(outcomes) if isinstance(one, str)}
    return replace(positions[list(boards)].with_alterations([*boards.values()]), skipped=skipped)


@dataclass(frozen=True)
class _Search:
    """The arguments of `corrupt` that are the same for all positions."""

    model: ChessModel[Any, Any]
    below: float
    kinds: Sequence[Kind]
    keep_solution: bool
    judge: ChessModel[Any, Any] | None
    accept: Accept | None
    tries: int | None

    def outcomes(
        self,
        positions: Positions,
        moves: Int[np.ndarray, " position"],
        protected: Bool[np.ndarray, "position 64"],
    ) -> list[chess.Board | str]:
        """Each position's altered board, or the reason why it has none."""
        clean, names = self.model(positions), positions.move_names(moves)
        before = clean.prob(moves).tolist()
        judged = clean if self.judge is None else self.judge(positions)
        boards, solutions = positions.without_history().boards, positions.solutions

        def candidates(row: int, kind: Kind, slopes: np.ndarray) -> _Candidates:
            lines = [[names[row]], solutions[row]] if self.keep_solution else [[names[row]]]
            squares = set(np.flatnonzero(protected[row]).tolist())
            altered = from_lowest_value(boards[row], kind, slopes, squares, lines)
            return [(row, board) for board in islice(altered, self._tries(kind))]

        found: dict[int, chess.Board | None] = {}
        for kind in self.kinds:
            rows = [row for row, p in enumerate(before) if p >= self.below and not found.get(row)]
            if not rows:
                break
            slopes = np.zeros((len(rows), 12, 64))
            if self._tries(kind):
                slopes = _slopes(self.model, positions[rows], moves[rows])
            for group in _in_groups(map(candidates, rows, repeat(kind), slopes)):
                found |= self._least_changes(group, clean, judged, moves)

        def reason(row: int) -> str:
            if before[row] < self.below:
                return f"The model gives {names[row]} only {before[row]:.1%} as it is."
            goal = f"{names[row]} below {self.below:.0%}"
            if row in found:
                return f"Some changes bring {goal}, but accept= refused them all."
            limits = {"protect=": protected[row].any(), "keep_solution=": self.keep_solution}
            given = " and ".join(name for name, is_set in limits.items() if is_set)
            among = f", among those allowed by {given}" if given else ""
            return (
                f"No way to {' or '.join(self.kinds)} a piece was found that brings {goal}{among}."
            )

        return [found.get(row) or reason(row) for row in range(len(positions))]

    def _tries(self, kind: Kind) -> int | None:
        return None if kind == "remove" else self.tries

    def _least_changes(
        self,
        candidates: _Candidates,
        clean: ChessOutput,
        judged: ChessOutput,
        moves: Int[np.ndarray, " position"],
    ) -> dict[int, chess.Board | None]:
        """For each row in which some candidates work, the best, or `None` if none is accepted."""
        rows = np.array([row for row, _ in candidates])
        out = self.model(clean.positions[rows].with_alterations([board for _, board in candidates]))
        move = torch.from_numpy(moves[rows, None]).to(out.legal.device)
        works = np.flatnonzero((out.probs.gather(1, move) < self.below).cpu().numpy())
        found: dict[int, chess.Board | None] = dict.fromkeys(rows[works].tolist())
        if self.accept and len(works):
            accepted = torch.as_tensor(self.accept(clean[rows[works]], out[works])).cpu().numpy()
            if accepted.dtype != bool or accepted.shape != works.shape:
                raise ValueError("accept must return True or False for each position that it gets.")
            works = works[accepted]
        if not len(works):
            return found
        if self.judge is None:
            pair = (
                x.legal_logits.scatter(1, move[works], -1e30)
                for x in (clean[rows[works]], out[works])
            )
        else:
            pair = (x.legal_logits for x in (judged[rows[works]], self.judge(out.positions[works])))
        distances = _jensen_shannon(*(logits.softmax(-1) for logits in pair)).cpu().numpy()
        # The least comes last, so it is the one that stays in the dict.
        return found | dict(candidates[i] for i in works[np.argsort(-distances, kind="stable")])


def _slopes(
    model: ChessModel[Any, Any], positions: Positions, moves: Int[np.ndarray, " position"]
) -> Float[np.ndarray, "position 12 64"]:
    """The gradient of each move's log-probability by each piece's presence on each square, summed
    over the boards of the history."""

    def work(runs: Runs[ChessBatch]) -> Tensor:
        batch, point = runs.batch, runs.call.point(model.input_point.name)
        move = torch.from_numpy(moves[runs.rows, None]).to(batch.legal.device)
        slopes = runs.gradients([point], lambda out: out.log_probs.gather(1, move)[:, 0])[point]
        of_pieces = replace(batch, planes=torch.ones_like(batch.planes)).piece_inputs
        return slopes[of_pieces].view(len(batch), -1, 12, 64).sum(1).float()

    call = model.new_call().holding(PASSES_FOR_GRADIENTS)
    try:
        return by_chunk(call, model.to_tokens(positions), work).cpu().numpy()
    except (ValueError, RuntimeError) as error:
        error.add_note("With tries=None, corrupt runs every change and needs no gradient.")
        raise


def _in_groups(by_position: Iterable[_Candidates]) -> Iterator[_Candidates]:
    """The candidates of whole positions, joined into groups that fill several batches."""
    group: _Candidates = []
    for candidates in by_position:
        group += candidates
        if len(group) >= _CANDIDATES_AT_ONCE:
            yield group
            group = []
    if group:
        yield group


def _jensen_shannon(p: Float[Tensor, "n move"], q: Float[Tensor, "n move"]) -> Float[Tensor, " n"]:
    entropy = torch.special.entr
    return (entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2).sum(-1)
