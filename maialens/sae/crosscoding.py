"""Training a crosscoder: one dictionary of features for several networks.

1. Each network's activations are divided by their spread, and put side by side. An ordinary SAE
   on those, the *joint* one, defines the features. Its decoder has a part for each network.
2. Each network gets an encoder of its own, which starts as the least-squares fit to the joint
   encoder. It is trained to give the joint features, and to reconstruct its own activations
   through its part of the decoder, which stays fixed.
3. With one threshold, at which it has the joint SAE's L0, each is exported as a JumpReLU SAE.

Encoders that are trained separately from the start do not agree on which feature has which index.
"""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import accumulate, islice
from typing import Any

import sae_lens
import torch
from jaxtyping import Float
from sae_lens.saes.sae import SAEMetadata
from torch import Tensor

from maialens.hooks.saes import SAE, decoder_rows
from maialens.hooks.staged import fingerprint_of
from maialens.hooks.torch_settings import with_gradients
from maialens.plumbing.files import PathLike, format_stamp
from maialens.plumbing.progress import progress_bar
from maialens.sae.activations import Activations, Site, side_by_side
from maialens.sae.config import SAETraining
from maialens.sae.products import FastProducts
from maialens.sae.sparsity import set_l0
from maialens.sae.training import Device, train_sae

Key = Any
"""What names a network: a whole number, such as its rating, or a string."""
Vectors = Float[Tensor, "row _width"]
Features = Float[Tensor, "row feature"]

_N_IN_SAMPLE, _N_TO_RANK = 16_384, 4096
_JOINT_STEPS_FOR_EACH_OWN = 4
_WEIGHT_OF_FEATURES = 2.0
"""How much an error in the features counts, against one as large in the reconstruction."""
_STEP_LENGTH, _RIDGE = 0.16, 1e-3


def train_jointly(
    activations: Mapping[Key, Activations],
    cfg: SAETraining,
    checkpoints: PathLike | None,
    device: Device,
    progress: bool,
) -> tuple[dict[Key, SAE], SAE]:
    """Each network's own SAE, and the joint one."""
    parts = list(activations.values())
    means, spreads, digests = zip(*(part._varying_summary() for part in parts), strict=True)
    if len({part.site.pooled for part in parts}) > 1:
        raise ValueError("Some of these activations are pooled and some are not. Make them alike.")
    site = Site("several networks", parts[0].site.pooled, "a crosscoder", "")
    cure = (
        "Collect each network's on the same boards, at hook points with as many squares or tokens."
    )
    together = side_by_side(parts, site, cure, spreads)
    joint = train_sae(together, cfg, checkpoints=checkpoints, device=device, progress=progress)
    joint.cfg.metadata.crosscoder_keys = list(activations)
    joint.cfg.metadata.crosscoder_data = list(digests)

    for n_rows in accumulate(map(len, together.pieces())):
        if n_rows >= _N_IN_SAMPLE:
            break
    sample = next(together.batches(min(n_rows, _N_IN_SAMPLE), cfg.seed, joint.device))
    shared, widths = joint_features(joint, sample), [len(mean) for mean in means]
    ends = torch.tensor(widths).cumsum(0).tolist()
    encoders = [
        _OwnEncoder(joint, slice(end - width, end), sample, shared)
        for width, end in zip(widths, ends, strict=True)
    ]
    _fit(encoders, joint, together, cfg, progress)
    made_by = {"crosscoder": fingerprint_of(joint), "training": joint.cfg.metadata.training}
    saes = {}
    for key, part, spread, encoder in zip(activations, parts, spreads, encoders, strict=True):
        metadata = asdict(part.site) | made_by | {"crosscoder_key": key, "spread": spread}
        elos = [origin.elos for origin in part.origins]
        metadata["elos"] = elos[0] if elos and elos.count(elos[0]) == len(elos) else None
        saes[key] = sae = encoder.exported(spread, metadata | format_stamp())
        raw = sample[:, encoder.columns] * spread
        set_l0(sae, raw, shared.count_nonzero().item() / len(shared))
        recovery = 1 - (sae.encode(raw) - shared).square().mean(0) / shared.var(0, correction=0)
        sae.cfg.metadata.recovery = [x.item() if x.isfinite() else None for x in recovery]
    return saes, joint


def joint_features(
    joint: SAE, joined: Float[Tensor, "*row width"]
) -> Float[Tensor, "*row feature"]:
    """The shared features, on the scale at which the joint decoder's rows have length 1."""
    return joint.encode(joined) * decoder_rows(joint, slice(None)).norm(dim=1)


class _OwnEncoder:
    """One network's encoder. It reads whitened vectors, on which Adam converges much sooner."""

    def __init__(self, joint: SAE, columns: slice, sample: Vectors, shared: Features) -> None:
        rows = decoder_rows(joint, slice(None))
        lengths = rows.norm(dim=1).clamp(min=1e-12)
        self.columns, self.mean = columns, sample[:, columns].mean(0)
        self.W_dec, self.b_dec = rows[:, columns] / lengths[:, None], joint.b_dec[columns]
        self.share_of_width = len(self.mean) / sample.shape[1]

        centred = sample[:, columns] - self.mean
        variances, axes = torch.linalg.eigh((centred.T @ centred / len(centred)).cpu().double())
        self.whitening = (axes * (variances + _RIDGE).rsqrt()).to(centred)
        white = centred @ self.whitening
        self.weight = white.T @ sample / len(sample) @ joint.W_enc * lengths
        # Each feature starts out active about as often as the shared one is. A dense start gives
        # huge first gradients, after which Adam's steps stay too small.
        ranked = (white[:_N_TO_RANK] @ self.weight).sort(dim=0, descending=True).values
        n_active = shared[:_N_TO_RANK].count_nonzero(0).clamp(max=len(ranked) - 1)
        self.bias = -ranked.gather(0, n_active[None])[0]

    def loss(self, batch: Vectors, shared: Features, is_active: Tensor) -> Float[Tensor, ""]:
        own = batch[:, self.columns]
        before = (own - self.mean) @ self.whitening @ self.weight + self.bias
        features = before.relu()
        # A feature that should be active has a gradient even while it is not, so none can die.
        of_features = (before.where(is_active, features) - shared).square().sum()
        of_vectors = (features @ self.W_dec + self.b_dec - own).square().sum()
        return _WEIGHT_OF_FEATURES * of_features + of_vectors / self.share_of_width

    def exported(self, spread: float, metadata: dict[str, Any]) -> SAE:
        """A stock SAE that reads and writes raw activations."""
        W_enc = self.whitening @ self.weight.detach()
        cfg = sae_lens.JumpReLUSAEConfig(
            *W_enc.shape,
            device=str(W_enc.device),
            apply_b_dec_to_input=False,
            metadata=SAEMetadata(**metadata),
        )
        with torch.random.fork_rng(devices=[]):
            sae = sae_lens.JumpReLUSAE(cfg)
        weights = {
            "W_enc": W_enc / spread,
            "b_enc": self.bias.detach() - self.mean @ W_enc,
            "W_dec": self.W_dec * spread,
            "b_dec": self.b_dec * spread,
            "threshold": torch.zeros_like(self.bias),
        }
        sae.load_state_dict(weights)
        return sae.requires_grad_(False).eval()


@with_gradients()
def _fit(
    encoders: list[_OwnEncoder], joint: SAE, together: Activations, cfg: SAETraining, progress: bool
) -> None:
    groups = [
        {
            "params": [one.weight.requires_grad_(), one.bias.requires_grad_()],
            # Adam moves every weight by about this much, and a feature sums over them all.
            "lr": _STEP_LENGTH / len(one.mean) ** 0.5,
        }
        for one in encoders
    ]
    optimizer, n_steps = torch.optim.Adam(groups), -(-cfg.steps // _JOINT_STEPS_FOR_EACH_OWN)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, 2 - 2 * n / n_steps))
    batches = together.batches(cfg.batch_size, cfg.seed + 1, joint.device)
    title = "Fitting each network's encoder"
    with progress_bar(title, n_steps, "step", show=progress) as bar, FastProducts():
        for batch in islice(batches, n_steps):
            shared = joint_features(joint, batch)
            is_active = shared > 0
            for encoder in encoders:
                encoder.loss(batch, shared, is_active).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.update()
