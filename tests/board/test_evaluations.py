import json

import pytest

from maialens import Evaluation, Positions, Stockfish, read_evaluations

BLACK = "r3k2r/8/8/8/4P3/8/8/4K3 b kq -"


def record(*pvs, fen=BLACK, others=()):
    lines = [
        {"line": f"{move} e1e2"} | ({"cp": score} if isinstance(score, int) else score)
        for move, score in pvs
    ]
    return {"fen": fen, "evals": [*others, {"depth": 20, "knodes": 1, "pvs": lines}]}


def test_scores_are_the_movers_and_castling_is_named_as_everywhere():
    evaluation = Evaluation.from_record(record(("e8h8", -500), ("a8a1", -470), ("h8h1", -469)))
    assert evaluation.scores == {"e8g8": 500, "a8a1": 470, "h8h1": 469}
    assert (evaluation.best_moves, evaluation.is_decisive) == (["e8g8", "a8a1"], True)


def test_mates_outrank_any_score():
    evaluation = Evaluation.from_record(
        record(("a8a2", {"mate": -2}), ("a8a1", -9000), ("h8h1", {"mate": 3}))
    )
    assert (list(evaluation.scores), evaluation.best_moves) == (["a8a2", "a8a1", "h8h1"], ["a8a2"])


def test_lines_that_are_all_good_say_nothing_of_other_moves():
    assert not Evaluation.from_record(record(("a8a1", 0), ("h8h1", 10))).is_decisive


def test_the_deepest_analysis_with_several_lines_is_used():
    single = {"depth": 40, "pvs": [{"cp": 0, "line": "a8b8"}]}
    shallow = {"depth": 9, "pvs": [{"cp": 0, "line": move} for move in ("a8c8", "a8d8", "a8b8")]}
    assert (
        Evaluation.from_record(
            record(("a8a1", 0), ("h8h1", 50), others=[single, shallow])
        ).best_move
        == "a8a1"
    )


def test_looking_up_ignores_counters_and_useless_en_passant_squares(tmp_path):
    path = tmp_path / "evals.jsonl"
    path.write_text(json.dumps(record(("a8a1", 0), fen=BLACK.replace(" -", " e3"))) + "\n\n")
    positions = Positions.from_fens([f"{BLACK} 3 30", BLACK.replace("kq", "k")], 1500)
    assert [e and e.best_move for e in read_evaluations(path, positions)] == ["a8a1", None]
    path.write_text(path.read_text() + '[Event "not evaluations"]')
    with pytest.raises(ValueError, match=r"line 3: .* is not a record"):
        read_evaluations(path, positions)


def test_stockfish_scores_both_colours_for_the_mover(stockfish):
    positions = Positions.from_fens(
        ["6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 40", "4k3/pp6/8/4p3/3Q4/8/8/4K3 b - - 0 40"], 1500
    )
    mate, capture = stockfish.evaluate(positions)
    assert (mate.best_moves, capture.best_moves) == (["a1a8"], ["e5d4"])
    assert capture.scores["e5d4"] > 100


def test_stockfish_answers_alike_in_any_order_and_only_once(
    stockfish, positions, tmp_path, monkeypatch
):
    first = stockfish.evaluate(positions)
    monkeypatch.setenv("MAIALENS_CACHE", str(tmp_path / "other"))
    assert Stockfish().evaluate(positions[::-1])[::-1] == first
    later = Stockfish()
    monkeypatch.setattr(Stockfish, "_start", None)
    assert later.evaluate(positions) == first


def test_a_missing_stockfish_comes_with_the_install_command(monkeypatch):
    monkeypatch.setenv("STOCKFISH", "/no/such/program")
    with pytest.raises(FileNotFoundError, match="apt-get install stockfish"):
        Stockfish()
