"""The experiments, one file each. `run` computes the numbers, and `draw` the report's pieces."""

from maialens.maia1_study.experiments import boosting, features, knowledge, ladder
from maialens.reports import Experiments

EXPERIMENTS: Experiments = {
    "boosting": boosting,
    "knowledge": knowledge,
    "features": features,
    "ladder": ladder,
}
"""In the order in which they run."""
