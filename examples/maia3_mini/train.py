"""Step 2 of `maia3-mini`: train it from random weights on the labels from step 1.

    python -m examples.maia3_mini.train --out runs/maia3-mini

The model is saved to `runs/maia3-mini/model`. Run again, it resumes from its last checkpoint.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import parametrize

from examples.mini.train import VALIDATION_SHARDS, Labels, load_labels
from maialens import Positions
from maialens.board.vocabulary import N_MOVES
from maialens.model.training import Schedule, fit
from maialens_adapters.maia3 import HookedMaia3, Maia3Config
from maialens_adapters.maia3.encoding import N_BOARDS, Maia3Batch

CONFIG = Maia3Config(
    d_model=64,
    n_layers=4,
    n_heads=4,
    d_head=16,
    d_mlp=128,
    d_board_summary=32,
    n_templates=24,
    d_policy=64,
    d_skill=16,
)
PEOPLE_WEIGHT, VALUE_WEIGHT = 0.1, 0.3
"""The weights of the played move and of the teacher's value, where the teacher's policy has 1."""
WITHOUT_HISTORY = 0.25
"""The share of positions whose history is hidden, so that the model can answer for a bare FEN."""


class SharedByOffset(nn.Module):
    """Adds one number for each offset from query to key to every template, while it trains.

    The numbers start at random and are folded into the templates at the end. What is learned about
    one pair of squares then carries over to like pairs, which saves many steps.
    """

    offset: Tensor

    def __init__(self, n_templates: int) -> None:
        super().__init__()
        self.by_offset = nn.Parameter(torch.randn(15 * 15, n_templates) * 0.1)
        place = torch.arange(64) // 8 * 15 + torch.arange(64) % 8
        self.register_buffer("offset", (place - place[:, None] + 7 * 15 + 7).flatten())

    def forward(self, templates: Float[Tensor, "4096 template"]) -> Float[Tensor, "4096 template"]:
        return 0.3 * templates + self.by_offset[self.offset]


def untrained(cfg: Maia3Config) -> HookedMaia3:
    """Random weights, on scales at which the present board and the ratings are both heard."""
    model = HookedMaia3(cfg)
    model.embed.weight.normal_(0, 0.1)[:, 12 * (N_BOARDS - 1) : 12 * N_BOARDS] *= 8
    # A rating's embedding is a line from 0 to 5000. It starts out through zero at 1500.
    direction = torch.randn(1, cfg.d_skill) / 2
    model.skill_at_zero.weight.copy_(-1500 / 400 * direction)
    model.skill_at_top.weight.copy_(3500 / 400 * direction)
    model.policy.promotion.weight.mul_(0.1)
    # The games have no clocks to learn a thinking time from.
    model.ponder_head.weight.zero_()
    model.ponder_head.bias.zero_()
    parametrize.register_parametrization(model.templates, "weight", SharedByOffset(cfg.n_templates))
    return model


def unpacked(labels: Labels, hidden: Tensor) -> Labels:
    """The labels with their planes as numbers, and without history in the `hidden` rows."""
    bits = torch.arange(7, -1, -1, dtype=torch.uint8, device=hidden.device)
    planes = labels["planes"].clone()
    planes[hidden] = planes[hidden, :12].repeat(1, N_BOARDS, 1, 1)
    return labels | {"planes": planes >> bits & 1, "turned": labels["turned"] & ~hidden[:, None]}


def losses(model: HookedMaia3, no_positions: Positions, labels: Labels) -> dict[str, Tensor]:
    moves, target = labels["moves"].long(), labels["log_probs"].float().softmax(-1)
    legal = labels["log_probs"].isfinite()
    # Labels hold no games, and the stages only pass `positions` and `legal` along.
    batch = Maia3Batch(
        legal=legal.new_zeros(len(legal), N_MOVES),
        positions=no_positions,
        planes=labels["planes"],
        turned=labels["turned"],
        elos=labels["elos"].float(),
        n_tokens=64,
    )
    x = model.first_activation(batch)
    for stage in model.stages(batch):
        x = stage(x)
    log_probs = x.policy_logits.gather(1, moves).masked_fill(~legal, -1e4).log_softmax(-1)
    played = moves == labels["played"][:, None]
    return {
        "teacher": F.kl_div(log_probs, target, reduction="batchmean"),
        "people": -(log_probs * played).sum(-1).mean(),
        "value": F.kl_div(x.wdl_logits.log_softmax(-1), labels["wdl"], reduction="batchmean"),
        "matched": played.gather(1, log_probs.argmax(-1, keepdim=True)).float().mean(),
    }


def train(cfg: Maia3Config, schedule: Schedule, out: Path, device: str, compile: bool) -> None:
    shards = sorted((out / "labels").glob("*.safetensors"))
    training = load_labels(shards[VALIDATION_SHARDS:], device)
    n_rows, size = len(training["played"]), schedule.batch_size
    torch.manual_seed(0)
    model = untrained(cfg).to(device)
    losses_of = partial(losses, model, Positions.from_fens([], elo=1500))

    def batches(steps: range) -> Iterator[tuple[Labels]]:
        for step in steps:
            epoch, place = divmod(step, n_rows // size)
            if place == 0 or step == steps.start:
                order = np.random.default_rng(epoch).permutation(n_rows)
            rows = order[place * size :][:size]
            hidden = torch.arange(size, device=device) < WITHOUT_HISTORY * size
            yield (unpacked({key: value[rows] for key, value in training.items()}, hidden),)

    def loss(labels: Labels) -> Tensor:
        parts = losses_of(labels)
        return parts["teacher"] + PEOPLE_WEIGHT * parts["people"] + VALUE_WEIGHT * parts["value"]

    fit(model, loss, batches, schedule, out, compile=compile)
    parametrize.remove_parametrizations(model.templates, "weight")
    validation = load_labels(shards[:VALIDATION_SHARDS], device)
    none_hidden = torch.zeros_like(validation["played"], dtype=torch.bool)
    for name, value in losses_of(unpacked(validation, none_hidden)).items():
        print(f"Validation, {name}: {value:.4f}")
    model.half().save_pretrained(out / "model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=24_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="faster, but needs a C++ compiler")
    args = parser.parse_args()
    schedule = Schedule(args.steps, 128, muon_lr=0.015, adam_lr=0.015, checkpoint_every=500)
    train(CONFIG, schedule, args.out, args.device, args.compile)


if __name__ == "__main__":
    main()
