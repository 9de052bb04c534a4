"""The checks. Each measures one error, which should be no more than rounding.

Kernels differ with the size of the batch, and so do their faults, so most checks try several.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from maialens.analysis.sweeps import Model, sweep
from maialens.hooks import edits
from maialens.hooks.contract import Output
from maialens.hooks.edits import Each
from maialens.measure.result import Axes
from maialens.verification.known_answers import KNOWN_ANSWERS

BATCH_SIZES = (1, 3, 12, 65)
_WITH_GRADIENTS = BATCH_SIZES[1:3]


class NotApplicableError(Exception):
    """A check cannot be made on this model or this device."""


@dataclass(frozen=True)
class SetUp:
    """The model as the user would run it, and the same weights in the plainest form."""

    model: Model

    @cached_property
    def inputs(self) -> Any:
        return self.model.example_inputs(max(BATCH_SIZES))

    @cached_property
    def plain(self) -> Model:
        """On the same device, without fast paths."""
        plain = copy.copy(self.model)
        plain.fast_paths = False
        return plain

    @cached_property
    def on_cpu(self) -> Model:
        """On the CPU, in float64, without fast paths."""
        return copy.deepcopy(self.plain).to("cpu").double()

    @cached_property
    def first_point(self) -> str:
        return next(iter(self.model.hook_dict))


@dataclass(frozen=True)
class Check:
    claim: str
    tolerance: float
    error: Callable[[SetUp], float]


def known_answers(setup: SetUp) -> float:
    if (answers := KNOWN_ANSWERS.get(setup.model.name)) is None:
        raise NotApplicableError(f"nobody's figures for {setup.model.name} are on record")

    def errors() -> Iterator[Tensor]:
        for answer in answers:
            out = setup.model(setup.model.to_tokens(answer.position, *answer.ratings))
            for found, recorded in ((out.probs, answer.probs), (out.policy_logits, answer.logits)):
                for move, figure in recorded.items():
                    yield found.cpu()[out.move_mask(move)] - figure
            if answer.value is not None:
                yield out.value.cpu() - answer.value

    return _largest(*errors())


def outputs_against_the_cpu(setup: SetUp) -> float:
    exact = setup.on_cpu(setup.inputs)
    return _largest(*(_gap(setup.plain(setup.inputs[:n]), exact[:n]) for n in BATCH_SIZES))


def gradients_against_the_cpu(setup: SetUp) -> float:
    """Relative to each gradient's length. The median, since rounding may tip a single ReLU."""
    exact, errors = _gradient(setup, setup.on_cpu, max(_WITH_GRADIENTS)), []
    for n in _WITH_GRADIENTS:
        gaps = _gradient(setup, setup.model, n) - exact[:n]
        errors.append((gaps.flatten(1).norm(dim=1) / exact[:n].flatten(1).norm(dim=1)).median())
    return _largest(*errors)


def fast_outputs(setup: SetUp) -> float:
    batches = (setup.inputs[:n] for n in BATCH_SIZES)
    return _largest(*(_gap(setup.model(batch), setup.plain(batch)) for batch in batches))


def fast_sweeps(setup: SetUp) -> float:
    names = setup.model.hook_names()
    grid: Axes = {"hook": names[len(names) // 2 :: len(names) // 8 or 1], "factor": [0.5, 1.5]}
    fast, plain = (
        sweep(model, setup.inputs[:3], lambda hook, factor: edits.scale(hook, factor), grid).values
        for model in (setup.model, setup.plain)
    )
    return _largest(torch.from_numpy(fast - plain))


def batch_independence(setup: SetUp) -> float:
    backwards = list(range(12))[::-1]
    together = setup.model(setup.inputs[backwards])[backwards]
    return _largest(*(_gap(setup.model(setup.inputs[[i]]), together[[i]]) for i in (0, 5, 11)))


def resuming(setup: SetUp) -> float:
    model, batch = setup.model, setup.model.to_tokens(setup.inputs[:3])
    clean, (looked_at, cache) = model(batch), model.run_with_cache(batch)
    streams = model.residual_streams
    resumed = (model(batch, start_at=name, activation=cache[name]) for name in streams)
    return _largest(*(_gap(output, clean) for output in (looked_at, *resumed)))


def patching_everything(setup: SetUp) -> float:
    model, batch, last = setup.model, setup.inputs[:3], setup.model.residual_streams[-1]
    clean, cache = model.run_with_cache(batch, last)
    damage, repair = edits.scale(setup.first_point, 0.5), edits.replace(last, Each(cache[last]))
    if not _largest(_gap(model.run_with_hooks(batch, [damage]), clean)) > 1e-3:
        return torch.inf
    return _largest(_gap(model.run_with_hooks(batch, [damage, repair]), clean))


def gradients_against_differences(setup: SetUp) -> float:
    model, batch, step = setup.on_cpu, setup.inputs[:3], 1e-7
    gradient = _gradient(setup, model, 3)
    length = gradient.flatten(1).norm(dim=1)
    along = Each(step * gradient / edits.spread(length, gradient))
    nudge = edits.Edit(setup.first_point, lambda x, _, nudge: x + nudge, (along,))
    moved = _score(model.run_with_hooks(batch, [nudge])) - _score(model(batch))
    return _largest(moved / step / length - 1)


CHECKS = (
    Check("Known answers come out", 2e-3, known_answers),
    Check("Outputs equal those of the CPU in float64", 2e-3, outputs_against_the_cpu),
    Check("Gradients equal those of the CPU in float64", 2e-4, gradients_against_the_cpu),
    Check("Fast paths give the plain outputs", 2e-3, fast_outputs),
    Check("A sweep's cells equal whole runs of their edits", 2e-3, fast_sweeps),
    Check("An answer does not depend on the rest of its batch", 2e-3, batch_independence),
    Check("Caching, stopping and resuming change nothing", 1e-4, resuming),
    Check("An edit acts, and patching the last stream undoes it", 1e-4, patching_everything),
    Check("Gradients equal finite differences", 1e-2, gradients_against_differences),
)


def _score(output: Output) -> Tensor:
    """Any smooth number for each position would do."""
    return output.policy_logits.where(output.legal, 0).square().sum(-1)


def _gradient(setup: SetUp, model: Model, n_positions: int) -> Tensor:
    batch, name = setup.inputs[:n_positions], setup.first_point
    _, cache = model.run_with_cache(batch, name, incl_bwd=True, metric=_score)
    return cache[f"{name}_grad"].cpu().double()


def _gap(output: Output, other: Output) -> Tensor:
    """The difference in the logits of the legal moves."""
    ours, theirs = (o.policy_logits.where(o.legal, 0).cpu().double() for o in (output, other))
    return ours - theirs


def _largest(*errors: Tensor) -> float:
    """NaN if any of them is."""
    return torch.cat([error.flatten().double() for error in errors]).abs().max().item()
