"""How long a reproduction will take: the work that is left, at rates measured here and now."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import maialens as ml
from maialens.paper import protocols, square_threats
from maialens.paper.concept_detectors import CONCEPTS
from maialens.paper.experiments import STEERING, needs_cases
from maialens.paper.study import Study
from maialens.reports.chess_study.autoencoders import ONE_POSITION_IN
from maialens.reports.chess_study.effects import LEVELS
from maialens.reports.chess_study.samples import VALIDATION_SHARE
from maialens.reports.chess_study.study import SEARCH_RECORD

Work = Counter[str]
"""Amounts of work, by kind.

- `read`: positions that are read from the games.
- `trunk`, `blocks`, `heads`: positions that go through that part of the network. `heads` is all
  that follows the hook point that is steered.
- `sae`, `grid`: training steps times the number of features, for the main SAEs and the grid's.
- `probe`: training examples times the probe's passes over them.
- `engine`: positions that Stockfish evaluates.
"""

# These rates were measured with mini on Lichess games.
_SEARCHED_PER_CASE, _THREATENED_SHARE, _CANDIDATE_SHARE = 350, 0.35, 0.025
_PROBE_PASSES = 150
"""About how many passes over its examples the probe takes to converge, for mini."""
_N_TIMED = 128


def work_left(study: Study, names: Collection[str], afresh: bool = False) -> Work:
    """Count the work that some experiments need. Early stopping or few games may make it less.

    Args:
        study: The model, data and settings, and the folder with what is done already.
        names: The experiments.
        afresh: Whether the SAEs, activations and search in that folder are to be made again.

    Returns:
        The amount of each kind of work that is left.
    """
    settings, wanted, work = study.settings, set(names), Work()
    steers, reads = wanted & set(STEERING), wanted & {"concepts", "squares"}
    on_squares = study.protocol == "squares"
    of_threats = steers | (wanted & {"squares"})
    by_mean = wanted & {"concepts"} if on_squares else steers | reads
    n_levels, n_strengths, n_runs = len(LEVELS), len(settings.strengths), settings.n_random_runs
    n_saes, n_steered = settings.n_saes, settings.n_saes * settings.n_cases

    def kept(path: Path) -> bool:
        return not afresh and path.exists()

    def steps_done(checkpoints: Path) -> int:
        steps = (int(path.name.removeprefix("step-")) for path in checkpoints.glob("step-*"))
        return max(steps, default=0) if kept(checkpoints) else 0

    def run(n_positions: float, levels: float = 1, cells: float = 1) -> None:
        work["trunk"] += int(n_positions)
        work["blocks"] += int(n_positions * levels)
        work["heads"] += int(n_positions * levels * cells)

    def train(folder: Path, hooks: list[str], repeated: bool, share: float = 1) -> None:
        work["read"] += int(settings.n_sae_positions / settings.choosing_share)
        if not kept(folder / "activations" / "training" / "finished.json"):
            run(settings.n_sae_positions * share)
        repeats = [one.autoencoders.name_of(hooks[-1]) for one in study.repeats if repeated]
        for name in {*hooks, *repeats}:
            if not kept(folder / "saes" / name):
                steps = settings.sae.steps - steps_done(folder / "checkpoints" / name / "0")
                work["sae"] += steps * (settings.sae.width or 2 * study.model.cfg.d_model)

    hooks, untrained = study.autoencoders.hooks, study.folder / "untrained"
    if by_mean or wanted & {"training", "grid"}:
        needed = hooks if "training" in wanted else hooks[-1:] * bool(by_mean)
        train(study.folder, needed, bool(by_mean))
    if reads & by_mean:
        train(untrained, hooks[-1:], True)
    if on_squares and (of_threats or "training" in wanted):
        steered = [protocols.steered_site(study.protocol, study.model.cfg.n_layers)]
        for folder in (study.folder, untrained)[: 1 + ("squares" in wanted)]:
            train(folder / square_threats.FOLDER, steered, bool(of_threats), 1 / ONE_POSITION_IN)
            run(settings.n_sae_positions / ONE_POSITION_IN)
    if reads:
        run(2 * (settings.n_held_out + ("squares" in wanted) * 40 * settings.n_per_square))
    if by_mean - {"boosting", "suppression"}:
        n_examples = settings.n_sae_positions * (1 - VALIDATION_SHARE)
        work["probe"] += int(min(n_examples, settings.n_choosing_positions)) * _PROBE_PASSES
    if "grid" in wanted:
        widths = [width for width in settings.widths for _ in settings.alphas]
        for index, width in enumerate(widths):
            done = steps_done(study.folder / "checkpoints" / "grid" / str(index))
            work["grid"] += (settings.grid.steps - done) * round(width * study.model.cfg.d_model)
    if "training" in wanted:
        run((3 * len(hooks) + 1) * settings.n_all_levels)
        run(settings.n_all_levels, 1.5 * n_levels, 3)
    if "levels" in wanted:
        run(settings.n_all_levels, n_levels)
        work["engine"] += settings.n_all_levels
    if needs_cases(study, wanted):
        searched = study.search.counts["searched"] if kept(study.folder / SEARCH_RECORD) else 0
        expected = min(_SEARCHED_PER_CASE * settings.n_cases, settings.max_positions)
        left = 0 if searched and study.search.read_report else max(expected - searched, 0)
        work["read"] += left
        work["engine"] += int(left * _CANDIDATE_SHARE)
        run(left * _THREATENED_SHARE, 2)
        run(left * _CANDIDATE_SHARE, n_levels)
        # For each experiment, the cells that every SAE runs, and those that SAEs may share.
        cells = {
            "boosting": (n_strengths * (1 + n_runs), 0),
            "suppression": (n_strengths + n_runs, 0),
            "controls": (1 + n_runs, 3 * n_strengths + n_runs),
            "side_effects": (1, 3),
        }
        n_sharing = 1 if study.protocol in protocols.KEEP_THE_ERROR else n_saes
        n_cells = sum(n_saes * cells[name][0] + n_sharing * cells[name][1] for name in steers)
        run(settings.n_cases * bool(steers), n_levels, n_cells)
        to_pick = on_squares * square_threats.N_CANDIDATES * square_threats.N_STRENGTHS_TRIED
        n_training = settings.n_cases * settings.choosing_share / (1 - settings.choosing_share)
        run(n_training, n_levels, n_saes * (n_strengths + to_pick))
        if study.protocol == "authors":
            # Each sweep along directions first reads the features at every level.
            n_sweeps = {"boosting": 1, "suppression": 0, "controls": 5, "side_effects": 4}
            run(n_steered * n_levels * sum(n_sweeps[name] for name in steers), 1, 0)
    if "side_effects" in wanted:
        run(n_saes * settings.n_all_levels, 1, 7)
    return +work


def seconds_per_unit(study: Study) -> dict[str, float]:
    """Time each unit of `Work`. This takes seconds, or half a minute for `--full` on a CPU.

    Args:
        study: The model, data and settings.

    Returns:
        The seconds that one unit takes, by kind of work.
    """
    model, settings, chunks = study.model, study.settings, []
    rates = {
        "read": _timed(lambda: chunks.append(next(study.sources.stream(4096)))) / len(chunks[0])
    }
    steered = protocols.steered_site(study.protocol, model.cfg.n_layers)
    # The authors' hook point is inside a block, where no run can start.
    cuts = ["hook_embed", steered.replace("mlp_out", "resid_mid")]
    batch = model.to_tokens(chunks[0][:_N_TIMED])
    embed, stream = (model(batch, stop_at=cut) for cut in cuts)
    parts = {
        "trunk": lambda: model(batch, stop_at=cuts[0]),
        "blocks": lambda: model(batch, start_at=cuts[0], activation=embed, stop_at=cuts[1]),
        "heads": lambda: model(batch, start_at=cuts[1], activation=stream + 1).top_index,
    }
    rates |= {name: min(map(_timed, [part] * 3)) / len(batch) for name, part in parts.items()}

    vectors = torch.randn(4096, model.cfg.d_model)
    x = vectors.to(model.device)
    weights = x.new_zeros(x.shape[1], len(CONCEPTS), requires_grad=True)

    @torch.enable_grad()
    def probe_pass() -> None:
        logits = x @ weights
        binary_cross_entropy_with_logits(logits, torch.zeros_like(logits)).backward()

    rates["probe"] = min(map(_timed, [probe_pass] * 3)) / len(x)

    noise = ml.Activations.from_tensor(vectors, ml.Site("", True, "", ""))
    for name in ("sae", "grid"):
        cfg = getattr(settings, name)
        n_steps, width = max(2, 16_384 // cfg.batch_size), 2 * model.cfg.d_model

        def train(steps: int, cfg: ml.SAETraining = cfg, width: int = width) -> float:
            k = cfg.k and min(cfg.k, width)
            short = replace(cfg, steps=steps, check_every=steps, width=width, k=k)
            return _timed(lambda: ml.train_sae(noise, short, device=model.device, progress=False))

        overhead = min(train(1), train(1))
        rates[name] = max(train(1 + n_steps) - overhead, 0) / (n_steps * width)
    asks = isinstance(study.sources.best_moves, ml.Stockfish)
    # A position takes 25 ms at depth 8, and about twice as long for every two further plies.
    one_engine = 0.025 * 2 ** ((settings.engine_depth - 8) / 2)
    return rates | {"engine": asks * one_engine / (psutil.cpu_count(logical=False) or 1)}


def expected_time(study: Study, names: Collection[str], afresh: bool = False) -> str:
    """Say how long some experiments will take.

    Args:
        study: The model, data and settings, and the folder with what is done already.
        names: The experiments.
        afresh: Whether the SAEs, activations and search in that folder are to be made again.

    Returns:
        A sentence or two for the user.
    """
    work = work_left(study, names, afresh)
    rates = seconds_per_unit(study) if work else {}
    seconds = {kind: amount * rates[kind] for kind, amount in work.items()}
    total, training = sum(seconds.values()), seconds.get("sae", 0) + seconds.get("grid", 0)
    return (
        f"Expected time on this machine alone: about {duration(total)}, of which training SAEs "
        f"takes {duration(training)}. Run again after an interruption, it resumes."
    )


def duration(seconds: float) -> str:
    """Put a length of time into words.

    Args:
        seconds: The length of time.

    Returns:
        A number, in the unit that suits it.

    >>> [duration(seconds) for seconds in (40, 400, 9000, 500_000)]
    ['40 seconds', '6.7 minutes', '2.5 hours', '5.8 days']
    """
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} seconds"


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
