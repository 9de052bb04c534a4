"""A graph as users get it: two tables, some scores, and a record of how it was made.

It holds no model and no tensors, so it is saved as plain JSON. To test it in the real model,
`faithfulness` is given the model again, and checks that it is the one that the graph is of.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import chess
import numpy as np
import pandas as pd

from maialens.analysis.patching import side_by_side
from maialens.analysis.sweeps import Model
from maialens.board.positions import Moves
from maialens.circuits.edge_study import Curve, EdgeStudy, is_about_top_move, scored_in
from maialens.circuits.faithfulness import Faithfulness, ablated, circuit_of, random_circuits
from maialens.circuits.logit_difference import logit_difference
from maialens.circuits.network import Dictionaries, exact_call, listed, mlp_splices
from maialens.circuits.places import ELSEWHERE, Places, Roles
from maialens.circuits.tables import OWN_ROLES
from maialens.hooks.contract import Inputs
from maialens.hooks.torch_settings import own_settings
from maialens.measure.labels import by_name
from maialens.measure.metrics import Metric, MetricLike, as_metric
from maialens.measure.recording import about_call, recorded
from maialens.model.chess_model import require_chess
from maialens.plumbing.cluster import Cluster
from maialens.plumbing.display import html_of
from maialens.plumbing.files import DamagedError, PathLike, read_json, unsealed, write_json

# The columns whose type JSON loses, where they have gaps.
_TYPES = {"feature": "Int64", "head": "Int64", "activation": float, "low": float, "high": float}


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """How squares and features add up to a move's logit, as `trace` finds it.

    `find_circuit` gives a graph too, whose nodes are heads and MLPs: an `EdgeGraph`.

    >>> graph = ml.trace(model, [], positions[0], positions.moves[0])
    >>> graph.scores["replacement"]  # Without transcoders there are no errors.
    1.0
    """

    nodes: pd.DataFrame
    """A row for each node, by an id such as `2/117@e4` for feature 117 of layer 2 on e4: its
    `kind`, `layer`, `place`, `feature`, `name`, `activation`, `influence` and `examples`."""
    edges: pd.DataFrame
    """A row for each edge: its `source`, `target` and `influence`; its mean `weight`, with a 95%
    interval by game (`low`, `high`); and in `heads`, by `(layer, head)`, the part that goes first
    through each head."""
    scores: dict[str, float]
    """Before pruning: `replacement` and `completeness`, as circuit-tracer defines them; and
    `traced`, the share of the influence that was followed down to an input or an error."""
    about: dict[str, Any]
    """The model, the settings and the positions that it was made with."""

    def to_frame(self) -> pd.DataFrame:
        """Returns the edges, the most influential first, with the names of their two ends, the
        `layer` and `head` of the head that carries most of each, and the `direct` part that passes
        through no head."""
        edges = self._ranked()
        found = {f"{end}_name": self.nodes.name[edges[end]].array for end in ("source", "target")}
        main = [max(own, key=lambda h: abs(own[h]), default=(None, None)) for own in edges.heads]
        found |= pd.DataFrame(main, columns=["layer", "head"], dtype="Int64")
        found["direct"] = edges.weight - [sum(own.values()) for own in edges.heads]
        return edges.drop(columns="heads").assign(**found)

    def top(self, n_edges: int) -> Self:
        """Keep only the most influential edges.

        Args:
            n_edges: How many to keep.

        Returns:
            The graph of those edges and of the nodes that they touch. Its numbers, such as its
            scores and the nodes' influence, are still those of the whole graph.

        >>> graph = ml.trace(model, [], positions[0], positions.moves[0])
        >>> bool(graph.top(1).edges.influence.item() == graph.edges.influence.max())
        True
        """
        if n_edges < 1:
            raise ValueError(f"n_edges={n_edges} must be 1 or more.")
        edges = self._ranked()[:n_edges]
        is_kept = self.nodes.index.isin([*edges.source, *edges.target, "logit"])
        return replace(self, nodes=self.nodes[is_kept], edges=edges)

    def save(self, path: PathLike) -> Path:
        """Write the graph as JSON.

        Args:
            path: The file. An earlier graph there is replaced, and any other file is refused.

        Returns:
            The file's path.
        """
        if (path := Path(path).expanduser()).exists():
            try:
                self.load(path)
            except ValueError:
                raise FileExistsError(f"{path} is not a graph. Save to another file.") from None
        write_json(path, self.to_dict())
        return path

    def to_dict(self) -> dict[str, Any]:
        """Returns the graph as plain lists and dicts, with `None` for what is undefined."""
        edges = self.edges
        if "heads" in edges:
            # JSON's keys are text, so a head is written "layer.head".
            heads = [{f"{i}.{head}": x for (i, head), x in own.items()} for own in edges.heads]
            edges = edges.assign(heads=heads)
        tables = {
            "nodes": self.nodes.reset_index(),
            "edges": edges,
            "scores": pd.Series(self.scores),
        }
        options = {"orient": "records", "double_precision": 15}
        found = {name: json.loads(table.to_json(**options)) for name, table in tables.items()}
        return found | {
            "scores": dict(zip(self.scores, found["scores"], strict=True)),
            "about": self.about,
        }

    @classmethod
    def load(cls, path: PathLike) -> "Graph":
        """Read a graph that was saved.

        Args:
            path: The file that `save` wrote.

        Returns:
            The graph, which is an `EdgeGraph` if `find_circuit` made it.
        """
        path = Path(path).expanduser()
        try:
            stored = read_json(path)
        except DamagedError:
            raise
        except (ValueError, TypeError):
            # A graph whose format number is damaged would look like another program's file.
            unsealed(json.loads(path.read_bytes()), path, "Restore it from a copy.", required=False)
            raise
        if not stored.keys() >= {"nodes", "edges", "scores", "about"}:
            raise ValueError(f"{path} is not a graph.")
        nodes, edges = (
            table.astype({name: kind for name, kind in _TYPES.items() if name in table})
            for table in (pd.DataFrame(stored["nodes"]), pd.DataFrame(stored["edges"]))
        )
        scores = {name: np.nan if x is None else x for name, x in stored["scores"].items()}
        if stored["about"].get("call") == "find_circuit":
            return EdgeGraph(nodes.set_index("id"), edges, scores, stored["about"])
        edges["heads"] = [
            {tuple(map(int, head.split("."))): x for head, x in own.items()} for own in edges.heads
        ]
        return Graph(nodes.set_index("id"), edges, scores, stored["about"])

    def save_html(self, path: PathLike) -> Path:
        """Write the graph as one page, which needs no network.

        Args:
            path: The file to write.

        Returns:
            The file's path.
        """
        return html_of(self).save(path)

    @recorded
    def faithfulness(
        self,
        model: Model,
        transcoders: Dictionaries,
        positions: Inputs,
        moves: Moves,
        *,
        against: Moves | None = None,
        roles: Roles | None = None,
        n_random: int = 5,
        seed: int = 0,
        cluster: Cluster | None = None,
    ) -> Faithfulness:
        """Remove the graph's features from the real model, or keep only them. Nothing is frozen.

        The transcoders' errors and skips stay in every run.

        Args:
            model: The model that was traced.
            transcoders: The transcoders that it was traced with.
            positions: The positions to test on. For an averaged graph, take them from other games.
                The squares of a one-position graph are mirrored where the other side is to move.
            moves: One move for all positions, or one for each.
            against: The move whose logit is taken from it, as for `trace`.
            roles: The roles that it was traced with, if they are more than names of concepts.
            n_random: How many random circuits to draw. Each has as many features as the graph in
                every layer and place, drawn from those active there as often as they are active.
                Where too few are active, inactive ones make up the number.
            seed: The seed for those.
            cluster: A cluster from `ray_cluster`, over whose workers the edited runs are spread.

        Returns:
            The logit difference by `edit`, `"remove"` or `"keep only"`, and by `circuit`: the
            `"traced"` one, the mean of the `"random"` ones, and `"no features"`. Its baseline is
            the unedited run. Its `against_random()` tests the traced circuit against the others.
        """
        model = require_chess(model, "faithfulness")
        call, batch = exact_call(model), model.to_tokens(positions)
        self._require_same_setup(model, transcoders, against)
        if not (self.nodes.kind == "feature").any() or n_random < 0:
            raise ValueError("This needs a graph with features, and n_random of 0 or more.")
        if (roles := self._roles(roles)) is None:
            places = Places.of_squares(batch, chess.Board(self.about["first"]["fen"]).turn)
        else:
            places = Places.of_roles(batch, roles, moves, against)
        traced = circuit_of(self.nodes, call, mlp_splices(call, transcoders), places)
        controls = random_circuits(call, batch, places, traced, n_random, seed)
        metric = logit_difference([batch], moves, against)
        return ablated(call.on(cluster), batch, metric, places, traced, controls)

    def _ranked(self) -> pd.DataFrame:
        return self.edges.sort_values(
            "influence", ascending=False, kind="stable", ignore_index=True
        )

    def _roles(self, given: Roles | None) -> Roles | None:
        """The roles to test the graph with: those that are given, or else those that it records.
        They take the graph's own order, which decides the place of a square that has several."""
        own, described = self.about["roles"], self.about["settings"]["roles"]
        if given is None and own == OWN_ROLES:
            raise ValueError("This graph has roles of your own. Pass them as roles=.")
        # An earlier release's graph has its roles' names only among its settings.
        places = self.about.get("places", described if isinstance(described, list | dict) else None)
        if given is None or own is None or places is None:
            return own if given is None else given
        roles, names = dict(by_name(given)), [name for name in places if name != ELSEWHERE]
        concepts = {} if own == OWN_ROLES else dict(by_name(own))
        if roles.keys() != {*names} or any(
            isinstance(role, str) and role != concepts.get(name, role)
            for name, role in roles.items()
        ):
            raise ValueError(
                f"This graph's roles are {own if isinstance(own, dict) else names}, and others "
                "would put squares in other places. Pass the roles that it was found with."
            )
        return {name: roles[name] for name in names}

    def _require_same_setup(
        self, model: Model, transcoders: Dictionaries, against: Moves | None
    ) -> None:
        """Refuse a test of another model, or of another kind of logit difference."""
        given = about_call("", model, {"transcoders": listed(transcoders)})
        if (given["model"]["fingerprint"], sorted(given["settings"]["transcoders"])) != (
            self.about["model"]["fingerprint"],
            sorted(self.about["settings"]["transcoders"]),
        ):
            raise ValueError("This graph was traced with another model or other transcoders.")
        if (had_rival := len(self.about["first"]["moves"]) > 1) != (against is not None):
            raise ValueError(
                f"This graph was traced {'with' if had_rival else 'without'} against=. Do the "
                "same here, or the test would be of another logit difference."
            )

    def _repr_html_(self) -> str:
        return str(html_of(self).framed())

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {value:.2f}" for name, value in self.scores.items())
        return f"Graph of {len(self.nodes):,} nodes and {len(self.edges):,} edges: {scores}"


class EdgeGraph(Graph):
    """How heads and MLPs pass on the difference between two runs, as `find_circuit` finds it.

    - `nodes` has a row for each node, by an id such as `input`, `1/head3`, `1/mlp` or `logit`: its
      `kind`, `layer` and `head`, and the sums of its outgoing edges' `weight` and `influence`.
    - `edges` has a row for each edge: its `source` and `target`; `into`, which says whether it
      enters a head's `"q"`, `"k"`, `"v"` or `"scores"`; its `place`, if there are roles; its mean
      score as `weight`, with a 95% interval by game (`low`, `high`); and its `influence`, which
      is its share of all the absolute weights.
    - `scores` has the mean `gap` in the metric between the two runs, and `attributed`, the share of
      it that the edges from the input and the ratings sum to.
    """

    def to_frame(self) -> pd.DataFrame:
        """Returns the edges, the most influential first."""
        return self._ranked()

    @recorded
    def faithfulness(  # type: ignore[override]
        self,
        model: Model,
        clean: Inputs,
        corrupt: Inputs,
        metric: MetricLike = None,
        *,
        sizes: Iterable[int] | None = None,
        roles: Roles | None = None,
        n_random: int = 5,
        seed: int = 0,
        cluster: Cluster | None = None,
    ) -> Curve:
        """Run the real model with only the graph's largest edges, for several numbers of them.

        Every other edge carries what it did in the corrupt run. So no edges give the corrupt run,
        and all of the model's edges give the clean one.

        Args:
            model: The model that the graph is of.
            clean: The clean positions to test on. Take them from other games than the graph's.
            corrupt: For each of them, a corrupt position.
            metric: What to measure. It need not be the graph's own, nor have a gradient. It may be
                left out only if the graph was found with the default metric.
            sizes: The numbers of edges. By default none, 1, 2, 5, 10, 20 and so on, and all.
            roles: The roles that it was found with, if they are more than names of concepts.
            n_random: How many random circuits to draw of each size. They are drawn evenly from the
                model's edges, but for those whose weight in the graph is exactly 0.
            seed: The seed for those.
            cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

        Returns:
            The metric by the number of `edges`, and by `circuit`: the `"found"` one, and the mean
            of the `"random"` ones. Its `.normalized()` gives shares of the gap, and it has
            `.fewest_edges()` and `.against_random()`.

        >>> strong, weak = positions[:4].with_elo(2000), positions[:4].with_elo(1000)
        >>> graph = ml.find_circuit(model, strong, weak)
        >>> curve = graph.faithfulness(model, strong, weak, sizes=[0, len(graph.edges)])
        >>> abs(curve.sel(circuit="found").normalized().mean()).round(2).values.tolist()
        [0.0, 1.0]
        """
        if n_random < 0:
            raise ValueError(f"n_random={n_random} must be 0 or more.")
        if metric is None:
            self._require_own(as_metric(None))
        study, edges = self._study(model, clean, corrupt, metric, roles, cluster), self._ranked()
        ranking = study.numbers_of(edges)
        return study.curve(ranking, ranking[edges.weight == 0], sizes, n_random, seed)

    @own_settings()
    def verify(
        self,
        model: Model,
        clean: Inputs,
        corrupt: Inputs,
        metric: MetricLike = None,
        *,
        k: int = 10,
        roles: Roles | None = None,
        cluster: Cluster | None = None,
    ) -> pd.DataFrame:
        """Check the largest scores by really patching their edges, one at a time.

        Each edge is patched from the clean run into the corrupt one and the other way round. The
        two effects are averaged, since integrated gradients favour neither run.

        Args:
            model: The model that the graph is of.
            clean: The clean positions: the graph's own, or others.
            corrupt: For each of them, a corrupt position.
            metric: The kind of metric that the graph was found with, for these positions.
            k: How many edges to check.
            roles: The roles that it was found with, if they are more than names of concepts.
            cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

        Returns:
            A row for each edge, with its weight as the `estimate`, and the `patched` effect with
            its interval.

        >>> strong, weak = positions[:4].with_elo(2000), positions[:4].with_elo(1000)
        >>> checked = ml.find_circuit(model, strong, weak).verify(model, strong, weak, k=3)
        >>> bool((checked.estimate * checked.patched > 0).all())
        True
        """
        study, edges = self._study(model, clean, corrupt, metric, roles, cluster), self.top(k).edges
        self._require_own(study.metric)
        if study.is_reverse_of(self.about["scored"]["pairs"]):
            raise ValueError(
                "These are the graph's own pairs, but with clean and corrupt exchanged, which "
                "turns the sign of every effect. Pass them in the order that it was found with."
            )
        top = edges.set_index(list(study.labels.names)).rename(columns={"weight": "mean"})
        patched = study.real_effects(study.numbers_of(edges))
        # A top move may rightly change with the ratings or the alteration of the same position.
        own = {} if is_about_top_move(study.metric) else self.about["scored"]["moves"]
        if any({*own.get(at, ids)}.isdisjoint(ids) for at, ids in scored_in(patched).items()):
            raise ValueError(
                "This graph scored other moves in these very positions, so its weights cannot be "
                "compared with these effects. Pass the metric that it was found with."
            )
        return side_by_side(top, patched, ("estimate", "patched"))

    def _require_own(self, metric: Metric) -> None:
        """Refuse a metric of another kind than the weights are in."""
        own = self.about["settings"]["metric"], self.about["scored"]["top_move"]
        if (given := (metric.name, is_about_top_move(metric))) != own:
            whose = {True: " of the top move", False: " of named moves", None: ""}
            raise ValueError(
                f"This graph's weights are in the {own[0]}{whose[own[1]]}, and this call would "
                f"measure the {given[0]}{whose[given[1]]}. Pass the metric that it was found with, "
                "made for these positions."
            )

    def _study(
        self,
        model: Model,
        clean: Inputs,
        corrupt: Inputs,
        metric: MetricLike,
        roles: Roles | None,
        cluster: Cluster | None,
    ) -> EdgeStudy:
        if model.fingerprint != self.about["model"]["fingerprint"]:
            raise ValueError(
                f"This graph was found in {self.about['model']['name']}, with other weights than "
                f"{model.name} has now."
            )
        return EdgeStudy(model, clean, corrupt, metric, self._roles(roles), cluster)
