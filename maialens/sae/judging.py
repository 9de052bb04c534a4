"""Has an SAE learned more than random directions give?"""

from dataclasses import replace
from typing import Any

import chess
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from scipy import sparse
from torch import Tensor

from maialens.board.concepts import BOARD_CONCEPTS, PIECE_CONCEPTS
from maialens.board.positions import Positions
from maialens.board.square_concepts import PIECES_ON_SQUARE
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch, Inputs
from maialens.hooks.model import HookedModel
from maialens.hooks.runs import Runs
from maialens.hooks.saes import SAE
from maialens.hooks.units import Units
from maialens.measure.auc import MIN_EXAMPLES
from maialens.measure.labels import Concepts, label_concepts, named_flags
from maialens.measure.recording import recorded
from maialens.measure.result import Result
from maialens.model.chess_model import positions_of
from maialens.sae.detection import Rows, split_rows

_PRECISION, _LEAST_HITS = 0.95, 10
_N_TO_MATCH_L0 = 256


@recorded
def board_scores(
    model: HookedModel[Any, Any],
    sae: SAE,
    positions: Inputs,
    concepts: Concepts | None = None,
    *,
    seed: int = 0,
) -> Result:
    """Score how well the board can be read from an SAE's features, as Karvonen et al. (2024) do.

    *Coverage* is the F1 of each concept's best single feature, averaged over the concepts.
    *Reconstruction* is the F1 of the whole board, as read from all features that are at least 95%
    precise for a concept. Features are picked on half of the games, and scored on the other half.

    Args:
        model: The model.
        sae: The SAE or transcoder.
        positions: Some thousands of positions, from games that the SAE was not trained on.
        concepts: Anything that `label_concepts` takes. By default the pieces: all 768 pairs of a
            piece and a square, or for an SAE on each square the 12 pieces on that square. A piece
            on its starting square is then masked, since it can be guessed without a look.
        seed: The seed for the split by game, and for the untrained dictionary.

    Returns:
        Both by `score`, and by `dictionary`: the `"trained"` one, and an `"untrained"` one of as
        many random directions, as often active.

    >>> games = ml.Positions.from_file(ml.bundled_games(), max_positions=1000)
    >>> board_scores(model, sae, games).sel(score="coverage").mean().idxmax().item()
    'trained'
    """
    call, batch = model.new_call(), model.to_tokens(positions)
    units = Units.of(call, sae)
    flags, masked = (
        _pieces(units, batch) if concepts is None else (named_flags(batch, concepts)[1], None)
    )
    found = []
    for dictionary in (units, untrained_like(call, sae, units, batch, seed)):
        training, held_out, _ = split_rows(call, dictionary, batch, flags, masked, seed)
        found.append([_coverage(training, held_out), _reconstruction(training, held_out)])
    values, tested = np.transpose(found), batch[np.unique(held_out.position)]
    axes = {"score": ["coverage", "reconstruction"], "dictionary": ["trained", "untrained"]}
    return Result.of("F1", values, tested, axes, limits=(0, 1), counted=np.ones(len(values), bool))


def _pieces(units: Units, batch: Batch) -> tuple[Bool[np.ndarray, "..."], np.ndarray | None]:
    """The flags of the pieces, and which of them are masked."""
    if not units.squares or (positions := positions_of(batch)) is None:
        moved = [name for name in PIECE_CONCEPTS if name not in BOARD_CONCEPTS[:32]]
        return named_flags(batch, moved)[1], None
    starts = [chess.STARTING_FEN.replace(" w ", turn) for turn in (" b ", " w ")]
    at_home = np.asarray(label_concepts(Positions.from_fens(starts, 1500), PIECES_ON_SQUARE))
    return named_flags(batch, PIECES_ON_SQUARE)[1], at_home[positions.white_to_move.astype(int)]


@torch.no_grad()
def untrained_like(call: Call, sae: SAE, trained: Units, batch: Batch, seed: int) -> Units:
    """Random directions in the centred activation, with one threshold that gives the SAE's L0."""
    splice = call.splice_of(sae, True, False)
    point, random = splice.reads, torch.Generator().manual_seed(seed)
    runs = Runs(call, batch[torch.randperm(len(batch), generator=random)[:_N_TO_MATCH_L0]])
    directions = F.normalize(torch.randn(point.width, trained.size, generator=random), dim=0)
    directions = directions.to(call.model.device)
    vectors = splice.reading.vectors(runs.activation(point), runs.batch)
    vectors = splice.reading.without_padding(vectors, runs.batch)
    vectors, n_active = vectors.flatten(0, -2), trained.read(runs, lambda x: (x > 0).sum((1, 2)))
    mean = vectors.mean(0)
    threshold = (
        ((vectors - mean) @ directions).flatten().topk(int(n_active.sum()) or 1).values.min()
    )

    def compute(activation: Tensor, batch: Batch) -> Tensor:
        return ((splice.reading.vectors(activation, batch) - mean) @ directions - threshold).relu()

    return replace(trained, point=point, compute=compute)


def _coverage(training: Rows, held_out: Rows) -> Float[np.ndarray, " position"]:
    scored = np.flatnonzero((training.flags.sum(0) >= MIN_EXAMPLES) & (held_out.flags.sum(0) > 0))
    if not len(scored):
        raise ValueError(f"No concept holds {MIN_EXAMPLES} times. Use more positions.")
    unit, share, _ = training.best(axis=0)
    hits, total = _tallies(held_out, held_out.on(share[scored], unit[scored]), scored)
    return _contributions(hits, total).mean(1)


def _reconstruction(training: Rows, held_out: Rows) -> Float[np.ndarray, " position"]:
    def tallies(rows: Rows, share: float, tells: Any) -> list[np.ndarray]:
        predicted = (rows.on(share) @ tells > 0).astype(np.float32)
        return [x.sum(1, keepdims=True) for x in _tallies(rows, predicted, slice(None))]

    def f1(readout: tuple[float, Any]) -> float:
        hits, total = tallies(training, *readout)
        return hits.sum() / total.sum()

    readouts = (
        (share, sparse.csr_array((hits >= _PRECISION * n_on) & (hits >= _LEAST_HITS)).astype("f4"))
        for share, hits, n_on in training.counts()
    )
    return _contributions(*tallies(held_out, *max(readouts, key=f1)))[:, 0]


def _tallies(rows: Rows, predicted: Any, concepts: Any) -> list[Float[np.ndarray, "position n"]]:
    """The numerator and the denominator of F1, in each position."""
    flags, counted = (
        rows.flags[:, concepts],
        predicted - predicted.multiply(rows.masked[:, concepts]),
    )
    _, position = np.unique(rows.position, return_inverse=True)
    sums = sparse.csr_array((np.ones(len(position)), (position, np.arange(len(position)))))
    return [(sums @ table).toarray() for table in (2 * counted.multiply(flags), counted + flags)]


def _contributions(parts: np.ndarray, wholes: np.ndarray) -> Float[np.ndarray, "position n"]:
    """Numbers whose mean is the ratio of the sums, and which vary by game as that ratio would."""
    ratio = parts.sum(0) / wholes.sum(0)
    return ratio + (parts - ratio * wholes) / wholes.mean(0)
