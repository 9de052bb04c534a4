"""Probes for "the latest move flipped this disc", and the edit that undoes a flip."""

import numpy as np
from matplotlib.figure import Figure

import maialens as ml
from maialens.reports import Numbers
from maialens_adapters.othello.study.interventions import scored, tuned
from maialens_adapters.othello.study.study import Study


def run(study: Study) -> Numbers:
    """Probe for the discs that the latest move flipped, and undo one flip by an edit.

    Args:
        study: The model, with its games and probes.

    Returns:
        The probe's F1 after each block, the edit's scores, and its tuned blocks and length.
    """
    games = study.test_games

    def f1(hook: str) -> Numbers:
        read, true = study.reading(hook, "flipped")
        present = np.arange(true.shape[1])[:, None] < games.n_inputs[:, None, None]
        hits, both = ((flags * present).sum((1, 2)) for flags in (2 * read * true, read + true))
        return ml.Result.ratio("F1", hits, both, games).estimate()

    editor, chosen = tuned(study, "unflip", "flipped")
    changes = study.changes("reported", study.settings.n_cases, "unflip")
    return {
        "f1": list(map(f1, study.hooks)),
        "edit": scored(study, changes, editor),
        "chosen": chosen,
    }


def draw(numbers: Numbers) -> dict[str, Figure]:
    """Draw nothing, since the report shows this experiment in tables.

    Args:
        numbers: What `run` gave.

    Returns:
        An empty dict.
    """
    return {}
