"""Instances as compact JSON values, to wait on disk until all images are done."""

import base64
import zlib

import numpy as np

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance


def pack(instances: list[Instance]) -> list[list]:
    return [
        [
            int(each.label),
            float(each.score),
            *map(int, each.mask.box),
            base64.b64encode(zlib.compress(np.packbits(each.mask.crop).tobytes(), 1)).decode(),
        ]
        for each in instances
    ]


def unpack(packed: list[list], shape: tuple[int, int]) -> list[Instance]:
    instances = []
    for label, score, left, top, right, bottom, text in packed:
        height, width = bottom - top, right - left
        bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
        crop = np.unpackbits(bits, count=height * width).view(bool).reshape(height, width)
        instances.append(Instance(Mask(crop, left, top, shape), label, score))
    return instances
