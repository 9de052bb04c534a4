"""A step of training a wide SAE, beside sparsify and stock SAE-Lens."""

import copy
from functools import cached_property
from itertools import islice

import torch

import maialens as ml
from maialens.sae.training_run import TrainingData, TrainingRun, trainer_for
from tests.benchmarks.timing import Job

WIDTH, K, STEPS_BEFORE = 16_384, 32, 100


class TrainingJobs:
    """A part of `Jobs`, which has the model, the device and the positions."""

    @cached_property
    def _data(self):
        hook = "blocks.1.hook_resid_post"
        stream = ml.collect(self.model, self.some(2048), hook, pooled=False)[hook]
        return TrainingData.of(stream, None, None)

    def _run(self, n_steps, architecture, **options):
        """Our run after some steps, and the batches to come."""
        cfg = ml.SAETraining(architecture, WIDTH, steps=2 * STEPS_BEFORE, **options)
        run = TrainingRun(self._data, cfg, torch.device(self.device))
        rows = self._data.activations.batches(cfg.batch_size, 0, torch.device(self.device))
        batches = map(self._data.scaled, rows)
        for batch in islice(batches, n_steps):
            run.step(batch)
        return run, batches

    def topk_step(self):
        import sparsify

        run, batches = self._run(1, "topk", k=K)
        cfg = sparsify.SaeConfig(num_latents=WIDTH, k=K)
        sae = sparsify.SparseCoder(self._data.d_in, cfg, self.device)
        optimizer = torch.optim.Adam(sae.parameters(), 2e-4)

        def baseline():
            """The body of its trainer's loop, with Adam."""
            sae.set_decoder_norm_to_unit_norm()
            sae(next(batches)).fvu.backward()
            sae.remove_gradient_parallel_to_decoder_directions()
            optimizer.step()
            optimizer.zero_grad()

        # The two scale their losses and start their weights differently, so nothing must agree.
        size = f"{self._data.d_in:,} x {WIDTH:,}, k {K}"
        return Job(lambda: run.step(next(batches)), baseline, lambda *_: None, size, more_rounds=3)

    def relu_step(self, architecture="paper"):
        """Once the features are sparse. Until then, a step is SAE-Lens's own."""
        run, batches = self._run(STEPS_BEFORE, architecture)
        ours, batch = run._trainer, next(batches)
        stock = copy.deepcopy(ours.sae)
        stock.__class__ = next(c for c in type(stock).__mro__ if "maialens" not in c.__module__)
        theirs = trainer_for(stock, run.cfg)
        theirs.optimizer.param_groups[0]["fused"] = None
        theirs.coefficient_schedulers = copy.deepcopy(ours.coefficient_schedulers)

        def check(mine, other):
            torch.testing.assert_close(mine.sae_out, other.sae_out, atol=1e-2, rtol=0)

        l0 = stock.encode(batch).count_nonzero() / len(batch)
        size = f"{self._data.d_in:,} x {WIDTH:,}, {l0:.0f} active after {STEPS_BEFORE} steps"
        return Job(lambda: ours.step(batch), lambda: theirs.step(batch), check, size, more_rounds=3)

    def jumprelu_step(self):
        return self.relu_step("jumprelu")
