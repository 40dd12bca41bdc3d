"""How long training runs, and how often it validates. Both follow the data, never the machine."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from common.config import Config
from common.data.augmentation import iterate_batches, sample_augmentations
from common.data.dataset import Sample
from common.data.splits import TrainingData
from common.ops.image_sizes import compute_resized_size

EPOCH_RANGE = (4, 30)
MEGAPIXEL_EPOCH_RANGE = (4, 100)
REFERENCE_IMAGE_COUNT = 100  # `megapixels` is the budget of a training set of this size.
SIMULATED_BATCH_COUNT = 200
VALIDATION_RANGE = (2, 20)
TRAINING_IMAGES_PER_VALIDATION_IMAGE = 10  # This keeps validation to about a tenth of the time.


def fit_step_count(config: Config, samples: Sequence[Sample]) -> int:
    if config.steps and not config.epochs:
        return config.steps
    batches_per_epoch = math.ceil(len(samples) / config.batch_size)
    if config.epochs:
        epochs = config.epochs
    elif config.megapixels:
        # A larger set needs more steps, but fewer passes over each image.
        growth = math.sqrt(len(samples) / REFERENCE_IMAGE_COUNT)
        pixel_count = 1e6 * config.megapixels * min(growth, config.max_megapixel_growth or math.inf)
        pixels_per_epoch = _estimate_batch_pixels(config, samples) * batches_per_epoch
        epochs = np.clip(round(pixel_count / pixels_per_epoch), *MEGAPIXEL_EPOCH_RANGE)
    else:
        class_count = len(np.unique(np.concatenate([sample.labels for sample in samples])))
        epochs = np.clip(round(config.images_per_class * class_count / len(samples)), *EPOCH_RANGE)
    return math.ceil(int(epochs) * batches_per_epoch / (config.accumulate or 1))


def fit_validation_count(config: Config, data: TrainingData) -> int:
    batch_count = (config.steps or 0) * (config.accumulate or 1)
    image_count: float = batch_count * config.batch_size
    if config.patience:
        return math.ceil(image_count / len(data.train))  # That is one after each epoch.
    min_count, max_count = VALIDATION_RANGE
    if config.megapixels:  # Training processes crops, and validation whole images.
        min_count = 1  # With large images, even a second validation may take a tenth of the time.
        image_pixels = np.mean(
            [math.prod(compute_resized_size(s.size, config)) for s in data.train]
        )
        image_count = batch_count * _estimate_batch_pixels(config, data.train) / float(image_pixels)
    validation_size = min(len(data.validation), config.validation_images) or 1
    count = image_count // (TRAINING_IMAGES_PER_VALIDATION_IMAGE * validation_size)
    return int(np.clip(count, min_count, max_count))


def _estimate_batch_pixels(config: Config, samples: Sequence[Sample]) -> float:
    """The mean pixel count of the first minibatches, after resizing and cropping."""
    pixel_count = 0
    batches = islice(iterate_batches(samples, config), SIMULATED_BATCH_COUNT)
    for index, batch in enumerate(batches):
        augmentations = sample_augmentations(batch, config, index)
        for sample, augmentation in zip(batch, augmentations, strict=False):
            size = compute_resized_size(sample.size, config, augmentation.scale_factor)
            left, top, right, bottom = augmentation.compute_crop_window(size)
            pixel_count += (right - left) * (bottom - top)
    return pixel_count / SIMULATED_BATCH_COUNT
