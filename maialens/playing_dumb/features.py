"""The paper's other remedy: multiplying a concept's top SAE features. The SAE's error is kept."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor

import maialens as ml
from maialens.playing_dumb.cases import Cases
from maialens.playing_dumb.remedies import NONE, Concept, Moves
from maialens.playing_dumb.settings import Settings

Features = Int[np.ndarray, "_row _rank"]
_PICKING_LEVELS = (0, 3, 6, 9)


class Steering:
    """Features are ranked by their AUC for each concept. How many are multiplied, and by what, is
    picked for each concept on its training cases."""

    def __init__(
        self,
        model: ml.ChessModel,
        sae: SAE,
        features: Float[Tensor, "position feature"],
        labels: Bool[np.ndarray, "position concept"],
        training: Cases,
        settings: Settings,
    ) -> None:
        self._model, self.sae, most = model, sae, max(settings.n_features)
        aucs = np.nan_to_num(ml.roc_auc(features, labels).T)
        self.top = (-aucs).argsort(1, kind="stable")[:, :most]
        """Each concept's best features."""
        self.as_active = _as_active(features.numpy(), labels, self.top)
        """For each of those, the other one that is nearest in how often it is active with the
        concept."""
        self._any = np.random.default_rng(settings.seed).integers(
            sae.cfg.d_sae, size=self.top.shape
        )

        pairs = product(settings.n_features, settings.factors)
        choices = np.array([np.where(np.arange(most) < n, factor, 1) for n, factor in pairs])
        cases = training.at_levels(_PICKING_LEVELS)

        def edit(choice: int) -> ml.Edit:
            own = self.top[cases.concept]
            return self.edit(own, own, np.tile(choices[choice], (len(cases), 1)))

        metric = ml.metrics.best_move_rate(cases.best)
        right = ml.sweep(
            model, cases.positions, edit, {"choice": range(len(choices))}, metric
        ).values
        self.factors = choices[[right[cases.concept == c].sum(0).argmax() for c in range(NONE)]]
        """What each of a concept's best features is multiplied by."""

    def own(self, positions: ml.Positions, concept: Concept) -> Moves:
        """The paper's remedy."""
        return self._moves(positions, concept, self.top, self.top)

    def any(self, positions: ml.Positions, concept: Concept) -> Moves:
        """The paper's control: features from the whole dictionary, most of which are 0."""
        return self._moves(positions, concept, self._any, self._any)

    def matched(self, positions: ml.Positions, concept: Concept) -> Moves:
        """Other features, with the activations of the concept's own and a step of the same
        length."""
        return self._moves(positions, concept, self.as_active, self.top)

    def edit(self, chosen: Features, as_long_as: Features, factors: np.ndarray) -> ml.Edit:
        """Step along each position's chosen features, as far as multiplying some others would
        go."""

        def steer(x: Tensor, _: object, chosen: Tensor, others: Tensor, factors: Tensor) -> Tensor:
            weights = (factors - 1) * self.sae.encode(x.mean(1)).gather(1, others)
            step, other = (
                F.embedding_bag(ids, self.sae.W_dec, per_sample_weights=weights, mode="sum")
                for ids in (chosen, others)
            )
            return x + (F.normalize(step) * other.norm(dim=1, keepdim=True))[:, None]

        args = (
            ml.Each(torch.from_numpy(x)) for x in (chosen, as_long_as, factors.astype("float32"))
        )
        return ml.Edit(self.sae.cfg.metadata.hook_name, steer, tuple(args), row_wise=True)

    def _moves(
        self, positions: ml.Positions, concept: Concept, chosen: Features, as_long_as: Features
    ) -> Moves:
        known = concept.clip(max=NONE - 1)
        factors = np.where((concept == NONE)[:, None], 1, self.factors[known])
        edit = self.edit(chosen[known], as_long_as[known], factors)
        return ml.steer(self._model, positions, edit).top_index.cpu().numpy()


def _as_active(
    features: Float[np.ndarray, "position feature"],
    labels: Bool[np.ndarray, "position concept"],
    top: Features,
) -> Features:
    counts, found = labels.T.astype(np.float32) @ (features > 0), np.zeros_like(top)
    for concept, own in enumerate(top):
        left = counts[concept].copy()
        left[own] = np.inf
        for rank, feature in enumerate(own):
            found[concept, rank] = abs(left - counts[concept, feature]).argmin()
            left[found[concept, rank]] = np.inf
    return found
