import os
from pathlib import Path

import pytest
import torch
from helpers import train_briefly
from hypothesis import settings

from common.data.demo import write_demo

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core of its own
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

torch.backends.cudnn.allow_tf32 = False  # a GPU would round float32 more coarsely than the oracles

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("cache")
        patch.setenv("RCNN_FAMILY_CACHE", str(directory))
        yield directory


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("RCNN_FAMILY_TEST_DATA"):
        pytest.skip("RCNN_FAMILY_TEST_DATA does not name a directory of real data")
    return Path(os.environ["RCNN_FAMILY_TEST_DATA"])


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A COCO directory of a few synthetic images. Tests must not change it."""
    directory = tmp_path_factory.mktemp("data") / "shapes"
    write_demo(directory, {"train": 4, "val": 2, "test": 2})
    return directory


@pytest.fixture(scope="session")
def run(shapes, tmp_path_factory):
    """A Faster R-CNN that has learned a little. Tests must not change it."""
    return train_briefly(shapes, tmp_path_factory.mktemp("run"))
