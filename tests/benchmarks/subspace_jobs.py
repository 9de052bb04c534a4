"""A search for a subspace, beside the same search by pyvene on the official network."""

import copy
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

import maialens as ml
from maialens.analysis.subspace_search import minibatches
from tests.benchmarks.timing import Job

RANK, STEPS, BATCH_SIZE = 4, 32, 32


class SubspaceJobs:
    """A part of `Jobs`, which has the networks and the positions."""

    def subspace(self, n_random=0, placebo=False):
        """Our side is the whole call, with its report. pyvene's is training and one test."""
        import pyvene

        some = self.some(128)
        some = some[some.legal_mask().sum(1) > 1]
        strong, weak = some.with_elo(2000), some.with_elo(1000)
        options = {"steps": max(1, int(STEPS * self.scale)), "batch_size": BATCH_SIZE}
        held_out = []

        def ours():
            given = self.model, strong, weak, ("attn_out", 0), RANK, ml.metrics.kl()
            found = ml.find_subspace(*given, n_random=n_random, placebo=placebo, **options)
            held_out[:] = found.held_out
            return found

        network = copy.deepcopy(self.official).requires_grad_(False).eval()
        network.config = None  # pyvene asks for one, and needs it only for models that it knows.
        width = self.model.cfg.d_model
        swap = pyvene.LowRankRotatedSpaceIntervention(
            embed_dim=width, low_rank_dimension=RANK, keep_last_dim=True
        )
        place = {"component": "transformer.elo_layers.0.0.output", "intervention": swap}
        intervenable = pyvene.IntervenableModel(place, model=network)
        swap.to(self.device)
        names, legal = ("boards", "elos_self", "elos_oppo"), self.model.to_tokens(weak).legal
        inputs = [dict(zip(names, self.tensors(x), strict=True)) for x in (weak, strong)]
        wanted = self.model(strong).probs

        def kl(rows):
            base, source = ({name: x[rows] for name, x in side.items()} for side in inputs)
            _, (logits, *_) = intervenable(base, [source])
            log_probs = logits.masked_fill(~legal[rows], -1e9).log_softmax(-1)
            return F.kl_div(log_probs, wanted[rows], reduction="none").sum(-1)

        def baseline():
            optimizer = torch.optim.Adam(swap.parameters(), 1e-2)
            batches = minibatches(np.flatnonzero(np.logical_not(held_out)), BATCH_SIZE, 0)
            for rows in islice(batches, options["steps"]):
                optimizer.zero_grad()
                kl(rows).mean().backward()
                optimizer.step()
            with torch.no_grad():
                return kl(np.flatnonzero(held_out))

        def check(found, theirs):
            """The searches start apart, so it is pyvene's subspace that both sides must score."""
            basis, rows = swap.rotate_layer.weight.detach().T, found.held_out
            plane = ml.Direction(found.hook_name, basis, rank=RANK)
            mine = ml.patch(self.model, strong[rows], weak[rows], plane, metric=ml.metrics.kl())
            np.testing.assert_allclose(mine.values, theirs.cpu(), atol=1e-6, rtol=1e-2)

        size = f"{len(some)} pairs, rank {RANK}, {options['steps']} steps of {BATCH_SIZE}"
        return Job(ours, baseline, check, size)

    def subspace_with_controls(self):
        """Only our side has the controls, so it trains twice as much."""
        return self.subspace(n_random=8, placebo=True)
