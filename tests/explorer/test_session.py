"""The explorer's answers, without a browser."""

import json

import chess
import pytest
import torch

import maialens as ml
from maialens import cli
from maialens.explorer import why
from maialens.explorer.network import Network
from maialens.explorer.session import ANSWERS, Session
from maialens_adapters.leela import HookedLeela
from tests.adapters.lc0_networks import random_net, write
from tests.conftest import small_sae
from tests.explorer.conftest import GAME, MOVES, in_game, position
from tests.helpers import close, shared_file

KNIGHTS = "4k3/1P6/8/8/8/5N2/R7/1N2K2R w K - 0 30"


@pytest.fixture(scope="module")
def session(mini):
    return Session(mini)


def read(session, text):
    return session.answer("read", {"view": {"fen": KNIGHTS}, "text": text})


@pytest.mark.parametrize(
    ("text", "moves"),
    [
        ("0-0", "e1g1"),
        ("e1h1", "e1g1"),
        ("b8Q", "b7b8q"),
        ("Ra3!", "a2a3"),
        ("30. Nbd2 Kd7, 31.b8=N+", "b1d2 e8d7 b7b8n"),
        ("30. Nbd2 {best} Kd7 (30... Ke7)", "b1d2 e8d7"),
    ],
)
def test_moves_are_read_as_players_write_them(session, text, moves):
    assert read(session, text)["moves"] == moves.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Nd2", "30. Nd2 does not say enough. Type Nbd2 or Nfd2."),
        ("b8", "b8=N or b8=Q+"),
        ("Ra8+ Kd8", "30... Kd8 is not a legal move for Black. Black is in check."),
        ("0-0-0", "White has no right to castle on that side"),
        ("e1c1", "White has no right to castle on that side"),
        ("Kf1 O-O", "Black has no right to castle on that side"),
        ("hello", "hello is not a move."),
        ("1. e4 e5 2. Ke3", "2. Ke3 is not a legal move for White."),
        ('[White "A"]\n\n1. e4 e5 2. Ke3 *', "2. Ke3 is not a legal move for White."),
        ('[White "A"]', "No game could be read from that. Games left out: 1 without moves."),
        ("bqnbrkrn/pppppppp/8/8/8/8/PPPPPPPP/BQNBRKRN w GEge - 0 1", "Chess960"),
        ("4k3/8/8/8/8/8/8/4K3", "the side to move"),
        ("4k3/8/8/8/8/8/4K3 w - -", "expected 8 rows"),
        ("4k3/4R3/8/8/8/8/8/4K3 w - -", "the side that is not to move is in check"),
    ],
)
def test_errors_are_in_a_players_words(session, text, message):
    error = read(session, text)["error"]
    assert message in error
    assert not any(word in error for word in (".pgn", "Position 0", "filter", "elo="))


def test_lost_castling_rights_and_skipped_games_are_named(session):
    assert "rights Qkq were left out" in read(session, KNIGHTS.replace("w K", "w KQkq"))["note"]
    found = read(session, f'{GAME}\n[White "A"]\n\n1. e4 Ke3 *')
    assert len(found["games"]) == 1
    assert "1... Ke3 is not a legal move" in found["note"]


def test_a_third_repetition_is_a_draw(session):
    view = {"fen": chess.STARTING_FEN, "moves": "g1f3 g8f6 f3g1 f6g8".split() * 2}
    endings = [session.answer("board", {"view": view | {"ply": n}})["ending"] for n in (4, 8)]
    assert endings == [None, "Draw by threefold repetition."]


def test_a_given_position_keeps_its_history(maia3):
    played = in_game(15)
    for given in (played, altered := ml.remove_piece(played, "a2"), altered.push("a6")):
        explorer = ml.explore(maia3, None, given, transcoders=[])
        assert explorer.position.digest == given.digest
    text = given.fens_with_history[0]
    line = explorer._session.answer("read", {"text": text})["line"]
    explorer.view = explorer.view | line | {"ply": len(line["moves"])}
    assert explorer.position.digest == given.digest


def test_the_command_shows_games_whole(monkeypatch, tmp_path):
    sessions = []
    monkeypatch.setattr("maialens.explorer.server.Server.run", lambda s, **_: sessions.append(s))
    (path := tmp_path / "games.pgn").write_text(f'{GAME}\n[White "Unrated"]\n\n1. d4 d5 *')
    assert cli.main(["explore", "--games", str(path)]) == 0
    first, second = sessions[0]._session.answer("about", {})["games"]
    assert (first["fen"], len(first["moves"])) == (chess.STARTING_FEN, len(MOVES))
    assert (second["moves"], second["white_elo"]) == (["d2d4", "d7d5"], 1500)


def test_estimates_are_the_slopes_and_measurements_are_the_librarys(maia3):
    network, black, move = Network(maia3, None, []), in_game(15), "c6b4"
    metric, exact = ml.metrics.log_odds(move), why.effects(network, black, move)
    network.is_large = True
    estimated = why.effects(network, black, move)["effects"]
    for kind, effects in exact["effects"].items():
        label = max(effects, key=lambda label: abs(effects[label]))
        without = why.log_odds_without(network, black, move, kind, label)
        assert exact["log_odds"] - without == pytest.approx(effects[label], abs=1e-3)
    feature = next(iter(estimated["feature"]))
    for estimate, scaled in (
        (estimated["head"]["0.1"], lambda x: ml.edits.scale(("z", 0), x, head=1)),
        (estimated["feature"][feature], lambda x: ml.scale_feature(network.sae, int(feature), x)),
    ):
        low, high = (metric(ml.steer(maia3, black, scaled(x))).item() for x in (0.99, 1.01))
        assert estimate == pytest.approx((high - low) / 0.02, abs=2e-3)


def test_the_ratings_parts_sum_to_the_change_in_the_curve(mini):
    rated = position("Rf1")[[0, 0]].with_elo([1000, 2000])
    for move in list(mini(rated).top_moves(2)[0]):
        found = why.rating_effects(Network(mini, None, []), rated, move)
        assert found["total"] == pytest.approx(mini(rated).prob(move).logit().diff().item(), 1e-3)
        assert sum(found["head"].values()) == pytest.approx(found["total"], abs=1e-3)


def test_a_squares_channels_are_those_of_the_real_board(session, mini):
    found = session.answer("square", {"view": {"moves": ["h1f1"], "ply": 1, "square": "g2"}})
    values = ml.feature_activations(mini, found["hook"], position("Rf1"), by_place=True)
    strongest = values[0, chess.G2].max(0)
    assert found["channels"][0] == (strongest.indices, pytest.approx(strongest.values.item()))


def test_shared_features_are_compared_on_one_real_square(real_positions):
    models = [ml.load_model(shared_file(f"maia1/maia-{n}.pb.gz"), "cpu") for n in (1100, 1900)]
    saes = [small_sae(one, real_positions[:20], one.residual_streams[3], False) for one in models]
    for sae in saes:
        sae.cfg.metadata.crosscoder = "one"
    session, black = Session(models, saes), position("Rf1")
    view = {"moves": ["h1f1"], "ply": 1, "square": "g2", "move": "d7d6"}
    each = (
        ml.feature_activations(*x, black, by_place=True) for x in zip(models, saes, strict=True)
    )
    values = torch.cat([torch.tensor(own.tolist()) for own in each])

    def answer(kind, **more):
        return session.answer(kind, {"view": view} | more)

    row = answer("active")["features"][0]["differing"][0]
    square, feature = divmod((values[0] - values[1]).abs().argmax().item(), values.shape[-1])
    assert (row["square"], row["feature"]) == (chess.square_name(square), feature)
    close(row["values"], values[:, square, feature])
    close(list(answer("activation", feature=feature)["values"].values()), values[..., feature])
    row = answer("square")["features"][0]["strongest"][0]
    close(row["values"], values[:, chess.G2, values[:, chess.G2].amax(0).argmax()])

    found, metric = answer("why"), ml.metrics.log_odds("d7d6")
    label = next(iter(found["effects"]["feature"]))
    for effects, model, sae in zip((found["effects"], found["beside"]), models, saes, strict=True):
        without = ml.steer(model, black, ml.scale_feature(sae, int(label), 0))
        close([effects["feature"][label]], metric(model(black)) - metric(without), 1e-3)


def test_the_curves_hold_the_sliders_rating(maia3):
    session, view = Session(maia3, transcoders=[]), {"white_elo": 2950, "black_elo": 700}
    curves = session.answer("curves", {"view": view})
    out = maia3(position(elo=2950, opponent_elo=700))
    assert (curves["elos"][0], curves["elos"][-1]) == (600, 2950)
    assert curves["curves"]["Rf1"][-1] == pytest.approx(out.prob("Rf1").item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["maia1", "leela"])
def test_every_chess_model_answers_what_its_page_asks(kind, tmp_path, many):
    if kind == "leela":
        model = HookedLeela.from_pretrained(write(random_net(), tmp_path / "a.pb.gz"), "cpu")
    else:
        model = ml.load_model(shared_file("maia1/maia-1500.pb.gz"), "cpu")
    session = Session(model, positions=many[:200])
    with_sae = {"names", "rename", "index", "card", "activation"}
    asked = set(ANSWERS) - with_sae - {"read", "curves", "rating"}
    asked -= set() if model.cfg.n_layers else {"graph", "without"}
    view = session.start.model_dump() | {"square": "e4"}
    for session.networks[0].is_large, one in ((True, "why"), *((False, one) for one in asked)):
        answer = session.answer(one, {"view": view})
        assert "error" not in json.loads(json.dumps(answer, allow_nan=False)), one


def test_what_it_cannot_show_is_refused_at_the_start(model):
    with pytest.raises(ValueError, match="for chess models"):
        ml.explore(ml.load_model("othello-mini"))
    with pytest.raises(ValueError, match="other weights"):
        ml.explore(model, ml.load_sae("mini"))
    with pytest.raises(ValueError, match="one for each"):
        ml.explore([model, model], ml.load_sae("mini"))
