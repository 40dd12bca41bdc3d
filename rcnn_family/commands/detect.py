"""`rcnn-family detect`."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from common.utils.command_line import HardwareFlags
from common.utils.errors import UserError
from rcnn_family.api import models
from rcnn_family.commands.run_flags import CustomCodeFlags

if TYPE_CHECKING:
    from rcnn_family.commands.detect_files import DetectionJob
    from rcnn_family.writers.base import Writer


@dataclass(frozen=True, kw_only=True)
class Detect(CustomCodeFlags, HardwareFlags):
    """Detect objects in images and videos. Writes copies with boxes drawn, and detections.json."""

    run: Positional[str]
    """A run directory, torchvision:NAME, or a torchvision state dict file."""
    inputs: Positional[tuple[Path, ...]]
    """Image files, video files, directories and glob patterns."""
    out: Path
    """A new or empty directory, or one that detect wrote before, whose results are replaced."""
    threshold: float | None = None
    """The minimum score, from 0 to 1. None: the one with the best F1 in the run's validation."""
    include_classes: tuple[str, ...] = ()
    """Report only the classes with these names."""
    output_format: Literal["yolo", "voc", "coco", "csv"] | None = None
    """yolo, voc and coco write a data set, with the detections as labels, in place of the drawn
    copies. csv adds detections.csv."""
    tile: int | None = None
    """Also search larger images in overlapping squares of this size, for small objects."""
    image_size: int | None = None
    """The long edge that images are resized to. None: the run's."""
    draw: bool = True
    """Write a copy of each input with its detections drawn."""
    save_crops: bool = False
    """Write each detection's pixels to crops/CLASS/."""
    save_masks: bool = False
    """Write each detection's mask to masks/, as a PNG file."""

    def main(self) -> None:
        from common.inference.sources import find_input_files, is_video
        from common.inference.workers import choose_worker_count
        from common.utils.logging import log_info
        from common.utils.output_directory import OutputDirectory
        from rcnn_family.commands.detect_files import DetectionJob
        from rcnn_family.writers.base import make_unique_stems

        files = find_input_files(self.inputs)
        settings = self.get_load_options()
        settings |= {} if self.image_size is None else {"image_size": self.image_size}
        settings |= {"device": self.device, "precision": self.precision}
        create_detector = models.read_detector_factory(self.run, **settings)
        detector = create_detector()
        options = detector.resolve_options(self.threshold, self.tile, self.include_classes or None)
        if self.save_masks and not detector.model.config.mask_size:
            raise UserError("--save-masks needs a model that predicts masks, such as mask-rcnn.")

        names = (
            p.with_suffix("").as_posix() if self.output_format else p.stem for p in files.values()
        )
        stems = dict(zip(files, make_unique_stems(names), strict=True))
        inputs = [*(path.expanduser() for path in self.inputs), *files]
        output = OutputDirectory(self.out, "detections", inputs)
        output.begin_replacement()
        if self.draw and not self._writes_dataset:
            output.check_writable(s + (".mp4" if is_video(p) else ".jpg") for p, s in stems.items())
        image_count = math.inf if any(map(is_video, files)) else len(files)
        worker_count = choose_worker_count(detector.hardware.device, image_count)
        copies = [create_detector() for _ in range(worker_count - 1)]
        job = DetectionJob([detector, *copies], options, output, stems)
        job.write_results(self._create_writers(job))
        job.report_outcome()
        log_info(self._describe_next_step())

    @property
    def _writes_dataset(self) -> bool:
        return self.output_format not in (None, "csv")

    def _create_writers(self, job: DetectionJob) -> list[Writer]:
        from rcnn_family.writers.datasets import DATASET_WRITERS
        from rcnn_family.writers.images import CropWriter, DrawingWriter, MaskWriter
        from rcnn_family.writers.tables import CsvWriter, JsonWriter

        is_requested: dict[type[Writer], bool] = {
            **{writer: name == self.output_format for name, writer in DATASET_WRITERS.items()},
            CsvWriter: self.output_format == "csv",
            DrawingWriter: self.draw and not self._writes_dataset,
            CropWriter: self.save_crops,
            MaskWriter: self.save_masks,
        }
        writers = [
            writer(job.output, job.detector) for writer in is_requested if is_requested[writer]
        ]
        return [JsonWriter(job.output, job.detector, job.stems.values()), *writers]

    def _describe_next_step(self) -> str:
        out = self.out.expanduser()
        if self._writes_dataset:
            command = shlex.join(["rcnn-family", "check", str(out)])
            return f"Next, correct the labels in a labelling tool, and check them: {command}"
        options = [f"--{name}={value}" for name, value in self.get_load_options().items() if value]
        command = shlex.join(["rcnn-family", "export", self.run, *options, "--out", "model.onnx"])
        return f"Next, to run the model without this package: {command}"
