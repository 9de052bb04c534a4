import os
import re
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from transformer_lens import patching

import maialens as ml
from examples import othello_mini
from maialens.model import training as loop
from maialens.model.training import Schedule
from maialens.plumbing.downloads import DownloadError
from maialens_adapters.othello import (
    SQUARE_NAMES,
    Changes,
    Games,
    HookedOthello,
    OthelloConfig,
    checkpoints,
    label_boards,
    neuron_boards,
    scores,
    token_mask,
    training,
)
from tests.adapters.othello.test_games import RECORDED
from tests.conftest import small_sae
from tests.helpers import close

TINY = OthelloConfig(n_layers=2, d_model=24, n_heads=3, d_head=8, d_mlp=20)
TOKENS = torch.tensor(Games.random(3).tokens[:, :59])


@pytest.fixture(scope="module")
def tiny():
    return training.untrained(TINY)


@pytest.fixture(scope="module")
def mini():
    return ml.load_model("othello-mini", "cpu")


@pytest.fixture(scope="module")
def mingpt():
    """Random weights of the released size, under minGPT's names."""
    torch.manual_seed(0)
    weights = {"tok_emb.weight": torch.randn(61, 512), "pos_emb": torch.randn(1, 59, 512)}
    weights["head.weight"] = torch.randn(61, 512) / 22
    shapes = {f"attn.{name}": (512, 512) for name in ("query", "key", "value", "proj")}
    shapes |= {"mlp.0": (2048, 512), "mlp.2": (512, 2048), "ln1": (512,), "ln2": (512,)}
    layers = {f"blocks.{i}.{name}": shape for i in range(8) for name, shape in shapes.items()}
    for name, shape in (layers | {"ln_f": (512,)}).items():
        matrix = (
            torch.randn(shape) / shape[-1] ** 0.5 if len(shape) == 2 else torch.rand(shape) + 0.5
        )
        weights |= {f"{name}.weight": matrix, f"{name}.bias": torch.randn(shape[0]) / 5}
    assert sum(map(torch.numel, weights.values())) == 25_312_768
    return weights | {f"blocks.{i}.attn.mask": torch.ones(1, 1, 59, 59).tril() for i in range(8)}


def by_torchs_own_layers(weights, tokens):
    x = weights["tok_emb.weight"][tokens] + weights["pos_emb"][:, : tokens.shape[1]]
    names = {
        "self_attn.out_proj": "attn.proj",
        "linear1": "mlp.0",
        "linear2": "mlp.2",
        "norm1": "ln1",
        "norm2": "ln2",
    }
    for i in range(8):
        layer, state = (
            torch.nn.TransformerEncoderLayer(
                512, 8, 2048, 0, "gelu", batch_first=True, norm_first=True
            ),
            {},
        )
        for kind in ("weight", "bias"):
            state |= {
                f"{own}.{kind}": weights[f"blocks.{i}.{name}.{kind}"] for own, name in names.items()
            }
            parts = [
                weights[f"blocks.{i}.attn.{name}.{kind}"] for name in ("query", "key", "value")
            ]
            state[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
        layer.load_state_dict(state)
        x = layer(x, torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1]))
    return x, F.layer_norm(x, [512], weights["ln_f.weight"], weights["ln_f.bias"]) @ weights[
        "head.weight"
    ].T


def test_a_full_size_mingpt_file_gives_an_independent_passs_stream_and_logits(mingpt, tmp_path):
    torch.save(mingpt, tmp_path / "gpt_synthetic.ckpt")
    model = HookedOthello.from_pretrained(tmp_path / "gpt_synthetic.ckpt", "cpu")
    assert sum(map(torch.numel, model.parameters())) == 25_295_421
    for tokens in (TOKENS, TOKENS[:, :7]):
        (logits, cache), (stream, expected) = (
            model.run_with_cache(tokens),
            by_torchs_own_layers(mingpt, tokens),
        )
        close(logits, expected)
        close(cache["resid_post", 7], stream, 3e-4)
    close(
        HookedOthello.from_pretrained(model.save_pretrained(tmp_path), "cpu")(TOKENS),
        model(TOKENS),
        0,
    )


@pytest.mark.parametrize("norm", ["LN", "LNPre"])
def test_a_full_size_transformer_lens_file_runs_as_in_transformer_lens(norm, tmp_path, monkeypatch):
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    torch.manual_seed(0)
    shapes = {f"attn.W_{x}": (8, 512, 64) for x in "QKV"} | {f"attn.b_{x}": (8, 64) for x in "QKV"}
    shapes |= {
        "attn.W_O": (8, 64, 512),
        "attn.b_O": (512,),
        "mlp.W_in": (512, 2048),
        "mlp.b_in": (2048,),
    }
    shapes |= {"mlp.W_out": (2048, 512), "mlp.b_out": (512,)}
    shapes |= {f"{ln}.{x}": (512,) for ln in ("ln1", "ln2") for x in "wb" if norm == "LN"}
    shapes = {f"blocks.{i}.{name}": shape for i in range(8) for name, shape in shapes.items()}
    shapes |= {
        "embed.W_E": (61, 512),
        "pos_embed.W_pos": (59, 512),
        "unembed.W_U": (512, 61),
        "unembed.b_U": (61,),
    }
    shapes |= {f"ln_final.{x}": (512,) for x in "wb" if norm == "LN"}
    weights = {
        name: torch.randn(shape) / 25 + name.endswith(".w") for name, shape in shapes.items()
    }
    torch.save(
        weights | {"blocks.0.attn.IGNORE": torch.tensor(-1e5)},
        path := tmp_path / "synthetic_model.pth",
    )

    sizes = {
        "d_model": 512,
        "d_head": 64,
        "n_layers": 8,
        "n_ctx": 59,
        "n_heads": 8,
        "d_mlp": 2048,
        "d_vocab": 61,
    }
    cfg = TransformerBridgeConfig(**sizes, act_fn="gelu", normalization_type=norm, device="cpu")
    theirs = TransformerBridge.boot_native(cfg)
    theirs.load_state_dict(convert_tl_checkpoint(weights, cfg))
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or path
    )
    model = HookedOthello.from_pretrained("synthetic", "cpu")
    assert asked == [("NeelNanda/Othello-GPT-Transformer-Lens", "synthetic_model.pth")]
    (logits, cache), (expected, their_cache) = (m.run_with_cache(TOKENS) for m in (model, theirs))
    close(logits, expected)
    for kind in ("hook_resid_mid", "hook_mlp_out", "attn.hook_z", "attn.hook_pattern"):
        close(cache[f"blocks.5.{kind}"], their_cache[f"blocks.5.{kind}"])


def test_the_released_model_gives_its_recorded_outputs():
    path = Path(os.environ.get("OTHELLO_MODELS", ""), "synthetic_model.pth")
    if not path.is_file():
        pytest.skip("needs the released synthetic_model.pth, in the folder $OTHELLO_MODELS")
    recorded = """21 41 40 34 40 41 3 11 21 43 40 21 28 50 33 50 33 5 33 5 52 46 14 46 14 47
    38 57 36 50 38 15 28 26 28 59 50 28 14 28 28 28 28 45 28 35 15 14 30 59 49 59 15 15 14 15
    8 7 8"""
    logits = HookedOthello.from_pretrained(path, "cpu")(Games.from_moves(RECORDED).tokens[:, :59])
    assert logits.argmax(-1)[0].tolist() == list(map(int, recorded.split()))


def test_files_that_are_no_othello_gpt_are_refused(tiny, tmp_path, monkeypatch):
    weights = checkpoints.to_transformer_lens(tiny.state_dict(), 3)
    for stored, message in [
        ({"x": torch.ones(1)}, "not an Othello-GPT"),
        (weights | {"embed.W_E": torch.ones(65, 24)}, "wrong shape for embed.W_E"),
        (weights | {"ln_final.w": torch.ones(24)}, "it has no 'ln_final.b'"),
        ({"tok_emb.weight": torch.ones(61, 24)}, "Pass n_heads="),
    ]:
        torch.save(stored, tmp_path / "a.pth")
        with pytest.raises(ValueError, match=re.escape(message)):
            HookedOthello.from_pretrained(tmp_path / "a.pth")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: 1 / 0)
    with pytest.raises(DownloadError, match=r"championship_model\.pth"):
        ml.load_model("othello-championship")


def test_an_answer_is_at_each_games_own_end_whatever_the_padding(tiny):
    games = Games.random(70).prefix(np.arange(70) % 60 + 1)
    out = tiny(games)
    for row in (0, 17, 58, 59, 69):
        n = games.n_inputs[row]
        close(out.policy_logits[row], tiny(games.tokens[row, :n])[0, -1])
        assert out.top_move[row] in games.legal_moves[row]
    close(tiny("f5 d6").policy_logits, tiny([["f5", "d6"]]).policy_logits, 0)
    assert tiny(games.tokens[:, :59]).shape == (70, 59, 61)
    with pytest.raises(ValueError, match="room for 59"):
        tiny(games.tokens)


def test_the_librarys_analyses_and_transformer_lenss_agree(tiny):
    clean, corrupt = Games.from_moves("f5 d6 c3"), Games.from_moves("f5 d6 c4")
    metric, tokens = (
        ml.metrics.logit_diff("f4", "g5"),
        [torch.tensor(g.tokens[:, :3]) for g in (clean, corrupt)],
    )
    _, cache = tiny.run_with_cache(tokens[0])

    def their_metric(logits):
        return logits[0, -1, 40] - logits[0, -1, 49]

    for hook, over, theirs in (
        ("z", "head", patching.get_act_patch_attn_head_out_all_pos),
        ("resid_pre", "token", patching.get_act_patch_resid_pre),
    ):
        close(
            ml.patch(tiny, clean, corrupt, hook, over, metric).mean(),
            theirs(tiny, tokens[1], cache, their_metric),
        )
    parts = cache.logit_attrs(cache.decompose_resid(pos_slice=-1), torch.tensor([40]), pos_slice=-1)
    close(parts.sum() + tiny.b_U[40], tiny(tokens[0])[0, -1, 40])
    close(ml.logit_lens(tiny, clean, metric).values[:, -1], metric(tiny(clean)))
    estimate = ml.attribution_patch(tiny, clean, corrupt, "embed", (), metric, steps=32)
    close(estimate.values, metric(tiny(clean)), 1e-2)
    assert ml.path_patch(tiny, clean, corrupt, "q", metric).change().values.any()
    assert not tiny(clean).legal.equal(tiny(corrupt).legal)
    close(ml.patch(tiny, clean, corrupt, "embed", ()).values, ml.metrics.log_odds()(tiny(clean)))


def test_padding_reaches_no_sae_direction_or_stand_in(tiny):
    games, hook = Games.random(40).prefix(np.arange(3, 43)), "blocks.0.hook_resid_post"
    each = [tiny.run_with_cache(games[i], hook)[1][hook][0] for i in range(40)]
    close(ml.collect(tiny, games, hook, pooled=False)[hook].load(), torch.cat(each))
    sae = small_sae(tiny, games, hook, pooled=False)
    close(
        ml.feature_activations(tiny, sae, games), torch.stack([sae.encode(x).amax(0) for x in each])
    )
    card = ml.scorecard(tiny, sae, games, {"long": games.n_inputs > 20})
    close(card.l0.values, [(sae.encode(x) > 0).sum() / len(x) for x in each])
    last = torch.stack([x[-1] for x in each])
    close(
        ml.mean_difference(tiny, games, np.arange(40) < 9, hook).vector,
        last[:9].mean(0) - last[9:].mean(0),
    )
    for refused, message in [
        (lambda: ml.collect(tiny, games, hook), "pooled=False"),
        (lambda: ml.mean_difference(tiny, games, np.arange(40) < 9, ("pattern", 0)), "`token`"),
        (lambda: ml.ablate(tiny, games), "one length"),
        (lambda: ml.patch(tiny, games[:2], games[2:4]), "differ in length"),
        (lambda: ml.ablate(tiny, TOKENS, how="zero"), "Games.from_tokens"),
        (lambda: ml.train_probe(tiny, games, "in_check"), "for chess"),
        (lambda: ml.scorecard(tiny, sae, games), "for chess"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()


def test_a_class_probe_is_scikit_learns(tiny):
    games = Games.random(60).prefix(np.arange(60) % 20 + 20)
    values = label_boards(games, "colour").values[..., [19]]
    labels = ml.Classes(values, ["c4"], ["empty", "black", "white"])
    probe = ml.train_probe(tiny, games, labels, cfg=ml.ProbeTraining(max_iterations=500))
    x, present = (
        tiny.run_with_cache(games)[1]["resid_post", 1],
        tiny.to_tokens(games).present.numpy(),
    )
    test = np.isin(games.game, probe.accuracy.data["game"])[:, None]
    theirs = LogisticRegression(C=0.1, tol=1e-8, max_iter=2000)
    theirs.fit(x[present & ~test] / probe.spread, values[present & ~test, 0])
    held_out = x[present & test]
    close(
        probe.network(held_out)[..., 0].softmax(1),
        theirs.predict_proba(held_out / probe.spread),
        5e-3,
    )
    close(
        probe.accuracy.estimate()["mean"],
        theirs.score(held_out / probe.spread, values[present & test, 0]),
        5e-3,
    )


def test_set_scores_on_a_worked_case():
    probs, legal = torch.zeros(61), torch.zeros(61, dtype=torch.bool)
    probs[[1, 2, 3, 4]], legal[[2, 3, 9]] = torch.tensor([0.35, 0.25, 0.22, 0.18]), True
    found = [
        score(probs.log(), legal).item()
        for score in (scores.is_illegal, *scores.SET_SCORES.values())
    ]
    close(found, [1, 2, 2 / 5, 3])


@pytest.mark.parametrize("name", scores.SET_SCORES)
def test_a_sweep_scores_changes_a_chunk_at_a_time_against_their_own_boards(tiny, name, monkeypatch):
    changes = Changes.random(Games.random(400).prefix(np.arange(400) % 30 + 10), "flip")
    score, sizes = scores.SET_SCORES[name], []
    expected = score(tiny(changes.games).policy_logits, torch.from_numpy(token_mask(changes.legal)))
    monkeypatch.setitem(
        scores.SET_SCORES, name, lambda *given: sizes.append(len(given[0])) or score(*given)
    )
    idle = ml.edits.scale(("z", 0), 1.0)
    result = ml.sweep(tiny, changes.games, lambda _: idle, {"_": [0]}, changes.metric(name))
    assert result.name == name
    assert max(sizes) < len(changes)
    close(result.values[:, 0], expected)


def test_results_are_subtracted_only_for_the_same_prefixes(tiny):
    games = Games.random(6).prefix([3, 8, 20, 59, 60, 60])
    lens = ml.logit_lens(tiny, games).averaged("stream")
    # A game's identity is its own, whatever the batch that it is padded to.
    assert lens.data["identity"].values.tolist() == [games[i].identity[0] for i in range(6)]
    assert not (lens - ml.Result.of(lens.name, lens.values, games)).mean()
    with pytest.raises(ValueError, match="same positions"):
        lens - ml.Result.of(lens.name, lens.values, games.prefix(30))


def test_a_misspelt_change_and_a_probe_of_other_labels_are_refused(tiny):
    games, hook = Games.random(20), ("resid_post", 0)
    changes, side = Changes.random(games.prefix(20), "flip"), label_boards(games)
    backwards = ml.Classes(side.values[..., ::-1], SQUARE_NAMES[::-1], side.names)
    reordered, colour = (
        ml.train_probe(tiny, games, labels, hook, ml.ProbeTraining(batch_size=64))
        for labels in (backwards, label_boards(games, "colour"))
    )
    for refused, message in [
        (lambda: Changes.random(games, "remove"), "flip, erase, unflip"),
        (lambda: changes.metric("error"), "errors, jaccard, hamming"),
        (lambda: changes.by_adding({hook: reordered}, 1), "label_boards"),
        (lambda: changes.by_gradient([reordered]), "label_boards"),
        (lambda: neuron_boards(tiny, 1, colour, colour), "'side'"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()


def test_mini_plays_legally_has_a_board_and_can_be_edited(mini):
    assert checkpoints.locate("mini").stat().st_size <= 5e6
    games = Games.random(1200, seed=2026)
    logits, legal = mini(games[:400]).logits, torch.from_numpy(token_mask(games.legal[:400, :59]))
    assert scores.is_illegal(logits, legal)[legal.any(-1)].float().mean() <= 0.01

    hook, cfg = (
        ("resid_post", mini.cfg.n_layers - 2),
        ml.ProbeTraining(C=10, batch_size=1024, max_iterations=400, lr=0.1),
    )
    probe = ml.train_probe(mini, games, label_boards(games), hook, cfg)
    assert probe.accuracy.estimate()["mean"] >= 0.93

    changes = Changes.random(games[:40].prefix(np.arange(40) % 2 + 20), "flip")
    rows, last = range(len(changes)), changes.games.n_inputs - 1
    now = label_boards(changes.games).values[rows, last, changes.square]
    for (edit,) in (changes.by_gradient([probe]), changes.by_adding({hook: probe}, 30)):
        clean, edited = (
            mini.run_with_cache(changes.games, fwd_hooks=h)[1][hook] for h in ([], [edit])
        )
        assert (
            probe.read(edited[rows, last]).numpy()[rows, changes.square] == 3 - now
        ).mean() > 0.9
        edited[rows, last] = clean[rows, last]
        close(edited, clean, 0)


@pytest.mark.parametrize("how", ["flip", "erase"])
def test_a_long_linear_edit_ends_in_the_new_class_and_never_in_the_third(mini, how):
    games, hook = Games.random(60, seed=5), ("resid_post", 1)
    cfg = ml.ProbeTraining(batch_size=256, max_iterations=5)
    probe = ml.train_probe(mini, games, label_boards(games), hook, cfg)
    # Classes that lie nearly in a line, in any order: then a plain difference goes astray.
    random = torch.manual_seed(0)
    line = torch.randn(3, 64, 1, generator=random) * torch.randn(mini.cfg.d_model, generator=random)
    probe.weights.normal_(0, 0.3, generator=random).add_(line)

    changes = Changes.random(games.prefix(20), how)
    rows, edit = range(len(changes)), changes.by_adding({hook: probe}, 1e4)
    stream = mini.run_with_cache(changes.games, fwd_hooks=edit)[1][hook][rows, 19]
    now = label_boards(changes.games).values[rows, 19, changes.square]
    wanted = 3 - now if how == "flip" else np.zeros_like(now)
    assert probe.read(stream).numpy()[rows, changes.square].tolist() == wanted.tolist()


@pytest.mark.parametrize("source", [[], ["--skewed"], ["--games", "games.txt"]])
def test_the_recipe_resumes_exactly(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    Path("games.txt").write_text("\n".join(Games.random(9).moves))
    monkeypatch.setattr(othello_mini, "MINI", TINY)
    monkeypatch.setattr(
        othello_mini.training, "schedule_of", lambda *_, **__: Schedule(4, 4, checkpoint_every=2)
    )

    def run(out):
        monkeypatch.setattr(sys, "argv", ["recipe", "--out", out, "--device", "cpu", *source])
        othello_mini.main()
        return HookedOthello.from_pretrained(out, "cpu").fingerprint

    step, count = loop.Muon.step, iter(range(3))
    with monkeypatch.context() as broken:
        broken.setattr(loop.Muon, "step", lambda self: (1 / (2 - next(count)), step(self)))
        with pytest.raises(ZeroDivisionError):
            run("resumed")
    assert run("resumed") == run("whole") != training.untrained(TINY).half().fingerprint


def test_calls_about_chess_say_that_they_are():
    model = ml.load_model("othello-mini", "cpu")
    for call in (ml.corrupt, ml.removal_saliency, ml.Player):
        with pytest.raises(TypeError, match="needs a chess model, and othello-mini is not"):
            call(model, model.example_inputs(2))
