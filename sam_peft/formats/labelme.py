"""LabelMe's and X-AnyLabeling's files: one JSON file of shapes for each image."""

import base64
import io
import json
import math
from pathlib import Path, PureWindowsPath
from typing import Any

import cv2
import numpy as np
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.atomic import write_text
from sam_peft.formats.class_names import is_background
from sam_peft.formats.files import fold, relative_link
from sam_peft.formats.likeness import look_alike, sketch
from sam_peft.formats.mask import Mask
from sam_peft.formats.outlines import outlines
from sam_peft.formats.pairing import ImageIndex
from sam_peft.formats.records import Legend, Record
from sam_peft.formats.source import IGNORE, Source, legend_entry, stated_legend

_VERSION = "5.5.0"  # LabelMe 5 warns about a file from another major version.


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def _pasted(shape: dict[str, Any], frame: tuple[int, int]) -> Mask:
    """A `mask` shape is a PNG whose first pixel lies at the first point."""
    x, y = (int(value) for value in shape["points"][0])
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as image:
            if image.height > 2 * frame[0] or image.width > 2 * frame[1]:
                raise UserError("its mask is far larger than the image")
            pixels = np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError("its mask is damaged") from error
    inside = pixels[max(-y, 0) : max(frame[0] - y, 0), max(-x, 0) : max(frame[1] - x, 0)]
    return Mask.from_array(inside, max(x, 0), max(y, 0), frame)


def _mask(shape: dict[str, Any], frame: tuple[int, int]) -> Mask:
    kind = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], np.float64).reshape(-1, 2)
    if kind == "mask":
        return _pasted(shape, frame)
    if kind == "circle":
        centre, rim = points
        return shapes.ellipse(centre, [math.dist(centre, rim)] * 2, 0, frame)
    if kind == "ellipse":  # The points are the corners of its frame.
        a, b, c, d = points
        radii = math.dist(a, b) / 2, math.dist(a, d) / 2
        return shapes.ellipse((a + c) / 2, radii, math.atan2(*(b - a)[::-1]), frame)
    if kind == "rectangle":
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        return shapes.rectangle(left, top, right, bottom, frame)
    if kind == "cuboid" and len(points):
        return shapes.polygon(cv2.convexHull(points.astype(np.float32)), frame)
    if kind in ("polygon", "oriented_rectangle", "rotation", "quadrilateral"):
        return shapes.polygon(points, frame)
    if kind == "linestrip" and shapes.is_loop(points):
        return shapes.polygon(points, frame)
    if kind in ("point", "points", "line", "linestrip"):
        return shapes.empty(frame)
    raise UserError(f"the shape type {kind} is not known")


def _find_image(source: Source, file: Path, document: dict[str, Any], index: ImageIndex) -> Path:
    """An image that was renamed with its label file, or copied with a predicted one, leads."""
    written = str(document.get("imagePath"))
    path, namesakes = PureWindowsPath(written), index.beside(file, file.stem)
    renamed = fold(path.stem) != fold(file.stem)
    copied = fold(path.name) if "sam_peft" in document else None
    leading = [image for image in namesakes if renamed or fold(image.name) == copied]
    if image := leading[0] if len(leading) == 1 else index.at(written, file):
        return image
    try:
        image = index.find(written, file, source.split)
        if not document.get("imageData") or look_alike(sketch(image), sketch(file)):
            return image
    except UserError:
        if len(namesakes) == 1:
            return namesakes[0]
        if not document.get("imageData"):
            raise
    source.remarks["Image missing, so the copy inside the label file is used"].append(file)
    return file


def _predicts_other(shape: dict[str, Any], label: str) -> bool:
    return bool(shape.get("score")) and fold(shape["label"]) != fold(label)


def read_labelme(source: Source, file: Path, document: dict[str, Any], index: ImageIndex) -> None:
    """Shapes of one label and `group_id` are one object. `_background_` erases earlier shapes.

    Among predicted regions, which have a score, so does any shape that is drawn over them.
    """
    if "sam_peft" in document:
        source.generated, source.legend = True, stated_legend(document["sam_peft"])
        source.classes = list(map(str, document["sam_peft"].get("classes", ())))
    image = _find_image(source, file, document, index)
    sheet = source.sheet(image, file, document.get("imageHeight"), document.get("imageWidth"))
    objects: dict[object, tuple[dict[str, Any], list[Mask]]] = {}
    box_pixels = 0
    for number, shape in enumerate(document["shapes"], 1):
        shapes.check_size(len(document["shapes"]), box_pixels)
        with source.checking(f"{file}: shape {number}"):
            mask, label, group = _mask(shape, sheet.frame), shape["label"], shape.get("group_id")
            box_pixels += mask.crop.size
            eraser = is_background(label) and label.startswith("_")
            mending = source.legend and "sam_peft" in document and not shape.get("score")
            if eraser or mending:
                for first, masks in objects.values():
                    if eraser or _predicts_other(first, label):
                        masks[:] = [shapes.without(earlier, mask) for earlier in masks]
            if not eraser:
                key = number if group in (None, "") else (fold(label), group)
                objects.setdefault(key, (shape, []))[1].append(mask)
    for shape, masks in sheet.within_limits(list(objects.values())):
        sheet.add(shape["label"], shapes.union(masks, sheet.frame), shape.get("score"))


def _shapes(label: str, mask: Mask, group: int | None, **extra: float) -> list[dict[str, Any]]:
    polygons = outlines(mask)
    return [
        {
            "label": label,
            "points": polygon.tolist(),
            "group_id": group if len(polygons) > 1 else None,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
            **extra,
        }
        for polygon in polygons
    ]


def write_labelme(path: str | Path, legend: Legend, record: Record) -> None:
    """Write polygons that fill exactly the masks. An object's parts share a `group_id`."""
    written = []
    for number, instance in enumerate(record.instances, 1):
        group = number if legend.task == "objects" else None
        score = round(float(instance.score), 6)
        written += _shapes(legend.classes[instance.label], instance.mask, group, score=score)
    for mask in record.ignore:
        written += _shapes(IGNORE, mask, None)
    document = {
        "version": _VERSION,
        "flags": {},
        "shapes": written,
        "imagePath": relative_link(record.path, Path(path)),
        "imageData": None,
        "imageHeight": int(record.shape[0]),
        "imageWidth": int(record.shape[1]),
        "sam_peft": legend_entry(legend),
    }
    write_text(path, json.dumps(document) + "\n")
