"""The VGG Image Annotator, versions 1 and 2: its JSON export, its project file and its CSV."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.files import fold, read_text
from sam_peft.formats.mask import Mask
from sam_peft.formats.pairing import ImageIndex
from sam_peft.formats.source import Source

_CLASS_KEYS = ("class", "label", "category", "type", "name", "names", "object", "species")

Options = dict[str, dict[str, str]]


def via_entries(document: Any) -> list[dict[str, Any]]:
    """The entries for images, or none if this is no VIA file."""
    if isinstance(document, dict):
        entries = document.get("_via_img_metadata", document)
        document = list(entries.values()) if isinstance(entries, dict) else []
    found = isinstance(document, list) and any(
        isinstance(entry, dict) and "filename" in entry and "regions" in entry for entry in document
    )
    return document if found else []


def via_options(document: Any) -> Options:
    """The words that a project file has for the numbered choices of each region attribute."""
    attributes = document.get("_via_attributes") if isinstance(document, dict) else None
    return {
        key: {n: text for n, text in attribute.get("options", {}).items() if n.isdecimal() and text}
        for key, attribute in (attributes or {}).get("region", {}).items()
        if attribute.get("type") != "image"
    }


def is_via_csv(path: Path) -> bool:
    with path.open("rb") as file:
        return b"region_shape_attributes" in file.read(1000).lower()


def csv_entries(path: Path) -> list[dict[str, Any]]:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header, *rows = csv.reader(io.StringIO(text))
    columns = [fold(cell).lstrip("#") for cell in header]
    if not {"filename", "region_shape_attributes", "region_attributes"} <= set(columns):
        raise UserError("its first line is not VIA's header, with commas; export it again")
    images: dict[str, list[dict[str, Any]]] = {}
    for cells in rows:
        if any(cell.strip() for cell in cells):
            row = dict(zip(columns, cells, strict=False))
            region = {
                "shape_attributes": json.loads(row["region_shape_attributes"]),
                "region_attributes": json.loads(row["region_attributes"] or "{}"),
            }
            regions = images.setdefault(row["filename"].strip(), [])
            regions += [region] if region["shape_attributes"] else []
    return [{"filename": name, "regions": regions} for name, regions in images.items()]


def _regions(entry: dict[str, Any]) -> list[dict[str, Any]]:
    regions = entry["regions"]
    return list(filter(None, regions.values() if isinstance(regions, dict) else regions))


def _attribute(region: dict[str, Any], key: str, options: Options) -> str:
    value = (region.get("region_attributes") or {}).get(key)
    if isinstance(value, dict):  # ticked boxes
        chosen = sorted(name for name, ticked in value.items() if ticked)
    else:
        chosen = [] if value is None else [str(value).strip()]
    return " ".join(options.get(key, {}).get(choice, choice) for choice in chosen)


def _values(regions: list[dict[str, Any]], options: Options) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for region in regions:
        for key in region.get("region_attributes") or {}:
            if value := _attribute(region, key, options):
                values.setdefault(key, []).append(value)
    return values


def _class_key(values: dict[str, list[str]], regions: int) -> str | None:
    """VIA has only free attributes: take one named like a class, or the first with words."""
    named = [key for wanted in _CLASS_KEYS for key in values if fold(key) == wanted]
    worded = [key for key in values if not any(value.isdecimal() for value in values[key])]
    # A different value for each of many regions names individuals.
    shared = [k for k in named + worded if len(set(values[k])) < max(len(values[k]), 6)]
    return next((key for key in shared if key in named or 2 * len(values[key]) > regions), None)


def _mask(shape: dict[str, Any], frame: tuple[int, int]) -> Mask:
    kind = shape["name"]
    if kind in ("polygon", "polyline"):
        points = np.array(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
        closed = kind == "polygon" or shapes.is_loop(points)
        return shapes.polygon(points, frame) if closed else shapes.empty(frame)
    if kind == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return shapes.rectangle(x, y, x + width, y + height, frame)
    if kind in ("circle", "ellipse"):
        radii = (shape["r"], shape["r"]) if kind == "circle" else (shape["rx"], shape["ry"])
        angle = float(shape.get("theta") or 0)
        return shapes.ellipse((shape["cx"], shape["cy"]), radii, angle, frame)
    if kind == "point":
        return shapes.empty(frame)
    raise UserError(f"the shape {kind} is not known")


def read_via(
    source: Source, entries: list[dict[str, Any]], index: ImageIndex, options: Options
) -> None:
    path = source.path
    regions = [region for entry in entries for region in _regions(entry)]
    values = _values(regions, options)
    key = _class_key(_values(regions, {}), len(regions)) or _class_key(values, len(regions))
    if key:
        source.remarks[f"Classes are from the region attribute '{key}'"].append(path)
    elif values:
        unused = f"One class, as no region attribute is named like one ({', '.join(values)})"
        source.remarks[unused].append(path)
    for entry in entries:
        with source.checking(path):
            sheet = source.sheet(index.find(entry["filename"], path, source.split), path)
            for number, region in enumerate(sheet.within_limits(_regions(entry)), 1):
                with source.checking(f"{path}: region {number} of {sheet.image.name}"):
                    shape = region["shape_attributes"]
                    # VIA records no size, so a resized image shows only in where the shapes lie.
                    far_x = max(map(float, shape.get("all_points_x") or [0])) / sheet.frame[1]
                    far_y = max(map(float, shape.get("all_points_y") or [0])) / sheet.frame[0]
                    if max(far_x, far_y) > 1.25:
                        raise UserError("it lies outside the image: was that resized or turned?")
                    name = _attribute(region, key, options) if key else ""
                    sheet.add(name, _mask(shape, sheet.frame))
    source.leave_out_unvisited()
