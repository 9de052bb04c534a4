"""The jobs on Maia-3's 5M shape, beside the official code and chessformer-lens."""

from pathlib import Path

import chess
import torch
from maia3.dataset import get_legal_moves_mask, tokenize_board

import maialens as ml
from tests.adapters.test_maia3 import official, save_as_released
from tests.benchmarks.timing import Job, best_batch_size, same_moves
from tests.helpers import close, mirrored_move

BATCH_SIZES = (8, 16, 32, 64, 128, 256)


class Maia3Jobs:
    """A part of `Jobs`, which has the device, the folder and the positions."""

    def _maia3(self):
        engine, network = official("--model 5m")
        path = save_as_released(network, Path(self.folder.name, "maia3.pt"))
        return ml.load_model(path, self.device), engine, network.to(self.device), path

    def maia3_forward(self):
        (model, engine, network, _), frame = self._maia3(), self.some(512).to_frame()
        elos = torch.tensor(frame[["active_elo", "opponent_elo"]].to_numpy(), device=self.device)

        def ours():
            positions = ml.Positions.from_fens(frame.board, frame.active_elo, frame.opponent_elo)
            return model(positions).top_moves(None)

        def baseline(size):
            """The official engine takes one position, so this batches its own functions."""
            found = []
            for start in range(0, len(frame), size):
                boards = list(map(chess.Board, frame.board[start : start + size]))
                tokens = [engine._tokens_from_history([tokenize_board(b)]) for b in boards]
                legal = torch.stack(
                    [get_legal_moves_mask(b, engine.all_moves_dict) for b in boards]
                )
                logits = network(torch.stack(tokens).to(self.device), *elos[start:][:size].T)[0]
                probs = logits.cpu().masked_fill(~legal, -torch.inf).softmax(-1)
                for board, row, flags in zip(boards, probs, legal, strict=True):
                    moves = [engine.all_moves[i] for i in flags.nonzero()[:, 0].tolist()]
                    moves = moves if board.turn else map(mirrored_move, moves)
                    found.append(dict(zip(moves, row[flags].tolist(), strict=True)))
            return found

        size = best_batch_size(baseline, BATCH_SIZES)
        about = f"{len(frame):,} FENs; baseline in batches of {size}"
        return Job(ours, lambda: baseline(size), same_moves, about)

    def maia3_ablation(self):
        from chessformer_lens.engine import MaiaEngine

        model, _, _, path = self._maia3()
        lens = MaiaEngine("maia3-5m", self.device, str(path), self.folder.name)
        positions = self.some(16).without_history().with_elo(1500)
        items = list(zip(positions.boards, positions.moves, strict=True))

        def logit(out, played):
            return out.policy_logits[range(len(out)), played]

        def ours():
            metric = ml.metrics.per_position(logit, positions.played)
            return ml.ablate(model, positions, "z", metric=metric, how="zero").change().values

        def baseline(size):
            return [grid["deltas"] for grid in lens.ablate_grid_batch(items, 1500, 1500, size)]

        size = best_batch_size(baseline, (8, 16))
        about = f"{len(positions):,} positions; baseline in batches of {size}"
        return Job(ours, lambda: baseline(size), close, about)
