"""Reading as many games as the experiment needs, and splitting them before anything is learned."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maialens import (
    Evaluation,
    HookedMaia,
    Positions,
    Stockfish,
    bundled_evaluations,
    bundled_games,
    read_evaluations,
)
from maialens.files import sample_digest
from maialens.paper.cases import Cases, candidates, select_cases, with_threats
from maialens.paper.settings import Settings
from maialens.progress import progress_bar


class Sources:
    """The games, and where best moves come from. Whatever is missing is an error at once."""

    def __init__(self, games: Sequence[Path], evals: Path | None, elo: float | None) -> None:
        self.bundled, self.elo = not games, elo
        self.games = list(games) or [bundled_games()]
        self.evals = evals or (bundled_evaluations() if self.bundled else None)
        for path in filter(None, [*self.games, self.evals]):
            if not path.is_file():
                raise FileNotFoundError(f"There is no file {path}.")
        try:
            self.engine = None if self.evals else Stockfish()
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"Best moves for these games need --evals or an engine. {error}"
            ) from None

    def evaluate(self, positions: Positions) -> Sequence[Evaluation | None]:
        if self.engine:
            return self.engine.evaluate(positions, progress=False)
        return read_evaluations(str(self.evals), positions)

    def describe(self) -> dict[str, str]:
        games, best_moves = ", ".join(path.name for path in self.games), str(self.engine or "")
        if self.evals == bundled_evaluations():
            best_moves = "the bundled Stockfish evaluations"
        elif self.evals:
            best_moves = self.evals.name
        return {
            "games": "the bundled games, which mini played against itself"
            if self.bundled
            else games,
            "best_moves": best_moves,
        }

    def identity(self) -> dict[str, object]:
        return {
            "games": [sample_digest(path) for path in self.games],
            "best_moves": sample_digest(self.evals) if self.evals else str(self.engine),
            "elo": self.elo,
        }


@dataclass(frozen=True)
class Corpus:
    choosing: Positions
    """Positions of all kinds from the games on which things may be chosen."""
    choosing_cases: Cases
    held_out_cases: Cases
    counts: dict[str, int]
    """Positions at each step of the search."""
    left_out: dict[str, int]
    """Candidates that the filters removed, by reason."""
    read_report: str


def gather(model: HookedMaia, sources: Sources, settings: Settings) -> Corpus:
    def is_held_out(positions: Positions) -> np.ndarray:
        return (
            positions.part(settings.choosing_share, 1 - settings.choosing_share, seed=settings.seed)
            == 1
        )

    counts: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    choosing: list[Positions] = []
    waiting: list[Positions] = []
    cases: list[Cases] = []
    seen: set[str] = set()

    def judge_waiting() -> int:
        positions = Positions.concat(waiting)
        waiting.clear()
        # Openings recur from game to game, and one board must not be both chosen on and reported.
        is_new = [not (key in seen or seen.add(key)) for key in positions.epds]
        left_out["the same board as an earlier one"] += is_new.count(False)
        positions = positions[is_new]
        cases.append(select_cases(model, positions, sources.evaluate(positions), left_out))
        return int(is_held_out(cases[-1].positions).sum())

    n_found = 0
    stream = Positions.stream(
        sources.games, elo=sources.elo, max_positions=settings.max_positions, progress=False
    )
    with progress_bar("Finding transitional positions", settings.n_cases, "position") as bar:
        for chunk in stream:
            if (n_wanted := settings.n_sae_positions - sum(map(len, choosing))) > 0:
                choosing.append(chunk[~is_held_out(chunk)][:n_wanted])
            if n_found < settings.n_cases:
                threatened = with_threats(chunk)
                waiting.append(candidates(model, threatened))
                counts.update(
                    searched=len(chunk), threatened=len(threatened), candidates=len(waiting[-1])
                )
                # A file is read through for each lot, so lots double in size.
                if sources.engine or 2 * sum(map(len, waiting)) >= counts["candidates"]:
                    n_found += judge_waiting()
                bar.update(min(n_found, settings.n_cases) - bar.n)
            if n_found >= settings.n_cases and sum(map(len, choosing)) == settings.n_sae_positions:
                break
        if waiting:
            judge_waiting()
    found = Cases.concat(cases)
    held_out = is_held_out(found.positions)
    return Corpus(
        Positions.concat(choosing),
        found[~held_out],
        found[held_out],
        dict(counts),
        dict(+left_out),
        str(chunk.report),
    )
