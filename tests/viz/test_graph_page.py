"""A graph's page, in headless Chromium."""

from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import maialens as ml

pytestmark = pytest.mark.slow
NASTY = "</script><img src=x>"


@pytest.fixture(scope="module")
def traced():
    transcoders = [ml.load_sae(f"maia3-mini-mlp-{layer}", "cpu") for layer in range(4)]
    model = ml.load_model("maia3-mini", "cpu")
    return lambda positions, **more: ml.trace(
        model, transcoders, positions, positions.moves, **more
    )


def numbers(cells):
    return [float(text.replace("−", "-")) for text in cells.all_inner_texts()]  # noqa: RUF001


def test_all_of_it_is_in_the_window_and_its_parts_add_up(traced, many, page, tmp_path):
    graph = traced(many[~many.white_to_move][1], examples=many[:40])
    with_examples = graph.nodes[graph.nodes.examples.map(len) > 0]
    node = with_examples.influence.idxmax()
    graph.nodes.loc[node, "name"] = NASTY
    page.goto(graph.save_html(tmp_path / "graph.html").as_uri())
    for width, height in ((1280, 800), (900, 700)):
        page.set_viewport_size({"width": width, "height": height})
        expect(page.locator("#picture > svg")).to_have_attribute("width", str(width - 310))
        expect(page.locator(".layer")).to_have_count(5)
        for layer in page.locator(".layer, .rows").all():
            expect(layer).to_be_in_viewport(ratio=0.99)

    logit = graph.nodes.activation["logit"]
    for total, *parts in (
        numbers(page.locator("#sum b")),
        numbers(page.locator("aside .sum td:last-child"))[::-1],
    ):
        assert (total, sum(parts)) == (round(logit, 2), pytest.approx(logit, abs=0.04))
    rest = logit - graph.edges.weight[graph.edges.target == "logit"].sum()
    assert numbers(page.locator("#sum b"))[-1] == round(rest, 2)

    page.locator(f'[data-id="{node}"]').click()
    expect(page.locator("aside h2")).to_contain_text(NASTY)
    expect(page.locator("aside figure").first).to_be_in_viewport(ratio=1)
    name, value = (text.bounding_box() for text in page.locator(".open text").all())
    assert name["x"] + name["width"] < value["x"]
    ring = page.locator(f".lit[data-place={graph.nodes.place[node]}]")
    under = page.locator(".layer", has=ring).locator(
        f"[data-square={graph.nodes.place[node]}] rect"
    )
    at, square = ring.bounding_box(), under.bounding_box()
    for start, length in (("x", "width"), ("y", "height")):
        centre = square[start] + square[length] / 2
        assert at[start] + at[length] / 2 == pytest.approx(centre, abs=1)
    strongest = graph.to_frame().query("target == @node").iloc[0]
    assert numbers(page.locator("aside .sum td:last-child"))[0] == round(strongest.weight, 2)
    page.locator("aside td button").first.click()
    expect(page.locator("aside h2")).to_contain_text(graph.nodes.place[strongest.source])

    with page.expect_download() as download:
        page.get_by_role("button", name="Save the picture").click()
    assert len(ElementTree.parse(download.value.path()).findall(".//{*}g[@class='layer']")) == 5


def test_an_averaged_graph_lists_its_roles(traced, positions, page, tmp_path):
    graph = traced(positions[:4], max_features=16)
    page.goto(graph.save_html(tmp_path / "graph.html").as_uri())
    page.locator("[data-id='input@to']").click()
    (weight,) = graph.edges.query("source == 'input@to' and target == 'logit'").weight
    expect(page.locator("aside tr", has_text="The move")).to_contain_text(f"{abs(weight):.2f}")


def test_a_circuit_of_heads_shows_its_largest_edges(many, page, tmp_path):
    model, some = ml.load_model("maia3-mini", "cpu"), many[::20]
    pair = some.with_elo(2000), some.with_elo(1000)
    graph = ml.find_circuit(model, *pair, roles={NASTY: "move_to"})
    page.goto(graph.save_html(tmp_path / "graph.html").as_uri())
    expect(page.locator(".edge")).to_have_count(30)
    nodes = page.locator(".node").all()
    assert {node.get_attribute("data-id") for node in nodes} == {*graph.top(30).nodes.index}
    for node in nodes:
        expect(node).to_be_in_viewport(ratio=0.99)
    listed = numbers(page.locator("aside td:last-child"))
    assert listed[:12] == pytest.approx(graph.edges.weight[:12].tolist(), abs=0.005)

    edge = graph.edges[graph.edges.place == NASTY].iloc[0]
    page.get_by_label("Number of edges").press("End")
    expect(page.locator("#shown")).to_contain_text(f"of {len(graph.edges):,} edges, with 100%")
    page.locator(f'[data-id="{edge.source}"]').click()
    expect(page.locator("aside")).to_contain_text(NASTY)
    expect(page.locator("aside p")).to_contain_text(
        f"{abs(graph.nodes.weight[edge.source]):.2f}"[:3]
    )
    page.get_by_label("Number of edges").press("Home")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the picture").click()
    assert len(ElementTree.parse(download.value.path()).findall(".//{*}path[@class='edge']")) == 1
