"""TransformerLens's own edge attribution and edge patching, under our names for the edges."""

import pandas as pd
import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.tools.analysis import attribution_patching as lens
from transformers import GPT2Config, GPT2LMHeadModel

LABELS = ["source", "target", "into"]


@torch.no_grad()
def in_transformer_lens(othello):
    """The same network as a GPT-2, less the policy's bias. TransformerLens's own native models
    have no separate inputs for their heads."""
    cfg = othello.cfg
    sizes = {"n_embd": cfg.d_model, "n_layer": cfg.n_layers, "n_head": cfg.n_heads}
    sizes |= {"n_inner": cfg.d_mlp, "n_positions": cfg.n_ctx, "vocab_size": cfg.d_vocab}
    config = GPT2Config(**sizes, activation_function="gelu", tie_word_embeddings=False)
    body = (gpt := GPT2LMHeadModel(config)).transformer
    body.wte.weight.copy_(othello.W_E)
    body.wpe.weight.copy_(othello.W_pos)
    gpt.lm_head.weight.copy_(othello.policy_head.weight)
    for ours, theirs in zip(othello.blocks, body.h, strict=True):
        layers = {ours.ln1: theirs.ln_1, ours.ln2: theirs.ln_2}
        layers |= {ours.attn.qkv: theirs.attn.c_attn, ours.attn.out: theirs.attn.c_proj}
        layers |= {ours.mlp.up: theirs.mlp.c_fc, ours.mlp.down: theirs.mlp.c_proj}
        for source, target in layers.items():
            target.weight.copy_(source.weight.t())
            target.bias.copy_(source.bias)
    gpt = gpt.to(othello.device).eval()
    return build_bridge_from_module(gpt, "GPT2LMHeadModel", hf_config=config).eval()


def our_id(node):
    if node.head is not None:
        return f"{node.layer}/head{node.head}"
    return {"embed": "input", "logits": "logit"}.get(node.kind, f"{node.layer}/mlp")


def lens_scores(theirs, clean, corrupt, metric):
    """A row for each edge on each token, with its mean score under the plain gradient."""
    config = lens.EdgeAttributionConfig(granularity="edge")
    scores = lens.attribution_patch(theirs, clean, corrupt, metric, config).edge_scores
    rows = [
        (our_id(a), our_id(b), "" if b.head is None else b.kind[0], a.position, (a, b), score)
        for (a, b), score in scores.items()
    ]
    return pd.DataFrame(rows, columns=[*LABELS, "token", "edge", "weight"])
