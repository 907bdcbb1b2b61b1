"""Keeping one mask for each object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance
from sam_peft.formats.shapes import meeting_boxes
from sam_peft.registry import MODELS


def touching_pairs(masks: Sequence[Mask]) -> list[tuple[int, int]]:
    """The pairs i < j whose boxes meet, in order."""
    return sorted((i, j) for i, j in meeting_boxes(masks, masks) if i < j)


@MODELS.register_module()
@dataclass
class MaskSuppression:
    """Drops a mask that overlaps a better one by more than a threshold.

    `iou` is equation 13 of the DSGA paper. `containment` is the share of the smaller mask that lies
    inside the larger, which also removes parts of objects; None switches it off. It holds within
    a class only, since a lesion may lie on a leaf.
    """

    iou: float = 0.75
    containment: float | None = 0.6

    def __call__(self, found: Sequence[Instance]) -> list[Instance]:
        """Those to keep, of objects that are sorted best first."""
        masks = [instance.mask for instance in found]
        kept = np.ones(len(masks), bool)
        for better, worse in touching_pairs(masks):
            if kept[better] and kept[worse]:
                a, b = masks[better], masks[worse]
                shared = a.overlap(b)
                kept[worse] = shared <= self.iou * (a.area + b.area - shared) and (
                    self.containment is None
                    or found[better].label != found[worse].label
                    or shared <= self.containment * min(a.area, b.area)
                )
        return [one for one, keep in zip(found, kept, strict=True) if keep]
