"""One dictionary for several networks, and what it shows of their differences."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from maialens.analysis.ablation import ablate
from maialens.analysis.sweeps import Model
from maialens.compare.moments import Layers
from maialens.hooks.contract import Inputs, join
from maialens.hooks.saes import FEATURES_AT_ONCE, SAE, feature_names, reads_at
from maialens.hooks.torch_settings import own_settings
from maialens.hooks.units import unit_indices
from maialens.measure import metrics
from maialens.measure.metrics import MetricLike
from maialens.measure.recording import about_call
from maialens.measure.result import Result
from maialens.plumbing.files import PathLike, atomic
from maialens.sae.activations import Activations, Origin
from maialens.sae.config import SAETraining
from maialens.sae.crosscoding import Key, joint_features, train_jointly
from maialens.sae.saved import load_sae, require_unused, save_sae
from maialens.sae.training import Device

_JOINT = "joint"
_LEAD_OF_AN_OWN_FEATURE = 0.5


@dataclass(frozen=True, repr=False)
class Differences:
    """How each network has each feature of a crosscoder. Both results have the axes `network` and
    `feature`."""

    detected: Result
    """The share of the shared feature's variance that the network's own encoder recovers. It is 1
    for a perfect match, about 0 or below for a network that lacks the feature, and undefined for a
    feature that was never active."""
    effect: Result
    """The metric with the feature set to zero in that network. By default it is the KL divergence
    from the unedited policy."""

    def only_in(self, key: Hashable) -> list[int]:
        """Find the features that one network has and all the others lack.

        Args:
            key: The network.

        Returns:
            The features for which its `detected` is above 0.5, and above every other network's by
            more than 0.5, both at the low end of the 95% interval.
        """
        own, keys = self.detected.sel(network=key), self.detected.data["network"].values
        leads = [own - self.detected.sel(network=other) for other in keys if other != key]
        lowest = np.min([lead.interval()[0] for lead in (own, *leads)], axis=0)
        return own.data["feature"].values[lowest > _LEAD_OF_AN_OWN_FEATURE].tolist()

    def to_frame(self) -> pd.DataFrame:
        """Returns the means, with a row for each feature. `frame["effect"]` and `frame["detected"]`
        have a column for each network."""
        means = {"detected": self.detected.mean(), "effect": self.effect.change().mean()}
        return pd.concat({name: mean.to_pandas().T for name, mean in means.items()}, axis=1)

    def __repr__(self) -> str:
        medians = self.to_frame().median().unstack(0).to_string(float_format="{:.3g}".format)
        return (
            f"Differences in {self.detected.data.sizes['feature']:,} features. Medians:\n{medians}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Crosscoder(Mapping[Key, SAE]):
    """An ordinary SAE for each of several networks, by its key. Feature i is the same in all."""

    saes: Mapping[Key, SAE]
    """Each reads and writes its own network alone."""
    joint: SAE
    """The SAE that defines the shared features. It reads the networks' activations side by side,
    each divided by the `spread` in its own SAE's metadata, and so attaches to no model."""

    def __post_init__(self) -> None:
        # One dict of names, so that a feature that is named in one network is named in all.
        names, *others = map(feature_names, self.values())
        if all(other == names for other in others):
            for sae in self.values():
                sae.cfg.metadata.feature_names = names

    @property
    def recovery(self) -> pd.DataFrame:
        """How well each network's own encoder recovers each shared feature, with a row for each
        feature and a column for each key. It is `compare`'s `detected`, on training data."""
        columns = {key: sae.cfg.metadata.recovery for key, sae in self.items()}
        return pd.DataFrame(columns, dtype=float).rename_axis(index="feature", columns="network")

    def __getitem__(self, key: Key) -> SAE:
        return self.saes[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.saes)

    def __len__(self) -> int:
        return len(self.saes)

    def __repr__(self) -> str:
        return f"Crosscoder({self.joint.cfg.d_sae:,} features, for {list(self)})"

    @own_settings()
    def compare(
        self,
        models: Model | Mapping[Key, Model],
        positions: Inputs | Mapping[Key, Inputs],
        metric: MetricLike = None,
        *,
        features: Sequence[int | str] | None = None,
    ) -> Differences:
        """Measure how well each network detects each feature, and how much its move depends on it.

        The length of a decoder row says neither: networks that all detect a feature may write it at
        very different lengths.

        Args:
            models: The networks, by the crosscoder's keys, or one model for all keys.
            positions: Positions from games that the crosscoder was not trained on, or the same
                boards for each key. If each key was collected at a rating of its own, it is run at
                that rating.
            metric: What to measure with a feature removed. By default the KL divergence.
            features: The indices or names of the features to compare. By default all.

        Returns:
            The two measures for each network and feature, with intervals by game.
        """
        networks = self._by_key(models, "models")
        inputs = self._inputs_by_key(networks, positions)
        layers = {key: _layer(networks[key], inputs[key], sae) for key, sae in self.items()}
        batches = {key: layer.batch for key, layer in layers.items()}
        first = next(iter(self))
        wanted = range(self.joint.cfg.d_sae) if features is None else features
        chosen = unit_indices(self[first], wanted)
        axes, names = {"feature": chosen.tolist()}, dict(feature_names(self[first]))

        n_rows, reading = len(batches[first]), layers[first].readings[0]
        size = FEATURES_AT_ONCE // (self.joint.cfg.d_sae * reading.n_places(batches[first])) + 1
        parts = (slice(start, start + size) for start in range(0, n_rows, size))
        squares = join((self._squares(layers, rows, chosen) for rows in parts), n_rows)
        n_places = reading.present(batches[first]).sum(1, keepdim=True)
        mean = squares["sum"].sum(0) / n_places.sum()
        whole = squares["square"] - 2 * mean * squares["sum"] + n_places * mean**2
        # A feature that is never active gets NaN, and no warning.
        whole = whole / (scale := whole.mean(0))
        recovered = whole[:, None] - squares["error"] / scale
        grid = {"network": list(self)} | axes
        gap = whole[:, None].expand_as(recovered)
        detected = Result.of("share recovered", recovered, batches[first], grid, gap=gap)

        metric = metric or metrics.kl()
        effects = {
            key: ablate(networks[key], batches[key], sae, axes, metric, how="zero")
            for key, sae in self.items()
        }
        about = about_call("Crosscoder.compare", networks[first], {"positions": batches[first]})
        results = detected, Result.stack("network", effects)
        return Differences(*(replace(one, about=about, names=names) for one in results))

    def save(self, folder: PathLike) -> Path:
        """Save the crosscoder, whole or not at all.

        Args:
            folder: A folder that is empty or does not exist.

        Returns:
            The folder. Each key's SAE is in a subfolder of that name, which `load_sae` and SAE-Lens
            read.
        """
        folder = require_unused(folder)
        with atomic(folder.resolve()) as partial:
            for name, sae in {_JOINT: self.joint, **self.saes}.items():
                save_sae(sae, partial / str(name))
        return folder

    @classmethod
    def load(cls, folder: PathLike, device: Device = None) -> Self:
        """Read a crosscoder that was saved.

        Args:
            folder: What was given to `save`, or `"maia1"` for the one that ships with maialens.
            device: Where its SAEs run. By default CUDA if there is one, else the CPU.

        Returns:
            The crosscoder, with its keys and its features' names.
        """

        def part(key: Key) -> SAE:
            bundled = "maia1-joint" if key == _JOINT else f"maia-{key}"
            return load_sae(bundled if folder == "maia1" else Path(folder, str(key)), device)

        joint = part(_JOINT)
        return cls({key: part(key) for key in joint.cfg.metadata.crosscoder_keys}, joint)

    def _by_key(self, given: Any, what: str) -> Mapping[Key, Any]:
        if not isinstance(given, Mapping):
            return dict.fromkeys(self, given)
        if missing := [key for key in self if key not in given]:
            raise ValueError(
                f"The {what} lack the key {missing[0]!r}. The shared features come from all the "
                f"networks together, so give one for each of {list(self)}."
            )
        return given

    def _inputs_by_key(self, networks: Mapping[Key, Model], positions: Any) -> Mapping[Key, Any]:
        """Each key's positions, at its own ratings if it is ratings that the keys differ in."""
        inputs, is_by_key = self._by_key(positions, "positions"), isinstance(positions, Mapping)
        if is_by_key and len({Origin.of(some).boards for some in inputs.values()}) > 1:
            raise ValueError("Every key needs the same boards, in the same order.")
        elos = {key: sae.cfg.metadata.elos for key, sae in self.items()}
        if all(elos.values()) and len(set(map(tuple, elos.values()))) > 1:
            return {key: networks[key].to_tokens(inputs[key], *elos[key]) for key in self}
        runs = {
            (id(networks[key]), reads_at(sae), is_by_key and inputs[key].digest)
            for key, sae in self.items()
        }
        if len(runs) < len(set(self.joint.cfg.metadata.crosscoder_data)):
            raise ValueError(
                "This crosscoder compares one network on different inputs, such as boards with and "
                "without their history. Give the positions by key, each as it was trained."
            )
        return inputs

    @torch.no_grad()
    def _squares(
        self, layers: Mapping[Key, Layers], rows: slice, chosen: Int[Tensor, " chosen"]
    ) -> dict[str, Tensor]:
        """For some positions: each shared feature's activation and its square, and each network's
        squared error in it. All are summed over squares or tokens."""
        vectors = {key: layers[key].vectors(rows)[0].to(sae.W_dec) for key, sae in self.items()}
        first = next(iter(layers.values()))
        present = first.readings[0].present(first.batch[rows])[..., None]

        def summed(values: Float[Tensor, "batch place feature"]) -> Float[Tensor, "batch chosen"]:
            return (values.cpu()[..., chosen] * present).sum(1)

        scaled = [vectors[key] / sae.cfg.metadata.spread for key, sae in self.items()]
        shared = joint_features(self.joint, torch.cat(scaled, dim=-1))
        errors = [summed((sae.encode(vectors[key]) - shared) ** 2) for key, sae in self.items()]
        return {"sum": summed(shared), "square": summed(shared**2), "error": torch.stack(errors, 1)}


def _layer(model: Model, positions: Inputs, sae: SAE) -> Layers:
    """What an SAE reads. A model other than its own is refused."""
    call = model.new_call()
    return Layers(call, model.to_tokens(positions), [call.splice_of(sae, True, False).reading])


@own_settings()
def train_crosscoder(
    activations: Mapping[Key, Activations],
    cfg: SAETraining | None = None,
    *,
    checkpoints: PathLike | None = None,
    device: Device = None,
    progress: bool = True,
) -> Crosscoder:
    """Train one dictionary for several networks, or for one network at several ratings.

    One SAE learns the features from all the activations side by side. Each network then gets an
    encoder of its own, which is fitted to find those features from its activations alone.

    Args:
        activations: What `collect` gives for each network, all on the same boards in the same
            order. A key is any name or whole number, such as a rating. The networks may differ in
            their hook points and widths.
        cfg: The architecture and the training settings. By default a TopK SAE: under an L1
            penalty, many shared features look as if only one network had them.
        checkpoints: A folder for checkpoints, from which the same call resumes.
        device: Where to train. By default CUDA if there is one, else the CPU.
        progress: Whether to show progress bars.

    Returns:
        A mapping from each key to an ordinary SAE for that network. Its `recovery` says how well
        each finds the shared features, and its `compare` what differs between the networks.

    >>> at = {elo: positions.with_elo(elo) for elo in (1000, 2000)}
    >>> found = {elo: ml.collect(model, at[elo], "pooled")["hook_pooled"] for elo in at}
    >>> crosscoder = train_crosscoder(found, ml.SAETraining("topk", 8, k=2, steps=4, batch_size=8))
    >>> crosscoder.compare(model, positions).effect.axes, crosscoder[1000].cfg.metadata.hook_name
    (('network', 'feature'), 'hook_pooled')
    """
    if not isinstance(activations, Mapping) or len(activations) < 2:
        raise ValueError("A crosscoder needs a dict of the activations of two or more networks.")
    given = {
        key.item() if isinstance(key, np.generic) else key: x for key, x in activations.items()
    }
    folders = [_JOINT, "", "..", *(str(key).casefold() for key in given)]
    for key, one in given.items():
        # Keys are stored as JSON, and name the folders of a saved crosscoder.
        name = str(key).casefold()
        if not isinstance(key, int | str) or folders.count(name) > 1 or Path(name).name != name:
            raise ValueError(
                f"The key {key!r} cannot name a folder of its own. Use a whole number, or a name "
                f"other than {_JOINT!r} that has no slash."
            )
        if not isinstance(one, Activations):
            raise TypeError(
                f"The value for {key!r} is a {type(one).__name__}. Give one hook point's "
                "activations, as in collect(model, positions, hook)[hook]."
            )
    cfg = cfg or SAETraining("topk")
    return Crosscoder(*train_jointly(given, cfg, checkpoints, device, progress))
