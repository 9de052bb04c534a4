"""Step 2 of `mini`: train it on the labels from step 1.

    python -m examples.mini.train --out runs/mini --compile

The model is saved to `runs/mini/model`. Run again, it resumes from its last checkpoint.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from maialens import HookedMaia, MaiaConfig, Positions
from maialens.board.encoding import N_AUX, N_PLANES
from maialens.board.ratings import N_LEVELS
from maialens.board.vocabulary import N_MOVES
from maialens.folders import claim_folder
from maialens.hooks.staged import default_device
from maialens.model.maia import MaiaBatch
from maialens.model.training import CHECKPOINT, Schedule, fit

MINI = MaiaConfig(n_channels=64, n_cnn_blocks=4, d_model=400, n_heads=5, d_mlp=400, d_skill=16)
Labels = dict[str, Tensor]
# Labels hold no games, and the stages only pass `positions` along.
NO_POSITIONS = Positions.from_fens([], elo=1500)


def untrained() -> HookedMaia:
    torch.manual_seed(0)
    model = HookedMaia(MINI)
    model.pos_embed *= 0.5
    # The teachers differ along one axis, so the levels start on a line.
    model.skill_embed.weight.copy_(torch.linspace(-1, 1, N_LEVELS).outer(torch.randn(MINI.d_skill)))
    for block in model.cnn.blocks:
        block.second.norm.weight.fill_(0.3)
    return model


def unpacked(bits: Tensor) -> Tensor:
    return (bits[..., None] >> torch.arange(8, device=bits.device) & 1).flatten(1).float()


def loss(model: HookedMaia, labels: Labels, levels: Tensor) -> Tensor:
    """The teacher at level L mixes Maia-1100's and Maia-1900's answers with weight (L - 1) / 8."""
    x, aux = unpacked(labels["planes"]).view(-1, N_PLANES, 8, 8), unpacked(labels["aux"])[:, :N_AUX]
    batch = MaiaBatch(
        legal=aux[:, -N_MOVES:].bool(), positions=NO_POSITIONS, planes=x, levels=levels
    )
    for stage in model.stages(batch):
        x = stage(x)

    weight = (levels[:, 0] - 1) / 8
    weak, strong = labels["log_probs"].float().unbind(1)
    unused = weak.isinf()
    target = weak.lerp(strong, weight[:, None]).masked_fill(unused, -1e4).softmax(-1)
    logits = x.policy_logits.float().gather(1, labels["moves"].long()).masked_fill(unused, -1e4)
    return (
        F.kl_div(logits.log_softmax(-1), target, reduction="batchmean")
        + F.mse_loss(x.value.float(), torch.lerp(*labels["value"].unbind(1), weight))
        + F.binary_cross_entropy_with_logits(x.aux_logits.float(), aux)
    )


def batches(labels: Labels, size: int, steps: range) -> Iterator[tuple[Labels, Tensor]]:
    n_rows, device = len(labels["moves"]), labels["moves"].device
    random = torch.Generator(device)
    for step in steps:
        rows = torch.randint(n_rows, (size,), generator=random.manual_seed(step), device=device)
        levels = torch.randint(N_LEVELS, (size, 2), generator=random, device=device)
        yield {key: value[rows] for key, value in labels.items()}, levels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--device", type=default_device, default=default_device(None))
    parser.add_argument("--compile", action="store_true", help="faster, but needs a C++ compiler")
    args = parser.parse_args()

    schedule = Schedule(args.steps, args.batch_size, muon_lr=0.012)
    folder = claim_folder(args.out, asdict(schedule), [CHECKPOINT, "model"])
    shards = [load_file(shard, str(args.device)) for shard in sorted(folder.glob("labels/*"))]
    labels = {key: torch.cat([shard[key] for shard in shards]) for key in shards[0]}
    print(f"{len(labels['moves']):,} labelled positions")
    model = untrained().to(args.device)
    model.cnn.train()
    data = partial(batches, labels, schedule.batch_size)
    fit(model, partial(loss, model), data, schedule, folder, compile=args.compile)
    model.half().save_pretrained(folder / "model")


if __name__ == "__main__":
    main()
