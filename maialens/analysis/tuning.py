"""Fine-tuning a part of a model on a copy, or the numbers of an edit.

Whatever comes before the part that is trained runs only once for each position.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, overload

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from maialens.analysis.descent import Descent, Loss, RowIndices, Teacher, kept_if_room, towards
from maialens.analysis.steering import times_gains
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs, Output
from maialens.hooks.edits import Each, Edit, Index
from maialens.hooks.model import HookedModel
from maialens.hooks.point import Point
from maialens.hooks.runs import Runs, by_chunk
from maialens.hooks.saes import SAE
from maialens.hooks.torch_settings import own_settings, with_gradients
from maialens.hooks.units import unit_indices
from maialens.measure.metrics import MoveSets, for_rows, move_mask, move_prob
from maialens.model.chess_model import positions_of
from maialens.sae.features import edit_within

ModelT = TypeVar("ModelT", bound=HookedModel[Any, Any])
EditT = TypeVar("EditT", bound=Edit)

_WEIGHTS_LR, _EDITS_LR = 1e-3, 3e-2


@dataclass(frozen=True, repr=False)
class Gains(Edit):
    """The edit that multiplies each feature of an SAE by a factor of its own.

    `gains.at(feature=[3, 7])` applies only some of the factors. To keep the edit, store its
    `vector`: `scale_feature(sae, range(len(vector)), vector)` makes it again.

    >>> gains = ml.fine_tune(model, positions, teacher=model, parts=sae, steps=2)
    >>> gains.vector.unique().tolist()
    [1.0]
    """

    @property
    def vector(self) -> Float[Tensor, " feature"]:
        """Each feature's factor. A factor of 1 changes nothing, and 0 ablates the feature."""
        factors = torch.as_tensor(self.args[0])
        if self.sae is None or "feature" not in self.index:
            return factors
        acting = unit_indices(self.sae, self.index["feature"]).to(factors.device)
        return torch.ones_like(factors).index_copy(0, acting, factors[acting])


@overload
def fine_tune(
    model: ModelT,
    positions: Inputs,
    moves: MoveSets = None,
    *,
    parts: str | Sequence[str] = ...,
    **options: Any,
) -> ModelT: ...
@overload
def fine_tune(
    model: HookedModel[Any, Any],
    positions: Inputs,
    moves: MoveSets = None,
    *,
    parts: EditT,
    **options: Any,
) -> EditT: ...
@overload
def fine_tune(
    model: HookedModel[Any, Any],
    positions: Inputs,
    moves: MoveSets = None,
    *,
    parts: SAE,
    **options: Any,
) -> Gains: ...


@own_settings()  # type: ignore[misc]
def fine_tune(
    model: HookedModel[Any, Any],
    positions: Inputs,
    moves: MoveSets = None,
    *,
    teacher: Teacher | None = None,
    parts: str | Sequence[str] | SAE | Edit = "policy",
    features: Index | Sequence[int | str] | None = None,
    steps: int = 200,
    batch_size: int = 128,
    lr: float | None = None,
    seed: int = 0,
) -> HookedModel[Any, Any] | Edit:
    """Train a part of a copy of a model, or an edit, towards given moves or a teacher's policy.

    The loss is over legal moves: the cross-entropy of the moves, or the KL divergence from the
    teacher. Adam's learning rate falls in a line to 0. The model is left as it is, and batch norms
    keep their statistics.

    Args:
        model: The model.
        positions: The training positions, at the ratings for which they should be learned.
        moves: The right move in each position, or a list of moves that count together. By default,
            the played moves.
        teacher: In place of moves, a model whose whole policy is the target, or an output for
            these positions. A model that is its own teacher does not change.
        parts: What to train. `"policy"` is the policy head. Other layers or weights go by their
            names in `model.named_parameters()`, such as `"blocks.1.mlp"` or `"policy_head.bias"`.
            An SAE stands for a gain on each of its features. An edit stands for its numbers, such
            as the amount of `add_feature` or the vector of `edits.add`.
        features: With an SAE, the indices or names of the only features whose gains are trained.
        steps: The number of steps.
        batch_size: The number of positions in each step.
        lr: The first learning rate. By default it is 0.001 for weights, and 0.03 for an SAE's gains
            or an edit.
        seed: The seed for the batches.

    Returns:
        For weights, the copy, frozen, with " (tuned)" after its name. It takes the original's SAEs,
        probes and directions at the hook points that come before whatever was trained.
        For an SAE, an edit whose `vector` has the gains. For an edit, a copy with trained `args`.

    >>> tuned = fine_tune(model, positions, steps=20)
    >>> before, after = (one(positions).prob(positions.moves).mean() for one in (model, tuned))
    >>> bool(after > before)
    True
    >>> weak, expert = positions.with_elo(1000), model(positions, elo=2000)
    >>> gains = fine_tune(model, weak, teacher=expert, parts=sae, steps=20)
    >>> distance = ml.metrics.kl(expert)
    >>> bool(distance(ml.steer(model, weak, gains)).mean() < distance(model(weak)).mean())
    True
    """
    is_edit = isinstance(parts, Edit | nn.Module)
    usual_lr = _EDITS_LR if is_edit else _WEIGHTS_LR
    descent = Descent(steps, batch_size, usual_lr if lr is None else lr, seed)
    if (call := model.new_call()).hooks or call.splices:
        raise ValueError("The model has hooks or SAEs, which would be trained in. Remove them.")
    if teacher is not None and moves is not None:
        raise ValueError("Give moves or a teacher, not both.")
    if features is not None and not isinstance(parts, nn.Module):
        raise ValueError("features= picks among an SAE's features. Pass that SAE as parts=.")
    batch, tuned = model.to_tokens(positions), copy.deepcopy(model).requires_grad_(False)
    batch.check_scorable()
    if isinstance(parts, Edit | nn.Module):
        given = parts if isinstance(parts, Edit) else _gains_of(parts, features)
        edit, weights = _trainable(given, model)
        call = tuned.new_call().with_hooks([edit])
    else:
        call, weights = tuned.new_call(), _weights_of(tuned, parts)

    last_same = _last_frozen_cut(call, batch[:1], weights)
    start = call.stage_of(last_same, batch)
    loss = None if teacher is None else towards(teacher, positions, batch)
    frozen = kept_if_room(call, batch, lambda runs: runs.call.run(runs.batch, slice(start)))

    def output(rows: RowIndices) -> Output:
        return call.run(batch[rows], slice(start, None), frozen(rows))

    descent.run(weights, output, loss or _of_moves(call, batch, moves, output), len(batch))
    if is_edit:
        return edit
    tuned.name = f"{model.name} (tuned)"
    tuned.same_up_to = {(tuned.fingerprint, model.fingerprint): last_same.name}
    return tuned


def _of_moves(
    call: Call, batch: Batch, moves: MoveSets, output: Callable[[RowIndices], Output]
) -> Loss:
    """The cross-entropy of each position's moves."""
    if moves is None:
        if (games := positions_of(batch)) is None:
            raise ValueError("These positions have no played moves. Pass moves=.")
        moves = games.move_indices(games.played)
    metric = move_prob(moves)

    def flags(runs: Runs) -> Tensor:
        (own,) = for_rows(metric, runs.rows, runs.n_rows).moves
        return move_mask(output(torch.arange(len(batch))[runs.rows]), own)

    right = by_chunk(call, batch, flags)
    return lambda out, rows: -out.log_probs.where(right[rows], -torch.inf).logsumexp(-1)


def _weights_of(model: HookedModel[Any, Any], parts: str | Sequence[str]) -> list[Tensor]:
    named, found = dict(model.named_parameters()), dict[str, Tensor]()
    for part in [parts] if isinstance(parts, str) else parts:
        if not isinstance(part, str):
            raise TypeError("A list of parts holds names of layers. Pass an SAE or an edit alone.")
        starts = tuple(
            f"{start}." for start in (model.policy_layers if part == "policy" else [part])
        )
        if not (own := {name: w for name, w in named.items() if f"{name}.".startswith(starts)}):
            layers = ", ".join(dict.fromkeys(name.split(".")[0] for name in named))
            raise ValueError(f"{model.name} has no weights in {part!r}. Its layers are: {layers}.")
        found |= own
    return list(found.values())


def _gains_of(sae: SAE, features: Index | Sequence[int | str] | None) -> Edit:
    index = {} if features is None else {"feature": unit_indices(sae, features).tolist()}
    gains = Gains("", times_gains, (torch.ones(sae.cfg.d_sae),), index, row_wise=True)
    return edit_within(sae, "acts_post", gains, allow_other_model=False)


def _trainable(edit: Edit, model: HookedModel[Any, Any]) -> tuple[Edit, list[Tensor]]:
    """A copy of an edit whose numbers are tensors of its own, and those tensors."""
    if any(isinstance(value, Each) for value in (*edit.args, *edit.index.values())):
        raise ValueError(
            "This edit has Each(...) in it, so it suits these positions alone. Train one that is "
            "the same in every position."
        )
    args = [arg if isinstance(arg, Tensor) else torch.tensor(np.array(arg)) for arg in edit.args]
    # An array of flags or of indices says where to act. A single whole number is an amount.
    weights = {
        place: x.detach().to(model.device, model.dtype, copy=True)
        for place, x in enumerate(args)
        if x.is_floating_point() or not x.ndim
    }
    if not weights:
        raise ValueError("This edit has no numbers to train. Give it some in `args`.")
    own = tuple(weights.get(place, arg) for place, arg in enumerate(edit.args))
    return replace(edit, args=own), list(weights.values())


@with_gradients()
def _last_frozen_cut(call: Call, example: Batch, weights: Sequence[Tensor]) -> Point:
    """The last hook point at which a run can resume with nothing trained before it."""
    for weight in weights:
        weight.requires_grad_()
    arriving = {cut: call.run(example, slice(stage)) for cut, stage in call.cuts(example).items()}
    *_, last = (cut for cut, activation in arriving.items() if not activation.requires_grad)
    return last
