"""What `corrupt` costs and finds by default, beside trying every change."""

import time

import maialens as ml
from tests.benchmarks.calls import GAMES, seconds
from tests.benchmarks.maia1_jobs import MAIA1
from tests.helpers import SHARED

PUZZLES, N_POSITIONS = SHARED / "chess" / "puzzles.csv.zst", 500


def corrupting(device):
    if not all(path.exists() for path in (GAMES, PUZZLES, MAIA1)):
        yield "| corrupt | needs the games, the puzzles and Maia-1 in ../shared/data |"
        return
    samples = {
        "games": ml.Positions.from_file(GAMES, max_positions=7 * N_POSITIONS, progress=False)[::7],
        "puzzles": ml.Positions.from_file(
            PUZZLES, elo=1500, max_positions=N_POSITIONS, progress=False
        ),
    }
    yield "| model | positions | found | passes | found with tries=None | passes |"
    for name, source in {"mini": "mini", "maia3-mini": "maia3-mini", "Maia-1": MAIA1}.items():
        model = ml.load_model(source, device)
        for kind, positions in samples.items():
            cells = [found_and_passes(model, positions, **o) for o in ({}, {"tries": None})]
            yield f"| {name} | {len(positions)} from {kind} | {' | '.join(cells)} |"


def found_and_passes(model, positions, **options):
    start = time.perf_counter()
    found = len(ml.corrupt(model, positions, **options))
    taken = time.perf_counter() - start
    return f"{found} | {taken / seconds(lambda: model(positions)):.0f}"
