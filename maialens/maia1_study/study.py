"""What the experiments share: the nine networks, their dictionaries, and examples of concepts."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import maialens as ml
from maialens.maia1_study.concepts import Examples
from maialens.maia1_study.settings import Settings
from maialens.reports import Numbers, PathLike
from maialens.reports.chess_study.maia1_networks import maia1_networks
from maialens.reports.chess_study.study import SEARCH_RECORD, ChessStudy

DICTIONARIES = "dictionaries"
OUTPUTS = (SEARCH_RECORD, DICTIONARIES)
"""The files that experiments keep for each other."""


class Networks(dict[int, ml.ChessModel]):
    """The networks by their ratings. They stand where the first paper has one model's levels."""

    name = "Maia-1"

    @property
    def fingerprint(self) -> str:
        """A hash of all their weights."""
        joined = "".join(network.fingerprint for network in self.values())
        return hashlib.sha256(joined.encode()).hexdigest()[:16]


class Study(ChessStudy):
    """The networks, the data and the settings. Each further part is made when it is first used."""

    model: Any

    def __init__(self, *arguments: Any) -> None:
        """The arguments are those of `ChessStudy`, with the networks' folder for the model."""
        super().__init__(*arguments)
        self.networks: Networks = self.model
        self.weak, self.strong = (
            self.networks[min(self.networks)],
            self.networks[max(self.networks)],
        )

    def load(self, model: PathLike | None, device: str | None) -> Any:
        """Returns the nine networks. They get the games' histories, as they did in training."""
        return Networks(maia1_networks(model, device))

    @property
    def settings(self) -> Settings:
        """The sizes and choices."""
        assert isinstance(self.samples.settings, Settings)
        return self.samples.settings

    @cached_property
    def dictionaries(self) -> list[ml.compare.Crosscoder]:
        """The crosscoders, each from its own seed. The first one's features have names."""
        folders = [self.folder / DICTIONARIES / str(n) for n in range(self.settings.n_saes)]
        if missing := {n: folder for n, folder in enumerate(folders) if not folder.exists()}:
            self._train(missing)
        return [ml.compare.Crosscoder.load(folder, self.weak.device) for folder in folders]

    @cached_property
    def training_examples(self) -> Examples:
        """The squares of the training games on which features are picked and probes are fitted."""
        positions = self.samples.training[: self.settings.n_choosing_positions]
        return Examples(self.networks, self.settings.hook, positions)

    def description(self, feature: int) -> Numbers:
        """Say where a feature of the first dictionary fires.

        Args:
            feature: Its index.

        Returns:
            The `feature`, and its best `rule` with that rule's `precision` and `recall`.
        """
        found = self._rules.reindex([feature]).fillna({"rule": ""}).loc[feature]
        return {"feature": feature, **found[["rule", "precision", "recall"]]}

    @cached_property
    def _rules(self) -> pd.DataFrame:
        return self._name_features(self.dictionaries[0])

    def _name_features(self, dictionary: ml.compare.Crosscoder) -> pd.DataFrame:
        # In the network of middle rating, which favours neither end.
        middle = sorted(self.networks)[len(self.networks) // 2]
        positions = self.samples.training[: self.settings.n_choosing_positions]
        return ml.name_features(self.networks[middle], dictionary[middle], positions)

    def _train(self, folders: dict[int, Path]) -> None:
        settings, hook = self.settings, self.settings.hook
        positions = self.samples.training[: settings.n_dictionary_positions]
        activations = {
            elo: ml.collect(network, positions, hook, pooled=False, dtype=torch.float16)[hook]
            for elo, network in self.networks.items()
        }
        for repeat, folder in folders.items():
            cfg = replace(settings.sae, seed=settings.seed * settings.n_saes + repeat)
            dictionary = ml.train_crosscoder(activations, cfg, device=self.weak.device)
            if repeat == 0:
                self._name_features(dictionary)
            dictionary.save(folder)
