"""The page of a graph: of features from `trace`, or of heads and MLPs from `find_circuit`."""

from maialens.circuits.graph import EdgeGraph, Graph
from maialens.viz.html import View, render, scripts

# More than a picture can show, and few enough for a notebook to hold.
_MOST_EDGES = 1000


def graph_page(graph: Graph) -> View:
    if isinstance(graph, EdgeGraph):
        return _circuit_page(graph)
    first, n_positions = graph.about["first"], graph.about["n_positions"]
    name, moves = graph.about["model"]["name"], " against ".join(first["san"])
    about = f"a move, over {n_positions:,} positions" if n_positions > 1 else moves
    title = f"What speaks for {about}, in {name}"
    rival = "its rival's" if len(first["san"]) > 1 else "the mean of the other moves'"
    values = {"title": title, "rival": rival, "graph": graph.to_dict()}
    return View(title, render("graph.html.jinja", **values, **scripts("graph.js")))


def _circuit_page(graph: EdgeGraph) -> View:
    name, metric = graph.about["model"]["name"], graph.about["settings"]["metric"]
    n_pairs = graph.about["n_positions"]
    pairs = f"{n_pairs:,} pairs" if n_pairs > 1 else "one pair"
    title = f"What carries the change in {metric}, over {pairs} of positions, in {name}"
    shown = graph.top(_MOST_EDGES).to_dict() | {"n_edges": len(graph.edges)}
    values = {"title": title, "rival": None, "graph": shown}
    return View(title, render("graph.html.jinja", **values, **scripts("graph_of_heads.js")))
