import chess
import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

import maialens as ml
from tests.conftest import small_sae, tiny_model
from tests.helpers import close

FORK = "r3k3/pp3ppp/8/3N4/8/8/PP3PPP/4K3 w - - 0 30"


def test_boards_that_cannot_be_altered_are_skipped_and_named(many):
    positions = many[:60]
    altered = ml.remove_piece(positions, "a2", keep=positions.played, skip=True)
    expected = {}
    for row, position in enumerate(positions):
        try:
            expected[row] = ml.remove_piece(position, "a2", keep=position.moves).fens[0]
        except ValueError as error:
            assert altered.skipped[row] in str(error)  # noqa: PT017
    assert 0 < len(expected) == 60 - len(altered.skipped) < 60
    assert altered.fens == list(expected.values())
    assert altered.original.fens == positions[list(expected)].fens
    assert altered.moves == altered.original.moves
    assert altered[3:].with_elo(1100).original.elo.tolist() == [1100] * (len(altered) - 3)
    assert len(ml.add_piece(positions, "P", "a8", skip=True)) == 0
    with pytest.raises(ValueError, match="not a square"):
        ml.remove_piece(positions, "a9", skip=True)


def test_a_played_move_stays_only_while_it_is_legal():
    position = ml.Positions.from_fens([FORK] * 2, 1500, moves="Nc7+")
    assert ml.remove_piece(position, ["a8", "d5"]).moves == ["d5c7", None]


def test_the_least_change_that_takes_away_a_moves_point(mini):
    fens = [FORK, chess.Board(FORK).mirror().fen(), FORK]
    positions = ml.Positions.from_fens(fens, 1900, moves=["Nc7+", "Nc2+", "a3"])
    altered = ml.corrupt(mini, positions, below=0.2)
    assert list(altered.skipped) == [2]
    assert altered.boards[0].mirror().epd() == altered.boards[1].epd()
    assert (
        mini(altered).prob(altered.moves).max()
        < 0.2
        < mini(altered.original).prob(altered.moves).min()
    )

    def others(out):
        return out.probs.index_fill(1, torch.tensor(positions.played[:1]), 0).double()

    for kind in ("remove", "move"):
        candidates = mini(ml.counterfactuals(positions[0], "Nc7+", [kind])[0])
        if (works := (candidates.prob("d5c7") < 0.2).numpy()).any():
            break
    distances = jensenshannon(others(candidates), others(mini(positions[0])), axis=1)
    assert altered.fens[0] == candidates.positions.fens[np.where(works, distances, 9).argmin()]


@pytest.mark.parametrize(
    "parts", ["policy", "policy_head.bias", ["blocks.1.mlp", "skill_embed"], "cnn"]
)
def test_tuning_changes_only_the_parts_of_a_copy_as_plain_training_does(model, positions, parts):
    before, plain = model.fingerprint, type(model)(model.cfg)
    tuned = ml.fine_tune(model, positions, parts=parts, steps=3, lr=0.01)
    assert model.fingerprint == before != tuned.fingerprint
    assert not any(weight.requires_grad for weight in tuned.parameters())
    plain.load_state_dict(model.state_dict())
    starts = ("policy_head",) if parts == "policy" else tuple(np.atleast_1d(parts))
    own = {n: w.requires_grad_() for n, w in plain.named_parameters() if n.startswith(starts)}
    optimizer = torch.optim.Adam(own.values())
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 3)
        optimizer.zero_grad()
        plain(positions, return_type="loss").backward()
        optimizer.step()
    close(tuned(positions).probs, plain(positions).probs.detach(), 1e-3)
    changed = {n for n, w in tuned.named_parameters() if not torch.equal(w, model.get_parameter(n))}
    assert changed == own.keys()


def test_tuning_takes_sets_of_moves_and_refuses_what_cannot_learn(model, positions):
    moves = [[move.uci() for move in board.legal_moves][:2] for board in positions.boards]
    tuned = ml.fine_tune(model, positions, moves, steps=60, lr=0.1)
    assert ml.metrics.move_prob(moves)(tuned(positions)).mean() > 0.8
    for parts, message in (("value_head", "reach the policy"), ("block", "no weights in 'block'")):
        with pytest.raises(ValueError, match=message):
            ml.fine_tune(model, positions, parts=parts)


def test_a_tuned_copy_takes_what_was_learned_before_its_trained_layers(model, positions, sae):
    tuned = ml.fine_tune(model, positions, steps=1)
    close(*(ml.feature_activations(one, sae, positions) for one in (model, tuned)))
    assert len(ml.steer(tuned, positions, ml.add_feature(sae, 1))) == 10
    tuned.embed.weight *= 2
    for other in (tuned, ml.fine_tune(model, positions, parts="blocks.1.mlp", steps=1)):
        with pytest.raises(ValueError, match="other weights"):
            ml.ablate(other, positions, sae)


def plainly_trained(weights, run, teacher, steps, lr):
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        log_probs = run().log_probs.where(teacher.legal, 0)
        torch.nn.functional.kl_div(log_probs, teacher.probs, reduction="batchmean").backward()
        optimizer.step()


def test_a_teacher_is_followed_as_by_torchs_kl_with_or_without_room(model, positions, monkeypatch):
    teacher, plain = tiny_model(seed=1), tiny_model()
    weights = list(plain.blocks[1].parameters())
    plainly_trained(weights, lambda: plain(positions), teacher(positions), 3, 0.01)

    def tuned(given):
        return ml.fine_tune(model, positions, teacher=given, parts="blocks.1", steps=3, lr=0.01)

    def no_room(n_bytes, *_):
        raise MemoryError

    copies = [tuned(teacher), tuned(teacher(positions))]
    monkeypatch.setattr("maialens.analysis.descent.require_memory", no_room)
    for copy in [*copies, tuned(teacher)]:
        close(copy(positions).probs, plain(positions).probs.detach(), 1e-3)
    with pytest.raises(ValueError, match="same positions, in the same order"):
        tuned(teacher(positions[::-1]))
    with pytest.raises(ValueError, match="not both"):
        ml.fine_tune(model, positions, positions.moves, teacher=teacher)


@pytest.mark.parametrize("architecture", ["standard", "topk"])
def test_gains_are_trained_as_by_hand_on_a_released_network(maia1, real_positions, architecture):
    hook, positions = "cnn.blocks.4.hook_resid_post", real_positions[::125]
    sae = small_sae(maia1, positions, hook, pooled=False, architecture=architecture)
    teacher, by_hand = maia1(positions.without_history()), torch.ones(20)

    def scaled(x, hook):
        features = sae.encode(x.permute(0, 2, 3, 1)).detach()
        return x + (sae.decode(features * by_hand) - sae.decode(features)).permute(0, 3, 1, 2)

    def run():
        return maia1.run_with_hooks(positions, [(hook, scaled)])

    plainly_trained([by_hand], run, teacher, 3, 0.03)
    gains = ml.fine_tune(maia1, positions, teacher=teacher, parts=sae, steps=3)
    close(gains.vector, by_hand.detach(), 1e-3)
    close(ml.steer(maia1, positions, gains).probs, run().probs.detach(), 1e-3)
    one = int((gains.vector - 1).abs().argmax())
    alone = gains.at(feature=one), ml.scale_feature(sae, one, gains.vector[one])
    close(*(ml.steer(maia1, positions, edit).probs for edit in alone))
    only = ml.fine_tune(maia1, positions, teacher=teacher, parts=sae, features=[one], steps=2)
    for edit in (alone[0], only):
        assert (edit.vector != 1).nonzero().tolist() == [[one]]
    assert ml.Player(maia1, edits=gains).moves(positions).tolist() == run().top_index.tolist()


def test_an_edits_amount_is_recovered_from_its_effect(model, positions):
    def edit(factor):
        return ml.edits.scale(("z", 1), factor, head=2)

    teacher, start = ml.steer(model, positions, edit(2.0)), edit(1)
    found = ml.fine_tune(model, positions, teacher=teacher, parts=start, steps=60, lr=0.1)
    assert (float(found.args[0]), start.args) == (pytest.approx(2, abs=0.1), (1,))
    with pytest.raises(ValueError, match="Each"):
        ml.fine_tune(model, positions, parts=edit(ml.Each([1.0] * 10)))


def test_a_model_that_teaches_itself_stays_exactly_as_it_is(mini, many, model, sae):
    # Batches of another size than the teacher's, so that they round differently.
    options = {"steps": 3, "batch_size": 7}
    tuned = ml.fine_tune(mini, many[:50], teacher=mini, parts=["cnn", "policy"], **options)
    assert tuned.fingerprint == mini.fingerprint
    assert (ml.fine_tune(model, many[:50], teacher=model, parts=sae, **options).vector == 1).all()


def test_a_row_that_accept_refused_says_so(mini, positions):
    some, options = positions[:12], {"kinds": ["remove"]}
    free = ml.corrupt(mini, some, **options)
    refused = ml.corrupt(mini, some, accept=lambda _, new: new.value > 2, **options).skipped
    assert len(free)
    assert {row: why for row, why in refused.items() if "accept=" not in why} == free.skipped


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy())])
def test_under_a_hook_without_gradients_corrupt_names_a_cure_that_works(mini, positions, cut):
    some = positions[:2]
    options = {"moves": mini(some).top_move, "kinds": ["add"], "tries": None}
    expected = ml.corrupt(mini, some, **options).fens
    with mini.hooks([(("resid_post", 0), lambda x, hook: cut(x))]):
        with pytest.raises((ValueError, RuntimeError), match="tries=None"):
            ml.corrupt(mini, some, **options | {"tries": 12})
        assert ml.corrupt(mini, some, **options).fens == expected != []
