import json
import os
from pathlib import Path

import chess
import pytest
import torch

from maialens import HookedMaia, edits, load_model, skill_sweep
from tests.conftest import tiny_model
from tests.helpers import close, mirrored_move, shared_file


def official_inputs(oracle, positions):
    moves, levels, _ = oracle.inference.prepare()
    rows = zip(positions.fens, positions.elo, positions.opponent_elo, strict=True)
    boards, own, other, _ = zip(
        *(oracle.inference.preprocessing(*row, levels, moves) for row in rows), strict=True
    )
    return torch.stack(boards), torch.tensor(own), torch.tensor(other)


def test_all_three_outputs_are_the_official_networks(oracle, official, full_size, real_positions):
    positions = real_positions[::47].with_elo(real_positions.elo[::47], real_positions.elo[::-47])
    assert 0 < positions.white_to_move.mean() < 1
    assert (positions.level != positions.opponent_level).any()
    out = full_size(positions)
    for ours, theirs in zip(
        (out.policy_logits, out.aux_logits, out.value),
        official(*official_inputs(oracle, positions)),
        strict=True,
    ):
        close(ours, theirs, 1e-4)
        # Or the tolerance would hide a network that ignores its input.
        assert theirs.std(0).mean() > 5e-3
    assert sum(weight.numel() for weight in full_size.parameters()) == 23_297_486


def test_probabilities_are_those_of_official_inference(oracle, official, full_size, real_positions):
    for position in real_positions[40:44]:
        fen, elos = position.fens[0], (position.elo[0], position.opponent_elo[0])
        probs, white_wins = oracle.inference.inference_each(
            official, oracle.inference.prepare(), fen, *elos
        )
        out = full_size(fen, elo=elos[0], opponent_elo=elos[1])
        assert out.top_moves(300)[0] == pytest.approx(probs, abs=1e-4)
        assert out.win_prob.item() == pytest.approx(
            white_wins if " w " in fen else 1 - white_wins, abs=1e-4
        )


def test_hook_points_hold_the_official_networks_tensors(oracle, official, full_size, positions):
    attention, mlp = official.transformer.elo_layers[1]
    modules = {
        "cnn.blocks.2.hook_resid_post": official.chess_cnn.layers[2],
        "cnn.blocks.2.hook_hidden": official.chess_cnn.layers[2].dropout,
        "cnn.hook_out": official.chess_cnn,
        "hook_embed": official.to_patch_embedding,
        "blocks.1.attn.hook_pattern": attention.attend,
        "blocks.1.hook_attn_out": attention,
        "blocks.1.mlp.hook_pre": mlp.net[1],
        "blocks.1.mlp.hook_post": mlp.net[2],
        "blocks.1.hook_mlp_out": mlp,
    }
    theirs = {}
    handles = [
        m.register_forward_hook(lambda _, __, x, name=name: theirs.update({name: x.clone()}))
        for name, m in modules.items()
    ]
    official(*official_inputs(oracle, positions))
    for handle in handles:
        handle.remove()
    _, cache = full_size.run_with_cache(positions)
    for name in modules:
        close(cache[name], theirs[name])


@pytest.mark.parametrize("name", ["rapid", "blitz"])
def test_the_released_checkpoints_give_their_recorded_outputs(name):
    path = Path(os.environ.get("MAIA2_MODELS", "maia2_models"), f"{name}_model.pt")
    if not path.exists():
        pytest.skip(f"needs the released {path.name}, in the folder $MAIA2_MODELS")
    model = HookedMaia.from_pretrained(path, "cpu")
    cases = json.loads(shared_file("chess/maia2-recorded-outputs.json").read_text())["cases"]
    for case in (case for case in cases if case["model"] == name):
        board, expected = chess.Board(case["fen"]), case.get("probs") or case["logits"]
        # Official inference sets the en passant plane for a square on which nothing can capture.
        if board.ep_square and not board.has_legal_en_passant():
            continue
        out = model([board] * len(expected), elo=case["elo_self"], opponent_elo=case["elo_oppo"])
        found = out.probs if "probs" in case else out.policy_logits
        close(found[out.positions.move_mask(list(expected))], list(expected.values()), 2e-3)
        if "win_prob" in case:
            close(out.win_prob[0], case["win_prob"], 2e-3)


def test_the_parts_of_the_stream_add_up(model, positions):
    _, cache = model.run_with_cache(positions)
    close(cache["embed"] + cache["pos_embed"], cache["resid_pre", 0])
    for layer, block in enumerate(model.blocks):
        close(cache["resid_pre", layer] + cache["attn_out", layer], cache["resid_mid", layer])
        close(cache["resid_mid", layer] + cache["mlp_out", layer], cache["resid_post", layer])
        close(cache["result", layer].sum(2) + block.attn.b_O, cache["attn_out", layer])
        close(cache["q_board", layer] + cache["q_skill", layer], cache["q", layer])
    normalized = cache["ln_final.hook_normalized"]
    close(
        normalized * cache["ln_final.hook_scale"],
        cache["resid_post", -1] - cache["resid_post", -1].mean(-1, keepdim=True),
    )
    close((normalized * model.ln_final.w + model.ln_final.b).mean(1), cache["pooled"])


def test_weights_have_transformer_lenss_layout(model, positions):
    out, cache = model.run_with_cache(positions)
    block = model.blocks[1]
    x = cache["normalized", 1, "ln1"] * block.ln1.w + block.ln1.b
    for kind, weights in (("q_board", model.W_Q), ("k", model.W_K), ("v", model.W_V)):
        close(torch.einsum("btm,hmd->bthd", x, weights[1]), cache[kind, 1])
    close(torch.einsum("bthd,hdm->bthm", cache["z", 1], model.W_O[1]), cache["result", 1])
    close(
        torch.einsum("bqm,hmn,bkn->bhqk", x, model.QK.AB[1], x),
        torch.einsum("bqhd,bkhd->bhqk", cache["q_board", 1], cache["k", 1]),
    )
    close(
        torch.einsum("bhqk,bkm,hmn->bqhn", cache["pattern", 1], x, model.OV.AB[1]),
        cache["result", 1],
    )
    close(
        (cache["normalized", 1, "ln2"] * block.ln2.w + block.ln2.b) @ model.W_in[1]
        + block.mlp.b_in,
        cache["pre", 1],
    )
    close(cache["post", 1] @ model.W_out[1] + block.mlp.b_out, cache["mlp_out", 1])
    close(model.ln_pooled(cache["pooled"]) @ model.W_U + model.b_U, out.policy_logits)
    ablated = model.run_with_hooks(positions, [edits.zero(("z", 1), head=2)])
    block.attn.W_O[2] = 0
    close(model(positions).policy_logits, ablated.policy_logits)


def test_illegal_moves_get_exactly_nothing_however_low_the_logits(model, positions):
    before = model(positions)
    model.policy_head.bias -= 100
    out, cache = model.run_with_cache(positions)
    close(out.probs, before.probs)
    assert out.top_move == before.top_move
    for output in (out, *cache.logit_lens().values()):
        assert (output.probs[~output.legal] == 0).all()
        close(output.probs.sum(-1), torch.ones(len(positions)))


def test_a_colour_mirror_gives_mirrored_moves(model, positions):
    mirror = positions.with_boards([board.mirror() for board in positions.boards])
    out, mirrored = model(positions), model(mirror)
    assert [mirrored_move(move) for move in out.top_move] == mirrored.top_move
    close(
        out.prob(positions.moves),
        mirrored.prob([mirrored_move(move) for move in positions.moves]),
        0,
    )


def test_inputs_and_moves_in_any_form(model, positions):
    one = positions[1].with_elo(1500)
    (board,), (uci,) = one.boards, one.moves
    move = chess.Move.from_uci(uci)
    expected = model(one).prob(uci)
    for given in (board, board.fen(), [board.fen()]):
        for notation in (move, board.san(move), [uci]):
            close(model(given, elo=1500).prob(notation), expected, 0)
    with pytest.raises(ValueError, match="elo=1500"):
        model(board)
    assert uci[:2] in repr(model(one).top_moves(99))


def test_answers_do_not_depend_on_the_batch_even_in_train_mode(model, many):
    expected, before = model(many[:300]), model.fingerprint
    model.train()
    close(model(many[299]).policy_logits, expected.policy_logits[299:])
    close(skill_sweep(model, many[:300])[4].value, model.eval()(many[:300].with_elo(1400)).value)
    assert model.fingerprint == before
    assert expected.policy_logits.grad_fn is None
    assert expected.positions.fens == many[:300].fens


def test_the_folded_cnn_equals_the_plain_one_and_follows_edits(model, positions):
    model(positions)
    model.cnn.stem.norm.running_mean += 0.5
    model.cnn.stem.conv.weight[0] = 0
    seen = []
    with model.cnn.stem.conv.register_forward_hook(lambda *_: seen.append(True)):
        plain = model(positions)
    close(model(positions).policy_logits, plain.policy_logits, 1e-5)
    assert seen


def test_nan_never_becomes_a_move(model, positions):
    with pytest.raises(ValueError, match="NaN"):
        _ = model.run_with_hooks(positions, [edits.replace("pooled", torch.nan)]).top_move


def test_a_run_makes_no_tensor_on_another_device(positions):
    _, cache = tiny_model().to("meta").run_with_cache(positions)
    assert {tensor.device.type for tensor in cache.values()} == {"meta"}


def test_models_by_name():
    assert load_model("mini").name == "mini"
    with pytest.raises(ValueError, match="mini, rapid, blitz, maia-1100"):
        load_model("maia-1150")
