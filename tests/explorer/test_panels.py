"""The explorer's tabs, against the library's own numbers."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import chess
import pytest
from playwright.sync_api import expect

import maialens as ml
from maialens import cli
from maialens_adapters.maia3 import HookedMaia3
from tests.adapters.test_square_tokens import TINY_MAIA3
from tests.conftest import small_sae
from tests.explorer.conftest import (
    GAME,
    MOVES,
    NASTY,
    button,
    click,
    clipboard,
    enter,
    expect_moves,
    in_game,
    paste,
    position,
    press,
    serving,
    show,
    signed,
    square,
    type_in,
)
from tests.helpers import shared_file

pytestmark = pytest.mark.slow


def test_a_move_is_explained_and_its_graph_has_features_and_is_saved(tab, mini):
    press(tab, "Rf1")
    expect(tab.locator("#panel h2")).to_have_text("Why Rf1?")
    rook, metric = position(), ml.metrics.log_odds("h1f1")
    queen = ml.removal_saliency(mini, rook, metric).sel(square="g2").mean().item()
    expect(tab.locator("#why-pieces td").nth(1)).to_have_text(signed(queen))
    feature = int(tab.locator("#why-features button").first.inner_text().split()[-1])
    without = ml.steer(mini, rook, ml.scale_feature(ml.load_sae("mini"), feature, 0))
    owed = (metric(mini(rook)) - metric(without)).item()
    expect(tab.locator("#why-features td").nth(1)).to_have_text(signed(owed))
    low, high = (mini(position(elo=elo)).prob("h1f1").item() for elo in (1000, 2000))
    expect(tab.locator("#rating")).to_contain_text(f"from {low:.1%} to {high:.1%}")

    press(tab, "Open its graph")
    graph = tab.frame_locator("#graph")
    expect(graph.locator("h1")).to_contain_text("Rf1 against Qxc5")
    graph.locator("[data-id='sae/434']").click()
    expect(graph.locator("aside figure").first).to_be_in_viewport()
    expect(graph.locator("aside .beside td").first).to_have_text("without g2")
    with tab.expect_download() as download:
        press(tab, "Save as JSON")
    assert ml.Graph.load(download.value.path()).about["first"]["san"] == ["Rf1", "Qxc5"]

    press(tab, "Close")
    tab.get_by_label("One rating for both").uncheck()
    type_in(rating := tab.get_by_label("Type Black's rating"), "1700")
    press(tab, "Open its graph")
    expect(graph.locator("aside")).to_contain_text("at a rating of 1000 against 1700.")
    tab.evaluate("history.back()")
    expect(tab.locator("dialog")).to_have_count(0)
    expect(rating).to_have_value("1700")
    tab.go_back()
    expect(rating).to_have_value("1000")


def test_a_large_network_estimates_first_and_drops_what_is_no_longer_wanted(
    open_tab, maia3, monkeypatch
):
    monkeypatch.setattr("maialens.explorer.network._LARGE", 0)
    with serving(maia3) as server:
        tab = open_tab(server.url)
        heads = tab.locator("#why-heads")
        expect(heads.locator(".measured")).not_to_have_count(0)
        heads.locator(".estimate").first.click()
        press(tab, "Measure all 16")
        expect(tab.get_by_text("left to measure")).to_have_count(0)
        real = -ml.ablate(maia3, position(), "z", how="zero").change().mean().to_series()
        largest = sorted(real, key=abs, reverse=True)[:5]
        expect(heads.locator(".measured")).to_have_text(list(map(signed, largest)))
        expect(tab.locator("#why-features .measured")).not_to_have_count(0)

        tab.wait_for_timeout(500)
        held, asked = [], []
        tab.route("**/ask/why", lambda route: held.append(route))
        tab.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
        with tab.expect_request("**/ask/why"):
            enter(tab, "Rf1")
        enter(tab, "d6")
        expect_moves(tab, maia3(position("Rf1", "d6")))
        click(tab, "e4")
        held[0].continue_()
        expect(tab.locator("#on-square table")).to_be_visible()
        assert (asked.count("why"), {"without", "curves", "rating"} & set(asked)) == (1, set())


def test_many_heads_are_shown_a_layer_at_a_time(open_tab):
    model = HookedMaia3(replace(TINY_MAIA3, n_layers=40))
    with serving(model) as server:
        tab = open_tab(server.url + '#{"tab":"edits"}')
        tab.get_by_label("Layer").select_option("39")
        expect(tab.locator("button.head")).to_have_count(model.cfg.n_heads)
        press(tab, "Switch off head 39.1")
        edited = ml.steer(model, position(), ml.edits.zero(("z", 39), head=1))
        expect_moves(tab, model(position()), edited)
        tab.get_by_label("Layer").select_option("0")
        expect(tab.locator("#panel")).to_contain_text("Switched off: 39.1.")


def test_a_square_shows_the_edited_model_and_the_board_names_the_head(open_tab, maia3):
    sae, black = ml.load_sae("maia3-mini", "cpu"), position("Rf1")
    edit = ml.edits.zero(("z", 0), head=1)
    with serving(maia3) as server:
        tab = open_tab(server.url)
        enter(tab, "Rf1")
        show(tab, "Edits")
        button(tab, "Switch off head 0.1").dblclick()
        expect_moves(tab, maia3(black), ml.steer(maia3, black, edit))
        show(tab, "Square")
        click(tab, "c5")
        expect(tab.locator("#panel h2")).to_have_text("On c5, with the edits")
        with maia3.hooks([edit]):
            values = ml.feature_activations(maia3, sae, black, by_place=True)[0, chess.C5]
            # The network sees Black's squares mirrored.
            weights = maia3.run_with_cache(black)[1]["pattern", 1][0, 2, chess.C4]
        first = tab.locator("#on-square td")
        expect(first.nth(0)).to_contain_text(str(values.argmax().item()))
        expect(first.nth(1)).to_have_text(f"{values.max():.2f}")
        most = chess.square_name(chess.square_mirror(weights.argmax().item()))
        tab.get_by_title(
            f"head 1.2 on the board. Its largest weight is {weights.max():.0%}"
        ).click()
        expect(square(tab, most).locator(".heat")).to_have_attribute("opacity", "0.8")
        expect(tab.locator("#caption")).to_contain_text("head 1.2 looks from c5")

        show(tab, "Why")
        press(tab, "Open its graph")
        expect(tab.frame_locator("#graph").locator(".layer")).to_have_count(5)
        expect(tab.locator("dialog")).to_contain_text("This is the unedited model")
        # Black is to move, and the graph's boards stand as the main one does.
        a1 = tab.frame_locator("#graph").locator("[data-square=a1] rect").first
        expect(a1).to_have_attribute("x", "0")
        tab.keyboard.press("ArrowLeft")
        tab.frame_locator("#graph").locator(".node").nth(1).click()
        tab.keyboard.press("Escape")
        expect(tab.locator("dialog")).to_have_count(0)
        expect(tab.locator("#variation [aria-current=true]")).to_have_text("10. Rf1")


def test_a_cards_position_loads_with_its_history(open_tab, maia1, real_positions):
    sae = small_sae(maia1, real_positions[:200], maia1.residual_streams[-1])
    feature = ml.feature_activations(maia1, sae, real_positions[:200]).amax(0).argmax().item()
    top = ml.top_positions(maia1, sae, real_positions[:200], [feature])[feature].positions[:1]
    assert abs(maia1(top).probs - maia1(top.without_history()).probs).max() > 0.005
    with serving(maia1, sae, real_positions[:200]) as server:
        tab = open_tab(f'{server.url}#{{"tab":"features","feature":{feature}}}')
        button(tab, "Load this position").first.click()
        expect_moves(tab, maia1(top))
        peak = ml.feature_activations(maia1, sae, top)[0, feature].item()
        press(tab, "Steer")
        amount = float(tab.get_by_label(f"Amount to add to Feature {feature}").input_value())
        assert sae.cfg.metadata.pooled
        assert amount == pytest.approx(peak, rel=0.05)
        show(tab, "Keep")
        press(tab, "Copy position")
        assert (
            ml.Positions.from_fens(clipboard(tab), top.elo, top.opponent_elo).digest == top.digest
        )


def test_a_name_is_found_listed_and_reaches_the_feature_browser(tab, tmp_path):
    show(tab, "Features")
    type_in(tab.get_by_label("Search features"), "434")
    press(tab, "feature 434")
    type_in(tab.get_by_label("Name of this feature"), name := f"queen {NASTY}")
    expect(tab.locator("#notice")).to_contain_text("kept in")
    expect(tab.locator("#panel figure")).to_have_count(16)
    press(tab, "← All features")
    type_in(search := tab.get_by_label("Search features"), "queen")
    expect(tab.locator("#found button").first).to_have_text(f"434 {name}")
    assert tab.locator("#found button").count() > 12
    found = tab.locator("#found tr").nth(2).locator("td").all_inner_texts()
    search.press("Control+A")
    search.press("Delete")
    expect(tab.locator("#named button")).to_have_text([f"434 {name}"])

    assert cli.main(["features", "--positions", "200", "--out", str(tmp_path)]) == 0
    index, _ = json.loads((tmp_path / "index.js").read_text()[len("start(...") : -3])
    assert index["rows"][434][3] == name
    auc = dict(index["rows"][int(found[0].split()[-1])][2])[found[1]]
    assert found[2] == f"{auc:.2f} ({index['counts'][found[1]]})"


def test_edits_act_together_play_on_and_are_kept(tab, open_tab, mini):
    sae = ml.load_sae("mini")
    for feature in (666, 242):
        show(tab, "Features")
        type_in(tab.get_by_label("Search features"), str(feature))
        press(tab, f"feature {feature}")
        button(tab, "Steer").dblclick()
        show(tab, "Features")
        press(tab, "← All features")
    show(tab, "Edits")
    value = ml.feature_activations(mini, sae, position())[0, 242].item()
    expect(tab.locator(".edit").last).to_contain_text(f"it is {value:.2f} here")
    assert float(tab.get_by_label("Feature 242", exact=True).get_attribute("min")) <= -value
    type_in(tab.get_by_label("Amount to add to Feature 666"), "2.5")
    tab.get_by_label("Set it to 0 instead").last.check()
    press(tab, "Switch off head 0.3")
    edits = [ml.add_feature(sae, 666, 2.5), ml.scale_feature(sae, 242, 0)]
    edits += [ml.edits.zero(("z", 0), head=3)]
    expect_moves(tab, mini(position()), ml.steer(mini, position(), edits))
    expect(tab.locator("#like")).to_contain_text(str(ml.plays_like(mini, position(), edits).elo))

    tab.get_by_label("Model plays").select_option("black")
    enter(tab, "a3")
    now = position("a3", *ml.steer(mini, position("a3"), edits).top_moves(1, san=True)[0])
    expect_moves(tab, mini(now), ml.steer(mini, now, edits))

    show(tab, "Keep")
    press(tab, "Copy Python")
    exec(clipboard(tab), names := {})
    expect_moves(tab, names["out"], names["steered"])
    with tab.expect_download() as download:
        press(tab, "Save the board as SVG")
    picture = ElementTree.parse(download.value.path())
    used = [use.get("href") for use in picture.iterfind(".//{*}use")]
    assert len(used) == len(now.boards[0].piece_map())
    assert {f"#{one.get('id')}" for one in picture.iter()} >= set(used)

    press(tab, "Copy link")
    expect_moves(tab := open_tab(clipboard(tab)), names["out"], names["steered"])
    show(tab, "Edits")
    button(tab, "Remove Feature 666").dblclick()
    expect(tab.locator(".edit")).to_have_count(1)
    press(tab, "Remove all edits")
    expect_moves(tab, names["out"])


@pytest.mark.parametrize("crosscoder", [None, "one"])
def test_two_networks_stand_side_by_side(open_tab, real_positions, crosscoder):
    models = [ml.load_model(shared_file(f"maia1/maia-{n}.pb.gz"), "cpu") for n in (1100, 1900)]
    saes = [small_sae(one, real_positions[:100], one.residual_streams[-1]) for one in models]
    for sae in saes:
        sae.cfg.metadata.crosscoder = crosscoder
    with serving(models, saes) as server:
        tab = open_tab(server.url)
        paste(tab, GAME)
        plies = ml.Positions.concat(map(in_game, range(len(MOVES))))
        differing = sum(map(str.__ne__, *(model(plies).top_move for model in models)))
        expect(tab.locator("#strip[aria-busy=false] .differs")).to_have_count(differing)
        expect(tab.locator("#game")).to_contain_text(f"probability in {models[0].name}.")
        press(tab, "Ke6")
        now = in_game(14)
        expect_moves(tab, *(model(now) for model in models))

        press(tab, models[1].name)
        metric = ml.metrics.log_odds(move := models[1](now).top_move)
        falls = [ml.removal_saliency(model, now, metric).mean().to_series() for model in models]
        largest = max(falls, key=lambda own: own.abs().max()).abs().idxmax()
        expect(tab.locator("#panel h2")).to_have_text(f"Why {now.san(move)[0]}?")
        expect(tab.locator("#why-pieces tr").nth(1).locator("td")).to_have_text(
            [largest, *(signed(own[largest]) for own in falls)]
        )
        expect(tab.locator("#differing table")).to_have_count(1 if crosscoder else 0)
        show(tab, "Features")
        expect(tab.locator("#active table")).to_have_count(1 if crosscoder else 2)
        row = tab.locator("#active table").last.locator("tr").nth(1)
        feature = int(row.locator("button").inner_text().split()[-1])
        values = [
            f"{ml.feature_activations(model, sae, now)[0, feature]:.2f}"
            for model, sae in zip(models, saes, strict=True)
        ]
        expect(row.locator(".share")).to_have_text(values if crosscoder else values[1:])

        row.locator("button").click()
        press(tab, "Steer")
        expect(bars := tab.locator("#moves [data-move]").first.locator(".share")).to_have_count(3)
        widths = [bar.bounding_box()["width"] for bar in bars.all()]
        assert max(widths) - min(widths) <= 1
        press(tab, models[0].name)
        expect(tab.locator("#panel")).to_contain_text(f"{models[1].name} has edits of its own")
        expect(button(tab, "Remove its edits")).to_be_disabled()
        show(tab, "Features")
        if not crosscoder:
            tab.locator("#active button").first.click()
        press(tab, "Steer")
        expect(bars).to_have_count(4)
        press(tab, "Remove its edits")
        expect(tab.locator("#moves th", has_text="edited")).to_have_text(
            [f"{models[1].name}, edited"]
        )
