"""What the experiments share. Each part is made when one of them first asks for it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import maialens as ml
from maialens.cluster import Cluster
from maialens.files import PathLike
from maialens.paper import protocols
from maialens.paper.autoencoders import Autoencoders
from maialens.paper.cases import Cases
from maialens.paper.readers import NO_FEATURE, Readers, Readings
from maialens.paper.samples import Samples
from maialens.paper.search import RECURS, Search
from maialens.paper.settings import Settings
from maialens.paper.sources import Sources, maia1_files
from maialens.paper.steering import Steering

SEARCH_RECORD = "search.json"
OUTPUTS = ("saes", "activations", "checkpoints", "untrained", SEARCH_RECORD)
"""The intermediate files that experiments share."""
SELF_CONTAINED = {"levels", "maia1"}
"""The experiments that use none of those."""
MIN_GAMES = 5
"""Fewer games with a case than this, in either part, give no usable choice or interval."""


class TooFewCasesError(ValueError):
    """The games hold too few positions of the kind that the steering experiments need."""


class Study:
    """The model, data and settings of one reproduction, and what is derived from them."""

    def __init__(
        self,
        out: PathLike,
        model: PathLike = "mini",
        games: str | Path | Sequence[PathLike] = (),
        evals: PathLike | None = None,
        *,
        settings: Settings | None = None,
        maia1: PathLike | None = None,
        device: str | None = None,
        cluster: Cluster | None = None,
        **read_options: Any,
    ) -> None:
        """The arguments are those of `reproduce`. Whatever is missing is an error at once."""
        given = settings or Settings()
        seeded = {name: replace(getattr(given, name), seed=given.seed) for name in ("sae", "grid")}
        self.settings, self.folder = replace(given, **seeded), Path(out).expanduser()
        files = [games] if isinstance(games, str | Path) else games
        if given.strict:
            read_options = _strictly(files, read_options)
        self.sources = Sources(files, evals, read_options, given.engine_depth)
        self.maia1, self.cluster = maia1_files(maia1), cluster
        self.model = ml.HookedMaia.from_pretrained(model, device)
        if given.strict and not read_options.get("speed"):
            self.sources.read_options["speed"] = "blitz" if self.model.name == "blitz" else "rapid"
        self.samples = Samples(self.sources, self.settings)
        hooks = protocols.sites(given.protocol, self.model.cfg.n_layers)
        self.trained = Autoencoders(self.model, hooks, self.samples, self.folder, cluster)
        self.left_out: Counter[str] = Counter()
        """Cases that the search found, and that cannot be used."""

    @property
    def made_by(self) -> dict[str, Any]:
        """Everything that decides the results, besides the code."""
        return {"model": self.model.fingerprint, **self.sources.identity(), **asdict(self.settings)}

    @cached_property
    def untrained(self) -> Autoencoders:
        """The same network with the weights that it might have started from."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            model = ml.HookedMaia(self.model.cfg).to(self.model.device)
        model.name, folder = "untrained", self.folder / "untrained"
        return Autoencoders(model, self.trained.hooks[-1:], self.samples, folder, self.cluster)

    @cached_property
    def readers(self) -> Readers:
        """For each concept, the best feature and its rivals, picked on the training games."""
        positions = self.samples.for_saes[0][: self.settings.n_choosing_positions]
        return Readers(self.trained, self.untrained, positions)

    @cached_property
    def held_out_readings(self) -> Readings:
        """The values that `readers` take on the held-out positions."""
        return self.readers.read(self.samples.held_out)

    @cached_property
    def search(self) -> Search:
        """The search for cases: threats that the model answers only from some level up."""
        return Search(self.model, self.samples, self.folder / SEARCH_RECORD)

    @cached_property
    def cases(self) -> tuple[Cases, Cases]:
        """The cases of the training games, and those of the held-out games."""
        found = self.search.cases()
        held_out = self.samples.is_held_out(found.positions)
        new = self.samples.is_new(found.positions)
        self.left_out[RECURS] = int((held_out & ~new).sum())
        return self._enough(found[~held_out], found[held_out & new])

    @cached_property
    def steering(self) -> Steering:
        """The steering of those cases whose threatened square has a feature."""
        usable = [part[self.readers.feature[part.square] != NO_FEATURE] for part in self.cases]
        n_lost = sum(map(len, self.cases)) - sum(map(len, usable))
        self.left_out["too few examples to choose the square's feature"] = n_lost
        cases = self._enough(*usable)
        return Steering(self.model, self.trained.last, self.readers, cases, self.settings)

    @cached_property
    def evaluated(self) -> tuple[ml.Positions, list[ml.Evaluation]]:
        """The part of the uniform sample that has evaluations, as bare boards."""
        sample = self.samples.uniform.without_history()
        found = self.sources.evaluate(sample, uniform=True)
        return sample[[one is not None for one in found]], [one for one in found if one]

    def _enough(self, choosing: Cases, held_out: Cases) -> tuple[Cases, Cases]:
        if min(len(set(cases.positions.game)) for cases in (choosing, held_out)) < MIN_GAMES:
            left_out = self.search.left_out + self.left_out
            reasons = "".join(f"\n  {count:,}: {why}" for why, count in left_out.items())
            raise TooFewCasesError(
                f"Only {len(choosing) + len(held_out)} usable positions, of "
                f"{self.search.counts['searched']:,} searched, are too few to choose on and to "
                f"report. Give more games, or evaluations that cover them. "
                f"Candidates left out:{reasons or ' none'}"
            )
        return choosing, held_out


def _strictly(files: Sequence[PathLike], options: dict[str, Any]) -> dict[str, Any]:
    if not files:
        raise ValueError(
            "The paper's sizes need Maia-2's filter, and so Lichess's monthly dumps, which have "
            "clocks. Name them with --games."
        )
    if options.get("filter", "default") is None:
        raise ValueError("The paper's sizes use Maia-2's filter. Leave out --filter.")
    return options | {"filter": "maia2", "balance": True}
