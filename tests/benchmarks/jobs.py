"""Each job, on the full-size network, with the way in which it is done without maialens."""

import random
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import chess
import chess.pgn
import maia2.inference
import maia2.main
import maia2.utils
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from transformer_lens import patching

import maialens as ml
from examples.mini.targets import aux_targets
from maialens.board.encoding import planes
from maialens.plumbing.text_files import read_lines
from tests.benchmarks.circuit_jobs import CircuitJobs
from tests.benchmarks.maia1_jobs import Maia1Jobs
from tests.benchmarks.maia3_jobs import Maia3Jobs
from tests.benchmarks.subspace_jobs import SubspaceJobs
from tests.benchmarks.timing import Job, same_moves
from tests.benchmarks.training_jobs import TrainingJobs
from tests.helpers import close, official_network
from tests.naive import CONCEPTS, from_the_mover

STRENGTHS = (0.1, 0.2, 0.5, 1, 2, 5, 10)


class Jobs(CircuitJobs, Maia1Jobs, Maia3Jobs, SubspaceJobs, TrainingJobs):
    def __init__(self, device, games, scale):
        self.device, self.games, self.scale = device, games, scale
        self.folder = tempfile.TemporaryDirectory()
        self.official, self.official_cfg = official_network()
        torch.save(self.official.state_dict(), path := Path(self.folder.name, "full.pt"))
        self.model = ml.HookedMaia.from_pretrained(path, device)
        self.official.to(device)

    @cached_property
    def positions(self):
        return ml.Positions.from_file(ml.bundled_games(), max_positions=33_000)[::2]

    def some(self, n):
        return self.positions[np.random.default_rng(0).permutation(16_384)[: int(n * self.scale)]]

    def tensors(self, positions):
        """The official network's inputs, ready made, so that no baseline pays for encoding."""
        batch = self.model.to_tokens(positions)
        return batch.planes.float(), *batch.levels.T

    def forward(self, precision="fp32", tolerance=2e-4):
        frame = self.some(512).to_frame()

        def ours():
            self.model.precision = precision
            positions = ml.Positions.from_fens(frame.board, frame.active_elo, frame.opponent_elo)
            moves = self.model(positions).top_moves(None)
            self.model.precision = "fp32"
            return moves

        def baseline():
            size = self.model.batch_size
            done, _ = maia2.inference.inference_batch(frame.copy(), self.official, False, size, 0)
            return done.move_probs

        check = partial(same_moves, tolerance=tolerance)
        return Job(ours, baseline, check, f"{len(frame):,} FENs")

    def bf16(self):
        return self.forward("bf16", tolerance=0.02)

    def one(self):
        fens, prepared = self.positions[:1600:200].fens, maia2.inference.prepare()

        def each(fen):
            return maia2.inference.inference_each(self.official, prepared, fen, 1500, 1500)[0]

        return Job(
            lambda: [self.model(fen, elo=1500).top_moves(None)[0] for fen in fens],
            lambda: list(map(each, fens)),
            same_moves,
            f"{len(fens)} calls",
            more_rounds=11,
        )

    def levels(self):
        positions = self.some(128)
        boards = self.tensors(positions)[0]

        def baseline():
            levels = (torch.full((len(boards),), i, device=self.device) for i in range(11))
            return torch.stack([self.official(boards, level, level)[0] for level in levels])

        def ours():
            outputs = ml.skill_sweep(self.model, positions).outputs.values()
            return torch.stack([output.policy_logits for output in outputs])

        return Job(ours, baseline, close, f"{len(positions):,} positions")

    def steering(self):
        positions, hook, random = (
            self.some(64),
            "blocks.1.hook_resid_post",
            np.random.default_rng(0),
        )
        activations = ml.collect(self.model, self.positions[:128], hook)[hook]
        sae = ml.train_sae(activations, ml.SAETraining(steps=1), device=self.device)
        features = random.integers(sae.cfg.d_sae, size=(11, len(positions)))
        grid = {"set": range(11), "strength": STRENGTHS}
        cells = [(0, 0, 10), (4, 7, 1), (10, 10, 5)]
        boards, legal = self.tensors(positions)[0], self.model.to_tokens(positions).legal
        played = torch.tensor(positions.played, device=self.device)

        def ours():
            def edit(set, strength):
                return ml.add_feature(sae, ml.Each(features[set]), strength)

            metric = ml.metrics.move_prob(played)
            return ml.sweep(self.model, positions, edit, grid, metric, levels=range(11))

        def cell(level, set, strength):
            """One pass to read the activation, and one with the edited activation put back."""
            levels, seen = torch.full_like(played, level), []
            final_norm = self.official.transformer.norm
            with final_norm.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
                self.official(boards, levels, levels)
            c = sae.encode(seen[0].mean(1))
            raised = c + strength * torch.eye(sae.cfg.d_sae, device=self.device)[features[set]]
            edited = seen[0] + (sae.decode(raised) - sae.decode(c))[:, None]
            with final_norm.register_forward_pre_hook(lambda *_: edited):
                logits = self.official(boards, levels, levels)[0]
            return logits.masked_fill(~legal, -torch.inf).softmax(-1).gather(1, played[:, None])

        def check(result, theirs):
            for (level, set, strength), values in zip(cells, theirs, strict=True):
                close(result.sel(level=level, set=set, strength=strength).values, values[:, 0])

        size = f"{len(positions):,} positions; baseline on 3 cells of 847"
        return Job(ours, lambda: [cell(*labels) for labels in cells], check, size, 3 / 847)

    def patching(self, n_pairs=16):
        clean = self.some(n_pairs).with_elo(2000)
        corrupt, metric = clean.with_elo(1000), ml.metrics.move_prob(clean.played)

        def baseline():
            _, cache = self.model.run_with_cache(clean, lambda name: name.endswith("hook_z"))
            return patching.get_act_patch_attn_head_out_all_pos(
                self.model, self.model.to_tokens(corrupt), cache, lambda out: metric(out).mean()
            )

        def ours():
            return ml.patch(self.model, clean, corrupt, "z", "head", metric).mean()

        return Job(ours, baseline, lambda a, b: close(a, b, 1e-6), f"{len(clean):,} pairs")

    def patching_many(self):
        return self.patching(64)

    def patching_plainly(self):
        """As one would with torch's own hooks on the official network: a whole pass a head."""
        clean, cfg = self.some(16).with_elo(2000), self.model.cfg
        sides = [self.tensors(side) for side in (clean, clean.with_elo(1000))]
        legal = self.model.to_tokens(clean).legal
        played = torch.tensor(clean.played, device=self.device)[:, None]
        outputs = [layer[0].to_out for layer in self.official.transformer.elo_layers]

        def patched(module, source, head):
            def swap(_, inputs):
                z, own = inputs[0].clone(), slice(head * cfg.d_head, (head + 1) * cfg.d_head)
                z[..., own] = source[..., own]
                return z

            with module.register_forward_pre_hook(swap):
                logits = self.official(*sides[1])[0]
            return logits.masked_fill(~legal, -torch.inf).softmax(-1).gather(1, played).mean()

        def baseline():
            seen = []
            with ExitStack() as stack:
                for module in outputs:
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda _, x: seen.extend(x))
                    )
                self.official(*sides[0])
            pairs = zip(outputs, seen, strict=True)
            return [[patched(*pair, head).item() for head in range(cfg.n_heads)] for pair in pairs]

        return replace(self.patching(), baseline=baseline)

    def auc(self):
        labels = ml.label_concepts(self.positions[:16_384:2])
        features = (torch.randn(8192, 2048, generator=torch.manual_seed(0)) - 1).relu().numpy()
        scorable = np.flatnonzero(np.minimum(labels.sum(0), (~labels).sum(0)) >= 10)
        pairs = random.Random(0).sample(list(product(range(2048), scorable)), 400)
        return Job(
            lambda: ml.roc_auc(features, labels),
            lambda: [roc_auc_score(labels[:, concept], features[:, f]) for f, concept in pairs],
            lambda ours, theirs: close([ours[pair] for pair in pairs], theirs, 1e-12),
            "a sixth of the features active; baseline on 400 pairs",
            len(pairs) / (2048 * 93),
        )

    def reading(self):
        path = Path(self.folder.name, "games.pgn")
        path.write_text("".join(read_lines(self.games)), encoding="utf-8")
        cfg = Namespace(**vars(self.official_cfg) | {"game_type": "blitz"})
        moves = {move: i for i, move in enumerate(maia2.utils.get_all_possible_moves())}
        # The official code is for chess 1.
        chess.pgn.GameNode.comment = property(lambda node: " ".join(node.comments))

        def ours():
            chunks = ml.Positions.stream(
                path, filter="maia2", speed="blitz", balance=True, progress=False
            )
            return [
                (planes(boards := chunk.bitboards), aux_targets(boards, chunk.played))
                for chunk in chunks
            ]

        def baseline():
            chunk = (0, path.stat().st_size, path, maia2.utils.create_elo_dict(), cfg)
            rows = maia2.main.MAIA2Dataset(maia2.main.process_per_chunk(chunk)[0], moves, cfg)
            return [rows[i][0].bool() for i in range(len(rows))]

        def check(mine, theirs):
            assert np.array_equal(np.concatenate([part for part, _ in mine]), torch.stack(theirs))

        n_games = path.read_text(encoding="utf-8").count("[Event ")
        return Job(ours, baseline, check, f"{n_games:,} games")

    def labelling(self):
        positions = self.positions[:2048]
        boards = list(map(from_the_mover, positions.boards))
        functions = [CONCEPTS[name] for name in ml.concepts.PAPER_CONCEPTS]
        return Job(
            lambda: ml.label_concepts(positions),
            lambda: [[concept(board) for concept in functions] for board in boards],
            np.testing.assert_array_equal,
            f"{len(positions):,} positions",
        )

    def caching(self):
        import nnsight

        positions, traced = self.some(256), nnsight.NNsight(self.official)
        inputs, names = self.tensors(positions), self.model.residual_streams

        def ours():
            return list(self.model.run_with_cache(positions, names)[1].values())

        def baseline():
            streams = []
            with traced.trace(*inputs):
                for layer in traced.transformer.elo_layers:
                    streams.append(layer[0].input.save())
                    streams.append(layer[1].input.save())
                streams.append(traced.transformer.norm.input.save())
            return streams

        def check(mine, theirs):
            close(torch.stack(mine), torch.stack(theirs))

        return Job(ours, baseline, check, f"{len(positions):,} positions")
