"""Detection in several images at once, on a CPU.

Many of a detector's operations are too small to divide among threads. Workers that each take a
whole image, with a fraction of torch's threads, leave no core idle.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from common.inference.detector import Detector
from common.utils.threads import map_on_pool

T = TypeVar("T")
R = TypeVar("R")
MAX_WORKER_COUNT = 4  # Each worker has its own weights and activations in memory.
MIN_IMAGES_PER_WORKER = 16  # With fewer, loading a worker's detector takes longer than it saves.


def choose_worker_count(device: torch.device, image_count: float) -> int:
    """The count divides torch's thread count, so that every thread has a worker."""
    max_count = int(min(MAX_WORKER_COUNT, image_count / MIN_IMAGES_PER_WORKER))
    counts = range(1, max_count + 1) if device.type == "cpu" else ()
    return max((count for count in counts if torch.get_num_threads() % count == 0), default=1)


def map_on_workers(
    function: Callable[[Detector, T], R], items: Iterable[T], detectors: Sequence[Detector]
) -> Generator[R, None, None]:
    """Like `map`, in order, with one worker thread for each of `detectors`.

    No two workers share a model, as a forward pass may keep state in it, such as a hook's outputs.
    """
    if len(detectors) == 1:
        yield from map(partial(function, detectors[0]), items)
        return
    thread_count, unassigned, worker = torch.get_num_threads(), list(detectors), threading.local()

    def initialize_worker() -> None:
        worker.detector = unassigned.pop()
        torch.set_num_threads(thread_count // len(detectors))

    pool = ThreadPoolExecutor(len(detectors), initializer=initialize_worker)
    try:
        yield from map_on_pool(
            pool, lambda item: function(worker.detector, item), items, 3 * len(detectors)
        )
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # Later threads start with the last count that was set.
