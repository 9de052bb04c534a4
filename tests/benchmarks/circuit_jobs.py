"""Scoring every edge of othello-mini, beside TransformerLens's own edge attribution."""

import torch

import maialens as ml
from maialens_adapters.othello import Games
from tests.benchmarks.timing import Job
from tests.circuits.lens_edges import LABELS, in_transformer_lens, lens_scores
from tests.helpers import close


class CircuitJobs:
    """A part of `Jobs`, which has the device."""

    def edges(self):
        """TransformerLens has only the plain gradient, so that is what both compute."""
        model = ml.load_model("othello-mini", self.device)
        theirs, pair = in_transformer_lens(model), [Games.random(4, s).prefix(20) for s in (0, 1)]
        tokens = [torch.tensor(games.inputs, device=self.device) for games in pair]
        metric = ml.metrics.per_position(lambda out: out.policy_logits[:, 10])

        def check(*tables):
            close(*(table.groupby(LABELS).weight.sum() for table in tables), 1e-3)

        return Job(
            lambda: ml.find_circuit(model, *pair, metric, steps=None).edges,
            lambda: lens_scores(theirs, *tokens, lambda logits: logits[0, -1, 10]),
            check,
            "4 pairs of games of 20 moves",
        )
