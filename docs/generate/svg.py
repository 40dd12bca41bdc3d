"""The manual's plots are tracked files, so the same figure must give the same bytes."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def save_svg(figure: Figure, path: Path, id_salt: str) -> None:
    """The file has no date, and its element ids follow from `id_salt`, and are not random."""
    with matplotlib.rc_context({"svg.hashsalt": id_salt}):
        figure.savefig(path, metadata={"Date": None})
