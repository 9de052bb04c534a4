"""Every SAE architecture on mini's last stream, at about equal L0: the table in `docs/saes.md`.

python -m examples.compare_saes
"""

from dataclasses import replace
from typing import get_args

import maialens as ml
from maialens.sae.config import Architecture

HOOK, L0, TOLERANCE = "blocks.1.hook_resid_post", 64, 0.05
ALPHAS = {"paper": 2.2, "standard": 2.2, "gated": 2.2, "jumprelu": 1.0}
"""Where the search for each penalty starts. The TopK family is simply told its L0."""


def main() -> None:
    model = ml.HookedMaia.from_pretrained("mini")
    positions = ml.Positions.from_file(ml.bundled_games(), max_positions=100_000)[::3]
    training, held_out = positions.split(0.8, 0.2)
    activations = ml.collect(model, training, HOOK)[HOOK]
    x = activations.load().to(model.device)

    saes = {}
    left = [
        ml.SAETraining(kind, alpha=ALPHAS.get(kind), k=None if kind in ALPHAS else L0, steps=1000)
        for kind in get_args(Architecture)
    ]
    while left:
        cfgs, left = left, []
        for cfg, sae in zip(cfgs, ml.train_saes(activations, cfgs), strict=True):
            saes[cfg.architecture] = sae
            excess = sae.encode(x).count_nonzero().item() / len(x) / L0
            # L0 falls about as fast as the penalty rises.
            if cfg.architecture in ALPHAS and abs(excess - 1) > TOLERANCE:
                left.append(replace(cfg, alpha=float(f"{cfg.sparsity * excess:.3g}")))

    print(f"{len(training):,} positions for training, {len(held_out):,} held out")
    for kind, sae in saes.items():
        print(kind, sae.cfg.metadata.training["alpha"], ml.scorecard(model, sae, held_out))


if __name__ == "__main__":
    main()
