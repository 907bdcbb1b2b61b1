"""Writing a grid of plots as one picture."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sam_peft.formats.atomic import atomic_path


@contextmanager
def plot_grid(
    path: Path, rows: int, columns: int, cell: tuple[float, float]
) -> Iterator[np.ndarray]:
    """Yield axes (rows, columns), each `cell` inches wide and high, and save them to `path`."""
    with matplotlib.rc_context({"text.parse_math": False, "legend.frameon": False}):
        figure = Figure((cell[0] * columns, cell[1] * rows), dpi=130, layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False)
        with atomic_path(path) as partial:
            figure.savefig(partial, bbox_inches="tight")
