"""COCO instance annotations, as CVAT, Roboflow, makesense and this package write them."""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.files import ImageIndex, relative_link
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Legend, Record
from sam_peft.formats.source import IGNORE, Source, regions_entry, regions_legend


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and "images" in document and "annotations" in document


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return bool(int(annotation.get("iscrowd") or 0))


def _crowds_are_objects(document: dict[str, Any]) -> bool:
    """CVAT sets `iscrowd` on all that a brush drew. It gives every shape an `occluded` flag."""
    annotations = document["annotations"]
    if "sam_peft" in (document.get("info") or {}):
        return False
    from_cvat = document.get("licenses") == [{"name": "", "id": 0, "url": ""}] or any(
        "occluded" in (annotation.get("attributes") or {}) for annotation in annotations
    )
    return from_cvat or all(map(_is_crowd, annotations))


def _mask(segmentation: Any, frame: tuple[int, int]) -> Mask:
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if (height, width) != frame:
            raise UserError(f"its mask is {width} x {height}, its image {frame[1]} x {frame[0]}")
        return shapes.from_rle(segmentation["counts"], frame)
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return shapes.union([shapes.polygon(outline, frame) for outline in outlines], frame)


def _find_image(entry: dict[str, Any], source: Source, index: ImageIndex) -> Path:
    try:
        return index.find(entry.get("path") or entry["file_name"], source.path, source.split)
    except UserError:
        return index.find(entry["file_name"], source.path, source.split)


def read_coco(source: Source, document: dict[str, Any], index: ImageIndex) -> None:
    path = source.path
    names = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    source.classes = list(names.values())
    source.legend = regions_legend(dict(document.get("info") or {}).get("sam_peft", {}))
    crowds_are_objects = _crowds_are_objects(document)
    by_image = defaultdict(list)
    for annotation in document["annotations"]:
        by_image[str(annotation["image_id"])].append(annotation)
    entries = {str(entry["id"]): entry for entry in document["images"]}
    if len(entries) < len(document["images"]):
        raise UserError("two of its images have the same id")
    if unknown := sorted(by_image.keys() - entries.keys()):
        source.problems.append(
            f"{path}: annotations name image ids it does not list: {unknown[:9]}"
        )
    boxes = []
    for image_id, entry in entries.items():
        with source.checking(path):
            image = _find_image(entry, source, index)
            sheet = source.sheet(image, path, entry.get("height"), entry.get("width"))
            for annotation in by_image[image_id]:
                with source.checking(f"{path}: annotation {annotation.get('id')} of {image.name}"):
                    category = str(annotation["category_id"])
                    if category not in names:
                        raise UserError(f"its category {category} is not listed")
                    ignored = _is_crowd(annotation) and not crowds_are_objects
                    if annotation.get("segmentation") not in (None, [], [[]]):
                        mask = _mask(annotation["segmentation"], sheet.frame)
                    else:
                        x, y, w, h = map(float, annotation["bbox"])
                        mask = shapes.rectangle(x, y, x + w, y + h, sheet.frame)
                        boxes += [] if ignored else [image]
                    score = annotation.get("score")
                    name = IGNORE if ignored else names[category]
                    sheet.add(name, mask, 1.0 if score is None else float(score))
                shapes.check_size(len(by_image[image_id]), sheet.box_pixels)
    source.refuse_only_boxes(boxes)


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
        "info": {"sam_peft": regions_entry(legend)},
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
