"""Reading as many games as the experiment needs, and splitting them before anything is learned."""

from collections import Counter
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from maialens import HookedMaia, Positions
from maialens.paper.cases import Cases, candidates, select_cases, with_threats
from maialens.paper.settings import Settings
from maialens.paper.sources import Sources
from maialens.progress import progress_bar

_SEARCHED_AT_ONCE = 4096
_RECURS = "the same board as another"


class Corpus:
    """Reads until there are enough positions for the SAEs, and enough held-out cases."""

    choosing: Positions
    """Positions of all kinds, from the games on which things may be chosen."""
    choosing_cases: Cases
    held_out_cases: Cases
    read_report: str

    def __init__(self, model: HookedMaia, sources: Sources, settings: Settings) -> None:
        self._model, self._sources, self._settings = model, sources, settings
        self.counts: Counter[str] = Counter()
        """Positions at each step of the search."""
        self.left_out: Counter[str] = Counter()
        """Candidates that did not become cases, by reason."""
        self._waiting: list[Positions] = []
        self._cases: list[Cases] = []
        self._seen: set[str] = set()
        self._n_held_out = 0
        self._gather()

    def _gather(self) -> None:
        settings, choosing = self._settings, []
        n_wanted = settings.n_sae_positions
        chunks = self._sources.stream(settings.max_positions)
        with progress_bar("Finding transitional positions", settings.n_cases, "position") as bar:
            for part in (part for chunk in chunks for part in chunk.batches(_SEARCHED_AT_ONCE)):
                if n_wanted:
                    choosing.append(part[~self._is_held_out(part)][:n_wanted])
                    n_wanted -= len(choosing[-1])
                if self._n_held_out < settings.n_cases:
                    self._search(part)
                    bar.set_postfix(searched=f"{self.counts['searched']:,}", refresh=False)
                    bar.update(min(self._n_held_out, settings.n_cases) - bar.n)
                elif not n_wanted:
                    break
            self._judge_waiting()
            bar.update(min(self._n_held_out, settings.n_cases) - bar.n)
        cases = Cases.concat(self._cases)
        held_out = self._is_held_out(cases.positions)
        self.choosing, self.read_report = Positions.concat(choosing), str(part.report)
        # Openings recur from game to game, and no board may be both chosen on and reported.
        recurs = held_out & cases.positions.isin(self.choosing)
        self.left_out[_RECURS] += int(recurs.sum())
        self.choosing_cases, self.held_out_cases = cases[~held_out], cases[held_out & ~recurs]

    def _search(self, positions: Positions) -> None:
        threatened = with_threats(positions)
        found = candidates(self._model, threatened)
        self.counts.update(
            searched=len(positions), threatened=len(threatened), candidates=len(found)
        )
        new_rows = []
        for row, epd in enumerate(found.epds):
            if epd not in self._seen:
                self._seen.add(epd)
                new_rows.append(row)
        self.left_out[_RECURS] += len(found) - len(new_rows)
        self._waiting.append(found[new_rows])
        # A file of evaluations is read through for each lot, so those lots double in size.
        from_file = isinstance(self._sources.best_moves, Path)
        if not from_file or 2 * sum(map(len, self._waiting)) >= len(self._seen):
            self._judge_waiting()

    def _judge_waiting(self) -> None:
        if self._waiting:
            positions, self._waiting = Positions.concat(self._waiting), []
            cases = select_cases(
                self._model, positions, self._sources.evaluate(positions), self.left_out
            )
            self._cases.append(cases)
            self._n_held_out += int(self._is_held_out(cases.positions).sum())

    def _is_held_out(self, positions: Positions) -> Bool[np.ndarray, " position"]:
        share = self._settings.choosing_share
        return positions.part(share, 1 - share, seed=self._settings.seed) == 1
