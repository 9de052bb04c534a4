"""Where the rating shows inside the network."""

from typing import Any

import numpy as np
import torch
from einops import einsum

from maialens.analysis.levels import ALL_LEVELS, runs_by_level
from maialens.analysis.sites import Over, Where, sites_in
from maialens.analysis.sweeps import Model
from maialens.hooks.runs import Runs
from maialens.measure.result import Result


@torch.no_grad()
def attention_by_source(model: Model, positions: Any) -> Result:
    """Attention scores, before the softmax, split into the board's part and the rating's part.

    Axes: `part`, `layer`, `head`, `query`, `key`. The two parts sum to `hook_attn_scores`. In
    layer 1 the board's part has already been shaped by what the rating did in layer 0.
    """
    layers, parts = range(max(1, model.cfg.n_layers)), {"board": "q_board", "rating": "q_skill"}
    runs = Runs(model, positions)
    found = runs.activations([(kind, layer) for kind in ("k", *parts.values()) for layer in layers])

    def stacked(kind: str) -> torch.Tensor:
        return torch.stack([found[model.point((kind, layer)).name] for layer in layers], dim=1)

    queries = torch.stack([stacked(kind) for kind in parts.values()], dim=1)
    scores = einsum(queries, stacked("k"), "b s l q head d, b l k head d -> b s l head q k")
    tokens = range(model.cfg.n_ctx)
    axes = {
        "part": list(parts),
        "layer": layers,
        "head": range(model.cfg.n_heads),
        "query": tokens,
        "key": tokens,
    }
    return Result.of("attention score", scores / model.cfg.d_head**0.5, runs.batch.game, axes)


@torch.no_grad()
def rating_slopes(model: Model, positions: Any, hook: Where = "post", over: Over = None) -> Result:
    """How much each unit's activation rises per level: its least-squares slope over all 11.

    By default for MLP neurons, averaged over tokens; pass an SAE for its features. `.top()` ranks
    them.
    """
    centred = np.array(ALL_LEVELS) - np.mean(ALL_LEVELS)
    slopes: Any = 0
    for level, runs in runs_by_level(model, positions):
        with sites_in(model, hook, over, runs.batch) as sites:
            means = sites.reduce(runs.activations(sites.names), runs.batch, torch.mean)
            slopes = slopes + means * float(centred[level] / (centred @ centred))
    return Result.of("activation per level", slopes, runs.batch.game, sites.axes)
