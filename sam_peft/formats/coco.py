"""COCO instance annotations, as CVAT, Roboflow, makesense and this package write them."""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.decoding import image_header
from sam_peft.formats.files import relative_link
from sam_peft.formats.mask import Mask
from sam_peft.formats.pairing import ImageIndex
from sam_peft.formats.records import Legend, Record
from sam_peft.formats.source import IGNORE, Sheet, Source, legend_entry, stated_legend


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and "images" in document and "annotations" in document


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return bool(int(annotation.get("iscrowd") or 0))


def _is_from_cvat(document: dict[str, Any]) -> bool:
    """CVAT writes one blank licence, and gives every shape an `occluded` flag."""
    return document.get("licenses") == [{"name": "", "id": 0, "url": ""}] or any(
        "occluded" in (annotation.get("attributes") or {}) for annotation in document["annotations"]
    )


def _mask(segmentation: Any, frame: tuple[int, int]) -> Mask:
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if (height, width) != frame:
            raise UserError(f"its mask is {width} x {height}, its image {frame[1]} x {frame[0]}")
        return shapes.from_rle(segmentation["counts"], frame)
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return shapes.nested(outlines, frame)


def _find_image(entry: dict[str, Any], source: Source, index: ImageIndex) -> Path:
    try:
        return index.find(entry.get("path") or entry["file_name"], source.path, source.split)
    except UserError:
        return index.find(entry["file_name"], source.path, source.split)


def _outline(annotation: dict[str, Any]) -> Any:
    segmentation = annotation.get("segmentation")
    return None if segmentation == [[]] else segmentation


def _is_stored_size(image: Path, size: list[Any]) -> bool:
    """Whether a photo that its EXIF tag turns a quarter has `size` before it is turned."""
    shape, orientation = image_header(image)
    return orientation > 4 and (size[1], size[0]) == shape


def _stretched(annotation: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Label Studio shows a photo upright, and then scales its polygons to the stored size."""
    if not isinstance(polygons := _outline(annotation), list):
        return annotation
    zoom = height / width, width / height
    polygons = [(np.reshape(polygon, (-1, 2)) * zoom).ravel().tolist() for polygon in polygons]
    return annotation | {"segmentation": polygons}


def _add(sheet: Sheet, annotation: dict[str, Any], name: str) -> None:
    if _outline(annotation):
        mask = _mask(annotation["segmentation"], sheet.frame)
    elif annotation.get("keypoints"):
        mask = shapes.empty(sheet.frame)
    else:
        x, y, width, height = map(float, annotation["bbox"])
        mask = shapes.rectangle(x, y, x + width, y + height, sheet.frame)
    sheet.add(name, mask, annotation.get("score"))


def read_coco(source: Source, document: dict[str, Any], index: ImageIndex) -> None:
    path, annotations = source.path, document["annotations"]
    names = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    source.classes = list(names.values())
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    if "sam_peft" in info:
        source.generated, source.legend = True, stated_legend(info["sam_peft"])
    from_cvat = _is_from_cvat(document)
    # There, `iscrowd` only says that a brush drew the object.
    brushed = not source.generated and (from_cvat or all(map(_is_crowd, annotations)))
    by_image = defaultdict(list)
    for annotation, _ in groupby(annotations):  # VIA repeats one for each of its attributes
        by_image[str(annotation["image_id"])].append(annotation)
    entries = {str(entry["id"]): entry for entry in document["images"]}
    if len(entries) < len(document["images"]):
        raise UserError("two of its images have the same id")
    if unknown := sorted(by_image.keys() - entries.keys()):
        source.problems.append(f"{path}: annotations name unlisted image ids: {unknown[:9]}")
    boxes = []
    for image_id, entry in entries.items():
        with source.checking(path):
            image = _find_image(entry, source, index)
            size, own = [entry.get("height"), entry.get("width")], by_image[image_id]
            stretch = info.get("contributor") == "Label Studio" and _is_stored_size(image, size)
            sheet = source.sheet(image, path, *(size[::-1] if stretch else size))
            for annotation in sheet.within_limits(own):
                with source.checking(f"{path}: annotation {annotation.get('id')} of {image.name}"):
                    category = str(annotation.get("category_id"))
                    if names and category not in names:
                        raise UserError(f"its category {category} is not listed")
                    ignored = _is_crowd(annotation) and not brushed
                    drawn = _stretched(annotation, *size) if stretch else annotation
                    _add(sheet, drawn, IGNORE if ignored else names.get(category, ""))
                    if not (ignored or _outline(annotation) or annotation.get("keypoints")):
                        boxes.append(image)
    source.refuse_only_boxes(boxes)
    if from_cvat or str(info.get("description")).startswith("VIA project"):
        source.leave_out_unvisited()


def _annotation(mask: Mask, label: int, crowd: bool) -> dict[str, Any]:
    left, top, right, bottom = map(int, mask.box)
    return {
        "category_id": int(label) + 1,
        "segmentation": mask.to_rle(),
        "area": mask.area,
        "bbox": [left, top, right - left, bottom - top],
        "iscrowd": int(crowd),
    }


def write_coco(path: str | Path, legend: Legend, records: Iterable[Record]) -> None:
    """Write compressed RLE, holding one record at a time. Ignored regions have `iscrowd` 1.

    Each image's `path` leads from this file to the image, so that the file can be read back.
    """
    header = {
        "info": {"sam_peft": legend_entry(legend)},
        "licenses": [],
        "categories": [
            {"id": number, "name": name, "supercategory": ""}
            for number, name in enumerate(legend.classes, 1)
        ],
    }
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8") as file,
        tempfile.TemporaryFile("w+", encoding="utf-8", dir=partial.parent) as annotations,
    ):
        file.write(json.dumps(header)[:-1] + ', "images": [')
        count = 0
        for image_id, record in enumerate(records, 1):
            image = {
                "id": image_id,
                "file_name": record.name,
                "path": relative_link(record.path, partial),
                "height": int(record.shape[0]),
                "width": int(record.shape[1]),
            }
            file.write(",\n"[image_id == 1 :] + json.dumps(image))
            entries = [
                _annotation(i.mask, i.label, crowd=False) | {"score": round(float(i.score), 6)}
                for i in record.instances
            ] + [_annotation(mask, 0, crowd=True) | {"score": 1.0} for mask in record.ignore]
            for entry in entries:
                count += 1
                line = json.dumps({"id": count, "image_id": image_id, **entry})
                annotations.write(",\n"[count == 1 :] + line)
        file.write('], "annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")
