from dataclasses import replace

import pytest
import torch

from maialens import ablate, metrics, sweep
from tests.helpers import close


def test_metrics_are_their_definitions(model, positions):
    out, other = model(positions), model(positions.with_elo(2000))
    moves, p = positions.moves, out.prob(positions.moves)
    close(metrics.move_prob(moves)(out), p)
    close(metrics.log_odds(moves)(out), (p / (1 - p)).log())
    close(metrics.log_odds()(out), out.probs.amax(-1).logit())
    close(metrics.logit_diff(out.top_move, moves)(out), (out.prob(out.top_move) / p).log())
    close(metrics.value()(out), out.value)
    policies = [torch.distributions.Categorical(logits=o.legal_logits) for o in (other, out)]
    close(metrics.kl(other)(out), torch.distributions.kl_divergence(*policies))
    assert metrics.best_move_rate(moves)(out).tolist() == [
        a == b for a, b in zip(moves, out.top_move, strict=True)
    ]


@pytest.mark.parametrize("scale", [1, 300])
def test_log_odds_and_its_gradient_hold_however_sure_the_model_is(model, positions, scale):
    out = model(positions)
    logits, played = (scale * out.policy_logits).requires_grad_(), out.move_mask(positions.moves)
    found = metrics.log_odds(positions.moves)(replace(out, policy_logits=logits))
    others = logits.where(out.legal & ~torch.from_numpy(played), -torch.inf)
    expected = logits[played] - others.logsumexp(-1)
    close(found, expected)
    close(*(torch.autograd.grad(x.sum(), logits)[0] for x in (found, expected)))


def test_several_moves_count_together(model, positions):
    out = model(positions)
    two = [list(moves) for moves in out.top_moves(2)]
    close(metrics.move_prob(two)(out), out.probs.topk(2).values.sum(-1))
    assert metrics.best_move_rate(two)(out).all()


def test_metrics_ignore_illegal_logits_and_a_common_shift(model, positions):
    before = model(positions)
    model.policy_head.bias -= 100
    after = model(positions)
    after.policy_logits[~after.legal] = 1000
    for metric in (
        metrics.log_odds(),
        metrics.move_prob(),
        metrics.kl(before),
        metrics.best_move_rate(before.top_move),
    ):
        close(metric(after), metric(before))


def test_a_forced_move_has_no_log_odds(model):
    assert metrics.log_odds()(model("7k/8/8/8/8/8/6q1/7K w - - 0 40", elo=1500)).isnan().all()


def test_metrics_that_would_mislead_are_refused(model, positions):
    out, others = model(positions), model(positions[::-1])
    with pytest.raises(ValueError, match="not legal in position"):
        metrics.log_odds().bind(out)(others)
    with pytest.raises(ValueError, match="same legal moves"):
        metrics.kl(out)(others)
    with pytest.raises(ValueError, match="one number for each of the 10"):
        sweep(model, positions, lambda: [], {}, lambda out: out.value.mean())
    with pytest.raises(TypeError, match=r"metric=kl\(\)"):
        sweep(model, positions, lambda: [], {}, metrics.kl)


@pytest.mark.parametrize("make", [metrics.move_prob, metrics.log_odds, metrics.best_move_rate])
def test_no_move_and_an_illegal_move_are_never_scored(model, positions, make):
    out = model(positions)
    for none in (positions.best_moves, positions.played * 0 - 1):
        with pytest.raises(ValueError, match="Position 0 has no move"):
            make(none)(out)
    with pytest.raises(ValueError, match="not legal in position"):
        make().bind(out)(model(positions[::-1]))


@pytest.mark.parametrize(
    "make", [metrics.kl, metrics.log_odds, metrics.move_prob, metrics.best_move_rate]
)
@pytest.mark.parametrize("wrap", [lambda function: function, metrics.per_position])
def test_a_metric_inside_a_function_never_takes_an_edited_run_for_its_reference(
    model, positions, make, wrap
):
    def ablated(metric):
        return ablate(model, positions, "z", metric=metric, how="zero").values

    with pytest.raises(ValueError, match="cannot see the reference run"):
        ablated(wrap(lambda out: make()(out)))
    clean = model(positions)
    named = make(clean if make is metrics.kl else clean.top_index)
    close(ablated(wrap(lambda out: named(out) + 0 * make()(clean))), ablated(make()))
