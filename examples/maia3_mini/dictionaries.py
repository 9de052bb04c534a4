"""Step 3 of `maia3-mini`: train an SAE and transcoders on its squares, and name their features.

python -m examples.maia3_mini.dictionaries GAMES.pgn.zst --out maialens/data
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

import maialens as ml

SAE_AT = "blocks.2.hook_resid_post"
SAE = ml.SAETraining("topk", width=1024, k=12, steps=6000, batch_size=1024)
TRANSCODER = replace(SAE, width=512, k=8, steps=4000, skip=True)
EVERY, N_TRAINING, N_OTHERS = 23, 12_000, 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games")
    parser.add_argument("--model", default="maia3-mini")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    model = ml.load_model(args.model)
    positions = ml.Positions.from_file(args.games, max_positions=EVERY * (N_TRAINING + N_OTHERS))
    training, others = positions[::EVERY].split(N_TRAINING, N_OTHERS)
    # People give bare FENs too.
    training = ml.Positions.concat(
        [training[1::2], training[::4], training[2::4].without_history()]
    )
    jobs = {"maia3-mini": (SAE, [SAE_AT])}
    for layer in range(model.cfg.n_layers):
        hooks = [f"blocks.{layer}.hook_mlp_{end}" for end in ("in", "out")]
        jobs[f"maia3-mini-mlp-{layer}"] = TRANSCODER, hooks
    hooks = [hook for _, own in jobs.values() for hook in own]
    found = ml.collect(model, training, hooks, pooled=False, dtype=torch.float16)
    for name, (cfg, (reads, *writes)) in jobs.items():
        sae = ml.train_sae(found[reads], cfg, target=found[writes[0]] if writes else None)
        ml.name_features(model, sae, others)
        ml.save_sae(sae, args.out / f"{name}-sae")
        print(name, f"({len(ml.feature_names(sae))} named)", ml.scorecard(model, sae, others))


if __name__ == "__main__":
    main()
