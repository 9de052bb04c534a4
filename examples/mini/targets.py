"""What Maia-2's auxiliary head is trained to predict."""

import numpy as np
from jaxtyping import Bool, Int

from maialens.board.bitboards import Bitboards, unpack
from maialens.board.legal import legal_mask


def aux_targets(
    boards: Bitboards, move: Int[np.ndarray, " position"]
) -> Bool[np.ndarray, "position aux"]:
    """What the auxiliary head predicts of a move: pieces moved and captured, check, squares left
    and reached (two each in castling), and the legal moves."""
    after = boards.after(move)
    left, reached = boards.mine & ~after.mine, after.mine & ~boards.mine
    captured = boards.theirs & ~after.theirs
    return np.column_stack(
        [
            (boards.by_type & left != 0).T,
            (boards.by_type & captured != 0).T,
            after.flipped().in_check(),
            unpack(left),
            unpack(reached),
            legal_mask(boards),
        ]
    )
