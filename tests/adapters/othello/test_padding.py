"""Games of several lengths give what each gives among games of its own length."""

import numpy as np
import pytest

import maialens as ml
from maialens import edits, metrics
from maialens_adapters.othello import Games

GAMES = Games.random(6, seed=0).prefix(np.array([8, 8, 8, 20, 20, 20]))
STREAM = ("resid_pre", 2)


@pytest.fixture(scope="module")
def othello():
    return ml.load_model("othello-mini", "cpu")


def corrupted(games):
    return games[np.arange(len(games)).reshape(-1, 3)[:, [1, 2, 0]].ravel()]


def zero_token(token):
    return edits.zero(STREAM, token=token)


ANALYSES = {
    "ablate": lambda m, g, over: ml.ablate(m, g, STREAM, over, metrics.kl(), how="zero"),
    "sweep": lambda m, g, over: ml.sweep(m, g, zero_token, over, metrics.kl()),
    "patch": lambda m, g, over: ml.patch(m, g, corrupted(g), STREAM, over, first_logit),
    "attribution": lambda m, g, over: ml.attribution_patch(
        m, g, corrupted(g), STREAM, over, first_logit
    ),
}


def first_logit(output):
    return output.policy_logits[:, 1]


@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=ANALYSES)
def test_a_token_that_a_game_lacks_is_undefined(othello, analysis):
    together = analysis(othello, GAMES, {"token": [7, 19]}).change()
    alone = analysis(othello, GAMES[3:], {"token": [19]}).change()
    assert together.count().values.tolist() == [6, 3]
    assert together.mean().sel(token=19).item() == pytest.approx(alone.mean().item(), abs=1e-4)


def test_edited_scores_stay_causal(othello):
    def logits(games):
        return ml.steer(othello, games, edits.zero(("attn_scores", 0))).policy_logits[:3]

    np.testing.assert_allclose(logits(GAMES), logits(GAMES[:3]), atol=1e-4)


@pytest.mark.parametrize("token", [-1, slice(-2, None), [0, -1]])
def test_counting_from_the_end_needs_one_length(othello, token):
    with pytest.raises(ValueError, match="own last token"):
        ml.steer(othello, GAMES, zero_token(token))
    assert metrics.kl(othello(GAMES[:3]))(ml.steer(othello, GAMES[:3], zero_token(token))).min() > 0


def test_a_vector_for_each_token_needs_one_length(othello):
    with pytest.raises(ValueError, match="would hold padding"):
        ml.mean_difference(othello, GAMES, np.arange(6) % 2, pooled=False)
