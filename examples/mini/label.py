"""Step 1 of `mini`: have the weakest and the strongest Maia-1 label positions of real games.

    python -m examples.mini.label GAMES.pgn.zst --out runs/mini [--teachers FOLDER]

Writes one shard for each chunk of games. Run again, it labels only the shards that are missing.
Several files can be labelled into one folder at once.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from maialens.board.encoding import aux_targets, planes
from maialens.board.positions import Positions
from maialens.files import atomic
from maialens_adapters.maia1 import HookedMaia1

TEACHERS = ("maia-1100", "maia-1900")
N_SLOTS = 56
"""Moves kept for each position, likeliest first. Few positions have more, and they are unlikely."""


def packed(flags: np.ndarray) -> Tensor:
    return torch.from_numpy(np.packbits(flags.reshape(len(flags), -1), 1, "little"))


def label(positions: Positions, teachers: list[HookedMaia1]) -> dict[str, Tensor]:
    batch, boards = teachers[0].to_tokens(positions), positions.bitboards
    outputs = [teacher(batch) for teacher in teachers]
    log_probs = torch.stack([output.log_probs for output in outputs], dim=1)
    moves = log_probs.sum(1).topk(N_SLOTS).indices
    return {
        "planes": packed(planes(boards)),
        "aux": packed(aux_targets(boards, positions.played)),
        "moves": moves.short(),
        "log_probs": log_probs.gather(2, moves[:, None].expand(-1, 2, -1)).half(),
        "value": torch.stack([output.value for output in outputs], dim=1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--teachers", type=Path, help="a folder of Maia-1 files (else downloaded)")
    parser.add_argument("--positions", type=int, help="at most")
    args = parser.parse_args()

    teachers = [
        HookedMaia1.from_pretrained(args.teachers / f"{name}.pb.gz" if args.teachers else name)
        for name in TEACHERS
    ]
    for index, chunk in enumerate(Positions.stream(args.games, max_positions=args.positions)):
        shard = args.out / "labels" / f"{args.games.name}-{index:05}.safetensors"
        if not shard.exists():
            with atomic(shard) as partial:
                labels = label(chunk, teachers)
                save_file({name: value.contiguous() for name, value in labels.items()}, partial)


if __name__ == "__main__":
    main()
