"""What a user types, pastes or opens: moves, a position or games. The library reads them."""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import chess
import numpy as np

import maialens as ml
from maialens.board.notation import MoveError, names_chess960_rooks, parse_move
from maialens.explorer.rules import numbered
from maialens.explorer.view import LONGEST_TITLE, MOST_PLIES, Game, Line

N_GAMES, N_POSITIONS, UNRATED = 100, 40_000, 1500
Found = dict[str, Any]
"""Either `moves` to play from the board, or a `line`, or `games`; and perhaps a `note`."""

_FEN = re.compile(r"(?:(?:[^/\s]+/){4}|startpos).*")
_TAG = re.compile(r"^\s*\[\s*\w", re.MULTILINE)
_COMMENT = re.compile(r"\{[^}]*\}|;.*|\$\d+")
_INNERMOST_VARIATION = re.compile(r"\([^()]*\)")
_NUMBER_OR_RESULT = re.compile(r"\b\d+\s*[.…]+|(?<!\S)(?:1-0|0-1|1/2-1/2|½-½|\*|e\.p\.)(?!\S)")
_ILLEGAL_IN_FILE = re.compile(r"'([^']*)' is (not a legal move|ambiguous) in '([^']*)'.*")


def games_in(positions: ml.Positions) -> list[tuple[Game, int]]:
    """The first games among some positions, each with the ply of the first position given."""
    _, firsts = np.unique(positions.game, return_index=True)
    rows = np.sort(firsts)[:N_GAMES]
    return [_game(positions[positions.game == positions.game[row]]) for row in rows]


def _game(positions: ml.Positions) -> tuple[Game, int]:
    """The first position's history, and then the played moves for as long as they follow."""
    first = positions[:1]
    line = Line.of(first.fens_with_history[0])
    board = line.after(ply := len(line.moves))
    for epd, move in zip(positions.epds, positions.moves, strict=True):
        if move is None or epd != board.epd():
            break
        board.push_uci(move)
    elos = int(first.elo[0]), int(first.opponent_elo[0])
    white, black = elos if first.white_to_move[0] else elos[::-1]
    moves = [move.uci() for move in board.move_stack[:MOST_PLIES]]
    fen, title = line.fen, _title(first)[:LONGEST_TITLE]
    return Game(fen=fen, moves=moves, title=title, white_elo=white, black_elo=black), ply


def _title(position: ml.Positions) -> str:
    try:
        tags = position.meta.iloc[0].dropna()
    except ValueError:
        return ""
    players = " - ".join(str(tags[tag]) for tag in ("White", "Black") if tag in tags)
    result = tags.get("Result", "*")
    return players if result in ("", "*") else f"{players or 'Game'}, {result}"


def read_text(text: str, board: chess.Board) -> Found:
    """Read what was entered under this board."""
    text = text.strip().strip("\"'\ufeff")
    if _FEN.fullmatch(text) and ";" not in text:
        return _read_position(text)
    if not (_FEN.match(text) or _TAG.search(text)):
        return _read_moves(text, board)
    return read_file(text.encode(errors="replace"), ".fen" if _FEN.match(text) else ".pgn")


def _read_moves(text: str, board: chess.Board) -> Found:
    """Moves go on from the board, unless they are plainly a game of their own."""
    text = _COMMENT.sub(" ", text).strip()
    while _INNERMOST_VARIATION.search(text):
        text = _INNERMOST_VARIATION.sub(" ", text)
    words = _NUMBER_OR_RESULT.sub(" ", text).replace(",", " ").split()
    words = [word for word in words if re.search(r"\w", word)]
    if not words:
        raise ValueError("There is no move in that. Type one such as Nf3, or paste a FEN or a PGN.")
    is_numbered_as_game = re.match(r"1\s*\.(?!\.)", text) and len(words) > 1
    if not is_numbered_as_game:
        try:
            return {"moves": _played(board, words)}
        except ValueError:
            if len(words) < 4 or not _opens_a_game(words):
                raise
    game = Game(fen=chess.STARTING_FEN, moves=_played(chess.Board(), words))
    note = f"That was read as a game from the starting position, with ratings of {UNRATED}."
    return {"games": [game.model_dump()], "note": note}


def _read_position(text: str) -> Found:
    given = Line.of(" ".join(text.split()))
    board = given.after(0)
    line = {"fen": given.fen, "moves": _played(board, given.moves)}
    if " altered " in given.fen:
        ml.Positions.from_fens(given.fen, UNRATED)
        return {"line": line}
    if names_chess960_rooks(given.fen):
        raise ValueError("That is a position of Chess960. The networks know standard chess only.")
    line["fen"], rights = board.fen(en_passant="fen"), given.fen.split()[2]
    lost = "".join(one for one in "KQkq" if one in rights and one not in board.castling_xfen())
    note = f"The castling rights {lost} were left out, as the king or the rook is not at home."
    return {"line": line, "note": note if lost else None}


def _opens_a_game(words: list[str]) -> bool:
    try:
        return bool(_played(chess.Board(), words[:4]))
    except ValueError:
        return False


def _played(board: chess.Board, words: list[str]) -> list[str]:
    if len(board.move_stack) + len(words) > MOST_PLIES:
        raise ValueError(f"That is over {MOST_PLIES:,} moves. Give one game.")
    board, moves = board.copy(stack=False), []
    for word in words:
        try:
            board.push(parse_move(board, word))
        except MoveError:
            raise ValueError(_why_not(board, word[:20])) from None
        moves.append(board.peek().uci())
    return moves


def _why_not(board: chess.Board, word: str) -> str:
    """Why a word is not a move on this board."""
    if not any(board.legal_moves):
        return f"The game is over, so {word} cannot be played."
    if not (squares := re.findall("[a-h][1-8]", word.lower())) and word[:1] not in "0Oo":
        return f"{word} is not a move. Type one such as Nf3 or g1f3, or paste a FEN or a PGN."
    piece = word[0] if word[0] in "KQRBN" else "P"
    near = [
        board.san(move)
        for move in board.legal_moves
        if [chess.square_name(move.to_square)] == squares[-1:]
        and str(board.piece_at(move.from_square)).upper() == piece
    ]
    if len(near) > 1:
        return f"{numbered(board, word)} does not say enough. Type {' or '.join(sorted(near))}."
    side = "White" if board.turn else "Black"
    reason = f" {side} is in check." if board.is_check() else ""
    if _lacks_castling_right(board, word):
        reason = (
            f" {side} has no right to castle on that side: the king or the rook has moved, or the "
            "position was given without that right."
        )
    return f"{numbered(board, word)} is not a legal move for {side}.{reason}"


def _lacks_castling_right(board: chess.Board, word: str) -> bool:
    word, rank = word.lower().replace("0", "o").replace("-", ""), "1" if board.turn else "8"
    is_king_at_home = board.king(board.turn) == chess.parse_square(f"e{rank}")
    if word.startswith("ooo") or (is_king_at_home and word == f"e{rank}c{rank}"):
        return not board.has_queenside_castling_rights(board.turn)
    if word.startswith("oo") or (is_king_at_home and word == f"e{rank}g{rank}"):
        return not board.has_kingside_castling_rights(board.turn)
    return False


def read_file(content: bytes, ending: str) -> Found:
    """Read the games of a file that the page has sent, whole, as `from_file` reads them."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        (path := Path(folder, f"games{ending}")).write_bytes(content)
        try:
            positions = ml.Positions.from_file(
                path, filter=None, elo=UNRATED, max_positions=N_POSITIONS, progress=False
            )
        except ValueError as error:
            fault = _in_players_words(str(error), path)
            raise ValueError(f"No game could be read from that. {fault}") from None
    games, report = [game.model_dump() for game, _ in games_in(positions)], positions.report
    assert report is not None
    notes = [f"{len(games)} games were read."] * (len(games) > 1)
    notes += [f"Only the first {N_GAMES} are listed."] * (report.games > N_GAMES)
    skipped = ", ".join(f"{n} {reason}" for reason, n in report.skipped_games.items())
    notes += [_in_players_words(f"Skipped games: {skipped}", path)] * bool(skipped)
    notes += [_in_players_words(fault, path) for fault in report.first_faults.values()]
    return {"games": games, "note": " ".join(notes) or None}


def _in_players_words(message: str, path: Path) -> str:
    if found := _ILLEGAL_IN_FILE.search(message):
        line = re.search(r"line (\d+)", message)
        where = f"In the game at line {line[1]}, " if line else ""
        return where + _why_not(chess.Board(found[3]), found[1])
    message = message.replace(str(path), path.name).replace(f"{path.name}, line", "Line")
    for pattern, words in {
        rf"No positions in {path.name}\W*|Kept 0 positions\W*": "",
        r"Skipped games": "Games left out",
        r"(\d) variant": r"\1 of Chess960 or another variant",
        r"(\d) no moves": r"\1 without moves",
        path.name: "The file",
    }.items():
        message = re.sub(pattern, words, message)
    return f"{message.strip().rstrip('.') or 'It is empty'}."
