"""Every analysis on every model, in forward passes of the same positions; and every command.

A call runs on one position, and on 2,048 or as many as take it a few seconds. Large grids are cut
to a few cells. The games are people's where they are at hand, and nothing was tuned on them.
"""

import copy
import io
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import maialens as ml
from maialens import edits
from tests.adapters.lc0_networks import random_net, write
from tests.benchmarks.maia1_jobs import MAIA1
from tests.helpers import SHARED

MOST, FEW, SECONDS = 2048, 32, 2
GAMES = SHARED / "chess" / "games-2013.pgn.zst"
HEADS, BLOCK = {"head": [0, 1]}, {"block": [0], "square": ["e4", "d5"]}


def last(model):
    return model.residual_streams[-1]


def halved(model, stream):
    return edits.scale(model.residual_streams[stream], 0.5)


def other(positions):
    """What to patch from: another rating, or for Othello the same games, which take as long."""
    return positions.with_elo(1000) if isinstance(positions, ml.Positions) else positions


def differing(positions):
    """What differs from the positions in every model."""
    if isinstance(positions, ml.Positions):
        return positions.without_history().with_elo(1000)
    return type(positions).random(len(positions), seed=1).prefix(positions.n_inputs)


def collected(model, positions):
    return ml.collect(model, positions, last(model), pooled=isinstance(model, ml.ChessModel))


def trained(activations, steps, model):
    """A TopK SAE on one activation, or a transcoder between two."""
    x, y = (*activations, None)[:2]
    cfg = ml.SAETraining("topk", k=16, steps=steps)
    return ml.train_sae(x, cfg, target=y, device=model.device, progress=False)


def top_logit(output):
    return output.legal_logits.amax(-1)


def boost(sae):
    return lambda amount: ml.add_feature(sae, 3, amount)


CALLS = {
    "model": lambda m, p, sae: m(p),
    "run_with_hooks": lambda m, p, sae: m.run_with_hooks(p, [halved(m, 0)]),
    "run_with_cache": lambda m, p, sae: m.run_with_cache(p, last(m), fwd_hooks=[halved(m, 0)]),
    "run_with_saes": lambda m, p, sae: m.run_with_saes(p, sae),
    "steer": lambda m, p, sae: ml.steer(m, p, boost(sae)(2)),
    "sweep": lambda m, p, sae: ml.sweep(m, p, boost(sae), {"amount": [1, 2]}, levels=[0, 10]),
    "ablate": lambda m, p, sae: ml.ablate(m, p, "z", HEADS),
    "ablate, every feature": lambda m, p, sae: ml.ablate(m, p, sae, how="zero"),
    "ablate, resampling": lambda m, p, sae: ml.ablate(m, p, "cnn", BLOCK, how="resample"),
    "patch": lambda m, p, sae: ml.patch(m, p, other(p), sae, {"feature": [3, "error"]}),
    "patch_ratings": lambda m, p, sae: ml.patch_ratings(m, p, over=HEADS),
    "path_patch": lambda m, p, sae: ml.path_patch(m, p, other(p)),
    "attribution_patch": lambda m, p, sae: ml.attribution_patch(m, p, other(p)),
    "attribution_patch, CNN": lambda m, p, sae: ml.attribution_patch(m, p, other(p), "cnn"),
    "find_circuit": lambda m, p, sae: ml.find_circuit(m, p, differing(p)),
    "find_subspace": lambda m, p, sae: ml.find_subspace(m, p, differing(p), last(m), steps=10),
    "scorecard": lambda m, p, sae: ml.scorecard(m, sae, p),
    "logit_lens": lambda m, p, sae: ml.logit_lens(m, p),
    "logit_attribution": lambda m, p, sae: ml.logit_attribution(m, p, by="head"),
    "gradient_saliency": lambda m, p, sae: ml.gradient_saliency(m, p),
    "removal_saliency": lambda m, p, sae: ml.removal_saliency(m, p),
    "skill_sweep": lambda m, p, sae: ml.skill_sweep(m, p, levels=[0, 10]),
    "rating_grid": lambda m, p, sae: ml.rating_grid(m, p, elos=[1000, 2000]),
    "interpolate_skill": lambda m, p, sae: ml.interpolate_skill(m, p, levels=[0.5]),
    "rating_slopes": lambda m, p, sae: ml.rating_slopes(m, p, sae),
    "attention_by_source": lambda m, p, sae: ml.attention_by_source(m, p),
    "plays_like": lambda m, p, sae: ml.plays_like(m, p, boost(sae)(2)),
    "skill_vector": lambda m, p, sae: ml.skill_vector(m, p),
    "mean_difference": lambda m, p, sae: ml.mean_difference(m, p, np.arange(len(p)) % 2 == 0),
    "train_probe": lambda m, p, sae: ml.train_probe(m, p, "in_check"),
    "which square": lambda m, p, sae: ml.train_probe(
        m, p, "move_to", m.square_stream.name, which_square=True, anchor="move_from"
    ),
    "top_positions": lambda m, p, sae: ml.top_positions(m, sae, p),
    "promoted_moves": lambda m, p, sae: ml.promoted_moves(m, sae, 3, p),
    "matching_concepts": lambda m, p, sae: ml.matching_concepts(m, sae, 3, p),
    "feature_catalogue": lambda m, p, sae: ml.feature_catalogue(m, sae, p),
    "feature_activations": lambda m, p, sae: ml.feature_activations(m, sae, p),
    "name_features": lambda m, p, sae: ml.name_features(m, copy.deepcopy(sae), p),
    "board_scores": lambda m, p, sae: ml.board_scores(m, sae, p),
    "collect": lambda m, p, sae: collected(m, p),
    "probe_levels": lambda m, p, sae: ml.probe_levels(m, p, "in_check", levels=[0, 10]),
    "fine_tune": lambda m, p, sae: ml.fine_tune(m, p, steps=10),
    "fine_tune, gains": lambda m, p, sae: ml.fine_tune(m, p, teacher=m, parts=sae, steps=10),
    "compare.similarity": lambda m, p, sae: ml.compare.similarity(m, m, p),
    "compare.stitch": lambda m, p, sae: ml.compare.stitch(m, m, p, last(m))(p),
    "match_features": lambda m, p, sae: ml.match_features(sae, sae, positions=p, models=m),
    "corrupt": lambda m, p, sae: ml.corrupt(m, p),
    "explain_rating": lambda m, p, sae: ml.explain_rating(m, p, p.played).by("head"),
    "explain_rating, squares": lambda m, p, sae: ml.explain_rating(m, p, p.played).by("square"),
    "play_match": lambda m, p, sae: ml.play_match(
        ml.Player(m, 1100), ml.Player(m, 1900), p, max_plies=4
    ),
    "label_concepts": lambda m, p, sae: ml.label_concepts(p, ml.concepts.PLAYING_DUMB_CONCEPTS),
    "top_moves": lambda m, p, sae: m(p).top_moves(),
    "to_frame": lambda m, p, sae: p.to_frame(),
    "Result.top": lambda m, p, sae: ml.logit_lens(m, p).top(2),
    "ablate, a plain function": lambda m, p, sae: ml.ablate(m, p, "z", HEADS, top_logit),
}


def drawn(plot):
    """A figure costs most when it is rendered."""
    plot().savefig(io.BytesIO(), format="png")


# These need more of a `Subject` than its SAE, or would take hours on the memory benchmark's inputs.
OTHER_CALLS = {
    "train_sae, 100 steps": lambda s, p: trained(collected(s.model, p).values(), 100, s.model),
    "trace": lambda s, p: ml.trace(s.model, s.transcoders, p, p.played, max_features=16),
    "an output's picture": lambda s, p: drawn(s.model(p).plot),
    "a saliency's picture": lambda s, p: drawn(ml.gradient_saliency(s.model, p).plot),
    "a lens's picture": lambda s, p: drawn(ml.logit_lens(s.model, p).plot),
    "viz.attention": lambda s, p: ml.viz.attention(
        s.model.run_with_cache(p, ("pattern", 0))[1], layer=0
    )._repr_html_(),
    "viz.rating_slider": lambda s, p: ml.viz.rating_slider(
        ml.skill_sweep(s.model, p)
    )._repr_html_(),
}
READ_CHESS = {
    "which square",
    "an output's picture",
    "trace",
    "explain_rating",
    "explain_rating, squares",
    "top_moves",
    "to_frame",
}
COMMANDS = [
    "--version",
    "read {games}",
    "verify",
    "collect --positions 1 --out {folder}/one",
    "collect --positions 4096 --out {folder}/many",
    "features --positions 4096 --out {folder}/features",
]


def seconds(work):
    """The least of a few tries, or of one if that is long."""
    times = []
    while len(times) < 4 and sum(times) < 0.2:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


class Subject:
    """A model with inputs and an SAE, and the times of its forward pass."""

    def __init__(self, model, positions):
        self.model, self.forward = model, {}
        self.inputs = positions if isinstance(model, ml.ChessModel) else model.example_inputs(MOST)
        self.sae = trained(collected(model, self.inputs[:64]).values(), 5, model)
        self.sae.b_enc[3] += 100  # The calls about one feature need it to be active.

    @cached_property
    def transcoders(self):
        model, some = self.model, self.inputs[:64]
        mlps = ([("mlp_in", layer), ("mlp_out", layer)] for layer in range(model.cfg.n_layers))
        return [trained(ml.collect(model, some, m, pooled=False).values(), 5, model) for m in mlps]

    def seconds(self, name, n):
        """`None` where the call is refused: it is not for this model, or needs more positions."""
        try:
            if name in OTHER_CALLS:
                return seconds(partial(OTHER_CALLS[name], self, self.inputs[:n]))
            return seconds(partial(CALLS[name], self.model, self.inputs[:n], self.sae))
        except (ValueError, TypeError):
            return None

    def passes(self, n, taken):
        if taken is None:
            return "-"
        # Timed anew beside each call, so that a busy moment spoils one figure and not all.
        self.forward[n] = self.seconds("model", n)
        return f"{taken / self.forward[n]:,.1f}"

    def cell(self, name):
        if name in READ_CHESS and not isinstance(self.model, ml.ChessModel):
            return "-"
        # The first use of a call imports its libraries, and trains the transcoders.
        self.seconds(name, 1)
        one, few = self.seconds(name, 1), self.seconds(name, FEW)
        # Some calls, such as probes, refuse a few positions and take more.
        n = next((n for n in (MOST, 512, 128) if n * few <= FEW * SECONDS), FEW) if few else 512
        many = few if n == FEW else self.seconds(name, n)
        return f"{self.passes(1, one)} / {self.passes(n, many)} ({n:,})" if one or many else "-"


def every_call(jobs, only=()):
    games = GAMES if GAMES.exists() else ml.bundled_games()
    positions = ml.Positions.from_file(games, max_positions=8 * MOST, progress=False)[::7]
    positions = positions[positions.legal_mask().sum(1) > 1][:MOST]
    leela = write(random_net(dense=True), Path(jobs.folder.name, "leela.pb.gz"))
    sources = {"mini": "mini", "maia3-mini": "maia3-mini", "tiny Leela": leela}
    sources |= {"othello-mini": "othello-mini"} | ({"Maia-1": MAIA1} if MAIA1.exists() else {})
    models = {"Maia-2": jobs.model} | {n: ml.load_model(s, jobs.device) for n, s in sources.items()}
    subjects = [Subject(model, positions) for model in models.values()]
    yield f"| passes for one position / for many (how many) | {' | '.join(models)} |"
    with warnings.catch_warnings(action="ignore"):
        for name in only or CALLS | OTHER_CALLS:
            yield f"| {name} | {' | '.join(subject.cell(name) for subject in subjects)} |"
    passes = (
        f"{1000 * s.forward[1]:.1f} ms / {max(s.forward) / s.forward[max(s.forward)]:,.0f} a second"
        for s in subjects
    )
    yield f"| a pass | {' | '.join(passes)} |"


def every_command():
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            words = [w.format(games=ml.bundled_games(), folder=folder) for w in command.split()]
            words = [sys.executable, "-m", "maialens", *words]
            taken = seconds(partial(subprocess.run, words, check=True, capture_output=True))
            yield f"| maialens {command} | {taken:.1f} s |"
