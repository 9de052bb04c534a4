"""The paper's steering experiment, from a model and some games to a report."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import chess
import numpy as np

from maialens import HookedMaia
from maialens.files import PathLike, write_json
from maialens.folders import check_folder, claim_folder
from maialens.paper.boosting import Boosting, run_boosting
from maialens.paper.cases import Cases
from maialens.paper.corpus import Corpus
from maialens.paper.example import worked_example
from maialens.paper.report import write_report
from maialens.paper.settings import Settings
from maialens.paper.sources import Sources
from maialens.paper.threat_features import NO_FEATURE, ThreatFeatures, find_threat_features

MIN_GAMES = 5
"""Fewer games with a case than this, in either part, give no usable choice or interval."""


def reproduce(
    out: PathLike,
    model: PathLike = "mini",
    games: str | Path | Sequence[PathLike] = (),
    evals: PathLike | None = None,
    *,
    device: str | None = None,
    settings: Settings | None = None,
    **read_options: Any,
) -> dict[str, Any]:
    """Write `report.html`, `results.json` and `saes/` to a folder, and return the results.

    Args:
        model: Anything that `HookedMaia.from_pretrained` takes.
        games: Files for `Positions.from_file`. By default, the bundled games.
        evals: Best moves in the format of Lichess's evaluations database. Otherwise Stockfish
            is asked.
        read_options: For `Positions.stream`, such as `elo` or `balance`.
    """
    settings = settings or Settings()
    settings = replace(settings, sae=replace(settings.sae, seed=settings.seed))
    sources = Sources(
        [games] if isinstance(games, str | Path) else games,
        evals,
        read_options,
        settings.engine_depth,
    )
    maia = HookedMaia.from_pretrained(model, device)
    made_by = {"model": maia.fingerprint, **sources.identity(), **asdict(settings)}
    outputs = ["report.html", "results.json", "saes"]
    check_folder(out, made_by, outputs)

    corpus = Corpus(maia, sources, settings)
    _require_enough(corpus, corpus.choosing_cases, corpus.held_out_cases)
    # Claimed only now, so that a run refused for its data leaves the folder free for the next.
    folder = claim_folder(out, made_by, outputs)
    features = find_threat_features(maia, corpus.choosing, settings, folder)
    choosing, held_out = (
        cases[features.by_square[cases.square] != NO_FEATURE]
        for cases in (corpus.choosing_cases, corpus.held_out_cases)
    )
    _require_enough(corpus, choosing, held_out)
    boosting = run_boosting(maia, features, choosing, held_out, settings)
    example = worked_example(maia, features, held_out, boosting)

    n_without_feature = (
        len(corpus.choosing_cases) + len(corpus.held_out_cases) - len(choosing) - len(held_out)
    )
    results = {
        "maialens_version": version("maialens"),
        "model": {"name": maia.name, "fingerprint": maia.fingerprint},
        "data": {
            **sources.names(),
            "read": corpus.read_report,
            "positions": dict(corpus.counts) | {"for_saes": len(corpus.choosing)},
            "left_out": dict(+corpus.left_out)
            | {"too few examples to choose the square's feature": n_without_feature},
        },
        "settings": asdict(settings),
        "saes": features.quality,
        "features": _features_by_square(features),
        "steering": _steering(boosting, choosing, held_out, settings),
        "example": example and asdict(example),
    }
    write_json(folder / "results.json", results)
    write_report(folder / "report.html", results, boosting)
    return results


def _require_enough(corpus: Corpus, choosing: Cases, held_out: Cases) -> None:
    if min(len(set(cases.positions.game)) for cases in (choosing, held_out)) < MIN_GAMES:
        reasons = "".join(f"\n  {count:,}: {why}" for why, count in (+corpus.left_out).items())
        raise ValueError(
            f"Only {len(choosing) + len(held_out)} usable positions, of "
            f"{corpus.counts['searched']:,} searched, are too few to choose on and to report. "
            f"In a new folder, give more games, or evaluations that cover them. "
            f"Candidates left out:{reasons or ' none'}"
        )


def _features_by_square(features: ThreatFeatures) -> dict[str, dict[str, float]]:
    return {
        chess.square_name(square): {
            "feature": int(features.by_square[square]),
            "auc_on_choosing": float(features.auc[square]),
        }
        for square in np.flatnonzero(features.by_square != NO_FEATURE).tolist()
    }


def _steering(
    boosting: Boosting, choosing: Cases, held_out: Cases, settings: Settings
) -> dict[str, Any]:
    effects = {"feature": boosting.feature, "random": boosting.random}
    return {
        "n_positions": len(held_out),
        "n_games": len(set(held_out.positions.game)),
        "n_choosing_positions": len(choosing),
        "strength": boosting.strength,
        **{name: effect.headline(boosting.strength) for name, effect in effects.items()},
        "by_strength": [
            {"strength": strength}
            | {name: effect.headline(strength) for name, effect in effects.items()}
            for strength in settings.strengths
        ],
    }
