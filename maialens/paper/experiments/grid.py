"""Section 4.3 and figure 6: widths and alphas, by the paper's composite score."""

import shutil
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Float
from sae_lens import SAE

import maialens as ml
from maialens.paper.study import Study
from maialens.reports import Numbers, floats, style


def run(study: Study) -> Numbers:
    """Returns the scores of an SAE for each width and alpha, on the validation positions."""
    settings, hook = study.settings, study.autoencoders.hooks[-1]
    widths = [round(factor * study.model.cfg.d_model) for factor in settings.widths]
    cfgs = [replace(settings.grid, width=w, alpha=a) for w, a in product(widths, settings.alphas)]
    saes = _trained(study, cfgs)

    x = study.autoencoders.activations("validation")[hook].load().to(study.model.device)
    labels, scores = ml.label_concepts(study.samples.for_saes["validation"]), []
    for cfg, sae in zip(cfgs, saes, strict=True):
        features = ml.position_features(sae, x)
        error = ((sae.decode(features) - x) / sae.cfg.metadata.spread).square().sum(1)
        loss = (error + cfg.sparsity * features.sum(1)).mean().item()
        l0 = features.count_nonzero().item() / len(x)
        scores.append((loss, ml.cc_auc(features, labels), l0))
    loss, cc_auc, l0 = np.reshape(np.transpose(scores), (3, len(widths), -1))
    score = composite(loss, cc_auc)
    row, column = np.unravel_index(score.argmax(), score.shape)
    return {
        "widths": widths,
        "alphas": settings.alphas,
        "loss": loss,
        "cc_auc": cc_auc,
        "l0": l0,
        "composite": score,
        "best": {
            "width": widths[row],
            "factor": settings.widths[row],
            "alpha": settings.alphas[column],
        },
    }


def _trained(study: Study, cfgs: list[ml.SAETraining]) -> list[SAE]:
    folders = [study.folder / "saes" / "grid" / f"{cfg.width}-{cfg.alpha:g}" for cfg in cfgs]
    checkpoints, device = study.folder / "checkpoints" / "grid", study.model.device
    if not all(folder.exists() for folder in folders):
        data = study.autoencoders.activations("training")[study.autoencoders.hooks[-1]]
        saes = ml.train_saes(
            data, cfgs, checkpoints=checkpoints, device=device, cluster=study.cluster
        )
        for sae, folder in zip(saes, folders, strict=True):
            if not folder.exists():
                ml.save_sae(sae, folder)
    shutil.rmtree(checkpoints, ignore_errors=True)
    return [ml.load_sae(folder, device) for folder in folders]


def composite(
    loss: Float[np.ndarray, "*grid"], cc_auc: Float[np.ndarray, "*grid"]
) -> Float[np.ndarray, "*grid"]:
    """Compute the paper's composite score.

    Args:
        loss: Each SAE's loss, by equation 8.
        cc_auc: Each SAE's CC-AUC.

    Returns:
        The negative loss plus CC-AUC, each scaled over the grid to run from 0 to 1.
    """
    first, second = ((x - x.min()) / (np.ptp(x) or 1) for x in (-loss, cc_auc))
    return first + second


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns figure 6."""
    figure, panels = style.subplots(4, (3.1, 3.0))
    shown = {
        "loss": ("Loss (equation 8)", ".0f"),
        "cc_auc": ("CC-AUC", ".3f"),
        "composite": ("Composite score", ".2f"),
        "l0": ("Active features", ".0f"),
    }
    for axes, (key, (title, spec)) in zip(panels, shown.items(), strict=True):
        style.annotated_map(axes, floats(numbers[key]), spec)
        axes.set_xticks(range(len(numbers["alphas"])), [f"{a:g}" for a in numbers["alphas"]])
        axes.set_yticks(range(len(numbers["widths"])), numbers["widths"])
        axes.set(title=title, xlabel="alpha")
    panels[0].set_ylabel("features")
    return {"figure": figure}
