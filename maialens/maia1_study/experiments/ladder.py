"""Where is the gap in strength? Ever larger changes move the weakest network towards the strongest.

Each rung is trained on the KL divergence from the strongest network's policy. Its control is the
same training towards the weakest network's own policy. Both are scored on held-out games: by the
share of that divergence which they close, and in a match against the unchanged network.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

import maialens as ml
from maialens.maia1_study.study import Study
from maialens.reports import Numbers, draw_bars, progress_bar, style

N_READABLE, _N_CANDIDATES, _N_TO_RANK, _N_RESAMPLES = 10, 48, 1024, 2000
_HEAD, _LAST_BLOCKS = ["policy"], ["cnn.blocks.3", "cnn.blocks.4", "cnn.blocks.5", "policy"]
_BEFORE_HEAD, _BEFORE_LAST_BLOCKS = "cnn.blocks.5.hook_resid_post", "cnn.blocks.2.hook_resid_post"
_SHARE_FOR_FEW = 1 / 3
"""A few gains need only this share of the training."""
_SHARE_FOR_CONTROL = 1 / 20
"""A network that is tuned towards itself starts at a loss of 0, so a few steps are enough."""
RUNGS = {
    "one_feature": "the gain of one feature",
    "ten_features": f"the gains of {N_READABLE} features",
    "all_features": "the gains of all features",
    "head": "the policy head, tuned",
    "last_blocks": "three blocks and the head, tuned",
    "head_stitched": "the policy head, stitched on",
    "last_blocks_stitched": "three blocks and the head, stitched on",
}


class Changed(NamedTuple):
    """The weakest network after a change."""

    run: Callable[[ml.Positions], Any]
    """Gives its output."""
    player: ml.Player
    """Plays its top moves."""
    gains: dict[int, float]
    """For a change that is short enough to read, each feature's factor."""


def run(study: Study) -> Numbers:
    """Returns the gap, and the share of it that each rung and its control close."""
    judge, rungs = _Judge(study), {}
    with progress_bar("Climbing the ladder", len(RUNGS), "rung") as bar:
        for name, (changed, control) in zip(RUNGS, _changes(study), strict=True):
            gains = [study.description(i) | {"gain": gain} for i, gain in changed.gains.items()]
            rungs[name] = judge(changed) | {"control": judge(control), "gains": gains}
            bar.update()
    return {
        "gap": {"elo": judge.gap.rating_difference, "kl": judge.kl_before.estimate()},
        "n_positions": len(judge.positions),
        "rungs": rungs,
    }


def _changes(study: Study) -> Iterator[tuple[Changed, Changed]]:
    """Each of the `RUNGS`, and its control."""
    weak, settings = study.weak, study.settings
    training = study.samples.training[: settings.n_tuning_positions]
    sae, of_strong, of_weak = (
        study.dictionaries[0][min(study.networks)],
        study.strong(training),
        weak(training),
    )

    def tuned(teacher: Any, share: float, **what: Any) -> Any:
        """A training that is cut to a share of the steps, and of the positions."""
        rows, steps = slice(ceil(share * len(training))), ceil(share * settings.tuning_steps)
        options: Any = {"teacher": teacher[rows], "steps": steps, "seed": settings.seed}
        return ml.fine_tune(weak, training[rows], **options, **what)

    def with_gains(gains: Any, features: Sequence[int] = ()) -> Changed:
        readable = {feature: gains.vector[feature].item() for feature in features}
        return Changed(partial(ml.steer, weak, edit=gains), ml.Player(weak, edits=gains), readable)

    def stitched(hook: str, teacher: Any) -> Changed:
        options: Any = {"teacher": teacher, "steps": settings.tuning_steps, "seed": settings.seed}
        found = ml.compare.stitch(weak, study.strong, training, hook, **options)
        return Changed(found, found.player(), {})

    all_gains = tuned(of_strong, 1, parts=sae)
    best = _most_useful(study, all_gains, of_strong)
    for features in (best[:1], best[:N_READABLE]):
        gains, control = (
            tuned(teacher, share, parts=sae, features=features)
            for teacher, share in ((of_strong, _SHARE_FOR_FEW), (of_weak, _SHARE_FOR_CONTROL))
        )
        yield with_gains(gains, features), with_gains(control)
    yield with_gains(all_gains), with_gains(tuned(of_weak, _SHARE_FOR_CONTROL, parts=sae))
    for parts in (_HEAD, _LAST_BLOCKS):
        changed = tuned(of_strong, 1, parts=parts)
        control = tuned(of_weak, _SHARE_FOR_CONTROL, parts=parts)
        yield Changed(changed, ml.Player(changed), {}), Changed(control, ml.Player(control), {})
    for hook in (_BEFORE_HEAD, _BEFORE_LAST_BLOCKS):
        yield stitched(hook, of_strong), stitched(hook, of_weak)


def _most_useful(study: Study, gains: Any, strong: Any) -> list[int]:
    """Features in the order of how much of the divergence each one's gain closes on its own, in the
    training games. Only those whose gains change the activation most are tried."""
    positions, sae = strong.positions[:_N_TO_RANK], gains.sae
    activity = ml.feature_activations(study.weak, sae, positions).mean(0) * sae.W_dec.norm(dim=1)
    tried = (activity * (gains.vector - 1).abs()).argsort(descending=True)[:_N_CANDIDATES].tolist()
    metric = ml.metrics.kl(strong[:_N_TO_RANK])
    left = ml.sweep(study.weak, positions, gains.at, {"feature": tried}, metric).mean()
    return left.to_series().sort_values().index.tolist()


class _Judge:
    """Scores a changed network on held-out games."""

    def __init__(self, study: Study) -> None:
        self.positions, self._weak = study.samples.held_out, ml.Player(study.weak)
        self._distance = ml.metrics.kl(study.strong(self.positions))
        self._unchanged = study.weak(self.positions)
        self.kl_before = ml.Result.of("KL", self._distance(self._unchanged), self.positions)
        self._openings = study.samples.openings(study.settings.n_openings)
        self.gap = ml.play_match(ml.Player(study.strong), self._weak, self._openings)

    def __call__(self, changed: Changed) -> Numbers:
        output, before = changed.run(self.positions), self.kl_before.values
        # Training towards a network's own policy may leave it as it is, and it then scores 50%.
        if output.policy_logits.equal(self._unchanged.policy_logits):
            return {"unchanged": True}
        closed = before - self._distance(output).cpu().numpy()
        match = ml.play_match(changed.player, self._weak, self._openings)
        return {
            "unchanged": False,
            "kl_share": ml.Result.ratio("share", closed, before, self.positions).estimate(),
            "elo": match.rating_difference,
            "elo_share": _share_of_gap(match.score.values.mean(1), self.gap.score.values.mean(1)),
        }


def _share_of_gap(scores: np.ndarray, of_strongest: np.ndarray) -> Numbers:
    """One rating difference over another. Each opening is from a game of its own, and is resampled
    in both matches together."""
    drawn = np.random.default_rng(0).integers(len(scores), size=(_N_RESAMPLES, len(scores)))
    # With few openings, a resampled gap may be 0 or infinite.
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = logit(scores[drawn].mean(1)) / logit(of_strongest[drawn].mean(1))
        low, high = np.quantile(ratios, [0.025, 0.975])
        return {"mean": logit(scores.mean()) / logit(of_strongest.mean()), "low": low, "high": high}


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns the figure of each rung's share of the divergence, and of its rating."""
    figure, (left, right) = style.subplots(2, size=(5.4, 3.2))
    rungs = {RUNGS[name]: one for name, one in numbers["rungs"].items() if not one["unchanged"]}
    whole = {"Maia-1900 itself": {"kl_share": dict.fromkeys(("mean", "low", "high"), 1)}}
    whole["Maia-1900 itself"]["elo"] = numbers["gap"]["elo"]
    for axes, key, label in ((left, "kl_share", "share of the KL"), (right, "elo", "Elo gained")):
        draw_bars(axes, {name: one[key] for name, one in (whole | rungs).items()}, xlabel=label)
    right.set_yticks([])
    return {"figure": figure, "titles": RUNGS}
