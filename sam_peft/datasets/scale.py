"""The working scale: how images are resized, measured from the training labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from sam_peft.errors import UserError
from sam_peft.formats.records import Instance, Legend, Record

PAD_COLOUR = (124, 116, 104)  # RGB that SAM's normalisation turns to zero
_THICKNESS, _FRAME = 18, 512  # pixels that an object's width and an image's root area should have
_LEAST_WIDTH = 5  # pixels at the working scale, for a class to be found
_SMALL = 8  # pixels of root area, under which a class is worth a scale of its own
_MOST_FOR_THIN = 4  # the most that a thin region enlarges the others
_STRAY_OUTLINE = 400  # pixels; a class with less is a slip of the brush
_CHANCE = 1 / 1.5, 2.5  # the most that chance is let explain; too small a scale loses objects


@dataclass(frozen=True)
class WorkingScale:
    """Images are enlarged by `factor` or, where `side` is not 0, resized to `side` x `side`.

    `size` is the typical object's root area in the training images' own pixels. `smallest` and
    `largest` are the extremes of that figure over single images. `frame` is the typical training
    image's root area. By chance, the median log size of n objects strays up to `spread` / sqrt(n).
    `classes` has each class's typical root area over `size`; by default 1.
    Classes that are far smaller than the others are sought apart, enlarged `closer` times more.
    """

    factor: float = 1.0
    side: float = 0.0
    size: float = 32.0
    smallest: float = 32.0
    largest: float = 32.0
    frame: float = 1024.0
    spread: float = 0.0
    classes: Sequence[float] = ()
    closer: float = 1.0

    @property
    def working_size(self) -> float:
        """The typical object's root area, once its image is resized."""
        return self.size * (self.side / self.frame if self.side else self.factor)

    @property
    def varies(self) -> bool:
        """Whether training images differ twofold in size, on top of what a few objects stray."""
        return bool(self.largest > 2 * self.smallest * np.exp(self.spread / 2))

    def smaller_than(self, size: float) -> list[int]:
        """The classes whose root area is under `size` once their image is resized."""
        return [
            label for label, share in enumerate(self.classes) if self.working_size * share < size
        ]

    @property
    def close_classes(self) -> list[int]:
        """Those that are sought at the closer scale, and only there."""
        return self.smaller_than(_SMALL) if self.closer > 1 else []

    def at_closer(self) -> "WorkingScale":
        """The closer scale on its own: a typical object there has this one's working size."""
        lengths = {key: getattr(self, key) / self.closer for key in ("size", "smallest", "largest")}
        shares = tuple(share * self.closer for share in self.classes)
        return replace(self, factor=self.factor * self.closer, classes=shares, closer=1, **lengths)

    def too_small(self) -> list[int]:
        """The classes whose objects are smaller than a model can find, even at the closer scale."""
        return self.smaller_than(_LEAST_WIDTH / self.closer)

    def areas(self, objects: Sequence[Instance]) -> list[float]:
        """As if all classes had one size, so that their mix in an image says nothing of scale."""
        return [
            one.mask.area / (self.classes[one.label] if self.classes else 1) ** 2 for one in objects
        ]

    def size_of(self, areas: Sequence[float], scale: float = 1.0) -> float:
        """The typical root area in an image whose objects have `areas`.

        The median of a few unlike objects says little of the distance from which they were taken.
        So if chance explains it, the size is that which is expected of an image that needs `scale`.
        """
        own, expected = typical_size(areas), self.size / scale
        stray = np.log(own / expected)
        by_chance = abs(stray) * len(areas) ** 0.5 < self.spread
        return expected if by_chance and _CHANCE[0] < own / expected < _CHANCE[1] else own

    def is_usual(self, size: float) -> bool:
        """Whether an image whose objects have this root area is like some training image."""
        return self.smallest / 1.5 < size < self.largest * 1.5

    def to_typical(self, record: Record) -> float:
        """The enlargement that gives an image's objects the size that is typical of all images."""
        own = self.size_of(self.areas(record.instances))
        return float(np.clip(self.size / own, 0.15, 2))

    def zoom(self, shape: Sequence[int]) -> np.ndarray:
        """The enlargement (y, x) of an image of `shape`."""
        return self.side / np.array(shape[:2]) if self.side else np.full(2, self.factor)

    def shape(self, shape: Sequence[int], scale: float | None = None) -> tuple[float, float]:
        """The (H, W) at which to show an image of `shape`, times a user's `scale`."""
        check_scale(scale)
        # A scale that only undoes another resolution has nothing to add to a fixed side.
        if self.side and scale:
            off = np.log(np.sqrt(shape[0] * shape[1]) / self.frame)
            scale = None if abs(off + np.log(scale)) < min(abs(off), np.log(1.5)) else scale
        h, w = self.zoom(shape) * shape[:2] * (scale or 1)
        return h, w


def check_scale(scale: float | None) -> None:
    if scale is not None and not 0 < scale < np.inf:
        raise UserError(f"--scale must be a number above zero, not {scale}.")


def typical_size(areas: Sequence[float]) -> float:
    return float(np.sqrt(np.median(areas)))


def _deviation(areas: Sequence[Sequence[float]]) -> float:
    """The standard deviation of the log root area within an image, unmoved by a few outliers."""
    logs = [np.log(image) / 2 for image in areas if len(image) > 1]
    offsets = [(one - one.mean()) * np.sqrt(len(one) / (len(one) - 1)) for one in logs]
    return 1.48 * float(np.median(np.abs(np.concatenate(offsets)))) if offsets else 0.0


def _region_size(records: Sequence[Record]) -> float:
    """The median over classes of the root area of the part in which a typical pixel lies."""
    parts: dict[int, list[int]] = {}
    for record in records:
        for instance in record.instances:
            stats = cv2.connectedComponentsWithStats(instance.mask.crop.astype(np.uint8))[2]
            parts.setdefault(instance.label, []).extend(stats[1:, cv2.CC_STAT_AREA].tolist())
    return float(np.median([np.average(np.sqrt(a), weights=a) for a in parts.values()]))


def _thinnest_region(records: Sequence[Record]) -> float:
    """The least mean width of a class: twice its area over the length of its outlines."""
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for one in (instance for record in records for instance in record.instances):
        pixels = one.mask.crop.view(np.uint8)
        rims, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        sums[one.label] += 2 * one.mask.area, sum(map(len, rims))
    widths = [area / length for area, length in sums.values() if length > _STRAY_OUTLINE]
    return float(min(widths, default=np.inf))


def _with_sizes(
    scale: WorkingScale,
    records: Sequence[Record],
    classes: int,
    standard_errors: float,
    tiny: float = 0.0,
) -> WorkingScale:
    """`scale` with the sizes of its classes and of single images.

    A class that is only seen alone may owe its size to the camera's distance, so it counts as at
    most twice or half the typical one, unless it is under `tiny` pixels at the working scale.
    """
    areas, mixed = defaultdict(list), set[int]()
    for record in records:
        for one in record.instances:
            areas[one.label].append(one.mask.area)
        if len(labels := {one.label for one in record.instances}) > 1:
            mixed |= labels
    shares = [1.0] * classes
    for label, own in areas.items():
        share = typical_size(own) / scale.size
        believed = label in mixed or scale.working_size * share < tiny
        shares[label] = share if believed else min(max(share, 0.5), 2)
    scale = replace(scale, classes=tuple(shares))
    images = [scale.areas(record.instances) for record in records]
    sizes = [typical_size(image) for image in images if image]
    spread = standard_errors * 1.25 * _deviation(images)  # a median errs more than a mean
    return replace(scale, smallest=min(sizes), largest=max(sizes), spread=spread)


def _with_closer(
    scale: WorkingScale, records: Sequence[Record], wanted: float, max_factor: float
) -> WorkingScale:
    """A second scale is dear, so one or two stray labels, or a slight gain, do not get it."""
    counts = Counter(one.label for record in records for one in record.instances)
    small = scale.smaller_than(_SMALL)
    shares = [scale.classes[label] for label in small if counts[label] > 2]
    if not shares or len(small) == len(scale.classes):
        return scale
    closer = min(wanted / (scale.working_size * min(shares)), max_factor / scale.factor)
    return replace(scale, closer=closer) if closer > 1.5 else scale


def _fine_factor(records: Sequence[Record], frame: float) -> float:
    """The enlargement at which a typical object is not thin, nor its image shrunk to a few crops.

    Detail costs the number of objects that a step sees. Small images have few to lose.
    """
    widths = [2 * one.mask.depths().max() for record in records for one in record.instances]
    return max(_THICKNESS / float(np.median(widths)), min(1, _FRAME / frame))


def measure_scale(
    records: Sequence[Record],
    legend: Legend,
    crop: int = 224,
    object_size: float = 28.0,
    region_size: float = 80.0,
    max_factor: float = 2.0,
    side: int | None = None,
    fine_size: float = 0.0,
    standard_errors: float = 0.0,
    small_size: float = 0.0,
) -> WorkingScale:
    """The scale at which a typical object, or a region's typical part, has the given root area.

    Objects that are thin, or large in their frame, get a root area of up to `fine_size`.
    A class that this would shrink to specks gets a closer scale, at which it has `small_size`.
    Within limits, a class of thin regions is not shrunk away for the others.
    A typical image is never made smaller than a `crop`, which would save nothing. An image's
    objects count as larger or smaller than others' if their median is `standard_errors` away.

    Where the whole of a typical image then about fits one `crop`, and its regions stand against a
    background, as organs do, the frame is what stays the same: each image is resized to the crop.
    `side` asks for such a resizing outright.
    """
    frame = float(np.median([np.sqrt(np.prod(record.shape)) for record in records]))
    if legend.task == "objects":
        size = typical_size([one.mask.area for record in records for one in record.instances])
        fine = min(fine_size / size, _fine_factor(records, frame))
        factor = min(max_factor, max(object_size / size, fine, crop / frame))
        bare = WorkingScale(factor, side or 0, size, frame=frame)
        sized = partial(_with_sizes, bare, records, len(legend.classes), standard_errors)
        scale = _with_closer(sized(tiny=_SMALL), records, small_size, max_factor)
        return scale if scale.close_classes and not side else sized()
    size = _region_size(records)
    thin = min(1, _LEAST_WIDTH / _thinnest_region(records), _MOST_FOR_THIN * region_size / size)
    factor = min(max_factor, max(region_size / size, thin, crop / frame))
    framed = legend.background is not None and factor * frame <= 1.5 * crop
    return WorkingScale(factor, side or crop * framed, size, size, size, frame)
