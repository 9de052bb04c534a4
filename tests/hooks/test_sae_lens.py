"""Each class and setting that SAE-Lens has gives SAE-Lens's own result, or is refused."""

import copy
import warnings

import pytest
import torch
from sae_lens.registry import SAE_CLASS_REGISTRY, SAE_TRAINING_CLASS_REGISTRY
from sae_lens.saes.sae import SAEMetadata

import maialens as ml
from tests.helpers import close

READS, WRITES = "blocks.0.ln2.hook_normalized", "blocks.0.hook_mlp_out"
TRANSCODERS = [name for name in SAE_CLASS_REGISTRY if "transcoder" in name]
SUPPORTED = ["standard", "gated", "topk", "jumprelu", *TRANSCODERS]
SETTINGS = [
    *((name, {}) for name in SUPPORTED),
    *((name, {"rescale_acts_by_decoder_norm": True}) for name in SUPPORTED if "topk" in name),
    ("standard", {"apply_b_dec_to_input": True}),
    ("gated", {"dtype": "float64"}),
]


def random_sae(name, registry=SAE_CLASS_REGISTRY, where=None, **settings):
    kind, config = registry[name]
    is_transcoder = name in TRANSCODERS
    own = {"hook_name": READS, "hook_name_out": WRITES} if is_transcoder else {"hook_name": WRITES}
    sizes = {
        "d_out": 32,
        "k": 4,
        "block_size": 2,
        "n_heads": 1,
        "bottleneck_factor": 1,
        "matryoshka_widths": [128],
    }
    sizes = {key: size for key, size in sizes.items() if key in config.__dataclass_fields__}
    metadata = SAEMetadata(**own | {"pooled": False} | (where or {}))
    settings = {"apply_b_dec_to_input": False} | sizes | settings
    torch.manual_seed(0)
    sae = kind(config(d_in=32, d_sae=128, metadata=metadata, **settings)).requires_grad_(False)
    for weight in sae.parameters():
        weight.normal_(0, 0.15)
    return sae


def by_sae_lens(model, positions, sae, change=lambda features: features, with_error=False):
    """The model with the SAE's own forward pass put in by plain hooks."""
    read = []

    def write(y, hook):
        hooks = [("hook_sae_acts_post", lambda features, hook: change(features.clone()))]
        error = y - sae(read[0]) if with_error else 0
        return sae.run_with_hooks(read[0], fwd_hooks=hooks) + error

    reading = (sae.cfg.metadata.hook_name, lambda x, hook: read.append(x))
    return model.run_with_hooks(positions, [reading, (WRITES, write)]).policy_logits


def raise_feature_3(features):
    features[..., 3] += 2
    return features


@pytest.mark.parametrize("batch_size", [3, 256])
@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_it_splices_and_steers_as_sae_lens_does(model, positions, name, settings, batch_size):
    sae, model.batch_size = random_sae(name, **settings), batch_size
    expected = by_sae_lens(model, positions, sae)
    assert (expected - model(positions).policy_logits).abs().max() > 0.01
    close(model.run_with_saes(positions, sae).policy_logits, expected)
    close(ml.steer(model, positions, ml.reconstruction(sae)).policy_logits, expected)

    raised = ml.add_feature(sae, 3, 2.0)
    steered = by_sae_lens(model, positions, sae, raise_feature_3, with_error=True)
    close(ml.steer(model, positions, raised).policy_logits, steered)
    close(ml.steer(model, positions, ml.feature_direction(sae, 3).add(2.0)).policy_logits, steered)
    close(
        ml.steer(model, positions, [ml.reconstruction(sae), raised]).policy_logits,
        by_sae_lens(model, positions, sae, raise_feature_3),
    )


@pytest.mark.parametrize("name", ["standard", "topk_skip_transcoder"])
def test_the_saes_own_error_term_is_followed_unless_the_call_says_otherwise(model, positions, name):
    sae, clean = random_sae(name), model(positions).policy_logits
    replaced = by_sae_lens(model, positions, sae)
    with warnings.catch_warnings(action="ignore"):
        sae.use_error_term = True
    close(model.run_with_saes(positions, sae).policy_logits, clean, 0)
    close(model.run_with_cache_with_saes(positions, sae)[0].policy_logits, clean, 0)
    with model.saes(sae):
        close(model(positions).policy_logits, clean, 0)
    close(model.run_with_saes(positions, sae, use_error_term=False).policy_logits, replaced)


@pytest.mark.parametrize("reads", [READS, "blocks.0.hook_resid_pre"])
def test_analyses_take_a_transcoder_even_across_a_cut(model, pair, reads):
    sae = random_sae("skip_transcoder", where={"hook_name": reads})
    positions, value = pair[0], ml.metrics.value()
    features = sae.encode(model.run_with_cache(positions)[1][reads])
    close(ml.feature_activations(model, sae, positions), features.amax(1))
    ablated = ml.ablate(model, positions, sae, {"feature": [3]}, value, how="zero")
    removal = ml.edits.add(WRITES, ml.Each(-features[..., 3, None] * sae.W_dec[3]))
    close(ablated.values[:, 0], ml.steer(model, positions, removal).value, 1e-5)
    swept = ml.sweep(model, positions, lambda: ml.scale_feature(sae, 3, 0), {}, value)
    close(swept.values, ablated.values[:, 0], 1e-5)
    agreement = model.run_with_saes(positions, sae).top_index == model(positions).top_index
    close(ml.scorecard(model, sae, positions).move_agreement.values, agreement)


def test_a_run_is_not_cut_inside_a_transcoder(model, positions):
    sae = random_sae("transcoder", where={"hook_name": "blocks.0.hook_resid_pre"})
    with model.saes(sae), pytest.raises(ValueError, match="cannot be cut"):
        model(positions, stop_at=("resid_mid", 0))


def every_use(model, positions, sae):
    yield lambda: model.run_with_saes(positions, sae)
    yield lambda: ml.steer(model, positions, ml.add_feature(sae, 0))
    yield lambda: ml.feature_activations(model, sae, positions)
    yield lambda: ml.scorecard(model, sae, positions)
    yield lambda: ml.ablate(model, positions, sae)


REFUSED = {
    **{
        name: (lambda name=name: random_sae(name), "cannot use")
        for name in SAE_CLASS_REGISTRY.keys() - set(SUPPORTED)
    },
    **{
        f"training {name}": (lambda n=name: random_sae(n, SAE_TRAINING_CLASS_REGISTRY), "training")
        for name in SAE_TRAINING_CLASS_REGISTRY
    },
    **{
        how: (lambda how=how: random_sae("standard", normalize_activations=how), "normalises")
        for how in ("layer_norm", "constant_norm_rescale", "expected_average_only_in")
    },
    "hook_z": (
        lambda: random_sae("topk", where={"hook_name": "hook_z"}, reshape_activations="hook_z"),
        "reshapes",
    ),
    "one head": (lambda: random_sae("topk", where={"hook_head_index": 0}), "single head"),
    "no output": (lambda: random_sae("transcoder", where={"hook_name_out": None}), "writes"),
    "backwards": (
        lambda: random_sae("transcoder", where={"hook_name_out": "hook_embed"}),
        "comes before",
    ),
    "pooled as text": (lambda: random_sae("topk", where={"pooled": "False"}), "True or False"),
}


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_rest_are_refused_everywhere(model, positions, name):
    make, message = REFUSED[name]
    for use in every_use(model, positions, make()):
        with pytest.raises(ValueError, match=message):
            use()


def test_a_subclass_with_its_own_decoder_is_refused(model, positions):
    sae = copy.deepcopy(random_sae("standard"))

    class Squared(type(sae)):
        def decode(self, feature_acts):
            return super().decode(feature_acts).square()

    sae.__class__ = Squared
    with pytest.raises(ValueError, match="cannot use a Squared"):
        model.run_with_saes(positions, sae)
