"""What a study of a chess network starts from: a model, games, and the cases in them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

import maialens as ml
from maialens.reports import PathLike, without_later_defaults
from maialens.reports.chess_study.intervention_set import InterventionSet
from maialens.reports.chess_study.samples import Samples
from maialens.reports.chess_study.search import RECURS, Filters, Search
from maialens.reports.chess_study.settings import CommonSettings
from maialens.reports.chess_study.sources import Sources

SEARCH_RECORD = "search.json"
MIN_GAMES = 5
"""Fewer games with a case than this, in either split, give no usable strength or interval."""


class TooFewCasesError(ValueError):
    """The games hold too few positions of the kind that the steering experiments need."""


class Split(NamedTuple):
    """The intervention set, split by game."""

    training: InterventionSet
    """The cases on which the strength is picked."""
    held_out: InterventionSet
    """The cases that are reported."""
    left_out: Counter[str]
    """How many of the search's candidates are in neither, by reason."""


class ChessStudy:
    """The model, the data and the settings. Each further part is made when it is first used."""

    def __init__(
        self,
        out: PathLike,
        model: PathLike,
        games: str | Path | Sequence[PathLike],
        evals: PathLike | None,
        settings: CommonSettings,
        device: str | None,
        read_options: dict[str, Any],
    ) -> None:
        """The arguments are those of `reproduce`. A missing file is an error at once."""
        self.folder = Path(out).expanduser()
        files = [games] if isinstance(games, str | Path) else games
        if settings.strict:
            read_options = _with_maia2s_filter(files, read_options)
        self.sources = Sources(files, evals, read_options, settings.engine_depth)
        self.model = self.load(model, device)
        if settings.strict and not read_options.get("speed"):
            self.sources.read_options["speed"] = "blitz" if self.model.name == "blitz" else "rapid"
        self.samples = Samples(self.sources, settings)

    def load(self, model: PathLike, device: str | None) -> ml.ChessModel:
        """Returns the model, which must be one that takes ratings."""
        found = ml.load_model(model, device)
        if not (isinstance(found, ml.ChessModel) and found.takes_ratings):
            raise ValueError(
                f"The paper is about what a rating changes, and {found.name} takes none. "
                "Use a Maia-2 or a Maia-3, such as mini or maia3-mini. For Maia-1, run "
                "`maialens reproduce maia1`."
            )
        # The papers are about boards alone, and evaluations know no history.
        self.sources.drops_history = found.reads_history
        return found

    @property
    def made_by(self) -> dict[str, Any]:
        """Everything that decides the results, besides the code."""
        settings = without_later_defaults(asdict(self.samples.settings))
        return {"model": self.model.fingerprint, **self.sources.identity(), **settings}

    @property
    def filters(self) -> Filters:
        """What makes a position a case."""
        return Filters()

    @cached_property
    def search(self) -> Search:
        """The search for cases."""
        return Search(self.model, self.samples, self.folder / SEARCH_RECORD, self.filters)

    def search_first(self) -> None:
        """Search for cases now, so that games with too few are refused before any training.

        The search's record is then removed, so that the folder can be used with other games.
        """
        try:
            _ = self.found_cases
        except TooFewCasesError:
            (self.folder / SEARCH_RECORD).unlink()
            raise

    @cached_property
    def found_cases(self) -> Split:
        """The cases that the search finds, without held-out ones whose boards train the SAEs."""
        found = self.search.cases()
        held_out = self.samples.is_held_out(found.positions)
        new = self.samples.is_new(found.positions)
        left_out = self.search.left_out + Counter({RECURS: int((held_out & ~new).sum())})
        return self._enough(Split(found[~held_out], found[held_out & new], left_out))

    @cached_property
    def untrained(self) -> ml.ChessModel:
        """A network of the model's architecture, with random weights."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.samples.settings.seed)
            model = type(self.model)(self.model.cfg).to(self.model.device)
        model.name = "untrained"
        return model

    @cached_property
    def evaluated(self) -> tuple[ml.Positions, list[ml.Evaluation]]:
        """The part of the uniform sample that has evaluations, as bare boards."""
        sample = self.samples.uniform.without_history()
        found = self.sources.evaluate(sample, self.samples.stream(), uniform=True)
        return sample[[one is not None for one in found]], [one for one in found if one]

    def _enough(self, split: Split) -> Split:
        parts = split.training, split.held_out
        if min(len(set(cases.positions.game)) for cases in parts) < MIN_GAMES:
            reasons = "".join(f"\n  {count:,}: {why}" for why, count in split.left_out.items())
            raise TooFewCasesError(
                f"Only {sum(map(len, parts))} usable positions, of "
                f"{self.search.counts['searched']:,} searched, are too few to choose on and to "
                f"report. Give more games, or evaluations that cover them. "
                f"Candidates left out:{reasons or ' none'}"
            )
        return split


def _with_maia2s_filter(files: Sequence[PathLike], options: dict[str, Any]) -> dict[str, Any]:
    if not files:
        raise ValueError(
            "The paper's sizes need Maia-2's filter, and so Lichess's monthly dumps, which have "
            "clocks. Name them with --games."
        )
    if options.get("filter", "default") is None:
        raise ValueError("The paper's sizes use Maia-2's filter. Leave out --filter.")
    return options | {"filter": "maia2", "balance": True}
