"""The experiments, a file each, with the `run` and `draw` that `RunFolder` calls."""

from maialens.playing_dumb.experiments import heads, matches, probes, steering
from maialens.reports import Experiments

EXPERIMENTS: Experiments = {
    "probes": probes,
    "heads": heads,
    "steering": steering,
    "matches": matches,
}
