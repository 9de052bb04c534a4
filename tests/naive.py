"""The concepts, written plainly: one python-chess function each, of a board with White to move."""

from functools import partial

import chess


def from_the_mover(board):
    return board if board.turn else board.mirror()


def threatened(board, square):
    white, black = (len(board.attackers(side, square)) for side in (chess.WHITE, chess.BLACK))
    return board.color_at(square) == chess.WHITE and black > white


def heavy_on_open_files(board):
    heavy = board.rooks | board.queens
    return [
        [bool(file & heavy & board.occupied_co[side]) for side in (chess.WHITE, chess.BLACK)]
        for file in chess.BB_FILES
        if not file & board.pawns
    ]


def has_connected_rooks(board):
    rooks = board.pieces(chess.ROOK, chess.WHITE)
    return any(board.attacks(rook) & rooks for rook in rooks)


def has_right_bishop(board):
    def passed(pawn):
        theirs = board.pieces(chess.PAWN, chess.BLACK)
        return not any(
            abs(other % 8 - pawn % 8) <= 1 and other // 8 > pawn // 8 for other in theirs
        )

    def colour(square):
        return (square // 8 + square % 8) % 2

    return any(
        pawn % 8 in (0, 7) and passed(pawn) and colour(bishop) == colour(56 + pawn % 8)
        for pawn in board.pieces(chess.PAWN, chess.WHITE)
        for bishop in board.pieces(chess.BISHOP, chess.WHITE)
    )


def has_mate_threat(board):
    for move in list(board.legal_moves):
        board.push(move)
        mate = board.is_checkmate()
        board.pop()
        if mate:
            return True
    return False


def can_capture(squares, board):
    return any(board.generate_legal_captures(to_mask=squares))


def handed_over(concept, board):
    board = board.mirror()
    board.turn, board.ep_square = chess.WHITE, None
    return concept(board)


def stands_on(square, piece, board):
    return board.piece_at(square) == piece


PER_SIDE = {
    "has_connected_rooks": has_connected_rooks,
    "has_bishop_pair": lambda board: len(board.pieces(chess.BISHOP, chess.WHITE)) == 2,
    "has_control_of_open_file": lambda board: [True, False] in heavy_on_open_files(board),
    "can_capture_queen": lambda board: can_capture(board.queens, board),
    "has_right_bc_ha_promotion": has_right_bishop,
    **{
        f"capture_possible_on_{name}": partial(can_capture, 1 << square)
        for square, name in enumerate(chess.SQUARE_NAMES)
    },
}
CONCEPTS = {
    "in_check": chess.Board.is_check,
    "has_mate_threat": has_mate_threat,
    "has_contested_open_file": lambda board: [True, True] in heavy_on_open_files(board),
    **{f"{name}_mine": concept for name, concept in PER_SIDE.items()},
    **{f"{name}_opponent": partial(handed_over, concept) for name, concept in PER_SIDE.items()},
    **{
        f"{chess.piece_name(kind)}_on_{name}_{side}": partial(
            stands_on, square, chess.Piece(kind, side == "mine")
        )
        for kind in chess.PIECE_TYPES
        for side in ("mine", "opponent")
        for square, name in enumerate(chess.SQUARE_NAMES)
    },
}
