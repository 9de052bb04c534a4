"""Section 5.1 and figure 2: the SAEs' training, and the model with their reconstructions in."""

import numpy as np
from sae_lens import SAE

import maialens as ml
from maialens.paper import protocols
from maialens.paper.steering import TOP_MOVE
from maialens.paper.study import Study
from maialens.reports import Numbers, draw_series, series, style
from maialens.reports.chess_study.effects import LEVELS

QUANTILES = np.linspace(0, 1, 21)


def run(study: Study) -> Numbers:
    """Returns each SAE's history and scores, and how well its reconstruction keeps the answers."""
    model, some = study.model, study.samples.held_out[: study.settings.n_all_levels]
    saes = {hook: study.autoencoders.sae(hook) for hook in study.autoencoders.hooks}
    pooled = [*saes]
    saes |= {"on_squares": study.threats.sae} if study.protocol == "squares" else {}
    edits = {h: protocols.reconstructed(sae, study.protocol) for h, sae in saes.items()}
    # Not `best_move_rate()`, which would compare every level with the top move at level 10.
    top = ml.sweep(
        model, some, lambda hook: edits[hook], {"hook": [*saes]}, TOP_MOVE, levels=LEVELS
    )
    same = top.change().map(lambda change: change == 0, "same top move")

    def quantiles(edits: list[ml.Edit]) -> np.ndarray:
        return np.quantile(ml.steer(model, some, edits).win_prob.cpu(), QUANTILES)

    def about(hook: str, sae: SAE) -> Numbers:
        card, history = ml.scorecard(model, sae, some), sae.cfg.metadata.history
        return {
            "width": sae.cfg.d_sae,
            "step_kept": sae.cfg.metadata.step,
            "history": {key: [check[key] for check in history] for key in history[0]},
            "l0": card.l0.estimate(),
            "variance_explained": card.variance_explained.estimate(),
            "dead": card.dead,
            "win_prob": quantiles(edits[hook]),
            "agreement": same.sel(hook=hook).estimate(),
            "agreement_by_level": series(same.sel(hook=hook), "level"),
        }

    return {
        "n_positions": len(some),
        "by_level": np.bincount(study.samples.training.level, minlength=len(LEVELS)),
        "win_prob": quantiles([]),
        "saes": {hook: about(hook, saes[hook]) for hook in pooled},
    } | {name: about(name, sae) for name, sae in saes.items() if name not in pooled}


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns figure 2."""
    figure, (loss, quantiles, cc_auc, agreement) = style.subplots(4, (4.8, 3.1), per_row=2)
    blocks = {f"block {i}": sae for i, sae in enumerate(numbers["saes"].values())}
    for axes, key, name in ((loss, "loss", "loss"), (cc_auc, "cc_auc", "CC-AUC")):
        curves = {
            block: {"label": sae["history"]["step"], "mean": sae["history"][key]}
            for block, sae in blocks.items()
        }
        draw_series(axes, curves, xlabel="step", ylabel=name)
    lines = {block: {"label": QUANTILES, "mean": sae["win_prob"]} for block, sae in blocks.items()}
    quantiles.plot(
        QUANTILES, numbers["win_prob"], color="black", linewidth=1, label="unedited", zorder=3
    )
    draw_series(quantiles, lines, xlabel="quantile", ylabel="the mover's win probability")
    by_level = {block: sae["agreement_by_level"] for block, sae in blocks.items()}
    draw_series(agreement, by_level, percent=True, xlabel="level", ylabel="same top move")
    return {"figure": figure}
