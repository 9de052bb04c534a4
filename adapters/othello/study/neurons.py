"""A board view of every MLP neuron's weights."""

import base64

import torch

from maialens.reports import Numbers
from maialens_adapters.othello import neuron_boards
from maialens_adapters.othello.study.study import Study


def run(study: Study) -> Numbers:
    """Compare every MLP neuron's weights with the probes' directions and the logits'.

    Args:
        study: The model, with its games and probes.

    Returns:
        The cosines in whole percent, packed for the page, and the neuron that it shows first.
    """
    before = [study.probe(hook) for hook in ("blocks.0.hook_resid_mid", *study.hooks[:-1])]
    by_layer = [
        neuron_boards(study.model, layer, before[layer], study.probe(study.hooks[layer]))
        for layer in study.layers
    ]
    boards = torch.stack([torch.stack(list(views.values()), dim=1) for views in by_layer])
    # A neuron for a rule of the game reads a line of discs, and writes the move at its end.
    clearness = boards[:, :, 0].abs().amax(-1) * boards[:, :, -1].abs().amax(-1)
    layer, neuron = torch.unravel_index(clearness.argmax(), clearness.shape)
    percent = (100 * boards).round().to(torch.int8).numpy()
    return {
        "views": list(by_layer[0]),
        "shape": boards.shape[:2],
        "clearest": {"layer": layer, "neuron": neuron},
        "_percent": base64.b64encode(percent.tobytes()).decode(),
    }


def draw(numbers: Numbers) -> dict[str, str]:
    """Hand the cosines to the page, whose script draws the neuron that the reader picks.

    Args:
        numbers: What `run` gave.

    Returns:
        The packed cosines, as `percent`.
    """
    return {"percent": numbers["_percent"]}
