"""Detection in several images at once."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
import torch

from common.inference.workers import choose_worker_count, map_on_workers


@pytest.mark.parametrize(
    ("device", "thread_count", "image_count", "expected"),
    [
        ("cpu", 1, math.inf, 1),
        ("cpu", 2, 31, 1),
        ("cpu", 2, 32, 2),
        ("cpu", 6, math.inf, 3),
        ("cpu", 16, math.inf, 4),
        ("cuda", 16, math.inf, 1),
    ],
)
def test_worker_count_divides_the_threads(device, thread_count, image_count, expected, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    assert choose_worker_count(torch.device(device), image_count) == expected


def test_workers_run_at_once_on_separate_detectors_and_keep_the_order(two_threads):
    barrier = threading.Barrier(2, timeout=30)

    def describe_call(detector, index):
        barrier.wait()
        time.sleep(0.01 * (index % 2 == 0))  # The later item of each pair finishes first.
        return index, (detector, threading.get_ident(), torch.get_num_threads())

    indices, workers = zip(*map_on_workers(describe_call, range(20), ["a", "b"]), strict=True)
    assert indices == tuple(range(20))
    assert sorted((name, threads) for name, _, threads in set(workers)) == [("a", 1), ("b", 1)]


def test_closing_the_map_stops_reading_and_restores_the_thread_count(two_threads):
    items = count()
    results = map_on_workers(lambda detector, item: item, items, ["a", "b"])
    assert list(islice(results, 3)) == [0, 1, 2]
    results.close()
    assert next(items) < 20
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
