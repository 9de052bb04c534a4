import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

from tests.helpers import close


@dataclass
class Job:
    ours: Callable
    baseline: Callable
    check: Callable
    """Takes both answers, and raises unless they agree."""
    size: str
    baseline_share: float = 1
    """The part of the job that the baseline does, where all of it would take hours."""
    more_rounds: int = 1
    """For a job so short that other work on the machine would show in it."""


def same_moves(ours, theirs, tolerance=2e-4):
    """Checks two lists of dicts from move to probability."""
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.keys() == other.keys()
        close([mine[move] for move in other], list(other.values()), tolerance)


def best_batch_size(work, sizes):
    def seconds(size):
        start = time.perf_counter()
        work(size)
        return time.perf_counter() - start

    work(sizes[0])
    return min(sizes, key=seconds)


def measured(work, device):
    """The answer, the seconds, and the most memory in use beyond what was before, in bytes."""
    process, done = psutil.Process(), threading.Event()
    on_cuda = device == "cuda"
    if on_cuda:
        torch.cuda.reset_peak_memory_stats()
    peak = before = torch.cuda.memory_allocated() if on_cuda else process.memory_info().rss

    def watch():
        nonlocal peak
        while not on_cuda and not done.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        answer = work()
        if on_cuda:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return answer, seconds, peak - before


def compare(job, rounds, device):
    """Each side's median seconds and peak memory, over alternating rounds after a first one."""
    sides = [[measured(work, device) for work in (job.ours, job.baseline)]]
    job.check(*(answer for answer, _, _ in sides[0]))
    sides += [
        [(None, *measured(work, device)[1:]) for work in (job.ours, job.baseline)]
        for _ in range(rounds)
    ]
    return [
        (sorted(seconds for _, seconds, _ in side[1:])[rounds // 2], max(m for *_, m in side))
        for side in zip(*sides, strict=True)
    ]
