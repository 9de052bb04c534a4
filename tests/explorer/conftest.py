"""The explorer in headless Chromium, driven by real keys, clicks, drags and the clipboard."""

import threading
from contextlib import contextmanager

import chess
import pytest
from playwright.sync_api import expect

import maialens as ml
from maialens.explorer.server import Server
from maialens.explorer.session import Session
from maialens.explorer.view import HANGING_ROOK

expect.set_options(timeout=30_000)

NASTY = '<img src=x onerror="alert(1)"></script>'
MOVES = "e4 e5 Nf3 Nc6 Bc4 Nf6 Ng5 d5 exd5 Nxd5 Nxf7 Kxf7 Qf3+ Ke6 Nc3 Ncb4 a3 Nxc2+ Kd1 a5".split()
GAME = '[White "<img src=x onerror=alert(1)>"]\n[Black "B"]\n[WhiteElo "1830"]\n[BlackElo "1240"]\n'
GAME += f"\n{chess.Board().variation_san(map((_board := chess.Board()).push_san, MOVES))} *\n"


@pytest.fixture(scope="package", autouse=True)
def own_names(tmp_path_factory):
    """Names that tests type must not reach the user's own."""
    folder = tmp_path_factory.mktemp("names")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platformdirs.user_data_dir", lambda _: folder)
        patch.setattr("maialens.explorer.network._N_EXAMPLES", 300)
        yield


@contextmanager
def serving(model, *more, port=0, **options):
    loading = [f"model = ml.load_model({model.name!r})"] if isinstance(model, ml.ChessModel) else []
    server = Server(Session(model, *more, loading=loading, n_searched=200, **options), port)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


@pytest.fixture(scope="package")
def server(own_names):
    with serving(ml.load_model("mini", "cpu"), command="maialens explore") as running:
        yield running


@pytest.fixture(scope="package")
def maia3():
    return ml.load_model("maia3-mini", "cpu")


@pytest.fixture
def open_tab(chromium):
    """Opens tabs in a small window, in which no script may fail or reach for another host."""
    window, faults = {"width": 900, "height": 700}, []
    context = chromium.new_context(
        viewport=window, permissions=["clipboard-read", "clipboard-write"]
    )
    local = ("http://127.0.0.1:", "data:", "blob:")
    context.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
    context.on("weberror", lambda error: faults.append(str(error.error)))

    def open_one(url):
        tab = context.new_page()
        tab.goto(url)
        expect(tab.locator("#moves table")).to_be_visible()
        return tab

    yield open_one
    context.close()
    assert faults == []


@pytest.fixture
def tab(open_tab, server):
    return open_tab(server.url)


def position(*moves, fen=HANGING_ROOK, elo=1000, opponent_elo=None):
    board = chess.Board(fen)
    for move in moves:
        board.push_san(move)
    return ml.Positions.from_fens(board, elo, opponent_elo)


def in_game(ply, *more):
    elos = (1240, 1830) if (ply + len(more)) % 2 else (1830, 1240)
    return position(*MOVES[:ply], *more, fen=chess.STARTING_FEN).with_elo(*elos)


def button(tab, name):
    return tab.get_by_role("button", name=name, exact=True)


def press(tab, name):
    button(tab, name).click()


def show(tab, name):
    tab.get_by_role("tab", name=name).click()


def box(tab):
    return tab.get_by_label("Moves, FEN, PGN or link")


def type_in(field, text):
    field.click()
    field.press("Control+A")
    field.press_sequentially(text)
    field.press("Enter")


def enter(tab, text):
    type_in(box(tab), text)


def paste(tab, text):
    tab.bring_to_front()
    tab.evaluate("text => navigator.clipboard.writeText(text)", text)
    box(tab).click()
    for key in ("Control+A", "Control+V"):
        tab.keyboard.press(key)


def clipboard(tab):
    return tab.evaluate("navigator.clipboard.readText()")


def square(tab, name):
    return tab.locator(f"#board [data-square={name}]")


def _centre(tab, name):
    at = square(tab, name).locator("rect").first.bounding_box()
    return at["x"] + at["width"] / 2, at["y"] + at["height"] / 2


def click(tab, name):
    tab.mouse.click(*_centre(tab, name))


def drag(tab, origin, target):
    """From a square, or from a piece of the palette, such as "white rook"."""
    if origin in chess.SQUARE_NAMES:
        tab.mouse.move(*_centre(tab, origin))
    else:
        button(tab, origin).hover()
    tab.mouse.down()
    tab.mouse.move(*_centre(tab, target), steps=3)
    tab.mouse.up()


def signed(value):
    return "0.00" if abs(value) < 0.005 else f"{value:+.2f}".replace("-", "−")  # noqa: RUF001


def expect_moves(tab, *outputs):
    """The list must come to show the first output's top moves, with each output's numbers."""
    every = [out.top_moves(None)[0] for out in outputs]
    for move in list(every[0])[:2]:
        cells = tab.locator(f"#moves[aria-busy=false] [data-move={move}] .share")
        expect(cells).to_have_text([f"{probs[move]:.1%}" for probs in every])
    wins = [f"{out.win_prob.item():.1%}" for out in outputs]
    expect(tab.locator("#win td")).to_have_text(["Win chance", *wins])
