"""`sam-peft explain`: Grad-CAM and t-SNE pictures of several models, side by side."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np

from sam_peft.datasets.annotations import class_meta
from sam_peft.datasets.few_shot import choose_shots, split_name
from sam_peft.datasets.packing import class_map
from sam_peft.engine.adapter_file import FILE_NAME
from sam_peft.errors import UserError
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Legend, Record
from sam_peft.inference.attribution import grad_cam, last_tokens
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.prediction.predictor import Predictor
from sam_peft.progress import track
from sam_peft.visualization.figures import plot_grid
from sam_peft.visualization.overlay import draw_overlay, shrink

log = logging.getLogger(__name__)
MOST_IMAGES, MOST_TOKENS, PICTURE_PIXELS = 20, 1200, 400_000
CLASS_SHARE, BACKGROUND_SHARE = 0.5, 0.9  # of a token's pixels


@dataclass
class Insight:
    """One model's heat map of each image, and some `tokens` (N, D) with their class `labels`."""

    heat: list[np.ndarray]
    tokens: np.ndarray
    labels: np.ndarray


def explain(
    models: Sequence[str],
    data: str | Path,
    out: str | Path,
    images: int = 4,
    labels: str | list[str] | None = None,
    weights: str | None = None,
    cnn_weights: str | None = None,
) -> None:
    """Write `grad_cam.png` and `tsne.png` for `images` of the held-out split of `data`."""
    if find_spec("sklearn") is None:
        raise UserError("t-SNE needs scikit-learn: pip install scikit-learn")
    if not 1 <= images <= MOST_IMAGES:
        raise UserError(f"--images must be from 1 to {MOST_IMAGES}, not {images}.")
    found = read_data(data, labels=labels)
    records = found.splits[split_name(found, "test")]
    records = choose_shots(records, min(images, len(records)), 0)
    if any(Path(out).resolve() == record.path.parent.resolve() for record in records):
        raise UserError(f"{out} holds the images. Give the pictures another folder.")
    names = _names(models)
    insights = [
        _look(Predictor(path, weights, cnn_weights=cnn_weights).module, records, found.legend)
        for path in track(models, "Explaining")
    ]

    with plot_grid(Path(out, "grad_cam.png"), len(records), 1 + len(models), (3, 3)) as grid:
        for index, (row, record) in enumerate(zip(grid, records, strict=True)):
            photo = shrink(read_image(record.path), PICTURE_PIXELS)
            frame = 0, photo.shape[1], photo.shape[0], 0
            row[0].imshow(draw_overlay(photo, record, found.legend))
            for axes, insight in zip(row[1:], insights, strict=True):
                axes.imshow(photo.mean(2), "gray", vmin=0, vmax=255, extent=frame)
                axes.imshow(insight.heat[index], "turbo", vmin=0, vmax=1, alpha=0.55, extent=frame)
            for axes, title in zip(row, ["Labels", *names], strict=True):
                axes.set(xticks=[], yticks=[], title="" if index else title)
            row[0].set_ylabel(record.name)
    _plot_tokens(Path(out, "tsne.png"), names, insights, class_meta(found.legend, True)["classes"])
    log.info("Pictures: %s and %s", Path(out, "grad_cam.png"), Path(out, "tsne.png"))


def _names(models: Sequence[str]) -> list[str]:
    """What tells the models' paths apart."""
    paths = [Path(model).resolve() for model in models]
    paths = [path.parent if path.name == FILE_NAME else path for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]


def _look(model: Segmentor, records: Sequence[Record], legend: Legend) -> Insight:
    rng, first = np.random.default_rng(0), legend.background is not None
    least = [BACKGROUND_SHARE] * first + [CLASS_SHARE] * len(legend.classes)
    each = max(1, MOST_TOKENS // (len(least) * len(records)))
    heat, tokens, labels = [], [], []
    for record in records:
        image, classes = read_image(record.path, model.sample_levels), class_map(record, legend)
        # Transposed convolutions leave a pattern within each token, which would hide the picture.
        smooth = cv2.GaussianBlur(grad_cam(model, image), (0, 0), 1.5)
        heat.append(smooth / (smooth.max() or 1))
        grid = last_tokens(model, image)
        for label, share in enumerate(least):
            pixels = (classes == label).astype(np.float32)
            covered = cv2.resize(pixels, grid.shape[1::-1], interpolation=cv2.INTER_AREA)
            tokens.append(rng.permutation(grid[covered > share])[:each])
            labels += [label] * len(tokens[-1])
    return Insight(heat, np.concatenate(tokens), np.array(labels))


def _plot_tokens(
    path: Path, names: Sequence[str], insights: Sequence[Insight], classes: Sequence[str]
) -> None:
    from sklearn.manifold import TSNE

    with plot_grid(path, 1, len(names), (4, 4)) as grid:
        for axes, name, insight in zip(grid[0], names, insights, strict=True):
            if len(insight.tokens) < 4:
                raise UserError(f"{name}: too few tokens for t-SNE. Give more --images.")
            perplexity = min(30, (len(insight.tokens) - 1) / 3)
            places = TSNE(perplexity=perplexity, random_state=0).fit_transform(insight.tokens)
            for label, title in enumerate(classes):
                axes.scatter(*places[insight.labels == label].T, 9, lw=0, alpha=0.8, label=title)
            axes.set(xticks=[], yticks=[], title=name)
        grid[0, -1].legend(loc="upper left", bbox_to_anchor=(1, 1), markerscale=2)
