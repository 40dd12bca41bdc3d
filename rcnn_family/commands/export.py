"""`rcnn-family export`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from common.data.source import Data
from common.utils.errors import UserError
from rcnn_family.api import models
from rcnn_family.commands.run_flags import CustomCodeFlags


@dataclass(frozen=True, kw_only=True)
class Export(CustomCodeFlags):
    """Write a run as an ONNX file, and check it against PyTorch."""

    run: Positional[str]
    """A run directory, torchvision:NAME, or a torchvision state dict file."""
    out: Path
    """A new file, such as model.onnx."""
    threshold: float | None = None
    """The lowest score that the file reports. None: the run's."""
    input_size: tuple[int, int] | None = None
    """The height and width of the images that the file takes. None: any."""
    batch_size: int | None = None
    """The number of images that the file takes at once. None: one, with no batch dimension."""
    int8_data: str | None = None
    """Write the file in int8, calibrated and checked on this labeled data set."""
    skip_bad_files: bool = False
    """Skip the files of --int8-data that cannot be used, instead of stopping."""
    crowds_as_objects: bool = False
    """Treat its crowds and difficult objects as ordinary ones."""
    label_source: str | None = None
    """Which of its labels to read, if it holds several that disagree."""

    def main(self) -> None:
        data = Data(
            self.int8_data or "",
            skip_bad_files=self.skip_bad_files,
            crowds_as_objects=self.crowds_as_objects,
            label_source=self.label_source,
        )
        if not self.int8_data and data != Data(""):
            raise UserError(
                "--skip-bad-files, --crowds-as-objects and --label-source need --int8-data."
            )
        models.export(
            self.run,
            self.out,
            self.threshold,
            input_size=self.input_size,
            batch_size=self.batch_size,
            int8_data=data if self.int8_data else None,
            **self.get_load_options(),
        )
