"""Checks an exported graph against PyTorch. Every detection must agree, except proven ties."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from common.inference.detector import Detector
from common.inference.export_inputs import InputFormat, Inputs, Outputs
from common.utils.errors import UserError

DetectFunction = Callable[..., Outputs]
PIXEL_TOLERANCE, SCORE_TOLERANCE, MASK_TOLERANCE = 0.5, 1e-3, 1e-2
BLANK_SCORE_TOLERANCE = 0.02
TIE_NOISE_LEVELS = (0.003, 0.01, 0.03, 0.1, 0.3)  # These are standard deviations, in gray levels.
# ONNX Runtime's sigmoid has an absolute error of about 1e-7, which reorders much lower scores.
CHECK_THRESHOLDS = (0.1, 0.01, 1e-3, 1e-4)
MIN_CHECKED_COUNT, MAX_CHECKED_COUNT = 10, 100
COMPARED_DETECTION_COUNT = 10  # The difference from `detect` is that of each image's best ones.


def lower_thresholds(run_model: DetectFunction, inputs: Inputs) -> Inputs:
    """A model may detect nothing in a sample image. Low thresholds give something to compare."""
    for threshold in CHECK_THRESHOLDS:
        scores = run_model(**inputs, thresholds=torch.tensor([threshold, 0]))[1]
        if len(scores) >= MIN_CHECKED_COUNT:
            break
    min_score = 0.0
    if len(scores) > MAX_CHECKED_COUNT:
        min_score = float(scores.topk(MAX_CHECKED_COUNT + 1).values[-2:].mean())
    return inputs | {"thresholds": torch.tensor([threshold, min_score])}


def check_agreement(run_model: DetectFunction, run_graph: DetectFunction, inputs: Inputs) -> int:
    """Both sides must have the same detections. Returns how many they have in common.

    Rounding can decide a near tie in NMS, or at a threshold, either way. A difference is excused
    only if PyTorch itself reproduces it when imperceptible noise is added to the image.
    """
    expected, actual = _to_vectors(run_model(**inputs)), _to_vectors(run_graph(**inputs))
    is_common = _find_matches(expected, actual)
    missing, extra = expected[~is_common], actual[~_find_matches(actual, expected)]
    for noisy_inputs in _iterate_noisy_inputs(inputs):
        if len(missing) == len(extra) == 0:
            break
        alternative = _to_vectors(run_model(**noisy_inputs))
        missing = missing[_find_matches(missing, alternative)]
        extra = extra[~_find_matches(extra, alternative)]
    if len(missing) == len(extra) == 0:
        return int(is_common.sum())
    raise UserError(
        f"On an image of shape {tuple(inputs['image'].shape)}, ONNX Runtime lacks {len(missing)} "
        f"of PyTorch's {len(expected)} detections, and has {len(extra)} others. No file is kept."
    )


def check_blank_image(
    run_model: DetectFunction, run_graph: DetectFunction, inputs: Inputs, threshold: float
) -> None:
    """On a blank image all locations tie, so only the best score is certain."""
    expected, actual = (
        max([threshold, *run(**inputs)[1].tolist()]) for run in (run_model, run_graph)
    )
    if abs(expected - actual) > BLANK_SCORE_TOLERANCE:
        raise UserError(
            f"On a blank image, the best score is {expected:.3f} in PyTorch and {actual:.3f} in "
            "ONNX Runtime. No file is kept."
        )


def describe_difference_from_detect(
    detector: Detector,
    run_graph: DetectFunction,
    input_format: InputFormat,
    sample_inputs: Sequence[Inputs],
) -> str:
    """`detect` may run in bfloat16 or int8, and rounds the resized image to whole gray levels."""
    pixel_errors, score_errors = [], []
    for inputs in sample_inputs:
        image = inputs["image"][0] if input_format.batch_size else inputs["image"]
        boxes, scores, labels, *_ = input_format.select_image(run_graph(**inputs), 0)
        best = detector.detect(image.numpy(), 0)[: min(COMPARED_DETECTION_COUNT, len(scores))]
        for box, score, label in zip(best.boxes, best.scores, best.labels, strict=True):
            if (labels == label).any():
                distance, index = (boxes[labels == label] - box).abs().amax(dim=1).min(dim=0)
                pixel_errors.append(float(distance))
                score_errors.append(float((scores[labels == label][index] - score).abs()))
    if not pixel_errors:
        return "`detect` finds nothing in the sample images to compare with."
    return (
        f"From the {len(pixel_errors)} best boxes of `detect` in {detector.hardware.precision}, "
        f"its boxes differ by {np.median(pixel_errors):.2f} px in the median and "
        f"{max(pixel_errors):.2f} px at most, and its scores by {max(score_errors):.3f} at most."
    )


def _iterate_noisy_inputs(inputs: Inputs) -> Iterator[Inputs]:
    """Each noise comes with both signs, so that a tie is pushed both ways."""
    generator = torch.Generator().manual_seed(0)
    for std in TIE_NOISE_LEVELS:
        noise = std * torch.randn(inputs["image"].shape, generator=generator)
        yield from (inputs | {"image": inputs["image"] + sign * noise} for sign in (1, -1))


def _to_vectors(outputs: Outputs) -> Tensor:
    """One vector per detection, in units of the tolerances. Labels and indices must be equal."""
    boxes, scores, *others = outputs
    columns = [boxes / PIXEL_TOLERANCE, scores / SCORE_TOLERANCE]
    columns += [2.0 * v if v.ndim == 1 else v.flatten(1) / MASK_TOLERANCE for v in others]
    return torch.column_stack(columns)


def _find_matches(vectors: Tensor, others: Tensor) -> Tensor:
    """Whether each of `vectors` is within the tolerances of one of `others`."""
    return (torch.cdist(vectors, others, torch.inf) < 1).any(dim=1)
