"""Truths and results made of simple shapes, for the tests of what comes after a model."""

from pathlib import Path

import numpy as np

from sam_peft.formats.mask import Mask, paint
from sam_peft.formats.records import Instance, Legend, Record
from sam_peft.inference.result import Result

SHAPE = (120, 160)
PODS = Legend("objects", ("pod",))
FRUIT = Legend("objects", ("ripe", "unripe"))


def box(x, y, width, height, label=0, score=1.0, shape=SHAPE):
    return Instance(Mask(np.ones((height, width), bool), x, y, shape), label, score)


def result_of(instances, legend=PODS, shape=SHAPE, **more):
    foreground = paint([each.mask for each in instances], [255] * len(instances), shape, np.uint8)
    return Result(legend, shape, list(instances), foreground, **more)


def record_of(instances, ignore=(), shape=SHAPE, path=Path("photo.png")):
    return Record(path, path.name, shape, list(instances), [each.mask for each in ignore])


def score(metric, pairs):
    metric.process(None, [{"record": record, "result": result} for record, result in pairs])
    return metric.evaluate(len(pairs))
