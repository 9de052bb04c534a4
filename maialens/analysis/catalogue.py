"""A summary of every feature of an SAE, or of other units, as the feature browser shows it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import nn

from maialens.analysis.ratings import ALL_LEVELS, at_elo
from maialens.analysis.sweeps import Model
from maialens.board.concepts import (
    NO_LONGER_ATTACKED_CONCEPTS,
    PAPER_CONCEPTS,
    PIECE_CONCEPTS,
    SQUARE_CONCEPTS,
    THREATENED_CONCEPTS,
)
from maialens.board.positions import Positions
from maialens.board.ratings import LEVEL_ELOS
from maialens.board.vocabulary import MOVES
from maialens.hooks.call import Call
from maialens.hooks.contract import Batch
from maialens.hooks.direction import Direction
from maialens.hooks.edits import Each
from maialens.hooks.runs import Runs, by_chunk, each_chunk
from maialens.hooks.saes import feature_names, reads_at
from maialens.hooks.staged import fingerprint_of
from maialens.hooks.torch_settings import own_settings
from maialens.hooks.units import Source, Units, strongest
from maialens.measure.auc import roc_auc
from maialens.measure.labels import Concepts, flags_by_kind, label_concepts
from maialens.plumbing.display import html_of
from maialens.plumbing.files import PathLike
from maialens.plumbing.memory import require_memory
from maialens.plumbing.progress import progress_bar

N_BOARDS, N_LISTED, N_BINS, N_SAMPLED = 8, 5, 20, 1024
_FEATURES_AT_ONCE, _ABLATIONS_AT_ONCE, _VALUES_BY_SQUARE = 128, 2048, 2**25
_LEAST_EFFECT = 5e-4
_CONCEPTS = PAPER_CONCEPTS + THREATENED_CONCEPTS + NO_LONGER_ATTACKED_CONCEPTS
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
    name: str = ""
    """Its name in `feature_names`, if it has one."""
    fired_on: list[str] = field(default_factory=list)
    """For a unit on each square: the real board's square on which it is largest, in each position
    of `top` and then of `across`."""
    top_moves: list[str] = field(default_factory=list)
    """The model's top move in each of those positions, on the real board."""
    opponent_elos: list[int] = field(default_factory=list)
    """The opponent's rating in each of those positions."""
    fens_with_history: list[str] = field(default_factory=list)
    """Each of those positions with the moves that led to it, for `Positions.from_fens`."""


@dataclass(frozen=True, repr=False)
class Catalogue:
    """A summary of every feature of an SAE."""

    features: list[FeatureSummary]
    """The summaries, in the order of the features."""
    made_by: dict[str, object]
    """The model, the SAE and the positions that the summaries come from."""
    unit: str = "feature"
    """What is summarised, such as `feature`, `neuron` or `channel`."""
    best_for: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """For each concept, the 10 features with the highest AUCs, and those AUCs."""
    n_examples: dict[str, int] = field(default_factory=dict)
    """For each concept, the number of positions or squares in which it holds."""

    def save_html(self, folder: PathLike, *, games: str = "") -> Path:
        """Write the feature browser.

        Args:
            folder: The folder to write it into.
            games: What the page should say that the positions are from.

        Returns:
            The path of its `index.html`.
        """
        return html_of(self, folder, games)

    def index(self) -> dict[str, Any]:
        """Returns what a page searches: `counts` of examples by concept, and in `rows` each
        feature's density, dependence on rating, concepts and name. Its concepts are its own best,
        and those for which it is among the best."""
        concepts = [dict(summary.concepts) for summary in self.features]
        for concept, best in self.best_for.items():
            for feature, auc in best:
                concepts[feature][concept] = auc
        rows = [
            [one.density, one.rating_dependence, sorted(own.items(), key=lambda p: -p[1]), one.name]
            for one, own in zip(self.features, concepts, strict=True)
        ]
        return {"rows": rows, "counts": self.n_examples}

    def to_frame(self) -> pd.DataFrame:
        """Returns a row for each feature: its `name`, its `density`, its best `concept` with that
        `auc`, its `rating_dependence`, the move that it most `promotes`, and its top `fen`,
        which is also there as `fen_with_history`."""

        def row(summary: FeatureSummary) -> dict[str, object]:
            concept, auc = next(iter(summary.concepts), (None, np.nan))
            found = {
                "name": summary.name,
                "density": summary.density,
                "concept": concept,
                "auc": auc,
            }
            return found | {
                "rating_dependence": summary.rating_dependence,
                "promotes": next((move for move, _ in summary.promotes), None),
                "fen": next((fen for fen, *_ in summary.top), None),
                "fen_with_history": next(iter(summary.fens_with_history), None),
            }

        return pd.DataFrame(map(row, self.features)).rename_axis(self.unit)

    def __repr__(self) -> str:
        return (
            f"Catalogue of {len(self.features):,} {self.unit}s. Browse it with .save_html(folder)."
        )


@own_settings()
@torch.no_grad()
def feature_catalogue(
    model: Model, sae: Source, positions: Positions, concepts: Concepts | None = None
) -> Catalogue:
    """Summarise every feature of an SAE, or every other unit, as the feature browser shows it.

    Args:
        model: The model.
        sae: An SAE or a transcoder; a hook point, for its neurons, channels or heads; or a
            `Direction`.
        positions: The positions to summarise the units over.
        concepts: Anything that `label_concepts` takes, to match the units with. By default the
            paper's and those about threats, and for units on each square `SQUARE_CONCEPTS` too.

    Returns:
        The summaries. Their `.save_html(folder)` writes the browser, and `.to_frame()` lists them.

    >>> planes = feature_catalogue(model, "hook_board", positions).to_frame()
    >>> planes.concept[1]  # the second plane of the input
    'knight_mine'
    """
    batch, call = model.to_tokens(positions), model.new_call()
    units, is_sae = Units.of(call, sae), isinstance(sae, nn.Module)
    names, n_features = feature_names(sae) if is_sae else {}, units.size
    made_by = {
        "model": model.name,
        "hook_name": reads_at(sae) if is_sae else units.point.name,
        "weights": [call.fingerprint(), *_fingerprints(sae)],
        "positions": positions.digest,
        "n_positions": len(positions),
    }
    n_bytes = n_features * (9 * len(positions) + 4 * len(MOVES))
    require_memory(n_bytes, "This catalogue", "Use fewer positions.")

    def read(runs: Runs) -> dict[str, torch.Tensor]:
        found = units.read(runs, strongest)
        return found | {"places": found["places"].byte(), "top": runs.clean.top_index}

    values, places, top_moves = (x.cpu().numpy() for x in by_chunk(call, batch, read).values())
    with progress_bar("Summarising features", n_features, "feature") as bar:
        by_level, all_owed = _levels_and_effects(call, units, batch, values)
        n_examples, match = _matcher(call, units, batch, concepts, top_moves)
        pieces = _standardised(label_concepts(positions, PIECE_CONCEPTS))
        fens, with_history = positions.fens, np.array(positions.fens_with_history, dtype=object)

        def examples(rows: np.ndarray, column: np.ndarray) -> list[Example]:
            return [(fens[row], int(positions.elo[row]), _short(column[row])) for row in rows]

        summaries, all_aucs, concept_names = [], [], list(n_examples)
        moves = np.array(positions.move_names(top_moves))
        for start in range(0, n_features, _FEATURES_AT_ONCE):
            block = values[:, (some := slice(start, start + _FEATURES_AT_ONCE))]
            ranked, owed = _ranked(block), all_owed[some]
            aucs, correlations = match(some, block), _standardised(block).T @ pieces
            all_aucs.append(aucs)
            for i, column in enumerate(block.T):
                active = ranked[i, : (column > 0).sum()]
                quantiles = np.unique(np.linspace(0, len(active), N_BOARDS + 2).astype(int)[1:-1])
                top, across = active[:N_BOARDS], active[quantiles[quantiles < len(active)]]
                fired_on = places[[*top, *across], start + i]
                counts, _ = np.histogram(column[active], N_BINS, (0, max(column.max(), 0)))
                gained = _largest(-owed[i], _MOVE_NAMES, above=_LEAST_EFFECT)
                summaries.append(
                    FeatureSummary(
                        density=_short(len(active) / len(column)),
                        top=examples(top, column),
                        across=examples(across, column),
                        histogram=counts.tolist(),
                        by_level=list(map(_short, by_level[:, start + i])),
                        rating_dependence=_relative_change(by_level[:, start + i]),
                        concepts=_largest(aucs[i], concept_names, above=0.5),
                        squares=_strongest_pieces(correlations[i].reshape(12, 64)),
                        promotes=_largest(owed[i], _MOVE_NAMES, above=_LEAST_EFFECT),
                        suppresses=[(move, -p) for move, p in gained],
                        name=str(names.get(start + i, "")),
                        fired_on=[units.squares[place] for place in fired_on if units.squares],
                        top_moves=moves[[*top, *across]].tolist(),
                        opponent_elos=positions.opponent_elo[[*top, *across]].tolist(),
                        fens_with_history=with_history[[*top, *across]].tolist(),
                    )
                )
            bar.update(block.shape[1])
    by_concept = zip(concept_names, np.vstack(all_aucs).T, strict=True)
    best_for = {
        name: _largest(own, range(n_features), 0.5, 2 * N_LISTED) for name, own in by_concept
    }
    unit = units.axis.replace("d_model", "dimension")
    return Catalogue(summaries, made_by, unit, best_for, n_examples)


def _fingerprints(sae: Source) -> list[str]:
    if isinstance(sae, Direction):
        return [fingerprint_of(nn.ParameterList([sae.vector]))]
    return [fingerprint_of(sae)] if isinstance(sae, nn.Module) else []


def _matcher(
    call: Call, units: Units, batch: Batch, concepts: Concepts | None, top_moves: np.ndarray
) -> tuple[dict[str, int], Callable[[slice, np.ndarray], Float[np.ndarray, "unit concept"]]]:
    """How often each concept holds, and a function from some units and their values to their
    AUCs."""
    usual = _CONCEPTS + SQUARE_CONCEPTS * bool(units.squares)
    counts, of_positions, of_squares = dict[str, int](), [], []
    for own, flags in flags_by_kind(batch, usual if concepts is None else concepts, top_moves):
        if len(set(own)) < len(own):
            raise ValueError("A concept is given twice. Give each once.")
        if flags.ndim == 2:
            of_positions.append(flags)
            counts |= dict(zip(own, flags.sum(0).tolist(), strict=True))
            continue
        units.reading.check_labels(flags.shape[1], batch)
        rows = _sample(batch, min(N_SAMPLED, max(_VALUES_BY_SQUARE // (64 * units.size), 64)))
        values = by_chunk(call, batch[rows], lambda runs: units.read(runs, torch.Tensor.cpu))
        of_squares.append((values.numpy(), flags[rows]))
        counts |= dict(zip(own, flags[rows].sum((0, 1)).tolist(), strict=True))

    def match(some: slice, values: np.ndarray) -> np.ndarray:
        aucs = [roc_auc(values, flags) for flags in of_positions]
        return np.hstack(aucs + [roc_auc(x[..., some], flags) for x, flags in of_squares])

    return counts, match


def _sample(batch: Batch, size: int) -> Int[np.ndarray, " row"]:
    # At random: every second position would be of one colour.
    return np.sort(np.random.default_rng(0).permutation(len(batch))[:size])


def _ranked(block: Float[np.ndarray, "row feature"]) -> Int[np.ndarray, "feature row"]:
    return (-block.T).argsort(axis=1)


def _levels_and_effects(
    call: Call, units: Units, batch: Batch, values: Float[np.ndarray, "row feature"]
) -> tuple[Float[np.ndarray, "level feature"], Float[np.ndarray, "feature move"]]:
    """Each unit's mean at each level, over a sample. And the probability that each move owes to it,
    as a mean over those of its top boards on which it is active.

    A position goes through the network once for both, however many units it is a top board of.
    """
    blocks = np.array_split(values, -(-units.size // _FEATURES_AT_ONCE), axis=1)
    top_rows = np.vstack([_ranked(block)[:, :N_BOARDS].copy() for block in blocks])
    features, ranks = np.nonzero(np.take_along_axis(values.T, top_rows, axis=1) > 0)
    rows, sample = top_rows[features, ranks], _sample(batch, N_SAMPLED)
    sums = np.zeros((len(ALL_LEVELS), units.size))
    owed = torch.zeros(units.size, batch.legal.shape[-1])

    def add_effects(runs: Runs, in_chunk: np.ndarray) -> None:
        pairs, probs = np.flatnonzero(np.isin(rows, in_chunk)), runs.clean.probs
        for start in range(0, len(pairs), _ABLATIONS_AT_ONCE):
            some = pairs[start : start + _ABLATIONS_AT_ONCE]
            own = torch.from_numpy(np.searchsorted(in_chunk, rows[some]))
            without = runs.run_rows(own, units.ablation(Each(features[some])))
            owed.index_add_(0, torch.from_numpy(features[some]), (probs[own] - without.probs).cpu())

    for runs in each_chunk(call, batch[sample]):
        add_effects(runs, sample[runs.rows])
        sees_ratings = units.reading.point.may_see_ratings
        by_level = (at_elo(runs, elo) for elo in LEVEL_ELOS) if sees_ratings else [runs]
        sums += [units.read(rerated, lambda x: x.amax(1)).sum(0).tolist() for rerated in by_level]
    if len(others := np.setdiff1d(rows, sample)):
        for runs in each_chunk(call, batch[others]):
            add_effects(runs, others[runs.rows])
    n_boards = np.bincount(features, minlength=units.size).clip(min=1)
    return sums / len(sample), owed.div_(torch.from_numpy(n_boards)[:, None]).numpy()


def _standardised(
    columns: Float[np.ndarray, "row column"] | Bool[np.ndarray, "row column"],
) -> Float[np.ndarray, "row column"]:
    """So that the product of two columns is their correlation; 0 for one that never varies."""
    centred = columns - columns.mean(0, dtype=np.float32)
    # Without temporary copies, since the flags of pieces have 768 columns.
    centred /= np.sqrt(np.einsum("rc,rc->c", centred, centred)).clip(min=1e-12)
    return centred


def _strongest_pieces(correlations: Float[np.ndarray, "12 64"]) -> list[tuple[str, float]]:
    pieces = abs(correlations).argmax(0)
    strongest = correlations[pieces, np.arange(64)].astype(float).round(2)
    return list(zip(("PNBRQKpnbrqk"[piece] for piece in pieces), strongest.tolist(), strict=True))


def _relative_change(means: Float[np.ndarray, " level"]) -> float:
    centred = np.array(ALL_LEVELS) - np.mean(ALL_LEVELS)
    slope = centred @ means / (centred @ centred)
    return round(float(ALL_LEVELS[-1] * slope / abs(means.mean())), 3) if means.mean() else 0.0


def _largest(
    values: np.ndarray, names: Any, above: float, n: int = N_LISTED
) -> list[tuple[Any, float]]:
    passing = np.flatnonzero(values > above)
    return [(names[i], _short(values[i])) for i in passing[(-values[passing]).argsort()][:n]]


def _short(number: Any) -> float:
    return float(f"{number:.4g}")
