"""Step 2 of `mini`: train its scaffold, then the whole network, on the labels from step 1.

    python -m examples.mini.train --out runs/mini

The model is saved to `runs/mini/model`. Run again, it resumes from its last checkpoint.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from examples.mini.scaffold import Scaffold
from examples.mini.targets import aux_targets
from maialens.board.bitboards import Bitboards
from maialens.board.encoding import planes
from maialens.board.positions import Positions
from maialens.board.ratings import N_LEVELS
from maialens.board.vocabulary import N_MOVES
from maialens.model.maia import HookedMaia, MaiaBatch
from maialens.model.training import Schedule, fit

Labels = dict[str, Tensor]
Losses = dict[str, Tensor]
VALIDATION_SHARDS = 4
CHECKPOINT_EVERY = 500


def teacher_losses(labels: Labels, levels: Tensor, logits: Tensor, value: Tensor) -> Losses:
    """The teacher at level L mixes Maia-1100's and Maia-1900's answers with weight (L - 1) / 8."""
    weight = (levels - 1) / 8
    weak, strong = labels["log_probs"].float().split(1, dim=1)
    unused = weak.isinf()
    target = weak.lerp(strong, weight[..., None]).masked_fill(unused, -1e4).log_softmax(-1)
    moves = labels["moves"].long()[:, None].expand(-1, levels.shape[1], -1)
    log_probs = logits.gather(-1, moves).masked_fill(unused, -1e4).log_softmax(-1)
    return {
        "policy": (target.exp() * (target - log_probs)).sum(-1).mean(),
        "value": F.mse_loss(value, torch.lerp(*labels["value"].split(1, dim=1), weight)),
    }


def boards_of(labels: Labels) -> Bitboards:
    return Bitboards.from_array(labels["board"].cpu().numpy().view(np.uint64))


def scaffold_losses(scaffold: Callable[..., tuple[Tensor, Tensor]], labels: Labels) -> Losses:
    device = labels["board"].device
    # The CNN is nearly all of the work and sees no rating, so a second level is almost free.
    level = torch.randint(N_LEVELS, (len(labels["board"]), 1), device=device)
    levels = torch.cat([level, N_LEVELS - 1 - level], dim=1)
    inputs = torch.from_numpy(planes(boards_of(labels))).to(device, torch.float32)
    return teacher_losses(labels, levels, *scaffold(inputs, levels))


def maia_losses(model: HookedMaia, labels: Labels) -> Losses:
    boards = boards_of(labels)
    aux = torch.from_numpy(aux_targets(boards, labels["played"].cpu().numpy())).to(model.device)
    levels = torch.randint(N_LEVELS, (len(boards), 2), device=model.device)
    x = torch.from_numpy(planes(boards)).to(model.device, torch.float32)
    # Labels hold no games, and the stages only pass `positions` along.
    no_positions, legal = Positions.from_fens([], elo=1500), aux[:, -N_MOVES:]
    batch = MaiaBatch(legal=legal, positions=no_positions, planes=x, levels=levels)
    for stage in model.stages(batch):
        x = stage(x)
    losses = teacher_losses(labels, levels[:, :1], x.policy_logits[:, None], x.value[:, None])
    return losses | {"aux": F.binary_cross_entropy_with_logits(x.aux_logits, aux.float())}


def train(
    model: nn.Module,
    losses: Callable[[Labels], Losses],
    schedule: Schedule,
    data: tuple[Labels, Labels],
    folder: Path,
) -> None:
    training, validation = data
    n_rows, size = len(training["board"]), schedule.batch_size

    def batches(steps: range) -> Iterator[tuple[Labels]]:
        for step in steps:
            epoch, place = divmod(step, n_rows // size)
            if place == 0 or step == steps.start:
                order = np.random.default_rng((epoch, size)).permutation(n_rows)
            torch.manual_seed(step)
            yield ({key: value[order[place * size :][:size]] for key, value in training.items()},)

    model.cnn.train()
    fit(model, lambda labels: sum(losses(labels).values()), batches, schedule, folder)
    print(f"{folder.name}: {validate(model, losses, validation)}")


@torch.no_grad()
def validate(model: nn.Module, losses: Callable[[Labels], Losses], labels: Labels) -> str:
    model.eval()
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        parts = [
            losses({key: value[i : i + 512] for key, value in labels.items()})
            for i in range(0, 4096, 512)
        ]
    return ", ".join(
        f"{name} {np.mean([part[name].item() for part in parts]):.4f}" for name in parts[0]
    )


def load_labels(shards: list[Path], device: str) -> Labels:
    parts = [load_file(shard, device) for shard in shards]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scaffold-steps", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="faster, but needs a C++ compiler")
    args = parser.parse_args()

    shards = sorted((args.out / "labels").glob("*.safetensors"))
    data = tuple(
        load_labels(part, args.device)
        for part in (shards[VALIDATION_SHARDS:], shards[:VALIDATION_SHARDS])
    )
    torch.manual_seed(0)
    scaffold = Scaffold().to(args.device, memory_format=torch.channels_last)
    losses = partial(scaffold_losses, torch.compile(scaffold, disable=not args.compile))
    schedule = partial(Schedule, warm_up=50, checkpoint_every=CHECKPOINT_EVERY)
    train(
        scaffold,
        losses,
        schedule(args.scaffold_steps, 256, 0.012, 4e-3),
        data,
        args.out / "scaffold",
    )

    torch.manual_seed(0)
    model = scaffold.cpu().to_maia().to(args.device)
    train(
        model,
        partial(maia_losses, model),
        schedule(args.steps, 512, 0.002, 5e-4),
        data,
        args.out / "whole",
    )
    model.half().save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
