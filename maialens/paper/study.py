"""What the experiments share. Each part is made when one of them first asks for it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from sae_lens import SAE
from torch import nn

import maialens as ml
from maialens.paper import protocols
from maialens.paper.autoencoders import Autoencoders
from maialens.paper.concept_detectors import (
    NO_FEATURE,
    SQUARE_COLUMNS,
    Examples,
    Scores,
    examples_of,
    fit_detectors,
)
from maialens.paper.effects import Effects, pick_strength
from maialens.paper.intervention_set import InterventionSet
from maialens.paper.samples import Samples
from maialens.paper.search import RECURS, Search
from maialens.paper.settings import Settings
from maialens.paper.sources import Sources, maia1_files
from maialens.paper.steering import Steering
from maialens.reports import PathLike

SEARCH_RECORD = "search.json"
OUTPUTS = ("saes", "activations", "checkpoints", "untrained", SEARCH_RECORD)
"""The intermediate files that experiments share."""
SELF_CONTAINED = {"levels", "maia1"}
"""The experiments that use none of those."""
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
        cluster: ml.Cluster | None = None,
        **read_options: Any,
    ) -> None:
        """The arguments are those of `reproduce`. Whatever is missing is an error at once."""
        given = settings or Settings()
        seeded = {name: replace(getattr(given, name), seed=given.seed) for name in ("sae", "grid")}
        self.settings, self.folder = replace(given, **seeded), Path(out).expanduser()
        files = [games] if isinstance(games, str | Path) else games
        if given.strict:
            read_options = _with_maia2s_filter(files, read_options)
        self.sources = Sources(files, evals, read_options, given.engine_depth)
        self.maia1, self.cluster = maia1_files(maia1), cluster
        self.model = _rated_chess_model(model, device)
        # The paper is about boards alone, and its cases are stored as FENs.
        self.sources.drops_history = self.model.reads_history
        if given.strict and not read_options.get("speed"):
            self.sources.read_options["speed"] = "blitz" if self.model.name == "blitz" else "rapid"
        self.samples = Samples(self.sources, self.settings)
        hooks = protocols.sites(given.protocol, self.model.cfg.n_layers)
        self.autoencoders = Autoencoders(self.model, hooks, self.samples, self.folder, cluster)

    @property
    def made_by(self) -> dict[str, Any]:
        """Everything that decides the results, besides the code."""
        return {"model": self.model.fingerprint, **self.sources.identity(), **asdict(self.settings)}

    @cached_property
    def sae(self) -> SAE:
        """The SAE of the last block, whose features are scored and steered."""
        return self.autoencoders.sae(self.autoencoders.hooks[-1])

    @cached_property
    def training_examples(self) -> Examples:
        """The positions on which features are picked and the probe is fitted."""
        positions = self.samples.for_saes["training"][: self.settings.n_choosing_positions]
        return examples_of(
            self.model, self.sae, positions, self.autoencoders.activations("training")
        )

    @cached_property
    def best_feature(self) -> Int[np.ndarray, " concept"]:
        """Each concept's feature with the highest AUC on the training examples, or `NO_FEATURE`."""
        return ml.best_features(self.training_examples.features, self.training_examples.labels)

    @cached_property
    def probe(self) -> nn.Sequential:
        """A linear probe for all the concepts, fitted to the training examples."""
        examples = self.training_examples
        return ml.fit_probe(examples.vectors.to(self.model.device), examples.labels).cpu()

    @cached_property
    def detect(self) -> Callable[[Examples], Scores]:
        """The function that scores examples by each concept's best feature and its baselines."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            model = type(self.model)(self.model.cfg).to(self.model.device)
        model.name, hooks = "untrained", self.autoencoders.hooks[-1:]
        untrained = Autoencoders(model, hooks, self.samples, self.folder / model.name, self.cluster)
        return fit_detectors(self.training_examples, self.best_feature, self.probe, untrained)

    @cached_property
    def held_out_scored(self) -> tuple[Examples, Scores]:
        """The held-out positions of all kinds, and their scores from `detect`."""
        examples = examples_of(self.model, self.sae, self.samples.held_out)
        return examples, self.detect(examples)

    @cached_property
    def search(self) -> Search:
        """The search for cases: threats that the model answers only from some level up."""
        return Search(self.model, self.samples, self.folder / SEARCH_RECORD)

    @cached_property
    def found_cases(self) -> Split:
        """The cases that the search finds, less held-out boards that the SAEs are trained on."""
        found = self.search.cases()
        held_out = self.samples.is_held_out(found.positions)
        new = self.samples.is_new(found.positions)
        left_out = self.search.left_out + Counter({RECURS: int((held_out & ~new).sum())})
        return self._enough(Split(found[~held_out], found[held_out & new], left_out))

    @cached_property
    def cases(self) -> Split:
        """The cases that are steered: those whose threatened square has a feature."""
        found, left_out = self.found_cases[:2], self.found_cases.left_out
        feature = self.steering.feature
        training, held_out = (part[feature[part.square] != NO_FEATURE] for part in found)
        n_lost = sum(map(len, found)) - len(training) - len(held_out)
        left_out = left_out + Counter({"too few examples to choose the square's feature": n_lost})
        return self._enough(Split(training, held_out, left_out))

    @cached_property
    def steering(self) -> Steering:
        """The steering of the model by each square's best feature."""
        feature = self.best_feature[SQUARE_COLUMNS]
        return Steering(self.model, self.sae, self.settings.protocol, feature)

    @cached_property
    def strength(self) -> float:
        """The strength at which steering is reported. It is picked on the training games."""
        rates = self.steering.by_features(self.cases.training, self.settings.strengths)
        return pick_strength(Effects.of(rates).shift.sel(run=0))

    @cached_property
    def evaluated(self) -> tuple[ml.Positions, list[ml.Evaluation]]:
        """The part of the uniform sample that has evaluations, as bare boards."""
        sample = self.samples.uniform.without_history()
        found = self.sources.evaluate(sample, uniform=True)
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


def _rated_chess_model(name: PathLike, device: str | None) -> ml.ChessModel:
    model = ml.load_model(name, device)
    if not (isinstance(model, ml.ChessModel) and model.takes_ratings):
        raise ValueError(
            f"The paper is about what a rating changes, and {model.name} takes none. "
            "Use a Maia-2 or a Maia-3, such as mini or maia3-mini."
        )
    return model


def _with_maia2s_filter(files: Sequence[PathLike], options: dict[str, Any]) -> dict[str, Any]:
    if not files:
        raise ValueError(
            "The paper's sizes need Maia-2's filter, and so Lichess's monthly dumps, which have "
            "clocks. Name them with --games."
        )
    if options.get("filter", "default") is None:
        raise ValueError("The paper's sizes use Maia-2's filter. Leave out --filter.")
    return options | {"filter": "maia2", "balance": True}
