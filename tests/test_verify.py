"""`maialens verify` passes a sound set-up, and catches a planted fault of each sort."""

import copy
import json

import pytest
import torch

import maialens as ml
from maialens.cli import main
from maialens.hooks import kernels, runs
from maialens.hooks.point import Point
from maialens.verification.checks import CHECKS
from maialens.verification.known_answers import KNOWN_ANSWERS
from tests.helpers import close, shared_file


def failed(model):
    findings = ml.verify(model).findings
    checks = {check.error.__name__: findings[check.claim][0] for check in CHECKS}
    return {name for name, status in checks.items() if status == "FAILED"}


@pytest.mark.parametrize("name", ["mini", "othello-mini", "maia-1900"])
def test_the_command_passes_a_sound_model_with_its_known_answers(name, capsys):
    source = shared_file(f"maia1/{name}.pb.gz") if name == "maia-1900" else name
    assert main(["verify", "--model", str(source), "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("\n  ok ") == len(CHECKS)


def test_it_says_what_it_could_not_check(full_size):
    verdict = ml.verify(full_size)
    assert verdict.passed
    assert "not made Known answers come out: nobody's figures" in repr(verdict)


def test_other_weights_under_a_known_name_fail_the_command(mini, monkeypatch, capsys):
    altered = copy.deepcopy(mini)
    altered.blocks[0].attn.W_O[1] = 0
    assert failed(altered) == {"known_answers"}
    monkeypatch.setattr(ml, "load_model", lambda *_: altered)
    assert main(["verify"]) == 1
    assert "FAILED   Known answers" in capsys.readouterr().out


def rounded_to_tf32(x):
    if x.dtype != torch.float32:
        return x
    return x + (
        (x.detach().contiguous().view(torch.int32) & -8192).view(torch.float32) - x.detach()
    )


def test_convolutions_that_round_are_caught(mini, monkeypatch):
    plain = kernels.channels_last
    monkeypatch.setattr(kernels, "channels_last", lambda x: plain(rounded_to_tf32(x)))
    assert "outputs_against_the_cpu" in failed(mini)


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ([torch.float32], "gradients_against_the_cpu"),
        ([torch.float32, torch.float64], "gradients_against_differences"),
    ],
)
def test_a_wrong_backward_pass_for_few_rows_is_caught(model, monkeypatch, dtypes, expected):
    plain = kernels.channels_last

    def faulty(x):
        is_wrong = len(x) < 8 and x.dtype in dtypes
        return plain(x + 0.1 * (x - x.detach()) * is_wrong)

    monkeypatch.setattr(kernels, "channels_last", faulty)
    assert expected in failed(model) <= {expected, "gradients_against_the_cpu"}


def test_a_wrong_fast_kernel_is_caught(model, monkeypatch):
    convolve = kernels.convolve
    monkeypatch.setattr(
        kernels,
        "convolve",
        lambda x, *more: convolve(x, *more) + 0.1 * (len(x) > 64) * kernels.is_plain_inference(x),
    )
    assert failed(model) == {"fast_outputs"}


def test_cells_that_leak_into_one_another_are_caught(model, monkeypatch):
    stacked = runs.Runs._stacked

    def leaking(self, call, cut, stack, clean):
        return stacked(self, call, cut, [stack[0] + edits for edits in stack], clean)

    monkeypatch.setattr(runs.Runs, "_stacked", leaking)
    assert failed(model) == {"fast_sweeps"}


def test_a_norm_that_mixes_the_batch_is_caught(model):
    model.cnn.out.norm.train().momentum = 0
    assert "batch_independence" in failed(model)


def test_hooks_that_do_nothing_are_caught(model, monkeypatch):
    monkeypatch.setattr(Point, "apply_hook", lambda self, fn, activation: activation)
    assert "patching_everything" in failed(model)


def test_a_model_that_has_been_changed_on_purpose_is_refused(model, sae):
    with model.saes(sae), pytest.raises(ValueError, match="no hooks or SAEs"):
        ml.verify(model)


@pytest.mark.parametrize("name", ["rapid", "blitz", "maia3-5m"])
def test_the_known_answers_are_the_recorded_ones(name):
    file = "maia3-recorded-outputs.json" if name == "maia3-5m" else "maia2-recorded-outputs.json"
    records = json.loads(shared_file(f"chess/{file}").read_text())
    rows = records.get("rows") or [case for case in records["cases"] if case["model"] == name]
    for answer in KNOWN_ANSWERS[name]:
        (row,) = (
            row
            for row in rows
            if (row["fen"], row["elo_self"], row.get("elo_oppo") or row["elo_opponent"])
            == (answer.position, *answer.ratings)
        )
        recorded = row.get("probs") or row.get("logits") or row["policy"]
        for move, figure in (answer.probs | answer.logits).items():
            close(figure, recorded[move])
        if answer.value is not None:
            close(
                answer.value, row["win"] - row["loss"] if "win" in row else 2 * row["win_prob"] - 1
            )
