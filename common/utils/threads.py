"""Threads for work that releases the GIL: numba kernels, OpenCV and image decoding."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def get_cpu_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_with_prefetch(
    function: Callable[[T], R], items: Iterable[T], thread_count: int = 0
) -> Iterator[R]:
    """Like `map`, in order, but on threads (0: one per core) that prefetch a few items."""
    thread_count = thread_count or min(get_cpu_count(), 16)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from map_on_pool(pool, function, items, prefetch_count=2 * thread_count)


def map_on_pool(
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], prefetch_count: int
) -> Iterator[R]:
    """Unlike `pool.map`, this takes only `prefetch_count` items ahead of its results."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def iterate_with_prefetch(items: Iterator[T], prefetch_count: int = 2) -> Iterator[T]:
    """Advance `items`, none of which may be None, on a thread that stays a few items ahead."""
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(next, items, None) for _ in range(prefetch_count))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item


@contextmanager
def limit_busy_waiting() -> Iterator[None]:
    """Make torch's CPU threads sleep, not spin, while they wait for one another in this block.

    GNU OpenMP spins for milliseconds at the end of each operation. Beside a busy process, this
    takes the core from the awaited thread, and the work takes several times as long as on
    one thread. OpenMP reads its wait policy only when torch is imported, but it also cuts the
    spinning short whenever it has more threads than cores. An idle second team brings that about,
    and changes neither the process's settings nor any result.
    """
    import torch

    def hold_idle_team() -> None:
        torch.zeros(2**16)  # The smallest power of two that torch fills in parallel.
        is_finished.wait()

    _make_forks_safe()
    is_finished = threading.Event()
    if torch.get_num_threads() > 1:
        threading.Thread(target=hold_idle_team, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()


@cache
def _make_forks_safe() -> None:
    """A forked child would wait forever for the parent's OpenMP threads, so it uses none."""
    import torch

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
