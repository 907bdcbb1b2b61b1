"""Sizes and positions of what was found, as rows of a table."""

import math
from typing import Any

import cv2
import numpy as np
from scipy.spatial import KDTree

from sam_peft.errors import UserError
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend

Row = dict[str, Any]
Moments = dict[str, float]

LENGTHS = ("length", "width", "centroid_x", "centroid_y", "nearest_neighbour")
COLUMNS = {
    "objects": ("id", "class", "score", "area", *LENGTHS, "touches_border", "unit"),
    "regions": ("class", "area", "share", "unit"),
}


def measure(instances: list[Instance], legend: Legend, shape: tuple[int, int]) -> list[Row]:
    """In pixels: a row for each object or, for regions, for each class, present or not."""
    if legend.task == "regions":
        areas = [0] * len(legend.classes)
        for instance in instances:
            areas[instance.label] += instance.mask.area
        return [
            {"class": name, "area": area, "share": area / (shape[0] * shape[1]), "unit": "px"}
            for name, area in zip(legend.classes, areas, strict=True)
        ]
    masks = [instance.mask for instance in instances]
    moments = [cv2.moments(mask.crop.view(np.uint8), binaryImage=True) for mask in masks]
    centroids = list(map(_centroid, masks, moments))
    nearest = [None] * len(instances)
    if len(instances) > 1:
        nearest = KDTree(centroids).query(centroids, k=2)[0][:, 1].tolist()
    rows = []
    for index, instance in enumerate(instances):
        values = (
            index + 1,
            legend.classes[instance.label],
            float(instance.score),
            instance.mask.area,
            *_length_and_width(instance.mask, moments[index]),
            *centroids[index],
            nearest[index],
            instance.mask.touches_border,
            "px",
        )
        rows.append(dict(zip(COLUMNS["objects"], values, strict=True)))
    return rows


def count_by_class(instances: list[Instance], legend: Legend) -> list[int]:
    """The objects of each class or, for regions, its connected parts."""
    counts = [0] * len(legend.classes)
    for instance in instances:
        pixels = instance.mask.crop.view(np.uint8)
        parts = cv2.connectedComponents(pixels)[0] - 1 if legend.task == "regions" else 1
        counts[instance.label] += parts
    return counts


def check_pixel_size(pixel_size: float | None) -> None:
    if pixel_size is not None and not 0 < pixel_size < math.inf:
        raise UserError(f"The pixel size must be a number above zero, not {pixel_size}.")


def in_units(rows: list[Row], pixel_size: float | None, unit: str) -> list[Row]:
    """Convert rows from pixels, each `pixel_size` `unit`s wide. Without a size they stay so."""
    check_pixel_size(pixel_size)
    if pixel_size is None:
        return rows
    factors = dict.fromkeys(LENGTHS, pixel_size) | {"area": pixel_size**2}
    return [
        row
        | {key: row[key] * factor for key, factor in factors.items() if row.get(key) is not None}
        | {"unit": unit}
        for row in rows
    ]


def _centroid(mask: Mask, moments: Moments) -> tuple[float, float]:
    """Measured from the image's top left corner, so the first pixel's centre is (0.5, 0.5)."""
    return mask.x + 0.5 + moments["m10"] / mask.area, mask.y + 0.5 + moments["m01"] / mask.area


def _length_and_width(mask: Mask, moments: Moments) -> tuple[float, float]:
    """The mask's extents along its principal axes.

    The smallest rectangle round a seed or a pointed leaf often lies askew, and is too short.
    """
    rims, _ = cv2.findContours(mask.crop.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    rim = np.concatenate(rims)[:, 0]
    slant = 2 * moments["mu11"], moments["mu20"] - moments["mu02"]
    if math.hypot(*slant) > 0.1 * (moments["mu20"] + moments["mu02"]):
        cos, sin = math.cos(angle := math.atan2(*slant) / 2), math.sin(angle)
        sides = np.ptp(rim @ ((cos, -sin), (sin, cos)), axis=0).tolist()
    else:  # a disc or a square has no such axes
        sides = cv2.minAreaRect(rim)[1]
    # The rims run through pixel centres, half a pixel inside the outline.
    return max(sides) + 1, min(sides) + 1
