"""A call owns its hooks: no interrupt, thread or nested call can see them or leave them behind."""

import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import maialens as ml
from maialens import edits
from tests.helpers import close, n_hooks

EDIT = edits.zero(("z", 0), head=1)


def scramble(x, hook):
    return x.flip(-1)


CALLS = {
    "hooks": lambda m, p, sae: m.run_with_hooks(p, [EDIT, ("hook_embed", scramble)]).value,
    "cache": lambda m, p, sae: m.run_with_cache(p, "pooled", fwd_hooks=[EDIT])[1]["pooled"],
    "gradients": lambda m, p, sae: m.run_with_cache(
        p, "embed", fwd_hooks=[EDIT], incl_bwd=True, metric=lambda out: out.value
    )[1]["hook_embed_grad"],
    "saes": lambda m, p, sae: m.run_with_saes(p, sae).value,
    "pre-activations": lambda m, p, sae: (
        m.run_with_hooks_with_saes(
            p, sae, fwd_hooks=[("blocks.1.hook_resid_post.hook_sae_acts_pre", scramble)]
        ).value
    ),
    "steer": lambda m, p, sae: ml.steer(m, p, ml.add_feature(sae, 1, 5.0)).value,
    "ablate": lambda m, p, sae: ml.ablate(m, p, sae, {"feature": [0, 1]}, how="zero").values,
    "attribution": lambda m, p, sae: ml.attribution_patch(m, p, p.with_elo(1000), sae).values,
}


def interrupted(work, at_line=None):
    """Raise KeyboardInterrupt at the nth line of maialens that runs. Returns how many ran."""
    n_lines = 0

    def trace(frame, event, _):
        nonlocal n_lines
        if "/maialens/hooks/" not in frame.f_code.co_filename.replace("\\", "/"):
            return None
        # A real signal never comes between the end of a block and the release of its lock.
        if "with self._lock" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            return trace
        n_lines += event == "line"
        if event == "line" and n_lines == at_line:
            raise KeyboardInterrupt
        return trace

    before, gradients_were_on = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
        torch.set_grad_enabled(gradients_were_on)
    return n_lines


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_line_leaves_nothing_behind(model, positions, sae, name):
    batch, names = model.to_tokens(positions[:2]), list(model.hook_dict)
    clean, weights = model(batch).policy_logits, dict(sae.named_parameters())

    def work():
        CALLS[name](model, batch.positions, sae)

    for at_line in np.random.default_rng(0).integers(1, interrupted(work), 25):
        interrupted(work, at_line)
        assert torch.equal(model(batch).policy_logits, clean)
        assert (n_hooks(model), list(model.hook_dict)) == (0, names)
    assert all(weights[key] is weight for key, weight in sae.named_parameters())


def test_reset_hooks_clears_whatever_an_interrupted_block_left(model, positions):
    batch = model.to_tokens(positions[:1])
    clean = model(batch).policy_logits

    def work():
        with model.hooks([EDIT, ("hook_embed", scramble)]):
            pass

    # The lines before the last few hundred only take the snapshot of the model.
    n_lines = interrupted(work)
    for at_line in range(n_lines // 3, n_lines, 7):
        interrupted(work, at_line)
        model.reset_hooks()
        assert torch.equal(model(batch).policy_logits, clean)


@pytest.mark.parametrize("name", CALLS)
def test_a_plain_run_during_another_threads_call_is_plain(model, positions, sae, name):
    expected, clean = CALLS[name](model, positions, sae), model(positions).policy_logits
    inside, go_on, caller = threading.Event(), threading.Event(), threading.get_ident()

    def pause(*_):
        if threading.get_ident() != caller:
            inside.set()
            go_on.wait(30)

    with model.ln_final.register_forward_pre_hook(pause), ThreadPoolExecutor(1) as pool:
        other = pool.submit(CALLS[name], model, positions, sae)
        assert inside.wait(30)
        during, attached = model(positions).policy_logits, model.acts_to_saes
        go_on.set()
        close(other.result(), expected, 1e-5)
    assert torch.equal(during, clean)
    assert not attached


def test_all_calls_at_once_give_what_each_gives_alone(model, positions, sae):
    names = list(CALLS) * 4
    alone = {name: CALLS[name](model, positions, sae) for name in CALLS}
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda name: CALLS[name](model, positions, sae), names)
    for name, found in zip(names, together, strict=True):
        close(found, alone[name], 1e-6)


def test_a_hook_that_calls_the_model_or_a_layer_is_outside_the_call(model, positions):
    seen = {}

    def look(x, hook):
        seen["value"] = model(positions).value
        model.blocks[0].mlp(0 * x)

    hooks = [EDIT, (("resid_post", 1), look)]
    _, cache = model.run_with_cache(positions, ("post", 0), fwd_hooks=hooks)
    close(seen["value"], model(positions).value, 0)
    close(cache["post", 0], model.run_with_cache(positions, fwd_hooks=[EDIT])[1]["post", 0], 0)


def test_what_the_user_puts_on_the_model_reaches_every_thread(model, positions, sae):
    expected = model.run_with_hooks_with_saes(positions, sae, fwd_hooks=[EDIT]).value
    with model.hooks([EDIT]), model.saes(sae), ThreadPoolExecutor(1) as pool:
        close(pool.submit(model, positions).result().value, expected, 0)
    model.hook_embed.add_hook(scramble).hook.remove()
