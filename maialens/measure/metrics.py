"""Metrics: one number for each position of an output.

Moves are given in any notation: one for all positions, or one for each. Where a metric takes
`MoveSets`, a position may have several, which then count together. Without moves, a metric is
about the top move of the *reference run*: the unedited one, or in patching the clean one.

Any function from an output to one number for each position is a metric too. It is given the output
for all positions at once. For very many positions, `per_position` makes one that needs less memory.
"""

from collections.abc import Callable, Collection, Iterable, Sequence, Sized
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from maialens.board.notation import MoveLike
from maialens.board.plies import mover_square
from maialens.board.positions import Moves
from maialens.hooks.axes import Axis
from maialens.hooks.call import Call
from maialens.hooks.contract import Output
from maialens.hooks.direction import Direction
from maialens.hooks.indexing import Each, flags_of
from maialens.hooks.staged import fingerprint_of
from maialens.hooks.units import Source, Units, one_unit
from maialens.measure.arrays import ArrayLike, as_floats
from maialens.model.chess_model import SQUARES, ChessOutput
from maialens.plumbing.columns import require_row_order

__all__ = [
    "Metric",
    "activation",
    "best_move_rate",
    "kl",
    "log_odds",
    "logit_diff",
    "move_prob",
    "per_position",
    "value",
]

Score = Callable[[Any], Tensor]
MoveSets = Moves | Iterable[Collection[MoveLike]] | Tensor | None
"""Also an array or tensor: of policy indices [position], or a mask [position, move]."""

_given_to_function: ContextVar[Output | None] = ContextVar("given_to_function", default=None)
"""The output that a user's function is scoring. It is one run of many, and not their reference."""


@runtime_checkable
class Reader(Protocol):
    """What reads concepts from activations: a `Probe`."""

    @property
    def network(self) -> torch.nn.Module: ...
    def as_units(self, call: Call, concept: Any) -> Units: ...


@dataclass(frozen=True)
class Metric:
    """A way to score outputs, as the functions of `maialens.metrics` make it."""

    name: str
    """What results of this metric are called."""
    bind: Callable[[Any], Score]
    """Takes the reference run's output, and returns the function that scores every run."""
    moves: tuple[MoveSets, ...] = ()
    """The moves that the metric is about, where `None` is the reference run's top move."""
    narrow: Callable[[Callable[[Any], Any]], "Metric"] | None = field(default=None, kw_only=True)
    """Makes the metric for a chunk of the positions, given a function that takes the chunk's part
    of any argument. Without it, the metric is given all positions at once."""
    limits: tuple[float, float] | None = field(default=None, kw_only=True)
    """The least and the greatest score, if there are any."""
    prepare: Callable[[Call], Call] | None = field(default=None, kw_only=True)
    """For a metric inside the network, makes an analysis's runs keep what it reads there."""
    policy_only: bool = field(default=False, kw_only=True)
    """Whether it reads nothing of an output but the policy, so that other heads need not run."""
    needs_reference: bool = field(default=False, kw_only=True)
    """Whether it takes its moves, or the policy that it compares with, from the reference run."""
    subject: str = field(default="", kw_only=True)
    """What is measured, where the name and the moves do not say it all, as for a feature."""

    def __call__(self, output: Output) -> Float[Tensor, " batch"]:
        """Score an output that is its own reference."""
        if self.needs_reference and output is _given_to_function.get():
            raise ValueError(
                f"Inside a function of your own, the {self.name} cannot see the reference run. "
                "Name its moves or its reference, as in log_odds(clean.top_index) or kl(clean). "
                "For the top move of each run itself, write log_odds(output.top_index)."
            )
        return self.bind(output)(output)


MetricLike = Metric | Callable[[Any], ArrayLike] | None
"""A metric, a function from an output to a number for each position, or `None` for the default."""


def move_prob(moves: MoveSets = None) -> Metric:
    """Measure the probability of a move.

    Args:
        moves: The move, or the moves whose probabilities are summed. By default the top move.

    Returns:
        The metric.

    >>> hanging = ml.Positions.from_fens("4k3/8/8/3q4/4P3/8/8/4K3 w - - 0 40", elo=1500)
    >>> round(move_prob("exd5")(model(hanging)).item(), 1)
    1.0
    """

    def score(output: Output, chosen: Tensor) -> Tensor:
        return (output.probs * chosen).sum(-1)

    return _of_moves("move probability", score, moves, limits=(0, 1))


def log_odds(moves: MoveSets = None) -> Metric:
    """Measure the log-odds of a move against all other legal ones. This is the default metric.

    Args:
        moves: The move, or the moves that count together. By default the top move.

    Returns:
        The metric. It is undefined in a position that has no other legal move.

    >>> out = model(positions)
    >>> log_odds()(out).sigmoid().allclose(out.probs.amax(1))
    True
    """

    def score(output: Output, chosen: Tensor) -> Tensor:
        others, logits = output.legal & ~chosen, output.policy_logits.float()
        ours, theirs = (_log_sum_exp(logits, moves) for moves in (chosen, others))
        return (ours - theirs).where(others.any(-1), torch.nan)

    return _of_moves("log-odds", score, moves)


def logit_diff(moves: Moves | Tensor, against: Moves | Tensor) -> Metric:
    """Measure the logit of one move less that of another.

    Args:
        moves: The move: one for all positions, or one for each.
        against: The move that it is compared with.

    Returns:
        The metric.

    >>> logit_diff(positions.moves, positions.moves)(model(positions)).any().item()
    False
    """

    def score(output: Output, first: Tensor, second: Tensor) -> Tensor:
        if ((first.sum(-1) != 1) | (second.sum(-1) != 1)).any():
            raise ValueError("logit_diff compares one move with one move. For sets, use log_odds.")
        return output.policy_logits[first].float() - output.policy_logits[second].float()

    return _of_moves("logit difference", score, moves, against)


def best_move_rate(moves: MoveSets = None) -> Metric:
    """Measure whether the top move is a right one: the paper's equation 13.

    Args:
        moves: The moves that are right. By default the reference run's top move.

    Returns:
        The metric, which is 1 where the top move is among them, and else 0.

    >>> best_move_rate()(model(positions)).mean().item()
    1.0
    """

    def score(output: Output, best: Tensor) -> Tensor:
        return best.gather(-1, output.top_index[..., None])[..., 0].float()

    return _of_moves("best-move rate", score, moves, limits=(0, 1))


def kl(reference: Output | None = None) -> Metric:
    """Measure how far the policy is from a reference: KL(reference || output), in nats.

    Args:
        reference: An output for the same positions. By default that of the reference run.

    Returns:
        The metric, which is over legal moves only.

    >>> kl(model(positions, elo=2000))(model(positions, elo=1000)).min().item() > 0
    True
    """

    def bind(default: Output) -> Score:
        target = default if reference is None else reference
        probs, log_probs = target.probs, target.log_probs.where(target.legal, 0)

        def score(output: Output) -> Tensor:
            if not torch.equal(output.legal, target.legal):
                raise ValueError("KL needs the same legal moves in both runs. Compare one board.")
            return (probs * (log_probs - output.log_probs.where(output.legal, 0))).sum(-1)

        return score

    return Metric(
        "KL divergence",
        bind,
        narrow=lambda part: kl(part(reference)),
        limits=(0, np.inf),
        policy_only=True,
        needs_reference=reference is None,
    )


def value() -> Metric:
    """Measure the value head's output: about 1 if the mover wins, and -1 if the mover loses.

    Returns:
        The metric.

    >>> value()(model(positions)).equal(model(positions).value)
    True
    """

    def value(output: Output) -> Tensor:
        if not hasattr(output, "value"):
            raise ValueError("This model has no value head. Use a metric of its moves.")
        return output.value

    return per_position(value)


def activation(
    units: Source | Reader,
    feature: int | str | tuple[str, str] | None = None,
    *,
    square: str | Sequence[str] | Each | None = None,
    token: int | ArrayLike | Each | None = None,
) -> Metric:
    """Measure a unit inside the network, to ask what drives it. This metric is for analyses.

    Args:
        units: An SAE or a transcoder; a hook point, for its neurons, channels or heads; a
            `Direction`, for the component along it; or a `Probe`, for its logit.
        feature: The unit's index, a feature's name, or a probe's concept, with its class as a
            pair if it has classes. It may be left out if there is only one.
        square: The real board's square to read it on: one for all positions, or `Each(squares)`.
            Where a position has several, the largest value counts.
        token: The token to read it on, given in the same way. With neither, a unit that has a value
            on every square or token is read where it is largest.

    Returns:
        The metric.

    >>> unedited = ml.ablate(model, positions, "z", metric=activation(sae, 434)).data["unedited"]
    >>> np.allclose(unedited, ml.feature_activations(model, sae, positions)[:, 434], atol=1e-4)
    True
    """
    if square is not None and token is not None:
        raise ValueError("Give a square or a token, not both.")
    given: Any = token if square is None else square
    place = _sliceable(given.values if isinstance(given, Each) else given)
    axis, subject = "token" if square is None else "square", _identity(units)

    def prepare(call: Call) -> Call:
        if isinstance(units, Reader):
            found, index = units.as_units(call, feature), 0
        else:
            # Attached, so that an edit of the features shows in them.
            call = call.with_features_of(units)[0] if isinstance(units, torch.nn.Module) else call
            found = Units.of(call, units)
            index = one_unit(units, cast(Any, feature), found.size)
        if place is not None and axis not in found.places:
            raise ValueError(f"These units at {found.point.name} have no value for each {axis}.")
        watch = found.point, lambda x, batch: found.values_of(x, batch)[..., index]
        return replace(call, watch=watch)

    def score(output: Any, place: Any) -> Tensor:
        if output.watched is None:
            raise ValueError(
                "This metric reads inside the network, and this output holds nothing from there. "
                "Make it the whole metric of sweep, patch or ablate, not a part of a function of "
                "your own, or call feature_activations."
            )
        values = output.watched
        if place is None:
            return values.amax(1)
        is_each = isinstance(place, Sized) and not isinstance(place, str)
        index, length = Each(place) if is_each else place, values.shape[1]
        if axis == "square":
            chosen = flags_of(index, SQUARES, length, _square_order(output))
        else:
            chosen = flags_of(index, Axis(length), length, None, bool(values.isneginf().any()))
        there = values.where(chosen.to(values.device), -torch.inf)
        # A token of padding has no activation.
        return there.amax(1).nan_to_num(torch.nan, torch.inf, torch.nan)

    def narrowed(place: Any) -> Metric:
        what = "probe logit" if isinstance(units, Reader) else "activation"
        name = what if feature is None else f"{what} of {feature}"
        return Metric(
            name,
            lambda _: partial(score, place=place),
            narrow=lambda part: narrowed(part(place)),
            prepare=prepare,
            subject=subject,
        )

    return narrowed(place)


def per_position(
    function: Callable[..., ArrayLike], *arguments: ArrayLike, name: str | None = None
) -> Metric:
    """Make a metric from a function that scores each position without regard to the others.

    An analysis can then run a chunk of the positions at a time, so its memory stays flat.

    Args:
        function: Takes an output and the `arguments`, and returns a number for each position.
        *arguments: Arrays with an entry for each position. The function gets one chunk's part.
        name: What results are called. By default it is the function's name.

    Returns:
        The metric.

    >>> def plays(out, played):
    ...     return out.top_index.cpu().numpy() == played
    >>> per_position(plays, positions.played).name
    'plays'
    """

    for argument in arguments:
        require_row_order(argument, "a metric's argument")

    def score(output: Output) -> Tensor:
        found = copy_context().run(_called, function, output, *arguments)
        scores = found if isinstance(found, Tensor) else torch.tensor(as_floats(found))
        if scores.shape != (len(output),):
            raise ValueError(
                f"A metric must give one number for each of the {len(output)} positions, not "
                f"shape {tuple(scores.shape)}. Leave the mean to the result."
            )
        return scores.float()

    own = getattr(function, "__name__", "<")
    return Metric(
        name or ("metric" if own.startswith("<") else own),
        lambda _: score,
        narrow=lambda part: per_position(function, *map(part, arguments), name=name),
    )


def _called(function: Callable[..., ArrayLike], output: Output, *arguments: ArrayLike) -> ArrayLike:
    # At the module's top level, since a closure over a context variable cannot go to a cluster.
    _given_to_function.set(output)
    return function(output, *arguments)


def as_metric(metric: MetricLike) -> Metric:
    """`None` is the default, `log_odds()`. A plain function may hold a value for each position."""
    if metric is None or isinstance(metric, Metric):
        return metric or log_odds()
    if metric in (move_prob, log_odds, logit_diff, best_move_rate, kl, value):
        raise TypeError(f"Call the metric to make it: metric={metric.__name__}().")
    return replace(per_position(metric), narrow=None)


def call_for(metric: Metric, call: Call) -> Call:
    """The call with which an analysis makes the runs that a metric scores."""
    return metric.prepare(call) if metric.prepare else replace(call, policy_only=metric.policy_only)


def for_rows(metric: Metric, rows: slice, n_rows: int) -> Metric:
    """The metric for one chunk of so many positions."""

    def part(given: Any) -> Any:
        if isinstance(given, str) or not isinstance(given, Sized):
            return given
        if len(given) != n_rows:
            raise ValueError(
                f"The metric has {len(given)} moves or values for {n_rows} positions. "
                "Give one each."
            )
        return given[rows]  # type: ignore[index]

    return metric if metric.narrow is None else metric.narrow(part)


def scored_by(metric: Metric, reference: Output) -> Int[np.ndarray, " batch"] | None:
    """An id for what a metric is about in each position, if that can differ between its runs."""
    if metric.subject:
        return np.full(len(reference), xxhash.xxh32_intdigest(metric.subject.encode()))
    masks = [move_mask(reference, moves) for moves in metric.moves]
    return ids_of_moves(torch.cat(masks, dim=-1)) if masks else None


def ids_of_moves(chosen: Bool[Tensor, "batch move"]) -> Int[np.ndarray, " batch"]:
    """A hash of each position's moves. Saved results hold these, so it must never change."""
    packed = np.packbits(chosen.cpu().numpy(), axis=1)
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) >> 1 for row in packed], np.int64)


def moves_needed(metric: Metric, reference: Output) -> Bool[Tensor, "batch move"]:
    """The moves that must stay legal on an altered board for a metric to mean the same."""
    masks = (move_mask(reference, moves) for moves in metric.moves)
    return reduce(torch.logical_or, masks, torch.zeros_like(reference.legal))


def move_mask(reference: Output, moves: MoveSets) -> Bool[Tensor, "batch move"]:
    """The moves as flags over the policy. They must be legal in the reference run."""
    legal = reference.legal
    if isinstance(moves, np.ndarray) and moves.dtype.kind in "iub":
        moves = torch.tensor(moves)
    if moves is None or isinstance(moves, Tensor):
        given = reference.top_index if moves is None else moves.to(legal.device)
        mask = given if given.dtype == torch.bool else _one_hot(given, legal.shape[-1])
        if mask.shape != legal.shape:
            raise ValueError(
                f"There are {len(mask)} moves for {len(legal)} positions. Give one each."
            )
    else:
        mask = torch.from_numpy(reference.move_mask(moves)).to(legal.device)
    if (without := ~mask.any(-1)).any():
        raise ValueError(
            f"Position {without.nonzero()[0, 0]} has no move to score. Give one, or leave it out."
        )
    _require_legal(reference, mask.nonzero(as_tuple=True))
    return mask


def _of_moves(
    name: str,
    score: Callable[..., Tensor],
    *moves: MoveSets,
    limits: tuple[float, float] | None = None,
) -> Metric:
    """A metric whose `score` takes an output, and a mask for each of these sets of moves."""
    given = tuple(map(_sliceable, moves))

    def bind(reference: Output) -> Score:
        masks = [move_mask(reference, some) for some in given]
        needed = reduce(torch.logical_or, masks).nonzero(as_tuple=True)

        def checked(output: Output) -> Tensor:
            _require_legal(output, needed)
            return score(output, *masks)

        return checked

    def narrow(part: Callable[[Any], Any]) -> Metric:
        return _of_moves(name, score, *map(part, given), limits=limits)

    return Metric(
        name,
        bind,
        given,
        narrow=narrow,
        limits=limits,
        policy_only=True,
        needs_reference=any(some is None for some in given),
    )


def _log_sum_exp(
    logits: Float[Tensor, "*batch move"], among: Bool[Tensor, "*batch move"]
) -> Float[Tensor, "*batch"]:
    """`logsumexp` over some moves. torch's own is five times slower, since most terms underflow."""
    # Not minus infinity: with no move at all, that would make the gradients NaN.
    logits = logits.where(among, -1e30)
    top = logits.detach().amax(-1)
    return (logits - top[..., None]).clamp(min=-80).exp().sum(-1).log() + top


def _sliceable(moves: Any) -> MoveSets:
    require_row_order(moves, "a metric's argument")
    is_column = isinstance(moves, Iterable) and not isinstance(moves, str | np.ndarray | Tensor)
    return list(moves) if is_column else moves


def _identity(units: Any) -> str:
    """Tells two SAEs, probes or directions apart. A hook point's units are what their name says."""
    if isinstance(units, Direction):
        return fingerprint_of(torch.nn.ParameterList([units.vector.detach()]))
    if isinstance(units, Reader):
        return fingerprint_of(units.network)
    return fingerprint_of(units) if isinstance(units, torch.nn.Module) else ""


def _square_order(output: ChessOutput) -> Int[Tensor, "batch square"]:
    return torch.from_numpy(mover_square(np.arange(64), output.positions.white_to_move[:, None]))


def _one_hot(indices: Int[Tensor, "*batch"], n_moves: int) -> Bool[Tensor, "*batch move"]:
    return indices[..., None] == torch.arange(n_moves, device=indices.device)


def _require_legal(output: Output, chosen: tuple[Int[Tensor, " chosen"], ...]) -> None:
    """`chosen` has the moves' indices along each axis of the policy, of which rows come first."""
    if (illegal := ~output.legal[chosen]).any():
        raise ValueError(
            f"The metric's move is not legal in position {chosen[0][illegal][0]} of this run. "
            "Compare boards on which it is, such as those from `counterfactuals`."
        )
