"""The loop of `rcnn-family detect`. One thread decodes, the workers detect, and one writes."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from common.inference.detector import Detector
from common.inference.options import DetectionOptions
from common.inference.result import DetectionResult
from common.inference.sources import Frame, read_frames
from common.inference.workers import map_on_workers
from common.utils.errors import UserError, format_list
from common.utils.logging import log_info, track_progress
from common.utils.output_directory import OutputDirectory
from common.utils.threads import iterate_with_prefetch, map_with_prefetch
from rcnn_family.writers.base import FrameResult, Writer
from rcnn_family.writers.tables import JSON_NAME


@dataclass
class DetectionJob:
    """An input that fails does not stop the others, and an interruption keeps what was done."""

    detectors: Sequence[Detector]  # Each worker has its own copy.
    options: DetectionOptions
    output: OutputDirectory
    stems: Mapping[Path, str]  # Input file -> its output name.
    errors: dict[Path, str] = field(default_factory=dict)
    detection_count: int = 0
    frame_count: int = 0
    empty_frame_count: int = 0

    @property
    def detector(self) -> Detector:
        return self.detectors[0]

    def write_results(self, writers: Sequence[Writer]) -> None:
        active_writers = list(writers)  # Those that have not failed on the current input.

        def write_item(item: tuple[Path, FrameResult | None]) -> None:
            path, frame_result = item
            if frame_result is None:
                for writer in writers:
                    with self._record_errors(path):
                        writer.finish_input()
                active_writers[:] = writers
                return
            for writer in list(active_writers):
                active_writers.remove(writer)
                with self._record_errors(path):
                    writer.write_frame(frame_result)
                    active_writers.append(writer)

        try:
            with ExitStack() as stack:
                for writer in writers:
                    stack.callback(writer.close)
                results = stack.enter_context(closing(self._detect_frames()))
                writes = map_with_prefetch(write_item, results, thread_count=1)
                # Closing the generator waits for the pending writes, before the writers close.
                for _ in stack.enter_context(closing(writes)):  # type: ignore[type-var]
                    pass
        except KeyboardInterrupt:
            log_info(f"The detections so far are in {self.output.get_path(JSON_NAME)}.")
            raise
        if not self._would_lose_earlier_results():
            self.output.commit_replacement()

    def report_outcome(self) -> None:
        empty = f", {self.empty_frame_count:,} of them with none" if self.empty_frame_count else ""
        log_info(
            f"Found {self.detection_count:,} objects in {self.frame_count:,} images{empty}: "
            f"{self.output.get_path(JSON_NAME)}"
        )
        if self.errors:
            messages = format_list(list(self.errors.values()), len(self.errors))
            raise UserError(f"{len(self.errors)} of {len(self.stems)} files failed:{messages}")

    def _decode_frames(self) -> Iterator[tuple[Path, Frame | None]]:
        """Each input's frames, and then None."""
        for path in self.stems:
            with self._record_errors(path):
                for frame in read_frames(path, self.detector.model.config, bool(self.options.tile)):
                    yield path, frame
            yield path, None

    def _detect_frames(self) -> Generator[tuple[Path, FrameResult | None], None, None]:
        """Each input's results, and then None."""
        frames = iterate_with_prefetch(self._decode_frames())
        with closing(map_on_workers(self._detect_frame, frames, self.detectors)) as outcomes:
            for path in track_progress(self.stems, "Detecting", len(self.stems)):
                yield from self._iterate_input_results(path, outcomes)
                yield path, None

    def _iterate_input_results(
        self, path: Path, outcomes: Iterator[tuple[Frame | None, DetectionResult | None]]
    ) -> Iterator[tuple[Path, FrameResult]]:
        """Take the outcomes of one input's frames, and count those that have a result."""
        for frame, result in outcomes:
            if frame is None:
                return
            if result is not None:
                self.frame_count += 1
                self.detection_count += len(result)
                self.empty_frame_count += not len(result)
                yield path, FrameResult(frame, result, self.stems[path])

    def _detect_frame(
        self, detector: Detector, item: tuple[Path, Frame | None]
    ) -> tuple[Frame | None, DetectionResult | None]:
        """The result is None if detection fails."""
        (path, frame), result = item, None
        if frame:
            with self._record_errors(path):
                result = detector.detect_frame(frame, self.options)
                if frame.image.rgb.shape[:2] == frame.image.size:  # It is not decoded again.
                    result = replace(result, rgb=frame.image.rgb)
        return frame, result

    @contextmanager
    def _record_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            message = str(error) or "out of memory"
            self.errors.setdefault(path, message if str(path) in message else f"{path}: {message}")

    def _would_lose_earlier_results(self) -> bool:
        """Whether nothing was read, or an input failed for which an earlier call has detections."""
        earlier_path = self.output.path / JSON_NAME
        if not self.errors or earlier_path == self.output.get_path(JSON_NAME):
            return False
        records = json.loads(earlier_path.read_bytes()) if earlier_path.exists() else []
        earlier_names = {record["file_name"] for record in records}
        return not self.frame_count or not earlier_names.isdisjoint(map(str, self.errors))
