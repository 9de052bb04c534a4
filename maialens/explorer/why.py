"""Why a network plays a move. Every number but a graph's is a change in the move's log-odds."""

import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import chess
import numpy as np

import maialens as ml
from maialens.explorer.network import Network

Kind = Literal["piece", "head", "feature"]
Effects = dict[str, float]
"""By a label such as `e4`, `0.3` for a layer and a head, or a feature's number."""

_N_FEATURES, _N_IN_GRAPH = 24, 6


def effects(network: Network, position: ml.Positions, move: str) -> dict[str, Any]:
    """What each part adds to the move. For a large network these are estimates from gradients."""
    model, metric = network.model, ml.metrics.log_odds(move)
    hooks = {} if network.sae is None else {"feature": network.sae}
    if network.is_large:
        hooks |= {"piece": "pieces"} | ({"head": "z"} if network.n_layers else {})
    estimates = ml.gradient_saliency(model, position, metric, hook=hooks) if hooks else {}
    found = {kind: _cells(result) for kind, result in estimates.items()}
    if "feature" in found:
        found["feature"] = _largest(found["feature"], _N_FEATURES)
    if network.is_large:
        kings = map(chess.square_name, chess.SquareSet(position.boards[0].kings))
        for needed in {move[:2], *kings}:
            del found["piece"][needed]
    else:
        found = removals(network, position, move, found.get("feature", ()))
        if network.n_layers:
            without = ml.ablate(model, position, "z", metric=metric, how="zero")
            found["head"] = _cells(without.change(), -1)
    log_odds = metric(model(position)).item()
    return {"log_odds": log_odds, "effects": found, "is_estimate": network.is_large}


def removals(
    network: Network, position: ml.Positions, move: str, features: Collection[str]
) -> dict[str, Effects]:
    """The measured effects of the parts that two networks can have in common."""
    model, metric = network.model, ml.metrics.log_odds(move)
    found = {"piece": _cells(ml.removal_saliency(model, position, metric))}
    if features:
        over = {"feature": list(map(int, features))}
        without = ml.ablate(model, position, network.sae, over, metric, how="zero")
        found["feature"] = _cells(without.change(), -1)
    return found


def log_odds_without(
    network: Network, position: ml.Positions, move: str, kind: Kind, label: str
) -> float | None:
    """One pass without one part. It is undefined if the position or the move needs that piece."""
    if kind == "piece":
        try:
            out = network.model(ml.remove_piece(position, label))
            value = ml.metrics.log_odds(move)(out).item()
        except ValueError:
            return None
        return None if np.isnan(value) else value
    if kind == "head":
        layer, head = map(int, label.split("."))
        edit = ml.edits.zero(("z", layer), head=head)
    else:
        edit = ml.scale_feature(network.needed_sae, int(label), 0)
    return ml.metrics.log_odds(move)(ml.steer(network.model, position, edit)).item()


def rating_effects(network: Network, rated: ml.Positions, move: str) -> dict[str, Any]:
    """Split the change in the move's log-odds from the first row of `rated` to the second."""
    explanation = ml.explain(network.model, rated[1], rated[0], move, log_odds=True)
    found = {"probs": network.model(rated).prob(move).tolist()}
    found["total"] = explanation.total.mean().item()
    units: tuple[Literal["head", "square"], ...] = ("head", "square")
    for unit in units:
        cells = _cells(explanation.by(unit)).items()
        found[unit] = {cell: x for cell, x in cells if not {"other", "biases"} & {*cell.split(".")}}
    return found


def graph_files(
    network: Network, position: ml.Positions, move: str, examples: ml.Positions
) -> dict[str, str]:
    """The graph of the move against its likeliest rival: its page, and what `Graph.load` reads."""
    model = network.model
    rival = next(other for other in model(position).top_moves(2)[0] if other != move)
    graph = ml.trace(model, network.transcoders, position, move, against=rival, examples=examples)
    if network.sae is not None and not network.transcoders:
        features = _sae_features(network, position, move, rival, examples)
        graph = replace(graph, about=graph.about | {"sae_features": features})
    with tempfile.TemporaryDirectory() as folder:
        files = graph.save_html(Path(folder, "graph.html")), graph.save(Path(folder, "graph.json"))
        return {path.suffix[1:]: path.read_text(encoding="utf-8") for path in files}


def _sae_features(
    network: Network, position: ml.Positions, move: str, rival: str, examples: ml.Positions
) -> list[dict[str, Any]]:
    """Without transcoders a graph has no features, so its page shows those of the SAE."""
    model, sae = network.model, network.sae
    written = _cells(ml.logit_attribution(model, position, move, against=rival, by=sae))
    if not (features := list(map(int, _largest(written, _N_IN_GRAPH)))):
        return []
    tops = ml.top_positions(model, sae, examples, features, k=4)
    here = ml.top_positions(model, sae, position, features, k=1)

    def boards(top: Any) -> list[tuple[Any, ...]]:
        squares = top.squares or [None] * len(top.positions)
        columns = top.positions.fens, top.positions.elo.tolist(), top.activations.tolist(), squares
        return list(zip(*columns, strict=True))

    def rests_on(feature: int) -> list[tuple[str, float]]:
        if network.is_large:
            return []
        falls = _cells(ml.removal_saliency(model, position, ml.metrics.activation(sae, feature)))
        return sorted((pair for pair in falls.items() if pair[1] > 0), key=lambda p: -p[1])[:3]

    return [
        {
            "feature": feature,
            "name": ml.feature_names(sae).get(feature, ""),
            "weight": written[str(feature)],
            "activation": here[feature].activations.item(),
            "place": (here[feature].squares or [""])[0],
            "rests_on": rests_on(feature),
            "examples": boards(tops[feature]),
        }
        for feature in features
    ]


def _largest(effects: Effects, n: int) -> Effects:
    """The largest of either sign, and none that is 0."""
    labels = sorted(effects, key=lambda label: -abs(effects[label]))[:n]
    return {label: effects[label] for label in labels if effects[label]}


def _cells(result: ml.Result, sign: int = 1) -> Effects:
    """The cells that are defined."""
    means = result.mean().to_series().dropna().items()
    return {".".join(map(str, np.atleast_1d(label))): sign * mean for label, mean in means}
