"""An exported graph in 8-bit integers, calibrated on a data set and checked against its labels."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

from common.checkpoints.provenance import get_trained_digests
from common.data.dataset import Sample
from common.data.images import read_image
from common.data.load import load_dataset
from common.data.source import DataLike
from common.data.splits import build_training_data, has_objects, subsample_evenly
from common.evaluation.scoring import (
    COMPARED_METRICS,
    MIN_AP50,
    MIN_OBJECT_COUNT,
    can_reveal_loss,
    score_detections,
)
from common.inference.detector import Detector
from common.inference.export_check import DetectFunction
from common.inference.export_inputs import InputFormat, Inputs, open_session
from common.inference.result import DetectionResult
from common.networks.layers import Predictor
from common.ops.boxes import resize_boxes
from common.utils.errors import UserError
from common.utils.logging import silence_libraries, track_progress

CALIBRATION_IMAGE_COUNT, MAX_VALIDATION_IMAGE_COUNT = 16, 100
MAX_SCORE_LOSS = 0.02  # int8 may lower each of COMPARED_METRICS by this much.
WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}  # 8-bit weights saturate on AVX2.


class Int8Conversion:
    """The constructor scores float32, so that unsuitable data is refused before the capture."""

    def __init__(
        self,
        detector: Detector,
        run_model: DetectFunction,
        input_format: InputFormat,
        data: DataLike,
    ) -> None:
        self.detector, self.input_format = detector, input_format
        dataset = load_dataset(data)
        trained_digests = get_trained_digests(detector.metadata, dataset)
        self.data = build_training_data(dataset, None, detector.model.config.seed, trained_digests)
        self.validation_samples = subsample_evenly(self.data.validation, MAX_VALIDATION_IMAGE_COUNT)
        has_validation = has_objects(self.validation_samples)
        self.float_scores = self._compute_scores(run_model) if has_validation else {}
        if not has_validation or not can_reveal_loss(self.float_scores):
            raise UserError(
                f"The validation images of {dataset.name} cannot show that int8 keeps the run's "
                f"accuracy. That takes {MIN_OBJECT_COUNT} objects that it was not trained "
                f"on, and an AP50 of {MIN_AP50} on them."
            )

    def convert_graph(self, graph: onnx.ModelProto) -> tuple[onnx.ModelProto, str]:
        """The graph in int8, and a sentence that compares its scores with those of float32."""
        samples = subsample_evenly(self.data.train, CALIBRATION_IMAGE_COUNT)
        graph = quantize_graph(graph, (inputs for _, inputs in self._iterate_batches(samples)))
        before, after = self.float_scores, self._compute_scores(open_session(graph))
        names = [name for name in COMPARED_METRICS if name in before]
        changes = [f"{COMPARED_METRICS[n]} from {before[n]:.3f} to {after[n]:.3f}" for n in names]
        summary = f"On {before['images']} validation images, int8 takes {', '.join(changes)}."
        if any(before[name] - after[name] > MAX_SCORE_LOSS for name in names):
            raise UserError(f"{summary} It may lose {MAX_SCORE_LOSS} at most. No file is kept.")
        return graph, summary

    def _iterate_batches(
        self, samples: Sequence[Sample]
    ) -> Iterator[tuple[Sequence[Sample], Inputs]]:
        config, batch_size = self.detector.model.config, self.input_format.batch_size or 1
        thresholds = torch.tensor([config.score_threshold, 0], dtype=torch.float32)
        starts = range(0, len(samples), batch_size)
        for start in track_progress(starts, "Detecting", len(starts)):
            batch = samples[start : start + batch_size]
            images = [read_image(sample.path, sample.rotate) for sample in batch]
            inputs = self.input_format.create_inputs(images, config)
            yield batch, inputs | {"thresholds": thresholds}

    def _compute_scores(self, detect: DetectFunction) -> dict[str, Any]:
        results, classes = [], self.detector.classes
        has_masks = self.detector.model.config.mask_size > 0
        for batch, inputs in self._iterate_batches(self.validation_samples):
            outputs, input_size = detect(**inputs), inputs["image"].shape[-3:-1]
            for index, sample in enumerate(batch):
                boxes, scores, labels, *others = self.input_format.select_image(outputs, index)
                boxes = resize_boxes(boxes, (input_size[0], input_size[1]), sample.size)
                columns = boxes, scores, labels, torch.empty(0, 4), others[0] if has_masks else None
                results.append(DetectionResult(*columns, classes=classes, image_size=sample.size))
        table = self.detector.build_detection_table(results, has_masks)
        return score_detections(table, self.validation_samples, self.data.dataset.classes)


def quantize_graph(graph: onnx.ModelProto, calibration_inputs: Iterator[Inputs]) -> onnx.ModelProto:
    """Convolutions get calibrated input ranges, which let them be chained in int8.

    Linear layers find their range as they run, as a ViT's largest tokens vary from image to image.
    """
    float_nodes = [  # In int8, an output layer would tie scores and round coordinates.
        node.name + suffix
        for node in graph.graph.node
        if any(Predictor.__name__ in entry.value for entry in node.metadata_props)
        for suffix in ("", "_MatMul")  # The quantizer renames each Gemm so.
    ]
    arrays = ({name: v.numpy() for name, v in inputs.items()} for inputs in calibration_inputs)
    reader = SimpleNamespace(get_next=lambda: next(arrays, None))
    options: dict[str, Any] = WEIGHT_OPTIONS | {"nodes_to_exclude": float_nodes}
    with tempfile.TemporaryDirectory() as directory, silence_libraries():
        path = Path(directory, "model.onnx")
        quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], **options)
        options |= {"op_types_to_quantize": ["Conv", "Relu"]}
        quantize_static(path, path, reader, activation_type=QuantType.QUInt8, **options)
        return onnx.load(path)
