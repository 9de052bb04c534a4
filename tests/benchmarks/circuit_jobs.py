"""Circuits on the full-size Maia-2. No other tool does these, so they are set beside a pass."""

import maialens as ml
from tests.benchmarks.timing import Job
from tests.helpers import close


class CircuitJobs:
    """A part of `Jobs`, which has the model and the positions."""

    def explaining(self):
        positions = self.some(128)
        positions = positions[positions.legal_mask().sum(1) > 1]

        def check(split, outputs):
            close(
                split.values.sum(1),
                ml.explain_rating(self.model, positions, positions.played).total.values,
                1e-3,
            )

        return Job(
            lambda: ml.explain_rating(self.model, positions, positions.played).by("head"),
            lambda: self.model(positions),
            check,
            f"{len(positions):,} positions; the baseline is one forward pass",
        )

    def tracing(self):
        position, transcoders = self.some(1), []
        for layer in range(2):
            hooks = [("mlp_in", layer), ("mlp_out", layer)]
            x, y = ml.collect(self.model, self.positions[:64], hooks, pooled=False).values()
            cfg = ml.SAETraining("topk", 4096, k=32, steps=10, batch_size=128)
            transcoders.append(ml.train_sae(x, cfg, target=y, device=self.device))

        def check(graph, _):
            assert (graph.nodes.kind == "feature").any()

        return Job(
            # Random MLPs do little, and the default would prune all their features away.
            lambda: ml.trace(self.model, transcoders, position, position.played, keep=0.99),
            lambda: self.model(position),
            check,
            "one position, which should take under 2 s; the baseline is one forward pass",
        )
