"""From a model's blended logits to probabilities and regions."""

import cv2
import numpy as np
import torch
from torch import Tensor

from sam_peft.datasets.scale import WorkingScale
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend
from sam_peft.inference.result import Result
from sam_peft.inference.tiling import Encode, Tiling
from sam_peft.models.sam.decoder import STRIDE


def probability(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def as_bytes(chances: np.ndarray) -> np.ndarray:
    return (chances * 255).round().astype(np.uint8)


def unpadded(maps: Tensor, image: np.ndarray) -> np.ndarray:
    """Blended maps (h, w, C) as float32, less what lies beyond the `image` that was tiled."""
    h, w = (max(1, round(length / STRIDE)) for length in image.shape[:2])
    return maps[:h, :w].float().cpu().numpy()


def region_logits(
    image: np.ndarray, working: WorkingScale, scale: float | None, tiling: Tiling, encode: Encode
) -> np.ndarray:
    """(h, w, classes): the mean over the tiling's zooms, each turned a quarter more than the last.

    An image that is resized whole was trained on upright and at one size, and is seen only so.
    """
    looks, (h, w) = [], working.shape(image.shape, scale)
    for turns, zoom in enumerate([1.0] if working.side else tiling.region_zooms):
        resized = np.ascontiguousarray(np.rot90(tiling.resize(image, (h * zoom, w * zoom)), turns))
        (logits,) = tiling.blend(resized, encode)
        looks.append(np.rot90(unpadded(logits, resized), -turns))
    size = max(look.shape[1::-1] for look in looks)
    classes = range(looks[0].shape[2])  # one at a time, since OpenCV limits the channels
    maps = [sum(cv2.resize(look[..., label], size) for look in looks) for label in classes]
    return np.dstack(maps) / len(looks)


def to_regions(legend: Legend, logits: np.ndarray, shape: tuple[int, int]) -> Result:
    """The result for class logits (h, w, classes) that span an image of `shape`."""
    floor = -np.inf if legend.background is None else 0
    best, winner = np.full(shape, floor, np.float32), np.full(shape, -1, np.int16)
    for label in range(logits.shape[2]):
        resized = cv2.resize(logits[..., label], shape[::-1])
        winner[resized > best] = label
        np.maximum(best, resized, out=best)
    chances, instances = probability(logits), []
    for label in range(logits.shape[2]):
        mask = Mask.from_array(winner == label)
        if mask.area:
            own = chances[..., label]
            instances.append(Instance(mask, label, float((own**2).sum() / own.sum())))
    foreground = chances.max(2)
    doubt = float((1 - np.abs(2 * foreground - 1)).mean())
    return Result(legend, shape, [], as_bytes(foreground)).with_finds(instances, doubt)
