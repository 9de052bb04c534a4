"""What a user does in the explorer, in headless Chromium, against the library's own numbers."""

from xml.etree import ElementTree

import chess
import pytest
from playwright.sync_api import expect

import maialens as ml
from tests.explorer.conftest import enter, expect_moves, press, rook, serving

pytestmark = pytest.mark.slow
NASTY = '<img src=x onerror="alert(1)"></script>'
GAME = f'[White "{NASTY.replace(chr(34), "")}"]\n[WhiteElo "1830"]\n[BlackElo "1240"]\n\n'
GAME += "1. e4 e5 2. Nf3 Nc6 3. Bc4 Nf6 *"


def square(tab, name):
    return tab.locator(f"#board [data-square={name}]")


def after(position, *moves):
    (board,) = position.boards
    for move in moves:
        board.push_san(move)
    return ml.Positions.from_fens(board, position.elo[0])


def signed(value):
    return f"{value:+.2f}".replace("-", "−")  # noqa: RUF001


def test_moves_are_dragged_clicked_typed_and_keyed(tab, mini):
    expect_moves(tab, mini(rook()))
    expect(tab.locator("#board [data-move=c4c5]")).to_be_visible()
    square(tab, "h1").drag_to(square(tab, "f1"), force=True)
    expect_moves(tab, mini(after(rook(), "Rf1")))
    press(tab, "Flip")
    expect(tab.locator("#board text").first).to_have_text("h")
    square(tab, "d7").click(force=True)
    expect(tab.locator("#panel h2")).to_have_text("On d7")
    square(tab, "d6").click(force=True)
    expect_moves(tab, mini(after(rook(), "Rf1", "d6")))
    enter(tab, "d4")
    expect_moves(tab, mini(after(rook(), "Rf1", "d6", "d4")))
    # On the flipped board, these lead from e4 to the knight on f6, and then back to e4.
    tab.locator("#board").focus()
    for key in ("ArrowLeft", "ArrowDown", "ArrowDown", "Enter"):
        tab.keyboard.press(key)
    expect(tab.locator("#panel h2")).to_have_text("On f6")
    for key in ("ArrowRight", "ArrowUp", "ArrowUp", "Enter"):
        tab.keyboard.press(key)
    expect(tab.locator("#line button").last).to_have_text("Nxe4")
    assert tab.evaluate("document.documentElement.scrollHeight <= innerHeight")


def test_pieces_are_set_up_through_impossible_positions(tab, mini):
    press(tab, "Set up")
    square(tab, "e1").click(force=True)
    expect(tab.get_by_role("alert")).to_contain_text("impossible")
    press(tab, "white king")
    square(tab, "d1").click(force=True)
    fen = "r1bk3r/pppp1Bpp/5n2/2b5/2Q1P3/8/PPPP1PqP/RNBK3R w - - 0 10"
    expect_moves(tab, mini(ml.Positions.from_fens(fen, 1000)))
    press(tab, "Turn")
    expect_moves(tab, mini(ml.Positions.from_fens(fen.replace(" w ", " b "), 1000)))


def test_a_pasted_game_is_stepped_through_at_its_players_ratings(tab, mini):
    enter(tab, GAME)
    expect(tab.locator("#title")).to_contain_text("<img src=x")
    press(tab, "Last position")
    expect(tab.locator("#line [aria-current=true]")).to_have_text("Nf6")
    tab.keyboard.press("ArrowLeft")
    fen = "r1bqkbnr/pppp1ppp/2n5/4p3/2B1P3/5N2/PPPP1PPP/RNBQK2R b KQkq - 3 3"
    expect_moves(tab, mini(ml.Positions.from_fens(fen, elo=1240, opponent_elo=1830)))


def test_either_rating_slides_and_the_curves_say_where_the_move_changes(tab, mini):
    tops = [mini(rook(elo)).top_move[0] for elo in ml.LEVEL_ELOS]
    assert tops[0] == "c4c5"
    turn = ml.LEVEL_ELOS[tops.index("h1f1")]
    expect(tab.locator("#changes")).to_have_text(f"The top move is Qxc5, then Rf1 from {turn}.")
    tab.get_by_label("White's rating").fill("1900")
    expect_moves(tab, mini(rook(1900)))
    tab.get_by_label("Move both ratings together").uncheck()
    tab.get_by_label("Black's rating").fill("1100")
    expect_moves(tab, mini(rook(1900, 1100)))


def test_a_move_is_explained_and_its_graph_opens(tab, mini):
    press(tab, "Rf1")
    expect(tab.locator("#panel h2")).to_have_text("Why Rf1?")
    metric = ml.metrics.log_odds("h1f1")
    queen = ml.removal_saliency(mini, rook(), metric).sel(square="g2").mean().item()
    expect(tab.locator("#why-squares td").nth(1)).to_have_text(signed(queen))
    feature = int(tab.locator("#why-features button").first.inner_text().split()[-1])
    without = ml.steer(mini, rook(), ml.scale_feature(ml.load_sae("mini"), feature, 0))
    owed = (metric(mini(rook())) - metric(without)).item()
    expect(tab.locator("#why-features td").nth(1)).to_have_text(signed(owed))
    ((head, row),) = ml.explain_rating(mini, rook(), "h1f1").by("head").top(1).iterrows()
    expect(tab.locator("#rating-heads tr").first).to_have_text(f"head {head}{signed(row['mean'])}")
    press(tab, "Open its graph")
    expect(tab.frame_locator("#graph").locator("h1")).to_contain_text("Rf1")


def test_a_square_shows_its_features_and_where_heads_look(open_tab):
    model, sae = ml.load_model("maia3-mini", "cpu"), ml.load_sae("maia3-mini", "cpu")
    black = after(rook(), "Rf1")
    with serving(model) as server:
        tab = open_tab(server.url)
        enter(tab, "Rf1")
        expect_moves(tab, model(black))
        square(tab, "c5").click(force=True)
        values = ml.feature_activations(model, sae, black, by_place=True)[0, chess.C5]
        first = tab.locator("#on-square td")
        expect(first.nth(0)).to_contain_text(str(values.argmax().item()))
        expect(first.nth(1)).to_have_text(signed(values.max().item()))
        # The network sees Black's squares mirrored.
        weights = model.run_with_cache(black)[1]["pattern", 1][0, 2, chess.C4]
        most = chess.square_name(chess.square_mirror(weights.argmax().item()))
        head = tab.get_by_title("Show head 1.2")
        assert f"{weights.max():.0%}, on {most}" in head.get_attribute("title")
        head.click()
        expect(square(tab, most).locator(".heat")).to_have_attribute("opacity", "0.8")


def test_a_feature_is_found_named_for_good_and_its_board_loads(tab, open_tab, mini):
    tab.get_by_role("tab", name="Features").click()
    tab.get_by_label("Search features").fill("434")
    press(tab, "feature 434")
    tab.get_by_label("Name of this feature").fill(NASTY)
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("kept in")
    fen = tab.locator("#panel figure").first.get_attribute("title")
    tab.locator("#panel figure").first.click()
    tab.get_by_role("tab", name="Keep").click()
    expect(tab.locator("#code")).to_contain_text(fen)
    with serving(mini) as restarted:
        tab = open_tab(restarted.url)
        tab.get_by_role("tab", name="Features").click()
        tab.get_by_label("Search features").fill("onerror")
        expect(tab.locator("#found button")).to_have_text([f"434 {NASTY}"])


def test_edits_act_together_play_on_and_are_kept(tab, open_tab, mini, tmp_path):
    tab.get_by_role("tab", name="Features").click()
    tab.get_by_label("Search features").fill("666")
    press(tab, "feature 666")
    press(tab, "Steer")
    tab.get_by_label("Feature 666").fill("2.5")
    tab.get_by_label("Switch off head 0.3").click()
    edits = [ml.add_feature(ml.load_sae("mini"), 666, 2.5), ml.edits.zero(("z", 0), head=3)]
    expect_moves(tab, mini(rook()), ml.steer(mini, rook(), edits))
    expect(tab.locator("#like")).to_contain_text(str(ml.plays_like(mini, rook(), edits).elo))

    tab.get_by_label("Model plays").select_option("black")
    enter(tab, "a3")
    reply = ml.steer(mini, after(rook(), "a3"), edits).top_moves(1, san=True)[0]
    now = after(rook(), "a3", *reply)
    expect_moves(tab, mini(now), ml.steer(mini, now, edits))

    tab.get_by_role("tab", name="Keep").click()
    exec(tab.locator("#code").input_value(), names := {})
    expect_moves(tab, names["out"], names["steered"])
    expect_moves(open_tab(tab.locator("#link").input_value()), names["out"], names["steered"])
    with tab.expect_download() as download:
        press(tab, "Save the board as SVG")
    picture = ElementTree.parse(download.value.path())
    used = [use.get("href") for use in picture.iterfind(".//{*}use")]
    assert len(used) == len(now.boards[0].piece_map())
    assert {f"#{one.get('id')}" for one in picture.iter()} >= set(used)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8/8/8/8/8/8/8/8 w - - 0 1", "impossible"),
        ("Ke3", "not a legal move"),
        ("1. e4 e5 2. Ke3 Nc6 *", "Ke3"),
        ("e4 " * 40_000, "100,000 characters"),
        ("http://127.0.0.1/#%7B%22fen", "cut off"),
    ],
    ids=["fen", "move", "pgn", "size", "link"],
)
def test_bad_input_is_named_and_nothing_is_lost(tab, mini, text, message):
    enter(tab, text)
    expect(tab.get_by_role("alert")).to_contain_text(message)
    expect(tab.get_by_role("alert")).to_be_in_viewport()
    assert tab.get_by_label("Move, FEN, PGN or link").input_value() == text
    expect_moves(tab, mini(rook()))


def test_a_mate_says_so_and_two_tabs_keep_apart(tab, open_tab, server, mini):
    other = open_tab(server.url)
    enter(other, "1. f3 e5 2. g4 Qh4# 0-1")
    expect(other.locator("#line button")).to_have_count(4)
    press(other, "Last position")
    expect(other.locator("#moves")).to_contain_text("Checkmate")
    tab.get_by_label("White's rating").fill("1500")
    expect_moves(tab, mini(rook(1500)))


def test_a_lost_server_is_named_and_its_link_opens_in_the_next(open_tab, server, mini):
    with serving(mini) as brief:
        tab = open_tab(brief.url)
        enter(tab, "Rf1")
        expect_moves(tab, mini(after(rook(), "Rf1")))
    press(tab, "Previous position")
    expect(tab.get_by_role("alert")).to_contain_text("does not answer")
    enter(later := open_tab(server.url), tab.url)
    expect_moves(later, mini(after(rook(), "Rf1")))


def test_a_late_answer_never_replaces_a_newer_one(tab):
    expect(tab.locator("#panel h2")).to_have_text("Why Qxc5?")
    held = []
    tab.route("**/ask/why", lambda route: held.append(route))
    with tab.expect_request("**/ask/why"):
        press(tab, "Rf1")
    square(tab, "e4").click(force=True)
    expect(tab.locator("#panel h2")).to_have_text("On e4")
    with tab.expect_request_finished(lambda request: request.url.endswith("why")):
        held[0].continue_()
    tab.wait_for_timeout(200)
    assert tab.locator("#panel h2").inner_text() == "On e4"
