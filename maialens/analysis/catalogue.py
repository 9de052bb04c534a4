"""A summary of every feature of an SAE, as the feature browser shows it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from maialens.analysis.ratings import ALL_LEVELS, at_elo
from maialens.analysis.steering import scale_feature
from maialens.analysis.sweeps import Model
from maialens.board import concepts
from maialens.board.positions import Positions
from maialens.board.ratings import LEVEL_ELOS
from maialens.board.vocabulary import MOVES
from maialens.display import html_of
from maialens.files import PathLike
from maialens.hooks.call import Call
from maialens.hooks.edits import Each
from maialens.hooks.runs import Runs, by_chunk, each_chunk
from maialens.hooks.saes import SAE
from maialens.hooks.splice import Splice
from maialens.hooks.staged import fingerprint_of
from maialens.measure.auc import roc_auc
from maialens.memory import require_memory
from maialens.progress import progress_bar
from maialens.sae.features import features_in

N_BOARDS, N_LISTED, N_BINS, N_FOR_LEVELS = 8, 5, 20, 1024
_FEATURES_AT_ONCE = 256
_LEAST_EFFECT = 5e-4
_CONCEPTS = (
    concepts.PAPER_CONCEPTS + concepts.THREATENED_CONCEPTS + concepts.NO_LONGER_ATTACKED_CONCEPTS
)
_MOVE_NAMES = [move.uci() for move in MOVES]

Example = tuple[str, int, float]
"""A FEN, the mover's rating, and the activation."""


@dataclass(frozen=True)
class FeatureSummary:
    """What is known of one feature. Concepts, squares and moves are named from the mover's side."""

    density: float
    """The share of positions in which the feature is active."""
    top: list[Example]
    """The positions that activate it most."""
    across: list[Example]
    """Positions at even quantiles of its active values, from strong to weak."""
    histogram: list[int]
    """The counts of its active values, in equal bins from 0 to the largest."""
    by_level: list[float]
    """Its mean over the same boards, with both players at each level."""
    rating_dependence: float
    """The fitted change from level 0 to level 10, as a share of its mean."""
    concepts: list[tuple[str, float]]
    """The concepts with the highest AUCs. "No longer attacked" is about the model's top move."""
    squares: list[tuple[str, float]]
    """For a1 to h8: the piece (the mover's in capitals) that correlates most with it, and how."""
    promotes: list[tuple[str, float]]
    """The moves that lose most probability, on average, when it is ablated on its top boards."""
    suppresses: list[tuple[str, float]]
    """The moves that gain most probability then, with that gain as a negative number."""


@dataclass(frozen=True, repr=False)
class Catalogue:
    """A summary of every feature of an SAE."""

    features: list[FeatureSummary]
    """The summaries, in the order of the features."""
    made_by: dict[str, object]
    """The model, the SAE and the positions that the summaries come from."""

    def save_html(self, folder: PathLike, *, games: str = "") -> Path:
        """Write the feature browser.

        Args:
            folder: The folder to write it into.
            games: What the page should say that the positions are from.

        Returns:
            The path of its `index.html`.
        """
        return html_of(self, folder, games)

    def __repr__(self) -> str:
        return f"Catalogue of {len(self.features):,} features. Browse it with .save_html(folder)."


@torch.no_grad()
def feature_catalogue(model: Model, sae: SAE, positions: Positions) -> Catalogue:
    """Summarise every feature of an SAE, as the feature browser shows it.

    Args:
        model: The model.
        sae: The SAE or transcoder.
        positions: The positions to summarise the features over.

    Returns:
        The summaries. Their `.save_html(folder)` writes the browser.

    >>> len(feature_catalogue(model, sae, positions).features)
    800
    """
    batch, n_features = model.to_tokens(positions), sae.cfg.d_sae
    call, splice = model.new_call().with_features_of(sae)
    made_by = {
        "model": model.name,
        "hook_name": splice.reads.name,
        "weights": [call.fingerprint(), fingerprint_of(sae)],
        "positions": positions.digest,
        "n_positions": len(positions),
    }
    require_memory(8 * len(positions) * n_features, "This catalogue", "Use fewer positions.")

    def read(runs: Runs) -> dict[str, torch.Tensor]:
        return {"features": features_in(runs, splice).float(), "top": runs.clean.top_index}

    values, top_moves = (found.cpu().numpy() for found in by_chunk(call, batch, read).values())
    with progress_bar("Summarising features", n_features, "feature") as bar:
        labels = concepts.label_concepts(positions, _CONCEPTS, moves=top_moves)
        pieces = _standardised(concepts.label_concepts(positions, concepts.PIECE_CONCEPTS))
        by_level, fens = _means_by_level(call, splice, batch), positions.fens

        def examples(rows: np.ndarray, column: np.ndarray) -> list[Example]:
            return [(fens[row], int(positions.elo[row]), _short(column[row])) for row in rows]

        summaries = []
        for start in range(0, n_features, _FEATURES_AT_ONCE):
            block = values[:, start : start + _FEATURES_AT_ONCE]
            ranked = (-block.T).argsort(axis=1)
            aucs, correlations = roc_auc(block, labels), _standardised(block).T @ pieces
            owed = _probability_owed(
                call, sae, batch, start, ranked[:, :N_BOARDS], (block > 0).sum(0)
            )
            for i, column in enumerate(block.T):
                active = ranked[i, : (column > 0).sum()]
                quantiles = np.unique(np.linspace(0, len(active), N_BOARDS + 2).astype(int)[1:-1])
                counts, _ = np.histogram(column[active], N_BINS, (0, column.max()))
                gained = _largest(-owed[i], _MOVE_NAMES, above=_LEAST_EFFECT)
                summaries.append(
                    FeatureSummary(
                        density=_short(len(active) / len(column)),
                        top=examples(active[:N_BOARDS], column),
                        across=examples(active[quantiles[quantiles < len(active)]], column),
                        histogram=counts.tolist(),
                        by_level=list(map(_short, by_level[:, start + i])),
                        rating_dependence=_relative_change(by_level[:, start + i]),
                        concepts=_largest(aucs[i], _CONCEPTS, above=0.5),
                        squares=_strongest_pieces(correlations[i].reshape(12, 64)),
                        promotes=_largest(owed[i], _MOVE_NAMES, above=_LEAST_EFFECT),
                        suppresses=[(move, -p) for move, p in gained],
                    )
                )
            bar.update(block.shape[1])
    return Catalogue(summaries, made_by)


def _means_by_level(call: Call, splice: Splice, batch: Any) -> Float[np.ndarray, "level feature"]:
    # At random: every second position would be of one colour.
    sample = batch[np.sort(np.random.default_rng(0).permutation(len(batch))[:N_FOR_LEVELS])]
    sums = np.zeros((len(ALL_LEVELS), splice.sae.cfg.d_sae))
    for runs in each_chunk(call, sample):
        by_level = (at_elo(runs, elo) for elo in LEVEL_ELOS) if call.model.takes_ratings else [runs]
        sums += [features_in(rerated, splice).sum(0).tolist() for rerated in by_level]
    return sums / len(sample)


def _probability_owed(
    call: Call,
    sae: SAE,
    batch: Any,
    first: int,
    top_rows: Int[np.ndarray, "feature board"],
    n_active: Int[np.ndarray, " feature"],
) -> Float[np.ndarray, "feature move"]:
    n_features, n_boards = top_rows.shape
    ablation = scale_feature(sae, Each(np.arange(first, first + n_features).repeat(n_boards)), 0)

    def work(runs: Runs) -> torch.Tensor:
        return runs.clean.probs - runs.run(ablation.for_rows(runs.rows, runs.n_rows)).probs

    owed = by_chunk(call, batch[top_rows.ravel()], work).view(n_features, n_boards, -1).sum(1)
    return owed.cpu().numpy() / n_active.clip(1, n_boards)[:, None]


def _standardised(
    columns: Float[np.ndarray, "row column"] | Bool[np.ndarray, "row column"],
) -> Float[np.ndarray, "row column"]:
    """So that the product of two columns is their correlation; 0 for one that never varies."""
    centred = columns - columns.mean(0, dtype=np.float32)
    return centred / np.linalg.norm(centred, axis=0).clip(min=1e-12)


def _strongest_pieces(correlations: Float[np.ndarray, "12 64"]) -> list[tuple[str, float]]:
    pieces = abs(correlations).argmax(0)
    strongest = correlations[pieces, np.arange(64)].astype(float).round(2)
    return list(zip(("PNBRQKpnbrqk"[piece] for piece in pieces), strongest.tolist(), strict=True))


def _relative_change(means: Float[np.ndarray, " level"]) -> float:
    centred = np.array(ALL_LEVELS) - np.mean(ALL_LEVELS)
    slope = centred @ means / (centred @ centred)
    return round(float(ALL_LEVELS[-1] * slope / means.mean()), 3) if means.any() else 0.0


def _largest(values: np.ndarray, names: Any, above: float) -> list[tuple[str, float]]:
    passing = np.flatnonzero(values > above)
    return [(names[i], _short(values[i])) for i in passing[(-values[passing]).argsort()][:N_LISTED]]


def _short(number: Any) -> float:
    return float(f"{number:.4g}")
