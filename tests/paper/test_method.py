import copy
import itertools
import json
import re
from collections import Counter
from dataclasses import replace

import chess
import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import maialens
from maialens import LEVEL_ELOS, Evaluation, Positions, Result
from maialens.board import evaluation_files
from maialens.paper import protocols
from maialens.paper.experiments import boosting, controls, grid, side_effects
from maialens.paper.steering import Steering
from maialens.paper.study import Study
from maialens.reports import numbers
from maialens.reports.chess_study import autoencoders, effects, intervention_set
from maialens.reports.chess_study.samples import Samples
from maialens.reports.chess_study.search import Filters, Search
from maialens.reports.chess_study.sources import Sources
from tests.conftest import small_sae
from tests.helpers import close, mirrored_move, pgn_of, random_game
from tests.naive import threatened
from tests.paper.conftest import TOY

UNLISTED = "k3r3/8/8/8/4N3/8/8/1R5K w - - 0 30"


def test_no_game_or_board_is_both_chosen_on_and_reported(study):
    training, (for_strength, cases, _) = study.samples.training, study.found_cases
    for held_out in (
        cases.positions,
        study.samples.held_out,
        study.samples.with_concepts(maialens.concepts.THREATENED_CONCEPTS, 9)[0],
    ):
        assert len(held_out)
        assert not set(held_out.epds) & set(training.epds)
        assert not set(held_out.game) & {*training.game, *for_strength.positions.game}


def test_kept_positions_are_those_of_the_files(tmp_path, monkeypatch):
    sources = Sources([], None, {})
    settings = replace(TOY, max_positions=40_000)
    wanted = {n: Positions.concat([*sources.stream(n)]).digest for n in (7, 20_000, 40_000)}
    for most_kept in (20_000, 10**6):
        monkeypatch.setattr("maialens.reports.chess_study.samples._MOST_KEPT", most_kept)
        samples = Samples(sources, settings)
        for n in (7, 10**9, 20_000, 10**9):
            assert Positions.concat([*samples.stream(n)]).digest == wanted[min(n, 40_000)]


def test_training_positions_are_balanced_and_from_every_file(tmp_path):
    for month, elos in enumerate(([1050] * 9 + [1550], [2100])):
        games = (
            pgn_of(random_game(seed + 100 * month, 40), WhiteElo=str(elo), BlackElo=str(elo))
            for seed, elo in zip(range(80), itertools.cycle(elos))
        )
        (tmp_path / f"{month}.pgn").write_text("".join(games))
    sources = Sources(sorted(tmp_path.iterdir()), maialens.bundled_evaluations(), {})
    settings = replace(TOY, n_sae_positions=330, choosing_share=0.9, max_positions=2000)
    assert Counter(Samples(sources, settings).training.level.tolist()) == {0: 30, 5: 30, 10: 30}


def resolves(board, move, square):
    if not board.turn:
        board, move = board.mirror(), mirrored_move(move)
    after = board.copy()
    after.push_uci(move)
    return threatened(board, square) and not threatened(after, square)


def test_the_cases_are_exactly_those_of_the_definition(mini):
    positions = intervention_set.with_threats(
        Positions.from_file(maialens.bundled_games(), max_positions=2500)
    )
    evaluations = maialens.read_evaluations(maialens.bundled_evaluations(), positions)
    top_moves, expected = maialens.skill_sweep(mini, positions).top_move.values.tolist(), {}
    for board, moves, evaluation in zip(positions.boards, top_moves, evaluations, strict=True):
        best, *_, last = [*evaluation.scores.values()] * 2
        wrong = [move for move in moves if best - evaluation.scores.get(move, last) > 30]
        right = [move for move in moves if best - evaluation.scores.get(move, -np.inf) <= 30]
        if wrong and right and moves == wrong + right:
            squares = [
                square
                for square in chess.SQUARES
                if all(resolves(board, move, square) for move in (evaluation.best_move, moves[-1]))
                and not any(resolves(board, move, square) for move in wrong)
            ]
            if squares:
                expected[board.fen()] = squares
    candidates = intervention_set.candidates(mini, positions)
    found = intervention_set.select_cases(
        mini,
        candidates,
        maialens.read_evaluations(maialens.bundled_evaluations(), candidates),
        Counter(),
    )
    assert set(found.positions.fens) == expected.keys()
    assert all(
        square in expected[fen]
        for fen, square in zip(found.positions.fens, found.square, strict=True)
    )
    assert len(expected) >= 5


def test_positions_that_an_engine_cannot_decide_are_counted(mini, study, monkeypatch, tmp_path):
    positions, left_out = study.cases.held_out.positions[:3], Counter()
    one_line = [Evaluation({move: 0}, 30) for move in mini(positions.with_elo(2000)).top_move]
    assert len(intervention_set.select_cases(mini, positions, one_line, left_out)) == 0
    assert left_out["too few engine lines to show a mistake"] >= 1

    monkeypatch.setattr(study.sources, "evaluate", lambda asked, later: [None] * len(asked))
    monkeypatch.setattr(study.samples, "read", lambda: iter([positions]))
    search = Search(mini, study.samples, tmp_path / "search.json", Filters())
    assert (len(search.cases()), search.left_out["no evaluation"]) == (0, 3)


def test_stored_cases_keep_their_history_and_those_without_one_still_open():
    positions = Positions.from_file(maialens.bundled_games(), max_positions=40)[-4:]
    assert set(positions.white_to_move) == {True, False}
    cases = intervention_set.InterventionSet(positions, np.arange(4), positions.legal_mask())
    rows = json.loads(json.dumps(cases.to_rows()))
    read, model = cases.from_rows(rows), maialens.load_model("maia3-mini", "cpu")
    assert read.positions.fens_with_history == positions.fens_with_history != positions.fens
    assert (read.best == cases.best).all()
    assert read.positions.game.tolist() == positions.game.tolist()
    close(model(read.positions).log_probs.exp(), model(positions).log_probs.exp(), 0)
    bare = cases.from_rows([{k: row[k] for k in row if k != "fen_with_history"} for row in rows])
    assert bare.positions.fens == positions.fens


@pytest.mark.parametrize(("name", "stored"), [("mini", ["hook_pooled"]), ("maia3-mini", [])])
def test_the_pooled_vector_is_stored_only_where_the_move_follows_from_it(name, stored):
    assert autoencoders.with_pooled(maialens.load_model(name, "cpu"), []) == stored


def test_a_large_file_of_evaluations_is_read_once_for_all_runs(mini, monkeypatch, tmp_path):
    def cases(name, seed):
        settings = replace(TOY, max_positions=2000, n_cases=1000, seed=seed)
        study = Study(tmp_path / name, evals=maialens.bundled_evaluations(), settings=settings)
        return study.search.cases().positions.fens

    monkeypatch.setattr("maialens.reports.chess_study.search._SEARCHED_AT_ONCE", 700)
    expected, passes, read = cases("plain", 0), [], evaluation_files._matches
    monkeypatch.setattr(evaluation_files, "_LARGE", 0)
    monkeypatch.setattr(evaluation_files, "_matches", lambda *a: passes.append(a) or read(*a))
    assert cases("first", 0) == cases("second", 1) == expected != []
    assert len(passes) == 1


@pytest.mark.parametrize("protocol", ["default", "paper", "authors"])
def test_a_protocol_is_its_equations(mini, study, protocol):
    hook, positions = protocols.sites(protocol, 2)[0], study.cases.held_out.positions
    sae = small_sae(mini, study.samples.training[:200], hook, width=64)
    features = np.arange(len(positions)) % 64
    unit, row_length = torch.eye(64)[features], sae.W_dec.norm(dim=1)

    def by_hand(x, hook):
        c = sae.encode(x.mean(1))
        if protocol == "authors":
            theirs = c * row_length
            raised = torch.where(unit.bool(), (theirs + 0.005) * 8, theirs) / row_length
            return sae.decode(raised)[:, None].expand_as(x)
        raised = sae.decode(c + 8 * sae.cfg.metadata.spread * unit / row_length)
        return x + (raised - (sae.decode(c) if protocol == "default" else x.mean(1)))[:, None]

    def after(hooks):
        # In the next block, since a cache at the hook point itself is from before the SAE writes.
        name = "blocks.1.hook_resid_pre"
        return mini.run_with_cache(positions, name, fwd_hooks=hooks)[1][name]

    steered = after(protocols.raised(sae, protocol, features, 8.0))
    close(steered, after([(hook, by_hand)]), 1e-3)
    last = protocols.sites(protocol, 2)[-1]
    assert last == {"authors": "blocks.1.hook_mlp_out"}.get(protocol, "blocks.1.hook_resid_post")

    base = after([] if protocol == "default" else protocols.reconstructed(sae, protocol))
    elsewhere = 99 * torch.randn(len(positions), 400)
    along = protocols.control(mini, sae, protocol, positions, features)
    control = after(along(elsewhere, 8.0))
    close((control - base).norm(dim=-1), (steered - base).norm(dim=-1), 1e-3)
    close(torch.cosine_similarity((control - base).mean(1), elsewhere), [1] * len(positions), 1e-3)
    close(after(along(sae.W_dec[features], 8.0)), steered, 1e-3)


@pytest.mark.parametrize("protocol", ["default", "paper", "authors"])
def test_a_control_along_the_features_own_row_is_the_feature_at_every_level(mini, study, protocol):
    hook, cases = protocols.sites(protocol, 2)[-1], study.cases.held_out
    sae, feature = small_sae(mini, study.samples.training[:200], hook, width=64), np.arange(64)
    steering, metric = Steering(mini, sae, protocol, feature), maialens.metrics.log_odds(cases.best)
    found = steering.by_directions(cases, [8], sae.W_dec[None].detach(), metric)
    edits = protocols.raised(sae, protocol, cases.square, 8)
    expected = maialens.sweep(mini, cases.positions, lambda: edits, {}, metric, levels=range(11))
    close(found.sel(run=0, strength=8).values, expected.values, 1e-3)
    close(found.baseline().sel(run=0, strength=8).values, expected.baseline().values, 1e-3)


def test_boosting_is_equation_13_and_strength_0_the_clean_model(study):
    steering, some = study.steering, study.cases.held_out
    rates = steering.by_features(some, [0, 8])
    edits = protocols.raised(study.sae, "default", steering.feature[some.square], 8)
    for level in (0, 6):
        at_level = some.positions.with_elo(LEVEL_ELOS[level])
        out = study.model.run_with_hooks(at_level, edits)
        close(
            rates.sel(level=level, run=0, strength=8).values,
            some.best[range(len(some)), out.top_index],
        )
    at_0 = effects.Effects.of(rates).sel(strength=0).estimates()
    assert [effect["mean"] for effect in at_0.values()] == [0, 1, 0]
    assert (boosting.random_features(study) != steering.feature).all()


def test_side_effects_without_a_threat_by_plain_runs(study):
    study = copy.copy(study)
    study.strength = 20  # Enough to change some top moves.
    quiet, squares = side_effects._quiet_positions(study)
    direction = controls.directions(study)["policy"][0, squares]
    step = study.strength * study.sae.cfg.metadata.spread * direction[:, None]
    before = study.model(quiet)
    after = study.model.run_with_hooks(
        quiet, [("blocks.1.hook_resid_post", lambda x, hook: x + step)]
    )
    names = [
        chess.square_name(s ^ 56 * (not w))
        for s, w in zip(squares, quiet.white_to_move, strict=True)
    ]
    was, now = (np.mean(np.equal([m[:2] for m in out.top_move], names)) for out in (before, after))
    change = after.value - before.value
    expected = {
        "kept": np.mean(np.equal(after.top_move, before.top_move)),
        "kl": maialens.metrics.kl(before)(after).mean().item(),
        "value_change": change.mean().item(),
        "value_distance": change.abs().mean().item(),
        "moves_piece": now,
        "moves_piece_change": now - was,
    }
    found = side_effects.run(study)
    close([found["quiet"]["policy"][key]["mean"] for key in expected], [*expected.values()])
    close(found["moves_piece_unedited"]["mean"], was)
    assert now > was


def test_agreement_with_the_reconstruction_is_within_each_level(study, results):
    weak = study.samples.held_out[: TOY.n_all_levels].with_elo(LEVEL_ELOS[0])
    spliced = maialens.steer(study.model, weak, maialens.reconstruction(study.sae))
    found = results["training"]["saes"]["blocks.1.hook_resid_post"]["agreement_by_level"]
    close(found["mean"][0], np.mean(np.equal(spliced.top_move, study.model(weak).top_move)))


def test_a_file_of_evaluations_may_be_cut_off_only_if_that_is_allowed(study, tmp_path):
    whole, positions = maialens.bundled_evaluations().read_bytes(), study.cases.held_out.positions
    (path := tmp_path / "evals.jsonl.zst").write_bytes(whole[: len(whole) // 2])
    positions = Positions.concat([positions, Positions.from_fens(UNLISTED, elo=1500)])
    with pytest.raises(ValueError, match="allow_cut_off"):
        Sources([], path, {}).evaluate(positions)
    assert any(Sources([], path, {"allow_cut_off": True}).evaluate(positions))


def test_fixed_kept_and_shift_on_a_worked_case():
    def flags(*rows):
        return np.array([[int(c) for c in row] for row in rows], dtype=float)

    before, after = flags("00001111111", "00000000011"), flags("01011111111", "00000001110")
    rates = {
        level: Result.of(
            "rate",
            after[:, level, None],
            np.arange(2),
            {"strength": [1]},
            unedited=before[:, level],
        )
        for level in range(11)
    }
    found = effects.Effects.of(Result.stack("level", rates)).estimates()
    close(
        [found[name]["mean"] for name in ("fixed", "kept", "shift")], [4 / 13, 8 / 9, (1 - 2) / 2]
    )


def test_the_strength_is_the_gentlest_that_is_as_good_as_the_best():
    noise = np.tile([-1.0, 1.0], 50)[:, None]
    shift = Result.of(
        "shift", noise + np.array([1.5, 1.95, 2, 0]), np.arange(100), {"strength": [0.5, 1, 2, 5]}
    )
    assert effects.pick_strength(shift) == 1


def test_reported_aucs_are_scikit_learns_on_held_out_games(study, results):
    positions, sae = study.samples.held_out, study.sae
    features, found = maialens.feature_activations(study.model, sae, positions), results["concepts"]
    scored = {
        name: one for name, one in found["by_concept"].items() if name not in found["too_few"]
    }
    for name, one in scored.items():
        close(
            one["mean"],
            roc_auc_score(maialens.label_concepts(positions, name), features[:, one["feature"]]),
        )
    close(found["cc_auc"]["feature"]["mean"], np.mean([one["mean"] for one in scored.values()]))
    assert found["too_few"]
    assert all(found["by_concept"][name]["mean"] is None for name in found["too_few"])


def test_shares_of_monotonic_and_transitional_positions_by_a_plain_loop(study, results):
    positions, evaluations = study.evaluated
    outputs = [study.model(positions.with_elo(elo)) for elo in LEVEL_ELOS]
    probs = np.transpose([out.prob([e.best_move for e in evaluations]).tolist() for out in outputs])
    right = [
        "".join(str(int(out.top_move[row] in e.best_moves)) for out in outputs)
        for row, e in enumerate(evaluations)
    ]
    close(
        [share["mean"] for share in results["levels"]["all_levels"].values()],
        [
            np.mean([sorted(row) == list(row) for row in probs]),
            np.mean([bool(re.fullmatch("0+1+", flags)) for flags in right]),
            np.mean(["0" not in flags for flags in right]),
        ],
    )


def test_the_composite_score_and_the_interval_over_runs():
    close(grid.composite(np.array([10, 20, 30.0]), np.array([0.6, 0.9, 0.8])), [1, 1.5, 2 / 3])
    runs = np.array([0.1, 0.4, 0.2, 0.3])
    result = Result.of(
        "rate", np.tile(runs[:, None], (3, 1, 1)), np.arange(3), {"run": range(4), "level": [0]}
    )
    found = numbers.over_runs(result, "level")
    close([found["low"][0], found["high"][0]], stats.ttest_1samp(runs, 0).confidence_interval())
