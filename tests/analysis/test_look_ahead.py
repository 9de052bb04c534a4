"""Corruptions that respect a puzzle, probes that pick a square, and the post-norm lens."""

import copy

import chess
import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.distance import jensenshannon
from scipy.special import logsumexp

import maialens as ml
from maialens import edits
from maialens.analysis.square_probes import fit_square_scores
from tests.helpers import close, mirrored_move
from tests.laws.subjects import subject_of

FORK = "r3k3/pp3ppp/8/3N4/8/8/PP3PPP/4K3 w - - 0 30"
LINE = ["d5c7", "e8d7", "c7a8"]


@pytest.fixture(scope="module")
def forks():
    positions = ml.Positions.from_fens([FORK, chess.Board(FORK).mirror().fen()], 1900)
    return positions.with_solutions([LINE, map(mirrored_move, LINE)])


def test_a_corruption_spares_what_is_protected_and_is_the_same_for_both_colours(mini, forks):
    options = {"below": 0.3, "kinds": ["move", "add"]}
    first = ml.corrupt(mini, forks, **options)
    protect = ml.label_concepts(first, "altered") | ml.label_concepts(forks, "solution")
    altered = ml.corrupt(mini, forks, protect=protect, keep_solution=True, tries=150, **options)
    assert not (ml.label_concepts(altered, "altered") & protect).any()
    assert altered.solutions == forks.solutions
    assert mini(altered).prob(altered.moves).max() < 0.3
    for pair in (first, altered):
        assert pair.boards[0].mirror().epd() == pair.boards[1].epd()
    assert ml.corrupt(mini, forks[1], **options).fens == first.fens[1:]
    assert len(ml.corrupt(mini, forks, protect=set(chess.SQUARE_NAMES)).skipped) == 2


@pytest.mark.parametrize("name", ["mini", "maia3-mini"])
def test_the_change_that_is_tried_first_is_the_steepest_by_autograd(name, forks):
    model, fork = ml.load_model(name, "cpu"), forks[1]
    batch, move = model.to_tokens(fork), fork.played[0]
    planes = batch.planes.float().requires_grad_()
    model.run_with_hooks(fork, fwd_hooks=[("hook_board", lambda x, hook: planes)]).log_probs[
        0, move
    ].backward()
    candidates, _ = ml.counterfactuals(fork, fork.moves[0], ["add"])
    estimates = (model.to_tokens(candidates).planes * planes.grad).sum((1, 2, 3))
    below = 0.999 * model(fork).probs[0, move].item()
    altered = ml.corrupt(model, fork, below=below, kinds=["add"], tries=1)
    assert altered.fens == candidates[estimates.argmin()].fens


def test_each_condition_leaves_the_least_change_by_the_judges_policy(mini, forks):
    judge, fork, chosen = ml.load_model("maia3-mini", "cpu"), forks[1], set()
    candidates, _ = ml.counterfactuals(fork, fork.moves[0], ["add"])
    candidates = candidates[
        ~np.asarray(ml.label_concepts(candidates, "altered"))[:, 24:].any((1, 2))
    ]
    out = mini(candidates)
    works = (out.prob(fork.moves[0]) < 0.6).numpy()
    distance = jensenshannon(judge(candidates).probs.double(), judge(fork).probs.double(), axis=1)
    options = {"below": 0.6, "kinds": ["add"], "protect": set(chess.SQUARE_NAMES[24:])}

    def least(allowed):
        return candidates[np.where(works & allowed, distance, 9).argmin()]

    best, keeps = least(True), np.array(list(map(bool, candidates.solutions)))
    limit = mini(best).value.item() - 1e-3
    for more, allowed in (
        ({}, True),
        ({"keep_solution": True}, keeps),
        ({"accept": lambda old, new: new.value < limit}, (out.value < limit).numpy()),
    ):
        altered = ml.corrupt(mini, fork, judge=judge, tries=None, **options, **more)
        assert altered.fens == least(allowed).fens
        chosen |= set(altered.fens)
    assert len(chosen) > 1
    assert not keeps[works].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tries": 0}, "try nothing"),
        ({"kinds": ["swap"]}, "'swap' is not"),
        ({"keep_solution": True}, "no solution to keep"),
        ({"accept": lambda old, new: new.value, "below": 0.3}, "True or False for each"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(mini, options, message):
    with pytest.raises(ValueError, match=message):
        ml.corrupt(mini, ml.Positions.from_fens(FORK, 1900, moves="Nc7+"), **options)


def test_a_linear_probe_for_a_square_is_the_best_one_by_scipy():
    random = np.random.default_rng(0)
    x = random.normal(5, 3, (60, 64, 4))
    right = (x @ [1, -1, 0, 0] + 3 * random.gumbel(size=(60, 64))).argmax(1)
    scaled = x / x.reshape(-1, 4).var(0, ddof=1).mean() ** 0.5

    def loss(w):
        return (logsumexp(scaled @ w, 1) - scaled[range(60), right] @ w).sum() + w @ w / 0.2

    vectors, flags = torch.tensor(x).float(), torch.eye(64).bool()[right]
    logits = fit_square_scores(vectors, None, flags, ml.ProbeTraining())(
        vectors, torch.tensor(right)
    )
    close(logits.softmax(1), torch.tensor(scaled @ minimize(loss, np.zeros(4)).x).softmax(1), 2e-3)


def test_only_an_anchor_finds_the_square_that_another_points_at(mini, many, tmp_path):
    """The input gets a code for each square, and the mover's king the code of a random one."""
    positions, random = many[::4][:400], torch.Generator().manual_seed(0)
    real = torch.randint(64, (len(positions),), generator=random).numpy()
    codes = torch.randn(len(positions), 64, 8, generator=random)
    codes = 3 * codes / codes.norm(dim=-1, keepdim=True)
    pointer = codes[range(len(real)), positions.real_squares(real)]
    planes = torch.cat([codes, torch.zeros(len(real), 64, 10)], -1)
    kings = positions.real_squares(
        np.asarray(ml.label_concepts(positions, "king_mine")).argmax(1)[:, 0]
    )
    planes[range(len(real)), kings, 8:16] = pointer
    target = {"target": np.eye(64, dtype=bool)[real] & (np.arange(len(real)) % 10 > 0)[:, None]}
    with mini.hooks([edits.replace("hook_board", ml.Each(planes.mT.unflatten(2, (8, 8))))]):
        plain, anchored = (
            ml.train_probe(mini, positions, target, "hook_board", which_square=True, anchor=anchor)
            for anchor in (None, "king_mine")
        )
        loaded = ml.Probe.load(anchored.save(tmp_path / "probe.safetensors"))
        answers = loaded.predict(mini, positions).values.argmax(1)
        names = [chess.square_name(square) for square in positions.real_squares(kings)]
        by_name = anchored.predict(mini, positions, anchor=[None, *names[1:]]).values
    assert plain.accuracy.mean() < 0.1 < 0.8 < anchored.accuracy.mean()
    is_right = np.where(target["target"].any(1), answers == real, np.nan)
    close(loaded.accuracy.values, is_right[anchored.held_out])
    assert np.isnan(by_name[0]).all()
    assert (by_name[1:].argmax(1) == answers[1:]).all()
    with pytest.raises(ValueError, match="no single direction"):
        anchored.direction()
    with pytest.raises(ValueError, match="without an anchor"):
        plain.predict(mini, positions, anchor="e4")


@pytest.mark.parametrize(
    ("concepts", "options", "message"),
    [
        ("in_check", {"which_square": True}, "one concept that holds on squares"),
        (["king_mine", "empty"], {"which_square": True}, "one concept that holds on squares"),
        ("king_mine", {"anchor": "e4"}, "Pass which_square=True"),
        ("king_mine", {"which_square": True, "anchor": "pawn_mine"}, "Give one square"),
        ({"never": lambda board: []}, {"which_square": True}, "too few"),
    ],
)
def test_a_question_that_no_one_square_answers_is_refused(model, many, concepts, options, message):
    with pytest.raises(ValueError, match=message):
        ml.train_probe(model, many[::40], concepts, "hook_board", **options)


@pytest.mark.parametrize("family", ["maia3", "leela"])
def test_the_post_norm_lens_is_a_run_whose_later_layers_write_nothing(family):
    subject = subject_of(family)
    model, positions = subject.model, subject.clean
    _, cache = model.run_with_cache(positions)
    lens, values = cache.logit_lens(), ml.logit_lens(model, positions, ml.metrics.value())
    for n_kept, stream in enumerate(model.residual_streams):
        silent, zeros = copy.deepcopy(model), []
        halves = [
            (i, *half)
            for i in range(model.cfg.n_layers)
            for half in [("attn_out", "ln1"), ("mlp_out", "ln2")]
        ]
        for layer, kind, norm in halves[n_kept:]:
            getattr(silent.blocks[layer], norm).bias.zero_()
            zeros.append(edits.zero((kind, layer)))
        expected = ml.steer(silent, positions, zeros)
        close(lens[stream].probs, expected.probs, 1e-5)
        close(values.sel(stream=stream).values, expected.value, 1e-5)
    first = model.residual_streams[0]
    assert (model.read_out(positions, cache[first]).value - lens[first].value).abs().max() > 1e-4
    with pytest.raises(ValueError, match="is not one of"):
        model.read_out(positions, cache[first], ("mlp_out", 0))
