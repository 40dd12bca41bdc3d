import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert

import rcnn_family
from common.data import checks
from common.data.dataset import Sample
from common.data.diagnostics import DatasetDiagnostics
from common.data.load import load_dataset, read_dataset
from rcnn_family.catalog import MODELS
from rcnn_family.cli import main

BOX_XML = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>15</ymax></bndbox>"
CAT_XML = f"<object><name>cat</name>{BOX_XML}</object>"


def get_tiny_settings(model, **settings):
    """Settings with which a model trains in a moment and downloads nothing."""
    small = {"fc_sizes": (32,), "fpn_channels": 16, "head_channels": 32, "mask_channels": 8}
    known = MODELS[model].get_config()
    small = {name: value for name, value in small.items() if hasattr(known, name)}
    shared = {"recipe": "fast", "backbone": "test_resnet", "pretrained": False, "steps": 4}
    return shared | small | settings


def build_model(name, num_classes=3, **settings):
    """A tiny model with random weights."""
    return rcnn_family.create_model(name, num_classes, **get_tiny_settings(name, **settings))


def train_briefly(data, run_directory, **settings):
    """A narrow Faster R-CNN on a pretrained backbone."""
    settings |= {"epochs": 15, "validations": 1, "fpn_strides": (8, 16), "fpn_channels": 32}
    rcnn_family.train("faster-rcnn", data, run_directory, recipe="fast", **settings)
    return run_directory


def run_cli(*args):
    main([str(arg) for arg in args])


def check_images(samples):
    checked = checks.check_images(samples, diagnostics := DatasetDiagnostics())
    diagnostics.report_diagnostics(skip_bad_files=False)
    return checked


def create_random_boxes(count, seed=0, extent=300.0, side=120.0):
    values = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    return box_convert(1 + values * torch.tensor([extent, extent, side, side]), "xywh", "xyxy")


def create_sample(boxes, labels=None, ignored=None, name=0):
    boxes = np.asarray(boxes, np.float64).reshape(-1, 4)
    labels = np.array([0] * len(boxes) if labels is None else labels, np.int64)
    ignored = np.array([False] * len(boxes) if ignored is None else ignored, bool)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return Sample(name, Path(f"{name}.jpg"), boxes, labels, ignored, areas, (500, 500))


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_text(path, text, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, **{"encoding": "utf-8", **options})
    return path


def write_image(path, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(20, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_voc(path, content=CAT_XML, **options):
    return write_text(path, f"<annotation>\n{content}\n</annotation>\n", **options)


def write_coco(path, **changes):
    content = {
        "images": [{"id": 0, "file_name": "a.jpg", "width": 40, "height": 20}],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 7, "bbox": [10, 5, 20, 10]}],
    }
    return write_text(path, json.dumps(content | changes))


def write_tree(root, files):
    """`files` maps a path to its text, or to the seed of a random image."""
    for name, content in files.items():
        write_text(root / name, content) if isinstance(content, str) else write_image(
            root / name, content
        )
    return root


def read_with_diagnostics(data):
    """The samples whose images are usable, and every error and warning as text."""
    dataset = read_dataset(data, diagnostics := DatasetDiagnostics())
    splits = {n: checks.check_images(s, diagnostics) for n, s in dataset.splits.items()}
    warnings = [
        f"{key}: {location}"
        for key, locations in diagnostics.warnings.items()
        for location in locations
    ]
    return replace(dataset, splits=splits), "\n".join(diagnostics.bad_files + warnings)


def load_only_sample(data):
    dataset = load_dataset(data)
    ((sample,),) = dataset.splits.values()
    return dataset, sample
