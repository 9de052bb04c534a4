import time
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy import stats

from maialens.board.bitboards import SQUARE, unpack
from maialens_adapters.othello import SQUARE_NAMES, Changes, Games, label_boards, rules
from maialens_adapters.othello.study.refinement import minimum_set
from tests.helpers import shared_file

STEPS = [step for step in product((-1, 0, 1), repeat=2) if any(step)]
RECORDED = (
    "c4c3c2b2a2a1d3a3f5f6e6b4a4f4b3d7f7b5g4h4e3f3c6f8c8a5g2a6e2e8g7h6g8h8c5h1d2e1f1b1d1f2c7g6g1c1g3"
    "d6e7d8h2b8h7g5h5b6b7h3a7"
)


def lines(board, square, colour):
    """Each capturing line from an empty square: the discs that it flips, then the one behind."""
    for down, right in [] if square in board else STEPS:
        line = [(square[0] + down, square[1] + right)]
        while board.get(line[-1]) == -colour:
            line.append((line[-1][0] + down, line[-1][1] + right))
        if len(line) > 1 and line[-1] in board:
            yield line


def moves_of(board, colour):
    return {s for s in product(range(8), repeat=2) if any(lines(board, s, colour))}


def replayed(tokens):
    """On a dictionary, with Black as 1: after each move, the board, who moves and the flips."""
    board, colour = {(3, 3): -1, (4, 4): -1, (3, 4): 1, (4, 3): 1}, 1
    for token in filter(None, tokens):
        square = divmod(int(rules.PLAYABLE[token - 1]), 8)
        flips = {disc for line in lines(board, square, colour) for disc in line[:-1]}
        assert flips
        board = board | dict.fromkeys([square, *flips], colour)
        colour = -colour if moves_of(board, -colour) else colour
        yield board, colour, flips


def squares(flags):
    return {divmod(int(square), 8) for square in np.flatnonzero(flags)}


def test_random_games_labels_and_minimum_sets_agree_with_a_plain_board():
    games = Games.random(2000, seed=5)
    games = Games.concat([games[:12], games[games.n_inputs < 59][:3]])
    colour, side, flipped = (
        label_boards(games, kind).values for kind in ("colour", "side", "flipped")
    )
    needed, n_passes = minimum_set(games), 0
    for g, tokens in enumerate(games.tokens):
        *going_on, (last, mover, _) = replayed(tokens)
        assert not moves_of(last, mover)
        assert len(going_on) == games.n_inputs[g]
        for t, (board, mover, flips) in enumerate(going_on):
            legal, by_parity = moves_of(board, mover), 1 if t % 2 else -1
            assert squares(unpack(games.legal[g])[t]) == legal
            assert games.black_to_move[g, t] == (mover == 1)
            for classes, first in ((colour, 1), (side, by_parity)):
                for number, owner in ((1, first), (2, -first)):
                    assert squares(classes[g, t] == number) == {
                        s for s in board if board[s] == owner
                    }
            assert squares(flipped[g, t]) == flips
            in_lines = {s for move in legal for line in lines(board, move, mover) for s in line}
            assert squares(needed[g, t]) == legal | in_lines
            n_passes += mover != by_parity
    assert n_passes


def test_the_known_numbers_of_positions():
    boards, counts = rules.Boards.start(1), []
    for _ in range(8):
        row, square = unpack(boards.legal).nonzero()
        boards = boards[row].after(SQUARE[square])
        counts.append(len(row))
    assert counts == [4, 12, 56, 244, 1396, 8200, 55092, 390216]


def test_random_moves_are_uniform_and_seeded():
    games = Games.random(6000)
    assert (
        stats.chisquare(list(Counter(moves[:4] for moves in games.moves).values())).pvalue > 0.001
    )
    assert len({moves[:4] for moves in games.moves}) == 12
    assert len(set(games.game)) == len(games)
    assert (
        Games.random(9, seed=1).digest == Games.random(9, seed=1).digest != Games.random(9).digest
    )
    assert set(Games.random(99, openings="d3 e6 f5").tokens[:, 0]) == {27, 34, 41}


def test_tokens_are_the_released_models():
    assert Games.from_moves(RECORDED).tokens[0, :8].tolist() == [20, 19, 18, 10, 2, 1, 27, 3]
    game = Games.from_moves("e6 d6 c3 f3 c4")
    assert game.legal_moves == [["b4", "c6", "d3", "e7", "f4", "f6"]]
    changed = Changes(game, np.array([SQUARE_NAMES.index("e6")]), "flip")
    assert np.array(SQUARE_NAMES)[unpack(changed.legal)[0]].tolist() == [
        "b3",
        "b4",
        "c6",
        "d3",
        "f4",
    ]


@pytest.mark.parametrize("how", ["flip", "erase", "unflip"])
def test_changed_boards_have_a_plain_boards_moves(how):
    changes = Changes.random(Games.random(40).prefix(np.arange(5, 45)), how)
    assert len(changes) > 10
    for tokens, square, legal in zip(
        changes.games.tokens, changes.square, unpack(changes.legal), strict=True
    ):
        *_, (board, mover, flips) = replayed(tokens)
        before, disc = moves_of(board, mover), divmod(int(square), 8)
        assert how != "unflip" or disc in flips
        board |= {disc: -board[disc]}
        after = {s: colour for s, colour in board.items() if how != "erase" or s != disc}
        assert squares(legal) == moves_of(after, mover) != before


def test_prefixes_and_symmetries_are_games_and_stay_in_their_split():
    games = Games.random(200, openings="f5")
    assert (
        Games.from_tokens(games.prefix(9).tokens).legal.tolist() == games.prefix(9).legal.tolist()
    )
    assert set(games.prefix(9).split(0.5, 0.5)[0].game) == set(games.split(0.5, 0.5)[0].game)
    with pytest.raises(ValueError, match="another seed"):
        games.split(0.5, 0.5)[0].split(0.5, 0.5)
    turned = games.turned()
    assert set(turned.tokens[:, 0]) == {20, 27, 34, 41}
    assert (np.bitwise_count(turned.black) == np.bitwise_count(games.black)).all()


def test_every_championship_game_replays():
    games = Games.from_file(shared_file("othello/championship.txt.zst"))
    assert (len(games), np.count_nonzero(games.tokens)) == (137_619, 8_233_188)


@pytest.mark.parametrize(
    ("year", "n_games", "start"), [(1977, 12, "f5d6c3f3f4"), (1978, 8, "f5f4e3f6e6")]
)
def test_wthor_games_end_with_their_stored_scores(year, n_games, start):
    games = Games.from_file(path := shared_file(f"othello/forms/WTH_{year}.wtb"))
    assert (len(games), games.moves[0][:10]) == (n_games, start)
    last = range(n_games), np.count_nonzero(games.tokens, axis=1) - 1
    black, white = (np.bitwise_count(side[last]) for side in (games.black, games.white))
    assert np.where(black > white, 64 - white, black).tolist() == list(path.read_bytes()[22::68])


def test_liveothellos_pgn():
    games = Games.from_file(shared_file("othello/forms/liveothello2011.pgn"))
    assert (len(games), games.moves[0][:8]) == (303, "c4c3d3c5")


TAGS = '[Event "f5 1-0"]\n[Result "3-4"]\n'
FORMS = {
    "plain.txt": "f5d6c3\nc4c3\n",
    "typed.txt": "\ufeff# two games\r\nF5 D6 C3\r\n\r\n1. c4, 2. c3",
    "sheet.csv": '"f5","d6","c3"\nc4;c3;\n,,\n',
    "live.pgn": f"{TAGS}1. f5 d6\n3. c3\n3-4\n\n{TAGS}*\n\n{TAGS}1. c4 c3\n*\n",
    "untagged.pgn": "1. f5 d6\n2. c3\n1. c4 c3\n",
    "odd tags.pgn": '[Source:Id "7"]\nf5 d6 c3\n[Board No "3 [a]"]\nc4 c3\n',
    "wthor.pgn": f"{TAGS}\n1. F5 D6\n2. C3\n\n{TAGS}\n1. C4 C3\n",
    "joined.PGN": f"{TAGS}1.f5 {{a1 is\nbad, 1-0\n}} d6 2.c3 3-4\ufeff{TAGS}1.c4 c3".replace(
        "\n", "\r\n"
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name].encode())
    assert Games.from_file(tmp_path / name).moves == ["f5d6c3", "c4c3"]


@pytest.mark.parametrize("piece", ["f5 d6\n", "{ f5\n", '[a "b] ', "1 ", "1"])
def test_pgn_that_never_ends_a_game_is_refused_in_linear_time(tmp_path, piece):
    (tmp_path / "a.pgn").write_text(piece * (480_000 // len(piece)))
    start = time.process_time()
    with pytest.raises(ValueError, match=r"a\.pgn"):
        Games.from_file(tmp_path / "a.pgn")
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"f5d6\n\nf5a1\n", "line 3: move 2, a1, is not legal. These are: d6 f4 f6"),
        ("a.txt", b"f5 d6 x9", "line 1: 'x9' is not a square"),
        ("a.txt", b"f5 d4", "'d4' is not a square on which"),
        ("a.txt", b"f5 d", "'d' is not a square"),
        ("a.txt", b"f5" * 61, "has 61"),
        ("a.txt", b"e6f4e3f6g5d6e7f5c5a1", "The game is over"),
        ("a.txt", b"\n", "no games"),
        ("a.pgn", TAGS.encode() + b"1. f5 f5", "the game at line 3: move 2"),
        ("a.wtb", bytes(4) + b"\x02" + bytes(11 + 68), "cut off"),
        ("a.wtb", bytes(12) + b"\x0a" + bytes(3), "10 x 10"),
        ("a.wtb", bytes(4) + b"\x01" + bytes(19) + b"\x38\x63" + bytes(58), "game 1: 'i9'"),
    ],
)
def test_what_is_no_game_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Games.from_file(tmp_path / name)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[20, 0, 19]], "not a pass"),
        ([[20, -100]], "-100 is no token"),
        ([[20.0]], "whole numbers"),
    ],
)
def test_tokens_that_are_no_game_are_refused(tokens, message):
    with pytest.raises(ValueError, match=message):
        Games.from_tokens(tokens)
