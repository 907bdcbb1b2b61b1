"""The built-in sample: synthetic scenes of chickpea pods, drawn from a seed."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path, write_text
from sam_peft.formats.coco import write_coco
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend, Record

LEGEND = Legend("objects", ("pod",))
FEWEST_PODS, MOST_PODS = 10, 120
# A pod stays in view: nothing is drawn that would leave less than this share of one.
LEAST_VISIBLE = 0.45


def draw_sample(
    folder: Path, seed: int = 0, train: int = 10, test: int = 6, size: tuple[int, int] = (600, 800)
) -> Path:
    """Fill `folder` with `train/` and `test/`, images of `size` (H, W) and COCO annotations.

    The folder appears whole or not at all. One drawn with the same arguments is reused.
    """
    folder = Path(folder)
    recipe = f"Synthetic pods: seed {seed}, {train} + {test} images of {size[0]} x {size[1]}\n"
    if not folder.exists() or not any(folder.iterdir()):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            draft = Path(scratch, "sample")
            for stream, (split, images) in enumerate({"train": train, "test": test}.items()):
                if images:
                    rng = np.random.default_rng([seed, stream])
                    records = _draw_split(draft / split, images, size, rng)
                    write_coco(draft / split / "annotations.json", LEGEND, records)
            write_text(draft / ".recipe", recipe)
            try:
                if folder.exists():
                    folder.rmdir()
                draft.rename(folder)
            except OSError:
                # Several ranks may draw at once; the first to finish supplies the folder.
                if not (folder / ".recipe").exists():
                    raise
    if not (folder / ".recipe").exists() or (folder / ".recipe").read_text() != recipe:
        raise UserError(f"{folder} holds something other than this sample: choose another folder.")
    return folder


def _draw_split(
    folder: Path, images: int, size: tuple[int, int], rng: np.random.Generator
) -> Iterator[Record]:
    # One count from each of `images` equal spans, so that even a small split covers the range.
    spans = (rng.permutation(images) + rng.random(images)) / images
    for index, span in enumerate(spans):
        pods = round(FEWEST_PODS + (MOST_PODS - FEWEST_PODS) * span**1.3)
        pixels, masks = _Scene(size, rng).draw(pods)
        path = folder / f"{folder.name}_{index:03d}.jpg"
        with atomic_path(path) as partial:
            Image.fromarray(pixels).save(partial, quality=90)
        yield Record(path, path.name, size, [Instance(mask) for mask in masks])


def _direction(angle: float) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])


class _Scene:
    """A canopy painted from the soil upwards, with a map of which pod each pixel shows."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.extent = np.array(size[::-1], float)
        self.unit = np.sqrt(size[0] * size[1] / (600 * 800)) * rng.uniform(0.85, 1.2)
        self.sun = rng.uniform(0, 2 * np.pi)
        self.green = np.array([78, 122, 62]) + rng.normal(0, 7, 3)
        self.ids = np.zeros(size, np.int32)
        self.whole, self.visible = np.zeros((2, MOST_PODS + 1))
        self.pods = 0
        soil = 1 + 0.14 * self.noise(60) + 0.1 * self.noise(9) + 0.08 * self.noise(2)
        self.pixels = (soil[..., None] * [128, 104, 80] * rng.uniform(0.7, 1.1)).astype(np.float32)

    def draw(self, pods: int) -> tuple[np.ndarray, list[Mask]]:
        rng = self.rng
        for _ in range(45):
            stone = np.array([150, 138, 112]) * rng.uniform(0.6, 1.2)
            radius = rng.uniform(3, 13) * self.unit
            self.blade(self.anywhere(), rng.uniform(0, np.pi), radius, radius * 0.75, stone)
        for _ in range(130):
            self.leaf(self.anywhere(), rng.uniform(0.45, 0.8))
        self.pixels = cv2.GaussianBlur(self.pixels, (0, 0), rng.uniform(1.2, 2.5))
        for _ in range(85):
            self.leaf(self.anywhere(), rng.uniform(0.8, 1.25))
        plants = [self.anywhere() for _ in range(3 + pods // 9)]
        ripeness = rng.uniform(0, 0.5)
        for _ in range(20 * pods):
            if self.pods < pods:
                centre = plants[rng.integers(len(plants))] + rng.normal(0, 48 * self.unit, 2)
                self.pod(centre, np.clip(rng.normal(ripeness, 0.25), 0, 1))
        for _ in range(22):
            self.leaf(self.anywhere(), rng.uniform(0.95, 1.45))
        for _ in range(rng.integers(3, 14)):
            self.flower(self.anywhere())
        masks = [Mask.from_array(self.ids == pod + 1) for pod in range(self.pods)]
        return self.photograph(), masks

    def anywhere(self) -> np.ndarray:
        return self.rng.random(2) * self.extent

    def noise(self, grain: float) -> np.ndarray:
        """Smooth noise of about unit variance, with features `grain` pixels wide."""
        cells = [int(side / grain) + 2 for side in self.size]
        coarse = self.rng.standard_normal(cells, np.float32)
        return cv2.resize(coarse, self.size[::-1], interpolation=cv2.INTER_CUBIC)

    def frame(
        self, centre: np.ndarray, angle: float, reach: float
    ) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
        """The window round `centre`, and its pixels' coordinates along and across `angle`."""
        left, top = np.clip(centre - reach - 1, 0, self.extent).astype(int)
        right, bottom = np.clip(centre + reach + 2, 0, self.extent).astype(int)
        x, y = np.arange(left, right) - centre[0], np.arange(top, bottom)[:, None] - centre[1]
        cos, sin = _direction(angle)
        return (slice(top, bottom), slice(left, right)), x * cos + y * sin, y * cos - x * sin

    def cover(
        self, window: tuple[slice, slice], depth: np.ndarray, colour: np.ndarray, pod: int = 0
    ) -> bool:
        """Paint a shape, `depth` being the distance inside its outline, unless it buries a pod."""
        inside = depth > 0
        if self.pods:
            left = self.visible - np.bincount(self.ids[window][inside], minlength=len(self.whole))
            if (left < LEAST_VISIBLE * self.whole)[1:].any():
                return False
            self.visible = left
        self.ids[window][inside] = pod
        opacity = np.clip(depth + 0.5, 0, 1)[..., None]
        shadow = 1 - 0.3 * np.clip(1 + depth / 3, 0, 1)[..., None]
        self.pixels[window] = self.pixels[window] * shadow * (1 - opacity) + colour * opacity
        return True

    def blade(
        self, centre: np.ndarray, angle: float, length: float, width: float, colour: np.ndarray
    ) -> None:
        """A flat ellipse, creased along its middle: a leaflet, a stalk, a petal or a stone."""
        window, along, across = self.frame(centre, angle, length + 2)
        depth = (1 - np.hypot(along / length, across / width)) * width
        crease = 1 + 0.09 * np.tanh(across) * np.sin(self.sun - angle) + 0.1 * along / length
        self.cover(window, depth, crease[..., None] * colour)

    def leaf(self, centre: np.ndarray, light: float) -> None:
        """A stalk with pairs of leaflets. Some have yellowed to the colour of a pod."""
        rng = self.rng
        angle, size = rng.uniform(0, 2 * np.pi), rng.uniform(7, 12.5) * self.unit
        colour = (np.array([140, 150, 76]) if rng.random() < 0.18 else self.green) * light
        pairs = int(rng.integers(3, 7))
        self.blade(centre, angle, size * (0.65 * pairs + 1), 1.3 * self.unit, colour * 1.1)
        for step in np.arange(pairs) - (pairs - 1) / 2:
            joint = centre + _direction(angle) * step * size * 1.3
            for side in (-1, 1):
                turn = angle + side * rng.normal(1.0, 0.15)
                width, tint = size * rng.uniform(0.38, 0.58), rng.uniform(0.85, 1.15)
                self.blade(joint + _direction(turn) * size, turn, size, width, colour * tint)

    def flower(self, centre: np.ndarray) -> None:
        colour = np.array([215, 170, 205] if self.rng.random() < 0.5 else [225, 225, 205])
        for turn in self.rng.uniform(0, 2 * np.pi) + np.array([-0.9, 0.9, 0]):
            size = 5 * self.unit
            self.blade(centre + _direction(turn) * size, turn, size, 0.7 * size, colour)

    def pod(self, centre: np.ndarray, ripeness: float) -> None:
        """A swollen, downy oval with a beak and a seam, between green and straw."""
        rng = self.rng
        if (centre < 0).any() or (centre > self.extent - 1).any():
            return
        angle, length = rng.uniform(0, 2 * np.pi), rng.uniform(12, 20) * self.unit
        width = length * rng.uniform(0.52, 0.68)
        window, along, across = self.frame(centre, angle, 1.3 * length + 2)
        u = along / length
        v = across / width + rng.uniform(-0.3, 0.3) * u**2
        radius = np.hypot(u, v * (1 + 0.12 * u))
        beak = np.minimum((1.28 - u) * 0.6 - np.abs(v), u - 0.5)
        depth = np.maximum(1 - radius, beak) * width
        if not (depth > 0).any():
            return
        bulge = np.sqrt(np.clip(1 - radius**2, 0, 1))
        facing = u * np.cos(self.sun - angle) + v * np.sin(self.sun - angle)
        seam = np.exp(-(((v - rng.uniform(-0.6, 0.6) * bulge) * width) ** 2))
        light = 0.72 + 0.33 * bulge + 0.16 * facing - 0.1 * seam + rng.normal(0, 0.035, u.shape)
        colour = (1 - ripeness) * np.array([118, 156, 80]) + ripeness * np.array([186, 168, 104])
        if self.cover(
            window, depth, light[..., None] * colour * rng.uniform(0.8, 1.15), self.pods + 1
        ):
            self.pods += 1
            self.whole[self.pods] = self.visible[self.pods] = np.count_nonzero(depth > 0)

    def photograph(self) -> np.ndarray:
        """Dappled light, uneven focus, a colour cast and sensor noise."""
        rng = self.rng
        sharp = cv2.GaussianBlur(self.pixels, (0, 0), 0.6)
        soft = cv2.GaussianBlur(self.pixels, (0, 0), rng.uniform(1.3, 2.6))
        defocus = np.clip(0.25 + 0.6 * self.noise(320), 0, 1)[..., None]
        light = (1 + 0.22 * np.tanh(1.5 * self.noise(130)))[..., None]
        cast = rng.uniform(0.85, 1.15) * rng.uniform(0.94, 1.06, 3)
        pixels = (sharp + (soft - sharp) * defocus) * light * cast.astype(np.float32)
        pixels += 3 * rng.standard_normal(pixels.shape, np.float32)
        return pixels.clip(0, 255).astype(np.uint8)
