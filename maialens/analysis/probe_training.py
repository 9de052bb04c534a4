"""Probes: can a concept be read from an activation, in games that the probe has not seen?

A concept is a flag, or one of several classes, for each position or for each of its tokens or
squares. Flags are treated as two classes, and also get an AUC and a control.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from maialens.analysis.probe_fitting import ProbeTraining, fit_probe
from maialens.analysis.probes import FLAGS, Probe, by_class
from maialens.analysis.ratings import Rated, network_at, ratings_of
from maialens.analysis.square_probes import (
    NO_SQUARE,
    Anchor,
    SquareProbe,
    anchor_squares,
    fit_square_scores,
    logits_of,
)
from maialens.analysis.sweeps import Model
from maialens.board.splits import split_by_game
from maialens.hooks.cache import Cache
from maialens.hooks.contract import Batch, Inputs, Joiner
from maialens.hooks.names import HookName
from maialens.hooks.reading import Reading
from maialens.hooks.runs import each_chunk
from maialens.measure.arrays import as_array
from maialens.measure.auc import auc_result, has_enough
from maialens.measure.labels import Concepts, named_flags, reading_for
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.plumbing.columns import require_row_order


@dataclass(frozen=True, eq=False)
class Classes:
    """Labels for concepts that have several classes, such as what stands on each square.

    >>> Classes(positions.ply[:, None] // 20, ["phase"], ["early", "middle", "late"]).concepts
    ['phase']
    """

    values: Any
    """Indices into `names`, as [position, *place, concept]: for each position, or for each of its
    tokens, or for each square of its real board. Those of padding are ignored."""
    concepts: Sequence[str]
    """The concepts' names."""
    names: Sequence[str]
    """The classes' names."""


@overload
def train_probe(
    model: Model,
    positions: Inputs | Cache,
    concepts: Concepts | Classes,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
) -> Probe: ...
@overload
def train_probe(
    model: Model,
    positions: Inputs | Cache,
    concepts: Concepts,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
    *,
    which_square: Literal[True],
    anchor: Anchor | None = None,
) -> SquareProbe: ...
@recorded
def train_probe(
    model: Model,
    positions: Inputs | Cache,
    concepts: Concepts | Classes,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
    *,
    which_square: bool = False,
    anchor: Anchor | None = None,
) -> Probe | SquareProbe:
    """Train a probe for some concepts, and score it on games that it has not seen.

    Args:
        model: The model.
        positions: The positions, which are split by game. A cache of them that holds the hook
            point saves running the model again for each probe.
        concepts: Anything that `label_concepts` takes, or `Classes`. With a label for each token or
            square, one probe reads each of them.
        hook: The hook point. By default, the last residual stream.
        cfg: How to train. By default, the probe is L2-regularised logistic regression.
        which_square: Pick the one square on which a concept of squares holds, by a softmax over
            the board. Where it holds on several, any of them is right.
        anchor: With `which_square`, one square in each position from which the probe looks: a
            concept such as `"solution_1_to"`, or names. The probe is then bilinear.

    Returns:
        The probe, with its `accuracy`, and for flags its `auc` beside a control. With
        `which_square` it is a `SquareProbe`.

    >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=2000)[::5]
    >>> probe = train_probe(model, games, "king_on_g1_mine")
    >>> probe.auc.sel(labels="true").mean().item() > 0.9
    True
    >>> train_probe(model, games, "king_mine", "hook_board", which_square=True)
    Probe at hook_board: finds king_mine in 100.0% of held-out positions
    """
    cfg, point = cfg or ProbeTraining(), model.point(hook or model.residual_streams[-1])
    if isinstance(positions, Cache) and positions.model.fingerprint != model.fingerprint:
        raise ValueError("This cache was made by a model with other weights. Pass that model.")
    batch = positions.batch if isinstance(positions, Cache) else model.to_tokens(positions)
    labels = _as_classes(concepts, batch)
    reading = reading_for(point, labels.values, batch, cfg.pooled)
    places: dict[str, Any] = reading.labels(batch)
    shape = (len(batch), *map(len, places.values()), len(labels.concepts))
    if labels.values.shape != shape:
        raise ValueError(
            f"The labels have shape {labels.values.shape}, and {point.name} needs {shape}."
        )
    held_out = _held_out_games(batch.game, cfg)
    cached = positions.checked(point) if isinstance(positions, Cache) else None
    if which_square:
        return _square_probe(model, batch, cached, reading, labels, anchor, held_out, cfg)
    if anchor is not None:
        raise ValueError("An anchor is for a probe that picks a square. Pass which_square=True.")
    is_known = reading.present(batch).numpy().reshape(shape[:-1])
    is_test = held_out.reshape(-1, *[1] * len(places))
    parts = is_known & ~is_test, is_known & is_test
    (x, x_test), shape = _vectors(model, batch, cached, reading, parts)
    y, y_test = (labels.values[part] for part in parts)

    are_flags = labels.names is FLAGS
    network = fit_probe(x, y, cfg, n_classes=None if are_flags else len(labels.names))
    scores = np.full(labels.values[held_out].shape, np.nan, dtype=np.float32)
    scores[is_known[held_out]] = as_array(by_class(network, x_test).max(-2).indices) == y_test
    axes, tested, auc = places | {"concept": labels.concepts}, batch[np.flatnonzero(held_out)], None
    if are_flags:
        # Within each part, so that the control has the same number of examples.
        random, aucs = np.random.default_rng(cfg.seed), {}
        shuffled_test, shuffled = random.permutation(y_test), random.permutation(y)
        game = tested.game.repeat(is_known[held_out].sum(1)) if places else tested
        for kind, probe, flags in (
            ("true", network, y_test),
            ("shuffled", fit_probe(x, shuffled, cfg), shuffled_test),
        ):
            aucs[kind] = auc_result(
                probe(x_test), flags, game, labels.concepts, has_enough(y)[None]
            )
        auc = Result.stack("labels", aucs)
        auc = replace(auc, data=auc.data.transpose("position", "concept", "labels"))
    accuracy = Result.of("accuracy", scores, tested, axes, limits=(0, 1), side="board")
    return Probe(
        hook_name=point.name,
        fingerprint=model.fingerprint,
        concepts=labels.concepts,
        names=labels.names,
        network=network,
        spread=x.var(0).mean().sqrt().item(),
        held_out=held_out,
        accuracy=accuracy,
        pooling=reading.pooling,
        _auc=auc,
        _vector_shape=shape,
    )


@recorded
def probe_levels(
    model: Rated,
    positions: Inputs,
    concepts: Concepts | Classes,
    hook: HookName | None = None,
    cfg: ProbeTraining | None = None,
    *,
    levels: Iterable[int] | None = None,
    elos: Iterable[int] | None = None,
) -> Result:
    """Train a new probe at each rating level, on the same boards and the same split.

    Args:
        model: The model, or a mapping from ratings to networks, such as Maia-1's nine.
        positions: The boards. Their own ratings are not used.
        concepts: The concepts, as for `train_probe`.
        hook: The hook point. By default, the last residual stream.
        cfg: How to train.
        levels: The levels, each for both players. By default all 11.
        elos: Ratings to use instead.

    Returns:
        The probes' `auc` for flags, or their `accuracy` for classes, by `level` or `elo`.

    >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=2000)[::5]
    >>> aucs = probe_levels(model, games, "king_on_g1_mine", levels=[0, 10])
    >>> (aucs.sel(labels="true").mean() > 0.9).values.ravel().tolist()
    [True, True]
    """
    axis, ratings = ratings_of(model, levels, elos)
    batch = network_at(model, min(ratings.values())).to_tokens(positions, elo=1500)
    labels, scores = _as_classes(concepts, batch), {}
    for label, elo in ratings.items():
        network = network_at(model, elo)
        probe = train_probe(network, network.to_tokens(batch, elo), labels, hook, cfg)
        scores[label] = probe.auc if labels.names is FLAGS else probe.accuracy
    return Result.stack(axis, scores)


def _square_probe(
    model: Model,
    batch: Batch,
    cached: Tensor | None,
    reading: Reading,
    labels: Classes,
    anchor: Anchor | None,
    held_out: Bool[np.ndarray, " position"],
    cfg: ProbeTraining,
) -> SquareProbe:
    if not reading.squares or labels.names is not FLAGS or len(labels.concepts) != 1:
        raise ValueError(
            "which_square=True takes one concept that holds on squares of a chess board, such as "
            "'solution_3_to', and a hook point that has a vector on each square."
        )
    (concept,), anchors = labels.concepts, anchor_squares(anchor, batch)
    is_right = torch.from_numpy(np.array(labels.values[..., 0]))
    is_known = (is_right.any(1) & (anchors != NO_SQUARE)).numpy()
    train, test = is_known & ~held_out, is_known & held_out
    if not (train.any() and test.any()):
        raise ValueError(
            f"Only {is_known.sum()} positions have a square for {concept} and for any anchor, "
            "which is too few to hold some out. Use more."
        )
    parts = [part[:, None].repeat(64, 1) for part in (train, test)]
    x, x_test = (
        x.unflatten(0, (-1, 64)) for x in _vectors(model, batch, cached, reading, parts)[0]
    )
    network = fit_square_scores(x, None if anchor is None else anchors[train], is_right[train], cfg)
    logits = logits_of(network, x_test, anchors[test]).cpu()
    # Squares that tie share the credit. The first of them would differ between the colours.
    is_picked = logits == logits.amax(1, keepdim=True)
    scores = np.full(len(batch), np.nan, dtype=np.float32)
    scores[test] = ((is_picked & is_right[test]).sum(1) / is_picked.sum(1)).numpy()
    return SquareProbe(
        hook_name=reading.point.name,
        fingerprint=model.fingerprint,
        concept=concept,
        anchor=anchor if type(anchor) is str else None,
        network=network,
        held_out=held_out,
        accuracy=Result.of(
            "accuracy", scores[held_out], batch[np.flatnonzero(held_out)], limits=(0, 1)
        ),
    )


def _as_classes(concepts: Concepts | Classes, batch: Batch) -> Classes:
    if isinstance(concepts, Classes):
        require_row_order(concepts.values, "the classes")
        values = as_array(concepts.values)
        values = values[:, None] if values.ndim == 1 else values
        # Ranks and files may be given apart, as a CNN has them.
        return replace(
            concepts,
            values=values.reshape(len(values), -1, values.shape[-1]) if values.ndim > 3 else values,
        )
    names, flags = named_flags(batch, concepts)
    return Classes(flags, names, FLAGS)


def _held_out_games(
    game: Int[np.ndarray, " position"], cfg: ProbeTraining
) -> Bool[np.ndarray, " position"]:
    # Another seed than `Positions.split` would take, since these may be one part of such a split.
    test = split_by_game(game, (1 - cfg.test_share, cfg.test_share), ~cfg.seed) == 1
    if test.all() or not test.any():
        raise ValueError(f"{len(set(game))} games are too few to hold some out. Use more.")
    return test


def _vectors(
    model: Model, batch: Batch, cached: Tensor | None, reading: Reading, parts: Sequence[np.ndarray]
) -> tuple[list[Tensor], tuple[int, ...]]:
    """A row for each label of each part, and the shape that a row has as a `Direction`."""
    joiners = [Joiner(part.sum()) for part in parts]
    for runs in each_chunk(model.new_call(), batch):
        activation = runs.activation(reading.point) if cached is None else cached[runs.rows]
        vectors = reading.vectors(activation, runs.batch)
        by_place = reading.by_place(vectors, runs.batch, 0).float()
        for joiner, part in zip(joiners, parts, strict=True):
            joiner.add(by_place[part[runs.rows].reshape(by_place.shape[:2])])
    shape = vectors.shape[-1:] if reading.places else vectors.shape[1:]
    return [joiner.whole() for joiner in joiners], tuple(shape)
