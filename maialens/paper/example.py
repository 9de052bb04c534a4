"""One held-out position, before and after steering (as in the paper's figure 5)."""

from dataclasses import dataclass

import chess

from maialens import LEVEL_ELOS, HookedMaia, steer
from maialens.paper.boosting import Boosting, boost
from maialens.paper.cases import Cases
from maialens.paper.threat_features import ThreatFeatures


@dataclass(frozen=True)
class Example:
    fen: str
    square: str
    """On the real board."""
    piece: str
    feature: int
    before: dict[str, float]
    """Level 0's likeliest moves."""
    after: dict[str, float]


def worked_example(
    model: HookedMaia, features: ThreatFeatures, cases: Cases, boosting: Boosting
) -> Example | None:
    """Of the positions fixed at level 0, the one that changes most; pawns come last."""
    fixed = boosting.feature.fixed.sel(level=0, run=0, strength=boosting.strength).values == 1
    if not fixed.any():
        return None
    cases = cases[fixed]
    weak, feature = cases.positions.with_elo(LEVEL_ELOS[0]), features.by_square[cases.square]
    before, after = model(weak), steer(model, weak, boost(features.sae, feature, boosting.strength))
    gains = (after.prob(after.top_move) - before.prob(after.top_move)).tolist()
    squares = weak.real_squares(cases.square).tolist()
    pieces = [
        board.piece_type_at(square) or chess.PAWN
        for board, square in zip(weak.boards, squares, strict=True)
    ]
    row = max(range(len(cases)), key=lambda row: (pieces[row] != chess.PAWN, gains[row]))
    return Example(
        weak.fens[row],
        chess.square_name(squares[row]),
        chess.piece_name(pieces[row]),
        int(feature[row]),
        before[row].top_moves(3)[0],
        after[row].top_moves(3)[0],
    )
