"""Activations for training: in memory, or in a store on disk that may be larger than memory."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count, zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from maialens.model.chess_model import positions_of

ROWS_PER_SHARD = 4096
_BYTES_SHUFFLED_TOGETHER = 2**29


@dataclass(frozen=True)
class Site:
    """The hook point and model that activations come from. An SAE keeps these as its metadata."""

    hook_name: str
    """The full name of the hook point, such as `"blocks.1.hook_resid_post"`."""
    pooled: bool
    """Whether each vector is a position's mean over tokens or squares, rather than one of them."""
    model_name: str
    """The model's name, for messages and reports."""
    model_fingerprint: str
    """The hash of the model's weights, `model.fingerprint`, by which other models are refused."""


class Origin(NamedTuple):
    """What some activations were collected on."""

    boards: str
    """A hash of the inputs that is the same at every rating, with their history or without."""
    elos: list[int] | None
    """The mover's and the opponent's rating, if those are the same in all of them."""

    @classmethod
    def of(cls, inputs: Any) -> "Origin":
        if (positions := positions_of(inputs)) is None:
            return cls(inputs.digest, None)
        pairs = np.unique([positions.elo, positions.opponent_elo], axis=1).T.tolist()
        boards = positions.without_history().with_elo(1500).digest
        return cls(boards, pairs[0] if len(pairs) == 1 else None)


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """One hook point's vectors for many positions, in shards of shape [position, *place, width]."""

    site: Site
    """The hook point and the model that they come from."""
    shards: Sequence[Callable[[], Tensor]]
    """For each shard, a function that reads it from memory or from disk."""
    inputs: Sequence[str] = ()
    """For each shard, the digest of its positions and their ratings, where that is known."""
    origins: Sequence[Origin] = ()
    """For each shard, its boards and any rating that they all have, where that is known."""

    @classmethod
    def from_tensor(cls, values: Float[Tensor, "position *place width"], site: Site) -> Self:
        """Wrap activations that you collected yourself, to train an SAE on them.

        Args:
            values: A vector for each position, or for each of its tokens or squares.
            site: Where they come from.

        Returns:
            The activations, held in the CPU's memory.

        >>> site = Site("hook_pooled", True, model.name, model.fingerprint)
        >>> values = model.run_with_cache(positions, "hook_pooled")[1]["hook_pooled"]
        >>> Activations.from_tensor(values, site).load(at_most=5).equal(values[:5])
        True
        """
        return cls.from_shards(values.detach().cpu().split(ROWS_PER_SHARD), site)

    @classmethod
    def from_shards(cls, shards: Sequence[Tensor], site: Site) -> Self:
        """Wrap activations that are in several tensors, without joining them.

        Args:
            shards: The tensors, each of shape [position, *place, width].
            site: Where they come from.

        Returns:
            The activations. Reading a shard that holds NaN or infinity is an error.
        """
        if site.pooled and any(shard.ndim > 2 for shard in shards):
            raise ValueError(
                "The site says pooled=True, but these have a vector for each token or square. "
                "Average over those, or say pooled=False."
            )
        return cls(site, [partial(checked_finite, shard, site.hook_name) for shard in shards])

    def load(self, at_most: int | None = None) -> Float[Tensor, "position *place width"]:
        """Read the activations into one tensor.

        Args:
            at_most: The number of positions to read, from the first. By default, all.

        Returns:
            An fp32 tensor of shape [position, *place, width].
        """
        parts, n_rows = [], 0
        for shard in self.shards:
            parts.append(shard().float())
            if at_most is not None and (n_rows := n_rows + len(parts[-1])) >= at_most:
                break
        loaded = torch.cat(parts)[:at_most]
        # By which `position_features` refuses an SAE that was made to read something else.
        vars(loaded)["site"] = asdict(self.site)
        return loaded

    def summary(self) -> tuple[Float[Tensor, " width"], float, str]:
        """Compute, in one pass, the statistics by which SAE training scales its input.

        Returns:
            The mean vector; the spread, which is the square root of the dimensions' mean
            variance; and the `digest`.
        """
        n_rows, sums, squares, digest = 0, torch.tensor(0.0), torch.tensor(0.0), hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece.numpy().data)
            rows = piece.double()
            n_rows += len(rows)
            sums, squares = sums + rows.sum(0), squares + rows.square().sum(0)
        mean = sums / n_rows
        spread = float((squares / n_rows - mean.square()).mean().clamp(min=0).sqrt())
        return mean.float(), spread, digest.hexdigest()[:16]

    def _varying_summary(self) -> tuple[Float[Tensor, " width"], float, str]:
        """Returns the `summary`, but refuses activations that are the same everywhere."""
        mean, spread, digest = self.summary()
        if not spread > 1e-6 * mean.norm():
            raise ValueError(f"The activations at {self.site.hook_name} do not vary.")
        return mean, spread, digest

    def batches(
        self, size: int, seed: int, device: torch.device | None = None
    ) -> Iterator[Float[Tensor, "batch width"]]:
        """Draw training batches without end, shuffled across shards and anew in each epoch.

        Args:
            size: The batch size, in vectors.
            seed: The seed of the shuffle. The same seed gives the same batches.
            device: Where the batches are put. By default, on the CPU.

        Returns:
            An endless iterator over fp32 tensors of shape [batch, width].
        """
        together = max(1, _BYTES_SHUFFLED_TOGETHER // (4 * self.shards[0]().numel()))
        left: list[Tensor] = []
        for epoch in count():
            random = np.random.default_rng((seed, epoch))
            order = random.permutation(len(self.shards))
            for group in np.array_split(order, math.ceil(len(order) / together)):
                rows = torch.cat(left + [self.shards[i]().flatten(0, -2).to(device) for i in group])
                shuffled = torch.from_numpy(random.permutation(len(rows))).to(rows.device)
                n_whole = len(rows) - len(rows) % size
                for start in range(0, n_whole, size):
                    yield rows.index_select(0, shuffled[start : start + size]).float()
                left = [rows[shuffled[n_whole:]]]
                # Before the next group is read, or both would be in memory.
                del rows

    def _beside(self, target: Self) -> "Activations":
        """Each vector followed by that of a transcoder's target at the same place."""
        if (
            replace(target.site, hook_name=self.site.hook_name) != self.site
            or target.site == self.site
        ):
            raise ValueError(
                "A transcoder reads one hook point and writes another, of one model and both "
                f"pooled or both not. These are {self.site} and {target.site}."
            )

        if self.inputs and target.inputs and self.inputs != target.inputs:
            raise ValueError("The target is of other positions. Collect both in one call.")
        return side_by_side([self, target], self.site, "Collect both in one call.")

    def digest(self) -> str:
        """Hash the values, which tells whether a checkpoint was trained on them.

        Returns:
            16 hexadecimal digits.
        """
        return self.summary()[2]

    def pieces(self) -> Iterator[Float[Tensor, "row width"]]:
        """Yields all the vectors in order, a few thousand at a time."""
        for shard in self.shards:
            for rows in shard().flatten(0, -2).split(ROWS_PER_SHARD):
                yield rows.float().contiguous()

    def __repr__(self) -> str:
        return f"Activations({self.site}, {len(self.shards):,} shards)"


def side_by_side(
    parts: Sequence[Activations], site: Site, cure: str, divisors: Sequence[float] = ()
) -> Activations:
    """Activations of the same positions, with their vectors at each place joined into one."""
    other_positions = ValueError(f"These activations are of other positions or places. {cure}")
    if len({tuple(x.boards for x in part.origins) for part in parts if part.origins}) > 1:
        raise other_positions

    def joined(*readers: Callable[[], Tensor] | None) -> Tensor:
        # One network has ranks and files where another has 64 tokens.
        shards = [read() for read in readers if read]
        shards = [x.flatten(1, -2) if x.ndim > 3 else x for x in shards]
        if len(shards) < len(parts) or len({x.shape[:-1] for x in shards}) > 1:
            raise other_positions
        if divisors:
            shards = [x.float() / divisor for x, divisor in zip(shards, divisors, strict=True)]
        return torch.cat(shards, dim=-1)

    by_shard = zip_longest(*(part.shards for part in parts))
    return replace(parts[0], site=site, shards=[partial(joined, *readers) for readers in by_shard])


def checked_finite(values: Tensor, hook_name: str) -> Tensor:
    """The activations `values` of a hook point, unless they hold NaN or infinity."""
    if not values.isfinite().all():
        cause = "too large for float16, or " if values.dtype == torch.float16 else ""
        raise ValueError(
            f"Activations at {hook_name} are {cause}NaN or infinite. Check hooks and weights."
        )
    return values
