"""Calls that no other tool has, in forward passes of the same positions."""

import maialens as ml
from tests.benchmarks.timing import Job, compare


def in_passes(jobs, rounds):
    model, one, some = jobs.model, jobs.some(1), jobs.some(128)
    some = some[some.legal_mask().sum(1) > 1][:64]

    def trained(reads, writes=None, width=2048):
        hooks = [reads, writes] if writes else [reads]
        x, *y = ml.collect(model, some, hooks, pooled=not writes).values()
        cfg = ml.SAETraining("topk", width, k=32, steps=10, batch_size=128)
        return ml.train_sae(x, cfg, target=y[0] if y else None, device=jobs.device)

    def searched(p):
        pair, kl = (p.with_elo(2000), p.with_elo(1000)), ml.metrics.kl()
        return ml.find_subspace(model, *pair, ("resid_post", 0), 4, kl, steps=32)

    first, last = (trained(("resid_post", layer)) for layer in range(2))
    transcoders = [trained(("mlp_in", layer), ("mlp_out", layer), 4096) for layer in range(2)]
    calls = {
        "steer": (one, lambda p: ml.steer(model, p, ml.add_feature(last, 0, 1.0))),
        "skill_sweep": (one, lambda p: ml.skill_sweep(model, p)),
        "rating_grid": (one, lambda p: ml.rating_grid(model, p)),
        "ablate 2,048 features, block 0": (some, lambda p: ml.ablate(model, p, first, how="zero")),
        "ablate 2,048 features, block 1": (some, lambda p: ml.ablate(model, p, last, how="zero")),
        "feature_catalogue": (jobs.some(1024), lambda p: ml.feature_catalogue(model, last, p)),
        "explain_rating": (some, lambda p: ml.explain_rating(model, p, p.played).by("head")),
        "find_circuit": (some, lambda p: ml.find_circuit(model, p, p.with_elo(1000))),
        "find_subspace, 32 steps": (some, searched),
        # Random MLPs do little, and the default would prune all their features away.
        "trace": (one, lambda p: ml.trace(model, transcoders, p, p.played, keep=0.99)),
    }
    for name, (p, call) in calls.items():
        job = Job(lambda p=p, call=call: call(p), lambda p=p: model(p), lambda *_: None, "")
        (ours, _), (forward, _) = compare(job, rounds * (3 if len(p) == 1 else 1), jobs.device)
        yield f"{name}, {len(p)} positions: {ours:.3f} s, or {ours / forward:.1f} passes."
