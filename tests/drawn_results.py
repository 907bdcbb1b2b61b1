"""Truths and results made of simple shapes, for the tests of what comes after a model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from sam_peft.formats.mask import Mask, paint
from sam_peft.formats.records import Instance, Legend, Record
from sam_peft.inference.result import Result

SHAPE = (120, 160)
PODS = Legend("objects", ("pod",))
FRUIT = Legend("objects", ("ripe", "unripe"))


def box(x, y, width, height, label=0, score=1.0, shape=SHAPE):
    return Instance(Mask(np.ones((height, width), bool), x, y, shape), label, score)


def row(count, label=0):
    return [box(5 + 12 * index, 10, 8, 4 + index, label) for index in range(count)]


def result_of(instances, legend=PODS, shape=SHAPE, **more):
    foreground = paint([each.mask for each in instances], [255] * len(instances), shape, np.uint8)
    return Result(legend, shape, list(instances), foreground, **more)


def record_of(instances, ignore=(), shape=SHAPE, path=Path("photo.png")):
    return Record(path, path.name, shape, list(instances), [each.mask for each in ignore])


def score(metric, pairs):
    metric.process(None, [{"record": record, "result": result} for record, result in pairs])
    return metric.evaluate(len(pairs))


def photograph(path, instances, shape=SHAPE):
    """A picture that `Threshold` reads back: class 0 is red, class 1 green."""
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)
    labels = paint([each.mask for each in instances], [e.label + 1 for e in instances], shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(colours[labels]).save(path, quality=100, subsampling=0)
    return path


@dataclass
class Threshold:
    """A model that finds the patches of `photograph`, and fails on call `stop_at`."""

    legend: Legend = FRUIT
    identity: str = "first"
    notes: tuple = ()
    stop_at: int = 0
    suggested_scale: float | None = None
    calls: int = 0
    levels: None = None

    def __call__(self, image, scale=None):
        self.calls += 1
        if self.calls == self.stop_at:
            raise KeyboardInterrupt
        found = []
        for label in range(len(self.legend.classes)):
            parts = (image[..., label] > 127).astype(int)
            parts = parts if self.legend.task == "regions" else ndimage.label(parts)[0]
            found += [
                Instance(Mask.from_array(parts == k + 1), label, 0.9) for k in range(parts.max())
            ]
        more = {"suggested_scale": self.suggested_scale, "doubt": len(found) / 100}
        return result_of(found, self.legend, image.shape[:2], **more)
