"""Every public name is documented and typed, and the analyses agree on their arguments."""

import ast
import dataclasses
import inspect
import re
import textwrap
from itertools import pairwise

import pytest

import maialens as ml
from maialens.analysis.attribution import Attribution
from maialens.analysis.catalogue import Catalogue, FeatureSummary
from maialens.analysis.features import TopPositions
from maialens.analysis.matches import Match
from maialens.analysis.rating_match import RatingMatch
from maialens.analysis.square_probes import SquareProbe
from maialens.analysis.tuning import Gains
from maialens.circuits.difference import Explanation
from maialens.circuits.edge_study import Curve
from maialens.circuits.graph import EdgeGraph
from maialens.circuits.split import Split
from maialens.model.cache import MaiaCache
from maialens.model.maia import MaiaOutput
from maialens.paper.reproduce import reproduce
from maialens.paper.settings import Settings
from maialens.sae.scoring import Scorecard
from maialens.verification.verdict import Verdict
from maialens_adapters import othello

RETURNED = [Attribution, Catalogue, FeatureSummary, TopPositions, RatingMatch, MaiaCache]
RETURNED += [Match, Explanation, Split, MaiaOutput, Scorecard, Verdict, Gains, SquareProbe]
RETURNED += [EdgeGraph, Curve]
# What a model's author overrides, and what the library asks of a model. Users do not call these.
CONTRACT = {"first_activation", "stages", "encode", "rerated", "setup", "train", "arithmetic"}
CONTRACT |= {"example_inputs", "direction_for_logits", "needed_for_logits", "apply_ln_to_stack"}
CONTRACT |= {"as_units", "activation_sizes", "checked"}


def public_things():
    things = [reproduce, Settings, *RETURNED]
    for module in (ml, ml.viz, ml.compare, ml.edits, ml.metrics, othello):
        things += [getattr(module, name) for name in module.__all__]
    return list(dict.fromkeys(t for t in things if inspect.isclass(t) or inspect.isfunction(t)))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("maialens")


def public_functions():
    for thing in public_things():
        if inspect.isfunction(thing):
            yield thing
            continue
        for name in dir(thing):
            member = inspect.getattr_static(thing, name)
            member = getattr(member, "__func__", member)
            if name[0] != "_" and name not in CONTRACT and inspect.isfunction(member):
                yield from filter(is_ours, [member])


FUNCTIONS = list(dict.fromkeys(map(inspect.unwrap, public_functions())))
CLASSES = list(filter(inspect.isclass, public_things()))


def name_of(thing):
    return thing.__qualname__


@pytest.mark.parametrize("function", FUNCTIONS, ids=name_of)
def test_every_argument_and_result_is_documented_and_typed(function):
    text, signature = inspect.getdoc(function) or "", inspect.signature(function)
    arguments = {n: p for n, p in signature.parameters.items() if n not in ("self", "cls")}
    described = re.findall(r"(?m)^    \*{0,2}(\w+): \S", text.partition("Args:")[2])
    assert text
    assert [name for name in arguments if name not in described] == []
    if str(signature.return_annotation) not in ("None", "typing.NoReturn"):
        assert re.search(r"(?m)^(Returns|Yields)\b", text)
    assert [n for n, p in arguments.items() if str(p.annotation) in ("typing.Any", "Any")] == []
    assert all(p.annotation is not p.empty for p in arguments.values())


@pytest.mark.parametrize("kind", CLASSES, ids=name_of)
def test_every_field_and_property_is_described_in_a_sentence(kind):
    described = {}
    for owner in filter(is_ours, kind.__mro__):
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body
        for field, following in pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                described[field.target.id] = following.value.value
    names = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property) and is_ours(member.fget):
            names.append(name)
            described[name] = inspect.getdoc(getattr(kind, name)) or ""
    vague = [n for n in names if n[0] != "_" and len(described.get(n, "").split()) < 2]
    assert vague == []
    assert kind.__doc__


def test_the_analyses_take_their_arguments_in_one_order():
    order = ["model", "sae", "transcoders", "feature", "positions", "clean", "corrupt"]
    order += ["features", "edit"]
    order += ["concepts", "moves", "hook", "to", "over", "rank", "metric", "cfg"]
    order += ["levels", "elo", "opponent_elo", "square"]
    analyses = [f for f in FUNCTIONS if next(iter(inspect.signature(f).parameters), "") == "model"]
    for function in (f for f in analyses if f.__module__.startswith("maialens.")):
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert positional == [name for name in order if name in positional], function
    assert len(analyses) > 25


def test_what_works_in_one_analysis_works_in_its_neighbours():
    functions = filter(inspect.isfunction, (getattr(ml, name) for name in ml.__all__))
    for function in functions:
        names = inspect.signature(function).parameters.keys()
        assert "metric" not in names or "cluster" in names, function
        assert not {"over", "metric", "hook"} <= names or "groups" in names, function
        assert "levels" not in names or "elos" in names or function is ml.interpolate_skill
    assert len(ml.__all__) <= 100
