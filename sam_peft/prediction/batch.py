"""Predicting folders of images, with reading and writing in threads beside the model."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from itertools import chain, pairwise
from pathlib import Path
from typing import Protocol

import numpy as np

from sam_peft import __version__
from sam_peft.datasets.scale import check_scale
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.levels import Levels
from sam_peft.formats.records import Legend
from sam_peft.inference.advice import scale_advice
from sam_peft.inference.ranks import Ranks
from sam_peft.inference.result import Result
from sam_peft.inference.traits import check_pixel_size
from sam_peft.prediction.jobs import Job
from sam_peft.prediction.output import OutputFolder
from sam_peft.progress import Advance, progress_bar
from sam_peft.visualization.panel import photo_pixels
from sam_peft.visualization.report import Report

log = logging.getLogger(__name__)


class Model(Protocol):
    @property
    def legend(self) -> Legend: ...

    @property
    def identity(self) -> str:
        """A hash that differs between models that may predict differently."""

    @property
    def notes(self) -> Sequence[str]:
        """Lines for the top of the report."""

    @property
    def levels(self) -> Levels | None:
        """How to read images of more than 8 bits."""

    def __call__(self, image: np.ndarray, /, *, scale: float | None = None) -> Result: ...


def predict_images(
    model: Model,
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    scale: float | None = None,
    pixel_size: float | None = None,
    unit: str = "mm",
    labelme: bool = False,
) -> list[str]:
    """Write the results for the images in `inputs` to `out`, going on from an earlier run.

    Returns a line for each image that failed. Under torchrun the ranks share the images and need
    a common file system; the first rank returns all the lines, and the others none.
    """
    check_pixel_size(pixel_size)
    check_scale(scale)
    out = Path(out)
    if any(Path(given).resolve() == out.resolve() for given in inputs):
        raise UserError(f"{out} is an input. Give --out a folder of its own.")
    ranks, folder = Ranks(), OutputFolder(out, model.legend, labelme)
    settings = json.dumps([__version__, model.identity, scale and float(scale)])
    if len(set(ranks.gather(settings))) > 1:
        raise UserError("The processes were given different models or scales.")

    with ExitStack() as held:

        def plan() -> tuple[list[Job], list[Job]]:
            jobs = folder.jobs(inputs)
            held.enter_context(folder.claimed(jobs))
            todo = folder.prepare(jobs, settings)
            if len(todo) < len(jobs):
                log.info("%d of %d images were done already.", len(jobs) - len(todo), len(jobs))
            return jobs, todo

        def conclude() -> None:
            suggestions = {job.name: entry["suggested_scale"] for job, entry in folder.read(jobs)}
            advice = scale_advice(suggestions)
            for line in advice:
                log.warning(line)
            report = Report("Predictions", model.legend, [*model.notes, *advice], failed=failed)
            if pixel_size:
                report.pixel_size, report.unit = pixel_size, unit
            folder.write_summaries(jobs, report, pixel_size, unit)

        jobs, todo = ranks.on_first(plan)
        share = todo[ranks.rank :: ranks.size]
        title = "Predicting" if ranks.size == 1 else f"Predicting (rank 0 of {ranks.size})"
        done = (len(jobs) - len(todo)) // ranks.size
        bar = progress_bar(title, done + len(share), done)
        with bar if ranks.rank == 0 else nullcontext(lambda note="": None) as advance:
            mine = _predict(model, scale, share, folder, photo_pixels(len(jobs)), advance)
        failed = sorted(line for lines in ranks.gather(mine) for line in lines)
        ranks.on_first(conclude)
    return failed if ranks.rank == 0 else []


def _predict(
    model: Model,
    scale: float | None,
    jobs: Sequence[Job],
    folder: OutputFolder,
    pixels: int,
    advance: Advance,
) -> list[str]:
    """While the model has one image, the next is read and the last written: three in memory."""
    failed = []
    with ThreadPoolExecutor(2) as threads:
        reads = chain(
            (threads.submit(read_image, job.path, model.levels) for job in jobs), [Future()]
        )
        writing: Future | None = None
        # Taking the reads in pairs starts each one a step early.
        for job, (reading, _) in zip(jobs, pairwise(reads), strict=True):
            try:
                image = reading.result()
                result = folder.earlier_result(job) or model(image, scale=scale)
            except UserError as error:
                failed.append(str(error) if reading.exception() else f"{job.path}: {error}")
            except (MemoryError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and "memory" not in str(error):
                    raise
                failed.append(f"{job.path}: too large for the memory. Give a lower --scale.")
            else:
                if writing:
                    writing.result()
                writing = threads.submit(folder.write_image, job, image, result, pixels)
            advance(job.name)
        if writing:
            writing.result()
    return failed
