"""Reading games until the intervention set is large enough. What is found is saved as it goes."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maialens import ChessModel, Positions
from maialens.reports import Numbers, progress_bar, read_json, write_json
from maialens.reports.chess_study.intervention_set import (
    InterventionSet,
    candidates,
    select_cases,
    with_threats,
)
from maialens.reports.chess_study.samples import Samples

RECURS = "the same board as another"
_SEARCHED_AT_ONCE = 4096


class Filters(NamedTuple):
    """The three steps that decide what is a case, from the fastest to the slowest."""

    by_board: Callable[[Positions], Positions] = with_threats
    """Keeps the positions whose boards could be cases."""
    by_model: Callable[[ChessModel, Positions], Positions] = candidates
    """Keeps those of them that the engine should be asked about."""
    by_engine: Callable[..., InterventionSet] = select_cases
    """Keeps the cases. It is called as `select_cases` is."""


class Search:
    """A search for cases that resumes where it stopped.

    Args:
        model: The model whose moves decide what is a case.
        samples: The games, their split and the settings.
        record: The JSON file that keeps what has been found.
        filters: What a case is.
    """

    def __init__(self, model: ChessModel, samples: Samples, record: Path, filters: Filters) -> None:
        self._model, self._samples, self._record, self._filters = model, samples, record, filters
        state = read_json(record) if record.exists() else {}
        self.counts: Counter[str] = Counter(state.get("counts"))
        """How many positions were `searched`, passed by their boards (`threatened`), and were
        `candidates`."""
        self.left_out: Counter[str] = Counter(state.get("left_out"))
        """How many candidates did not become cases, by reason."""
        self.read_report: str | None = state.get("read_report")
        """What was read from the files and what was skipped, or `None` until the search is over."""
        self._n_parts: int = state.get("n_parts", 0)
        self._seen = dict.fromkeys(state.get("seen", ()))
        self._rows: list[Numbers] = state.get("cases", [])
        self._n_held_out = self._count_held_out(InterventionSet.from_rows(self._rows))

    def cases(self) -> InterventionSet:
        """Returns the cases of all games, after finishing the search if need be."""
        if self.read_report is None:
            self._gather()
        return InterventionSet.from_rows(self._rows)

    def _gather(self) -> None:
        n_wanted, chunks = self._samples.settings.n_cases, self._samples.read()
        parts = (part for chunk in chunks for part in chunk.batches(_SEARCHED_AT_ONCE))
        with progress_bar("Finding transitional positions", n_wanted, "position") as bar:
            for index, part in enumerate(parts):
                if index == self._n_parts:
                    self._search(part)
                if index + 1 == self._n_parts and self._n_held_out >= n_wanted:
                    break
                bar.set_postfix(searched=f"{self.counts['searched']:,}", refresh=False)
                bar.update(min(self._n_held_out, n_wanted) - bar.n)
            self.read_report = str(part.report)
            self._save()
            bar.update(min(self._n_held_out, n_wanted) - bar.n)

    def _search(self, positions: Positions) -> None:
        threatened = self._filters.by_board(positions)
        found = self._filters.by_model(self._model, threatened)
        self.counts.update(
            searched=len(positions), threatened=len(threatened), candidates=len(found)
        )
        new_rows = []
        for row, epd in enumerate(found.epds):
            if epd not in self._seen:
                self._seen[epd] = None
                new_rows.append(row)
        self.left_out[RECURS] += len(found) - len(new_rows)
        if new_rows:
            self._judge(found[new_rows])
        self._n_parts += 1
        self._save()

    def _judge(self, positions: Positions) -> None:
        evaluations = self._samples.sources.evaluate(positions, self._samples.stream())
        known = [evaluation for evaluation in evaluations if evaluation]
        self.left_out["no evaluation"] += len(evaluations) - len(known)
        if known:
            positions = positions[[evaluation is not None for evaluation in evaluations]]
            cases = self._filters.by_engine(self._model, positions, known, self.left_out)
            self._rows += cases.to_rows()
            self._n_held_out += self._count_held_out(cases)

    def _save(self) -> None:
        state = {"counts": self.counts, "left_out": self.left_out, "n_parts": self._n_parts}
        state |= {"read_report": self.read_report, "seen": list(self._seen), "cases": self._rows}
        write_json(self._record, state)

    def _count_held_out(self, cases: InterventionSet) -> int:
        return int(np.sum(self._samples.is_held_out(cases.positions)))
