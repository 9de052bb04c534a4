"""Is the board used? Edit one disc in the stream, and see if the moves follow the new board."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

import maialens as ml
from maialens.reports import Numbers, draw_baseline, draw_series, paired, series, style
from maialens_adapters.othello import Changes, How, scores
from maialens_adapters.othello.labels import Kind
from maialens_adapters.othello.study.study import LATE, Study

Editor = Callable[[Changes], list[ml.Edit]]


def run(study: Study) -> Numbers:
    """Tune the gradient edit and the linear edit, and score them on other games.

    Args:
        study: The model, with its games and probes.

    Returns:
        Each edit's scores on each kind of case, what tuning chose, and the errors by first block.
    """
    n_cases, descent = study.settings.n_cases, study.descent
    cases = {
        "flip": study.changes("reported", n_cases, "flip"),
        "centre": study.changes("reported", n_cases // 2, "flip", centre=True),
        "late": study.changes("reported", n_cases // 2, "flip", LATE),
    }
    erased = study.changes("reported", n_cases, "erase")
    (flip, flip_choice), (erase, erase_choice) = (
        tuned(study, how, "side") for how in ("flip", "erase")
    )
    flips, layers = cases["flip"], {"first": study.layers}
    by_first_layer = ml.sweep(
        study.model, flips.games, partial(descent, flips), layers, flips.metric()
    )
    return {
        "gradient": {
            name: scored(study, some, descent) for name, some in (cases | {"erase": erased}).items()
        },
        "linear": {name: scored(study, some, flip) for name, some in cases.items()}
        | {"erase": scored(study, erased, erase)},
        "chosen": {"gradient": study.descent_choice, "flip": flip_choice, "erase": erase_choice},
        "by_first_layer": series(by_first_layer, "first"),
    }


def tuned(study: Study, how: How, kind: Kind) -> tuple[Editor, Numbers]:
    """Find the blocks and the length with which the linear edit does best on the tuning cases.

    Args:
        study: The model, with its games and probes.
        how: What happens to the discs, as in `Changes.random`.
        kind: The labels of the probes that give the edit its directions.

    Returns:
        A function that makes that edit for any cases, and its `blocks` and `amount`.
    """
    n_layers = len(study.layers)
    ends = sorted({round(share * n_layers) for share in (0, 0.25, 0.5, 0.75, 1)})
    spans = [range(first, end) for first in ends[:3] for end in ends if end > first]

    def edit(changes: Changes, span: int, amount: float) -> list[ml.Edit]:
        probes = {
            ("attn_out", layer): study.probe(study.hooks[layer], kind) for layer in spans[span]
        }
        return changes.by_adding(probes, amount)

    grid = {"span": range(len(spans)), "amount": study.settings.amounts}
    best = study.best_on_tuning(how, edit, grid)
    return partial(edit, **best), {"blocks": spans[best["span"]], "amount": best["amount"]}


def scored(study: Study, changes: Changes, editor: Editor) -> Numbers:
    """Score the model against the changed boards, without an edit and with it.

    Args:
        study: The model, with its games and probes.
        changes: The cases.
        editor: Makes the edits for some cases.

    Returns:
        For each score, its `unedited` and `edited` mean, and their paired `change`, whose `p` is
        from a t-test over games.
    """
    games, numbers = changes.games, {}
    outputs = study.model(games), ml.steer(study.model, games, editor(changes))
    for name in scores.SET_SCORES:
        before, after = (ml.Result.of(name, changes.metric(name)(out), games) for out in outputs)
        change = paired(after - before) | {"p": (after - before).p_value()}
        numbers[name] = {
            "unedited": before.estimate(),
            "edited": after.estimate(),
            "change": change,
        }
    return numbers


def draw(numbers: Numbers) -> dict[str, Figure]:
    """Draw the gradient edit's errors against the first block that it edits.

    Args:
        numbers: What `run` gave.

    Returns:
        The figure, as `figure`.
    """
    figure, (axes,) = style.subplots(size=(6, 3.4))
    line = {"gradient edit": numbers["by_first_layer"]}
    draw_series(axes, line, xlabel="first block whose output is edited", ylabel="top-N errors")
    draw_baseline(axes, numbers["gradient"]["flip"]["errors"]["unedited"]["mean"], "no edit")
    axes.set_ylim(bottom=0)
    return {"figure": figure}
