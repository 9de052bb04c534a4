"""Moves, games and links in the explorer, against the library's own numbers."""

import chess
import pytest
from playwright.sync_api import expect

import maialens as ml
from maialens.model.maia import OpeningWarning
from tests.explorer.conftest import (
    GAME,
    MOVES,
    box,
    button,
    click,
    clipboard,
    drag,
    enter,
    expect_moves,
    in_game,
    paste,
    position,
    press,
    serving,
    show,
    square,
    type_in,
)

pytestmark = pytest.mark.slow


def test_moves_are_dragged_clicked_typed_and_keyed(tab, mini):
    expect(tab.locator("#board [data-move=c4c5]")).to_be_visible()
    drag(tab, "h1", "f1")
    expect_moves(tab, mini(position("Rf1")))
    expect(square(tab, "h1").locator(".last")).to_be_visible()
    press(tab, "Flip")
    click(tab, "d7")
    click(tab, "d6")
    expect_moves(tab, mini(position("Rf1", "d6")))
    enter(tab, "11. d4! Bb4+ c3")
    expect_moves(tab, mini(position("Rf1", "d6", "d4", "Bb4+", "c3")))
    tab.keyboard.press("Tab")
    expect(button(tab, "Open file")).to_be_focused()
    # On the flipped board, these lead from e4 to the knight on f6, and then back to e4.
    tab.locator("#board").focus()
    for key in "Enter Left Down Down Enter Right Up Up Enter".split():
        tab.keyboard.press(key if key == "Enter" else f"Arrow{key}")
    expect(tab.locator("#variation button").last).to_have_text("Nxe4")
    expect(tab.locator("#moves")).to_have_attribute("aria-busy", "false")
    tab.locator("#moves .quiet").first.dblclick(delay=150)
    expect(tab.locator("#moves")).to_have_attribute("aria-busy", "false")
    expect(tab.locator("#variation button")).to_have_count(7)
    assert tab.evaluate("document.documentElement.scrollHeight <= innerHeight")


def test_back_and_undo_both_go_back_and_browsing_keeps_redo(tab):
    def expect_line(*moves):
        expect(tab.locator("#variation button")).to_have_text(moves)

    drag(tab, "h1", "f1")
    enter(tab, "d6")
    expect_line("10. Rf1", "d6")
    press(tab, "Undo")
    expect_line("10. Rf1")
    for _ in range(2):
        tab.go_back()
        expect_line()
    show(tab, "Features")
    tab.locator("#active button").first.click()
    press(tab, "← All features")
    tab.go_forward()
    expect_line("10. Rf1")
    press(tab, "Redo")
    expect_line("10. Rf1", "d6")
    tab.reload()
    expect_line("10. Rf1", "d6")
    tab.go_back()
    expect_line("10. Rf1")


def test_a_game_is_shown_whole_and_outlives_its_variations(open_tab, maia3):
    with serving(maia3) as server:
        tab = open_tab(server.url)
        paste(tab, f"{GAME}\n\n")
        expect(tab.locator("#title")).to_contain_text("<img src=x")
        expect(tab.locator("#line button")).to_have_count(len(MOVES))

        plies = ml.Positions.concat(map(in_game, range(len(MOVES))))
        tops = zip(maia3(plies).top_move, maia3(plies.with_elo(1000)).top_move, strict=True)
        differing = [ply for ply, (own, other) in enumerate(tops) if own != other]
        expect(tab.locator("#strip[aria-busy=false] .differs")).to_have_count(len(differing))
        tab.locator("#strip .differs").last.click()
        expect_moves(tab, maia3(marked := in_game(differing[-1])))
        own, other = (marked.san(maia3(one).top_move)[0] for one in (marked, marked.with_elo(1000)))
        expect(tab.locator("#difference")).to_have_text(
            f"Here the model plays {own}, and at 1000 it plays {other}."
        )

        for key in ("End", "ArrowLeft"):
            tab.keyboard.press(key)
        expect_moves(tab, out := maia3(in_game(19)))
        assert "a7a5" not in out.top_moves(5)[0]
        expect(tab.locator("#moves .played")).to_contain_text(
            f"a5played{out.prob('a5').item():.1%}"
        )
        expect(tab.locator("#board .played")).to_have_attribute("data-move", "a7a5")
        expect(tab.locator("#line [aria-current=true]")).to_be_in_viewport()
        expect(tab.locator("#line [tabindex='0']")).to_have_count(1)

        drag(tab, "c2", "a1")
        expect_moves(tab, maia3(in_game(19, "Nxa1")))
        expect(tab.locator("#line button")).to_have_count(len(MOVES))
        tab.go_back()
        expect_moves(tab, out)
        press(tab, "Redo")
        press(tab, "Back to the game")
        expect_moves(tab, out)
        press(tab, "(10... Nxa1)")
        expect_moves(tab, maia3(in_game(19, "Nxa1")))
        tab.keyboard.press("Control+Z")
        expect_moves(tab, out)

        paste(tab, position().fens[0])
        expect(tab.locator("#apart")).to_contain_text("Another position")
        press(tab, "Set up")
        press(tab, "Done")
        press(tab, "Back to the game")
        expect(tab.locator("#line [aria-current=true]")).to_have_text("10. Kd1")


def test_a_file_of_games_is_listed_and_a_reload_keeps_the_game(tab, mini, tmp_path):
    second = '[White "Müller"]\n[Black "C"]\n\n1. d4 d5 2. c4 *\n'
    (path := tmp_path / "two.pgn").write_text(f"{GAME}\n{second}", "utf-8-sig", newline="\r\n")
    with tab.expect_file_chooser() as chooser:
        press(tab, "Open file")
    chooser.value.set_files(path)
    tab.get_by_label("Game", exact=True).select_option(label="2. Müller - C (1500, 1500)")
    press(tab, "d5")
    expect_moves(tab, out := mini(position("d4", "d5", fen=chess.STARTING_FEN, elo=1500)))
    enter(tab, "Nf3 Nf6")
    expect(tab.locator("#variation button")).to_have_count(2)
    paste(tab, "1. c4 e5")
    expect(tab.locator("#notice")).to_contain_text("The list now has 3 games.")
    expect(tab.locator("#variations")).to_have_count(0)
    press(tab, "e5")
    tab.wait_for_url("**ply%22%3A2**")
    tab.reload()
    expect(tab.locator("#line [aria-current=true]")).to_have_text("e5")
    tab.get_by_label("Game", exact=True).select_option(label="2. Müller - C (1500, 1500)")
    press(tab, "(2. Nf3 Nf6)")
    expect(button(tab, "Back to the game")).to_be_in_viewport(ratio=1)
    press(tab, "Back to the game")
    expect_moves(tab, out)


def test_the_list_of_games_and_of_moves_follow_the_view(open_tab, mini, monkeypatch, recwarn):
    monkeypatch.setattr(mini, "_noted_opening", False)
    games = ml.Positions.from_file(ml.bundled_games(), filter=None, max_positions=400)
    with serving(mini, None, games) as server:
        tab = open_tab(server.url)
        tab.get_by_label("Game", exact=True).select_option("2")
        tab.wait_for_timeout(200)
        tab.reload()
        expect(tab.get_by_label("Game", exact=True)).to_have_value("2")
        tab.keyboard.press("End")
        expect(tab.locator("#line button").last).to_be_in_viewport()
    assert mini._noted_opening
    assert OpeningWarning not in [one.category for one in recwarn]


def test_a_set_up_survives_other_controls_and_can_give_castling(tab, mini):
    press(tab, "Set up")
    press(tab, "Clear")
    expect(tab.locator("#setup [role=alert]")).to_contain_text("the board is empty")
    for piece, name in (("white king", "e1"), ("black king", "a8")):
        press(tab, piece)
        click(tab, name)
    drag(tab, "white rook", "h2")
    drag(tab, "black queen", "d4")
    for keys, n_pieces in (("Control+Z", 3), ("Control+Shift+Z", 4), ("Control+Z", 3)):
        tab.keyboard.press(keys)
        expect(tab.locator("#board use")).to_have_count(n_pieces)
    expect(tab.get_by_label("White O-O", exact=True)).to_be_disabled()
    press(tab, "Flip")
    type_in(tab.get_by_label("Type White's rating"), "1700")
    drag(tab, "h2", "h1")
    tab.get_by_label("White O-O", exact=True).check()
    expect(tab.locator("#moves")).to_have_count(0)
    press(tab, "Done")
    fen = "k7/8/8/8/8/8/8/4K2R w K - 0 10"
    expect_moves(tab, mini(position(fen=fen, elo=1700)))
    drag(tab, "e1", "h1")
    expect_moves(tab, mini(position("O-O", fen=fen, elo=1700)))
    press(tab, "Set up")
    press(tab, "Starting position")
    drag(tab, "a1", "a3")
    expect(tab.locator("#setup")).to_contain_text("White O-O-O will be lost")


def test_the_model_replies_after_a_take_back_and_the_end_is_named(tab, mini):
    tab.get_by_label("Model plays").select_option("black")
    press(tab, "New game")
    for own in ("e4", "e4", "d4"):
        expect(button(tab, "Take back")).to_be_disabled()
        enter(tab, own)
        (reply,) = mini(position(own, fen=chess.STARTING_FEN)).top_moves(1, san=True)[0]
        expect(tab.locator("#variation button")).to_have_text([f"1. {own}", reply])
        expect(tab.locator("#variation [aria-current=true]")).to_have_text(reply)
        press(tab, "Take back" if own == "e4" else "Undo")

    tab.get_by_label("Model plays").select_option("")
    paste(tab, "k7/2P5/1K6/8/8/8/8/8 w - - 0 60")
    expect(square(tab, "c7").locator("use")).to_have_attribute("href", "#white-pawn")
    for piece, ending in (("bishop", "insufficient material"), ("rook", "Checkmate. White wins.")):
        tab.keyboard.press("Home")
        expect(tab.locator("#moves[aria-busy=false] table")).to_be_visible()
        drag(tab, "c7", "c8")
        press(tab, f"Promote to {piece}")
        expect(tab.locator("#caption")).to_contain_text(ending)
    expect(square(tab, "a8").locator(".check")).to_be_visible()


def test_a_slider_is_one_step_and_the_curves_agree_with_the_list(tab, mini):
    tops = [mini(position(elo=elo)).top_move[0] for elo in ml.LEVEL_ELOS]
    turn = ml.LEVEL_ELOS[tops.index("h1f1")]
    expect(tab.locator("#changes")).to_have_text(f"The top move is Qxc5, then Rf1 by {turn}.")
    at = tab.locator("#white_elo").bounding_box()
    tab.mouse.move(at["x"] + at["width"] / 4, y := at["y"] + at["height"] / 2)
    tab.mouse.down()
    tab.mouse.move(at["x"] + at["width"], y, steps=8)
    tab.mouse.up()
    expect_moves(tab, mini(position(elo=2600)))
    tab.get_by_label("One rating for both").uncheck()
    type_in(tab.get_by_label("Type Black's rating"), "1100")
    expect_moves(tab, mini(position(elo=2600, opponent_elo=1100)))
    type_in(field := tab.get_by_label("Type Black's rating"), "99999")
    tab.locator("h1").click()
    expect(field).to_have_value("1100")
    field.press_sequentially("9")
    field.press("Tab")
    expect(field).to_have_value("1100")
    button(tab, "Undo").dblclick()
    expect_moves(tab, mini(position()))


def test_bad_input_is_named_beside_the_box_and_stays_in_it(tab, mini):
    for text, message in (
        ("8/8/8/8/8/8/8/K7 w - - 0 1", "has no king"),
        ("Ke3", "10. Ke3 is not a legal move for White"),
        ("http://127.0.0.1/#%7B%22fen", "cut off"),
    ):
        paste(tab, text)
        expect(tab.locator("#left #message")).to_contain_text(message)
        expect(tab.locator("#message")).to_be_in_viewport()
        expect(box(tab)).to_have_value(text)
    expect_moves(tab, mini(position()))


def test_a_link_names_its_model_and_says_how_to_get_it_back(open_tab, server, mini, maia3):
    with serving(maia3, command="maialens explore --model maia3-mini") as brief:
        tab = open_tab(brief.url)
        enter(tab, "Rf1")
        show(tab, "Edits")
        button(tab, "Switch off head 3.1").click()
        show(tab, "Keep")
        press(tab, "Copy FEN")
        expect(tab.get_by_text("Copied")).to_be_visible()
        assert clipboard(tab) == position("Rf1").fens[0]
        press(tab, "Copy link")
        link = clipboard(tab)
    press(tab, "Previous position")
    expect(tab.locator("#moves")).to_contain_text("does not answer")
    with serving(mini, port=brief.port):
        tab.reload()
        expect(tab.locator("body")).to_contain_text("paste this one into the box")

    paste(tab := open_tab(server.url), link)
    expect(tab.locator("#notice")).to_contain_text("run: maialens explore --model maia3-mini")
    expect_moves(tab, mini(position("Rf1")))
    tab = open_tab(server.url + link[link.index("#") : -20])
    expect(tab.locator("#message")).to_contain_text("cut off")
    tab = open_tab(server.url + '#{"tab":"features","feature":5000}')
    expect(tab.locator("#panel")).to_contain_text("There is no feature 5000")
    press(tab, "← All features")
    expect(tab.locator("#active table")).to_be_visible()
